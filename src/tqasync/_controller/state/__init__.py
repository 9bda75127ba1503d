"""The controller's state: the ledger, its parts, and the facts that change it."""
