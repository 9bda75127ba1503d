"""Coordinates feeds, and the passes of ranks over managed datasets."""
