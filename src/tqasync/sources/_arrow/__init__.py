"""Turns Arrow data into the columns that `put` takes. Its modules import pyarrow."""
