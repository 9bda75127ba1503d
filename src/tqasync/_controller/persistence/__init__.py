"""Saves the ledger as snapshots and restores it, for the journal and for checkpoints."""
