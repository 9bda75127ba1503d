"""Reads rows from storage into batches."""
