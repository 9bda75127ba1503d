"""The built-in `Storage` implementations."""
