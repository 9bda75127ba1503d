"""What every `Sampler` must do, whichever order it chooses."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np
import pytest

from tqasync._formats.encoding import Decoder, encode
from tqasync.protocols import Ids, Request, Sampler, SamplerFactory

_FOR_EVER = 50  # steps in a row in which no row retires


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


class _Task:
    """Plays the controller for one sampler, and checks each of its answers."""

    def __init__(self, suite: "SamplerSuite", factory: SamplerFactory) -> None:
        self._suite = suite
        self._sampler: Sampler = factory()
        self._grouped = bool(getattr(self._sampler, "whole_groups", False))
        self.unit = suite.group_size if self._grouped else 1
        self.held: set[int] = set()
        self.selected: list[int] = []

    def run(self, first_step: int, *, steps: int) -> list[int]:
        rows = self._suite.step_size * self.unit
        return list(range(first_step * rows, (first_step + steps) * rows))

    def units(self, ids: Iterable[int]) -> list[list[int]]:
        """Rows as a step's size counts them: in their groups, or one by one."""
        return [list(rows) for _, rows in groupby(sorted(ids), lambda row: row // self.unit)]

    def add(self, ids: Sequence[int], *, returned: bool = False) -> None:
        self.held.update(ids)
        self._pass(self._sampler.add, ids, [self._suite.tags(row) for row in ids], returned)

    def retag(self, ids: Sequence[int]) -> None:
        self._pass(self._sampler.retag, ids, [self._suite.new_tags(row) for row in ids], False)

    def remove(self, ids: Sequence[int]) -> None:
        """The rest of a row's group follows it, in a call of its own."""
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
        assert self._count(step, selection.sizes) <= request.size, "the step is too large"
        assert self._with_their_groups(dropped) == set(dropped), "part of a group is dropped"
        if (chances := selection.probabilities) is not None:
            assert len(chances) == len(step), "`probabilities` needs an entry for each draw"
            assert all(0 < chance <= 1 for chance in chances), "a probability is out of range"
        self.held.difference_update(leaving)
        self.selected += step
        return step

    def restart(self, factory: SamplerFactory) -> None:
        """Go on with a new sampler, if the old one can hand on its state."""
        if save := getattr(self._sampler, "state_dict", None):
            state, successor = Decoder[Any](Any).decode(encode(save())), factory()
            assert hasattr(successor, "load_state_dict"), "`state_dict` needs `load_state_dict`"
            successor.load_state_dict(state)
            self._sampler = successor

    def drain(self) -> None:
        """Select until no row is left, or until the sampler is seen to replay for ever."""
        replayed = 0
        while (before := len(self.held)) and replayed < _FOR_EVER:
            step = self.select(sealed=True)
            replayed = 0 if len(self.held) < before else replayed + 1
            assert step or not replayed, "rows are stranded though the partition is sealed"
        assert self.held or not self.select(sealed=True)

    def _with_their_groups(self, ids: Sequence[int]) -> set[int]:
        groups = {row // self.unit for row in ids}
        return {row for row in self.held if row // self.unit in groups}

    def _count(self, step: list[int], sizes: Sequence[int] | None) -> int:
        if sizes is None:
            assert not (self._grouped and step), "a sampler of whole groups must give `sizes`"
            return len(step)
        assert sum(sizes) == len(step), "`sizes` must add up to the step's rows"
        assert all(size > 0 for size in sizes), "`sizes` names an empty group"
        for start, stop in pairwise([0, *accumulate(sizes)]):
            rows = step[start:stop]
            assert self._with_their_groups(rows) == set(rows), "`sizes` cuts a group"
        return len(sizes)

    def _pass(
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
        groups = [1 + row // self.unit for row in ids] if self._grouped else None
        rows = StaticRows(ids, tags=tags, lengths=lengths, groups=groups, returned=returned)
        method(rows)
        rows.close()


class SamplerSuite:
    """Inherit from this in a class named `Test...`, and override the fixture `factory`.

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
        task = _Task(self, factory)
        assert task.select() == task.select(flush=True) == task.select(sealed=True) == []

    @pytest.mark.parametrize("first", [0, 1 << 40])
    def test_each_row_is_selected_or_dropped_once(
        self, factory: SamplerFactory, first: int
    ) -> None:
        task = _Task(self, factory)
        task.add(task.run(first, steps=5))
        task.drain()
        assert task.selected, "every row was dropped"

    def test_a_saved_state_goes_on_in_the_same_way(self, factory: SamplerFactory) -> None:
        unbroken, restarted = tasks = _Task(self, factory), _Task(self, factory)
        for turn in range(4):
            for task in tasks:
                task.add(task.run(3 * turn, steps=3))
                task.select()
                task.remove(sorted(task.held)[-1:])
            restarted.restart(factory)
        for task in tasks:
            task.drain()
        assert restarted.selected == unbroken.selected

    def test_sealing_strands_no_row_of_a_short_last_step(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(task.run(0, steps=3)[:-1])
        task.select()
        task.drain()
        assert task.selected

    def test_removed_rows_are_never_selected(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(task.run(0, steps=4))
        task.select()
        removed = [rows[0] for rows in task.units(task.held)[::3]]
        task.remove(removed)
        task.selected = []
        task.drain()
        assert not set(removed) & set(task.selected)

    def test_returned_rows_are_selected_again(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(task.run(0, steps=3))
        task.drain()
        first_pass, task.selected = task.selected, []
        task.add(first_pass, returned=True)
        task.drain()
        if not task.held:  # a sampler that replays for ever owes no particular draw
            assert sorted(task.selected) == sorted(first_pass)

    def test_retagging_neither_repeats_nor_loses_a_row(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(rows := task.run(0, steps=3))
        task.retag(rows[::2])
        task.retag(rows[::4])
        task.drain()
        assert task.selected

    def test_the_same_history_gives_the_same_steps(self, factory: SamplerFactory) -> None:
        tasks = [_Task(self, factory), _Task(self, factory)]
        for task in tasks:
            task.add(task.run(0, steps=6))
        for task in tasks:
            task.drain()
        assert tasks[0].selected == tasks[1].selected

    @pytest.mark.parametrize("seed", range(10))
    def test_any_mix_of_calls_accounts_for_every_row(
        self, factory: SamplerFactory, seed: int
    ) -> None:
        task, chance = _Task(self, factory), random.Random(seed)
        for turn in range(40):
            units = task.units(task.run(turn * 2, steps=2))
            chance.shuffle(units)
            for arrival in (units[:3], units[3:]):
                task.add(list(chain(*arrival)))
                step = task.select(flush=chance.random() < 0.2)
                if step and chance.random() < 0.3:
                    task.add(step, returned=True)
            for change in (task.retag, task.remove):
                if task.held and chance.random() < 0.3:
                    change(chance.sample(sorted(task.held), min(2, len(task.held))))
        task.drain()
        assert task.selected
