"""Writes rows to Parquet and reads them back: records, their replay, and dumps."""
