"""Megatron's rule: draw t takes the source with the largest `weight * max(t, 1) - drawn so far`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LANE = 2048
_FEWEST_LANES = 8
_PASSES = 3


def draw(weights: NDArray[np.float64], counts: NDArray[Any], draws: int) -> NDArray[np.int64]:
    """The sources of the draws that follow those in `counts`. Every weight is positive.

    Each draw depends on all before it, which leaves NumPy little to do at once. But the rule
    forgets: from nearly right counts it soon reaches the right ones. So lanes of draws run side by
    side from guesses, and a lane counts only if it started from exactly where the last one ended.
    """
    cohorts, rest = divmod(draws, _LANE)
    if cohorts < _FEWEST_LANES or rest:
        return _in_turn(weights, counts.astype(np.float64), draws)
    starts = _guess(weights, counts.sum() + _LANE * np.arange(cohorts))
    starts[0] = counts
    picks, ends = _side_by_side(weights, starts)
    for _ in range(_PASSES - 1):
        wrong = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
        if len(wrong) < _FEWEST_LANES:
            break
        starts[wrong] = ends[wrong - 1]
        picks[wrong], ends[wrong] = _side_by_side(weights, starts[wrong])
    for cohort in range(1, cohorts):
        if (starts[cohort] != ends[cohort - 1]).any():
            ends[cohort] = ends[cohort - 1]
            picks[cohort] = _in_turn(weights, ends[cohort], _LANE)
    return picks.reshape(-1)


def _in_turn(
    weights: NDArray[np.float64], counts: NDArray[np.float64], draws: int
) -> NDArray[np.int64]:
    """This moves `counts` on."""
    picks, first = [], int(counts.sum())
    for start in range(first, first + draws, 256):
        times = np.arange(start, min(start + 256, first + draws)).clip(1)
        for due in times[:, None] * weights:
            picks.append(pick := (due - counts).argmax())
            counts[pick] += 1
    return np.array(picks, np.int64)


def _side_by_side(
    weights: NDArray[np.float64], starts: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    counts, owed = starts.copy(), np.empty_like(starts)
    times = (starts.sum(axis=1) + np.arange(_LANE)[:, None]).clip(1)[..., None]
    picks = np.empty((_LANE, len(starts)), np.int64)
    flat, rows = counts.reshape(-1), np.arange(len(starts)) * len(weights)
    for now, chosen in zip(times, picks, strict=True):
        np.subtract(np.multiply(now, weights, owed), counts, owed).argmax(1, chosen)
        flat[rows + chosen] += 1
    return picks.T.copy(), counts


def _guess(weights: NDArray[np.float64], times: NDArray[np.int64]) -> NDArray[np.float64]:
    """Counts that add up to each time: every source's due, rounded up where most is left over."""
    counts, left = np.divmod(times[:, None] * weights, 1)
    rank = (-left).argsort(axis=1, kind="stable").argsort(axis=1)
    guess: NDArray[np.float64] = counts + (rank < (times - counts.sum(axis=1))[:, None])
    return guess
