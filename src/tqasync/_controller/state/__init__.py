"""What the controller remembers. It changes only when the ledger applies a fact."""
