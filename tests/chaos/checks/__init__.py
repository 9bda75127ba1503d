"""Finds violations in a run's history. These modules import nothing of the product."""
