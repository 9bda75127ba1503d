"""The rules for feeds, and for the passes of ranks over managed datasets."""
