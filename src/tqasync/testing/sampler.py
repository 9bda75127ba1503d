"""What every `Sampler` must do, whichever order it chooses."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytest

from tqasync.protocols import Ids, Request, Sampler, SamplerFactory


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
        self.held: set[int] = set()
        self.selected: list[int] = []

    def add(self, ids: Sequence[int], *, returned: bool = False) -> None:
        self.held.update(ids)
        self._pass(self._sampler.add, ids, [self._suite.tags(row) for row in ids], returned)

    def retag(self, ids: Sequence[int]) -> None:
        self._pass(self._sampler.retag, ids, [self._suite.new_tags(row) for row in ids], False)

    def remove(self, ids: Sequence[int]) -> None:
        self.held.difference_update(ids)
        self._sampler.remove(np.array(ids, np.int64))

    def select(self, *, sealed: bool = False, flush: bool = False) -> list[int]:
        request = Request(size=self._suite.step_size, sealed=sealed, flush=flush)
        selection = self._sampler.select(request)
        if selection is None:
            return []
        step = [int(row) for row in selection.ids]
        leaving = step + [int(row) for rows in selection.dropped.values() for row in rows]
        assert len(step) <= request.size, "the step is larger than was asked"
        assert len(set(leaving)) == len(leaving), "a selection names a row twice"
        assert self.held.issuperset(leaving), "a selection names rows that are not held"
        assert all(isinstance(reason, str) for reason in selection.dropped)
        self.held.difference_update(leaving)
        self.selected += step
        return step

    def drain(self) -> None:
        while before := len(self.held):
            self.select(sealed=True)
            assert len(self.held) < before, "rows are stranded though the partition is sealed"
        assert not self.select(sealed=True)

    def _pass(
        self,
        method: Callable[[StaticRows], None],
        ids: Sequence[int],
        tags: Sequence[Mapping[str, Any]],
        returned: bool,
    ) -> None:
        lengths = [self._suite.length(row) for row in ids]
        rows = StaticRows(ids, tags=tags, lengths=lengths, returned=returned)
        method(rows)
        rows.close()


class SamplerSuite:
    """Inherit from this in a class named `Test...`, and override the fixture `factory`.

    A sampler that reads tags or lengths also overrides `tags` or `length`. Rows come in runs of
    consecutive ids that start at a multiple of `step_size`, so `row // 4` makes whole groups.
    """

    step_size = 8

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
        task.add(self._run(first, steps=5))
        task.drain()
        assert task.selected, "every row was dropped"

    def test_sealing_strands_no_row_of_a_short_last_step(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(self._run(0, steps=3)[:-1])
        task.select()
        task.drain()
        assert task.selected

    def test_removed_rows_are_never_selected(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(self._run(0, steps=4))
        task.select()
        removed = sorted(task.held)[::3]
        task.remove(removed)
        task.drain()
        assert not set(removed) & set(task.selected)

    def test_returned_rows_are_selected_again(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(self._run(0, steps=3))
        task.drain()
        first_pass, task.selected = task.selected, []
        task.add(first_pass, returned=True)
        task.drain()
        assert sorted(task.selected) == sorted(first_pass)

    def test_retagging_neither_repeats_nor_loses_a_row(self, factory: SamplerFactory) -> None:
        task = _Task(self, factory)
        task.add(rows := self._run(0, steps=3))
        task.retag(rows[::2])
        task.retag(rows[::4])
        task.drain()
        assert task.selected

    def test_the_same_history_gives_the_same_steps(self, factory: SamplerFactory) -> None:
        tasks = [_Task(self, factory), _Task(self, factory)]
        for task in tasks:
            task.add(self._run(0, steps=6))
        for task in tasks:
            task.drain()
        assert tasks[0].selected == tasks[1].selected

    @pytest.mark.parametrize("seed", range(10))
    def test_any_mix_of_calls_accounts_for_every_row(
        self, factory: SamplerFactory, seed: int
    ) -> None:
        task, chance = _Task(self, factory), random.Random(seed)
        for turn in range(40):
            rows = self._run(turn * 2, steps=2)
            chance.shuffle(rows)
            for arrival in (rows[:3], rows[3:]):
                task.add(arrival)
                step = task.select(flush=chance.random() < 0.2)
                if step and chance.random() < 0.3:
                    task.add(step, returned=True)
            for change in (task.retag, task.remove):
                if task.held and chance.random() < 0.3:
                    change(chance.sample(sorted(task.held), min(2, len(task.held))))
        task.drain()
        assert task.selected

    def _run(self, first_step: int, *, steps: int) -> list[int]:
        return list(range(first_step * self.step_size, (first_step + steps) * self.step_size))
