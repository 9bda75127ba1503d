"""The write path: checks a write's arguments, stores its bytes, and commits it."""
