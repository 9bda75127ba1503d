"""Measurements of tqasync: `run` for its speed beside its peers, `footprint` for its cost."""
