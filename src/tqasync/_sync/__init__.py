"""The blocking twins of the async classes."""
