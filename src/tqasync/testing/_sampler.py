"""The conformance suite for samplers, whichever order they choose."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np
import pytest

from tqasync._formats.encoding import Decoder, encode
from tqasync.protocols import Ids, Request, Sampler, SamplerFactory

_MAX_REPLAY_STEPS = 50  # steps in a row in which no row retires


class StaticRows:
    """`Rows` for tests. Like the controller's, it stops answering once it has been closed."""

    def __init__(
        self,
        ids: Iterable[int],
        *,
        tags: Sequence[Mapping[str, Any]] | None = None,
        lengths: Sequence[int] | None = None,
        groups: Sequence[int] | None = None,
        versions: Sequence[int] | None = None,
        returned: bool = False,
    ) -> None:
        self.ids: Ids = np.fromiter(ids, np.int64)
        self.places: Ids = self.ids.copy()
        self.groups: Ids = np.zeros_like(self.ids) if groups is None else np.array(groups)
        self.versions: Ids = np.zeros_like(self.ids) if versions is None else np.array(versions)
        self.returned = returned
        self._tags = [{} for _ in self.ids] if tags is None else tags
        self._lengths = [1] * len(self.ids) if lengths is None else lengths
        self._open = True

    @property
    def tags(self) -> Sequence[Mapping[str, Any]]:
        assert self._open, "Rows was used after the call that passed it"
        return self._tags

    def lengths(self, field: str | tuple[str, ...]) -> Ids:
        assert self._open, "Rows was used after the call that passed it"
        return np.array(self._lengths, np.int64)

    def close(self) -> None:
        self._open = False


class _Harness:
    """Drives one sampler as the controller would, and checks each of its selections."""

    def __init__(self, suite: "SamplerSuite", factory: SamplerFactory) -> None:
        self._suite = suite
        self._sampler: Sampler = factory()
        self._grouped = bool(getattr(self._sampler, "whole_groups", False))
        self.item_rows = suite.group_size if self._grouped else 1
        self.held: set[int] = set()
        self.selected: list[int] = []

    def row_ids(self, first_step: int, *, steps: int) -> list[int]:
        """The ids of the rows that fill `steps` steps, from `first_step` on."""
        rows = self._suite.step_size * self.item_rows
        return list(range(first_step * rows, (first_step + steps) * rows))

    def items(self, ids: Iterable[int]) -> list[list[int]]:
        """Group rows as a step's size counts them: by their groups, or one by one."""
        return [list(rows) for _, rows in groupby(sorted(ids), lambda row: row // self.item_rows)]

    def add(self, ids: Sequence[int], *, returned: bool = False) -> None:
        self.held.update(ids)
        self._call(self._sampler.add, ids, [self._suite.tags(row) for row in ids], returned)

    def retag(self, ids: Sequence[int]) -> None:
        self._call(self._sampler.retag, ids, [self._suite.new_tags(row) for row in ids], False)

    def remove(self, ids: Sequence[int]) -> None:
        """Remove rows, and then the rest of their groups in a call of its own."""
        for leaving in (ids, sorted(self._with_their_groups(ids).difference(ids))):
            if leaving:
                self.held.difference_update(leaving)
                self._sampler.remove(np.array(leaving, np.int64))

    def select(self, *, sealed: bool = False, flush: bool = False) -> list[int]:
        request = Request(size=self._suite.step_size, sealed=sealed, flush=flush)
        selection = self._sampler.select(request)
        if selection is None:
            return []
        step = [int(row) for row in selection.ids]
        dropped = [int(row) for rows in selection.dropped.values() for row in rows]
        kept = [False] * len(step) if selection.kept is None else selection.kept
        assert len(kept) == len(step), "`kept` needs an entry for each draw"
        leaving = [row for row, stays in zip(step, kept, strict=True) if not stays] + dropped
        assert len(set(leaving)) == len(leaving), "a selection names a row twice"
        assert set(step).isdisjoint(dropped), "a selection drops a row of its own step"
        assert self.held.issuperset(step + dropped), "a selection names rows that are not held"
        assert all(isinstance(reason, str) for reason in selection.dropped)
        assert self._count_items(step, selection.sizes) <= request.size, "the step is too large"
        assert self._with_their_groups(dropped) == set(dropped), "part of a group is dropped"
        if (chances := selection.probabilities) is not None:
            assert len(chances) == len(step), "`probabilities` needs an entry for each draw"
            assert all(0 < chance <= 1 for chance in chances), "a probability is out of range"
        self.held.difference_update(leaving)
        self.selected += step
        return step

    def restart(self, factory: SamplerFactory) -> None:
        """Replace the sampler with a new one that loads its state, if it has `state_dict`."""
        if save := getattr(self._sampler, "state_dict", None):
            state, successor = Decoder[Any](Any).decode(encode(save())), factory()
            assert hasattr(successor, "load_state_dict"), "`state_dict` needs `load_state_dict`"
            successor.load_state_dict(state)
            self._sampler = successor

    def drain(self) -> None:
        """Select until no row is left, or until the sampler is seen to replay for ever."""
        replayed = 0
        while (before := len(self.held)) and replayed < _MAX_REPLAY_STEPS:
            step = self.select(sealed=True)
            replayed = 0 if len(self.held) < before else replayed + 1
            assert step or not replayed, "rows are stranded though the partition is sealed"
        assert self.held or not self.select(sealed=True)

    def _with_their_groups(self, ids: Sequence[int]) -> set[int]:
        groups = {row // self.item_rows for row in ids}
        return {row for row in self.held if row // self.item_rows in groups}

    def _count_items(self, step: list[int], sizes: Sequence[int] | None) -> int:
        if sizes is None:
            assert not (self._grouped and step), "a sampler of whole groups must give `sizes`"
            return len(step)
        assert sum(sizes) == len(step), "`sizes` must add up to the step's rows"
        assert all(size > 0 for size in sizes), "`sizes` names an empty group"
        for start, stop in pairwise([0, *accumulate(sizes)]):
            rows = step[start:stop]
            assert self._with_their_groups(rows) == set(rows), "`sizes` cuts a group"
        return len(sizes)

    def _call(
        self,
        method: Callable[[StaticRows], None],
        ids: Sequence[int],
        tags: Sequence[Mapping[str, Any]],
        returned: bool,
    ) -> None:
        for row_tags in tags:
            missing = set(getattr(self._sampler, "needs_tags", ())).difference(row_tags)
            assert not missing, f"override `tags` to give rows {sorted(missing)}"
            if check := getattr(self._sampler, "check_tags", None):
                check(row_tags)
        lengths = [self._suite.length(row) for row in ids]
        groups = [1 + row // self.item_rows for row in ids] if self._grouped else None
        rows = StaticRows(ids, tags=tags, lengths=lengths, groups=groups, returned=returned)
        method(rows)
        rows.close()


class SamplerSuite:
    """The tests that every `Sampler` must pass.

    Inherit from this in a class named `Test...`, and override the fixture `factory`.

    A sampler that reads tags or lengths also overrides `tags` or `length`. Rows come in runs of
    consecutive ids that start at a multiple of `step_size`, so `row // 4` makes whole groups.
    A sampler with `whole_groups` gets them in groups of `group_size`.
    """

    step_size = 8
    group_size = 3

    @pytest.fixture
    def factory(self) -> SamplerFactory:
        """Makes a new sampler when called without arguments."""
        raise NotImplementedError("override the fixture `factory` to return the sampler's class")

    def tags(self, row: int) -> Mapping[str, Any]:
        return {}

    def new_tags(self, row: int) -> Mapping[str, Any]:
        """The row's tags after an update."""
        return {**self.tags(row), "updated": True}

    def length(self, row: int) -> int:
        return 1 + row * 7 % 13

    def test_without_rows_nothing_is_selected(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        assert harness.select() == harness.select(flush=True) == harness.select(sealed=True) == []

    @pytest.mark.parametrize("first", [0, 1 << 40])
    def test_each_row_is_selected_or_dropped_once(
        self, factory: SamplerFactory, first: int
    ) -> None:
        harness = _Harness(self, factory)
        harness.add(harness.row_ids(first, steps=5))
        harness.drain()
        assert harness.selected, "every row was dropped"

    def test_a_saved_state_goes_on_in_the_same_way(self, factory: SamplerFactory) -> None:
        unbroken, restarted = harnesses = _Harness(self, factory), _Harness(self, factory)
        for lap in range(4):
            for harness in harnesses:
                harness.add(harness.row_ids(3 * lap, steps=3))
                harness.select()
                harness.remove(sorted(harness.held)[-1:])
            restarted.restart(factory)
        for harness in harnesses:
            harness.drain()
        assert restarted.selected == unbroken.selected

    def test_sealing_strands_no_row_of_a_short_last_step(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        harness.add(harness.row_ids(0, steps=3)[:-1])
        harness.select()
        harness.drain()
        assert harness.selected

    def test_removed_rows_are_never_selected(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        harness.add(harness.row_ids(0, steps=4))
        harness.select()
        removed = [rows[0] for rows in harness.items(harness.held)[::3]]
        harness.remove(removed)
        harness.selected = []
        harness.drain()
        assert not set(removed) & set(harness.selected)

    def test_returned_rows_are_selected_again(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        harness.add(harness.row_ids(0, steps=3))
        harness.drain()
        first_pass, harness.selected = harness.selected, []
        harness.add(first_pass, returned=True)
        harness.drain()
        if not harness.held:  # a sampler that replays for ever owes no particular draw
            assert sorted(harness.selected) == sorted(first_pass)

    def test_retagging_neither_repeats_nor_loses_a_row(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        harness.add(rows := harness.row_ids(0, steps=3))
        harness.retag(rows[::2])
        harness.retag(rows[::4])
        harness.drain()
        assert harness.selected

    def test_the_same_history_gives_the_same_steps(self, factory: SamplerFactory) -> None:
        harnesses = [_Harness(self, factory), _Harness(self, factory)]
        for harness in harnesses:
            harness.add(harness.row_ids(0, steps=6))
        for harness in harnesses:
            harness.drain()
        assert harnesses[0].selected == harnesses[1].selected

    @pytest.mark.parametrize("seed", range(10))
    def test_any_mix_of_calls_accounts_for_every_row(
        self, factory: SamplerFactory, seed: int
    ) -> None:
        harness, rng = _Harness(self, factory), random.Random(seed)
        for lap in range(40):
            items = harness.items(harness.row_ids(lap * 2, steps=2))
            rng.shuffle(items)
            for arrival in (items[:3], items[3:]):
                harness.add(list(chain(*arrival)))
                step = harness.select(flush=rng.random() < 0.2)
                if step and rng.random() < 0.3:
                    harness.add(step, returned=True)
            for change in (harness.retag, harness.remove):
                if harness.held and rng.random() < 0.3:
                    change(rng.sample(sorted(harness.held), min(2, len(harness.held))))
        harness.drain()
        assert harness.selected
