"""Checkpoints: as states for the state machine to restore, and as files for a real queue."""

from tests.fuzz import files, states


def run(rng):
    rng.choice([files, states]).run(rng)
