"""What runs in users' processes: the `Queue`, its streams and the PyTorch adapter."""
