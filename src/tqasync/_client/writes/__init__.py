"""The way of a put: checks, encoding, storage, and the commit."""
