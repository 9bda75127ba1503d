"""Fuzzers. A target is a module whose `run(rng)` makes up one case, and raises if it goes wrong."""
