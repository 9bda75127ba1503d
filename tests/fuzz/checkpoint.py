"""Checkpoints: as states that the rules restore, and as files that a real queue does."""

from tests.fuzz import files, states


def run(rng):
    rng.choice([files, states]).run(rng)
