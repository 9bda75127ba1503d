"""The controller's process: its control socket and its storage unit. It never imports torch."""
