"""The PyTorch adapter: a dataset, a loader, and the loader's worker processes."""
