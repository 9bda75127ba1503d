"""A pipeline under seeded faults, and a checker of what its clients saw."""
