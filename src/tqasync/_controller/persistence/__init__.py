"""Keeps the ledger beyond its process, in the journal and in checkpoints."""
