"""The conformance suite for samplers, whichever order they choose."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import pytest

from tqasync import protocols
from tqasync._formats.encoding import decode, encode
from tqasync._plugins import supports
from tqasync.protocols import Ids, Request, SamplerFactory, Selection

T = TypeVar("T")

_WINDOW = 48  # rows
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


class _Saves(Protocol):
    def state_dict(self) -> Any: ...


class _TwoUnits:
    """A `Locality` in which every other item lies in a far unit."""

    far_units = frozenset({"far"})
    item_rows = 1

    def units_of(self, ids: Ids) -> list[str]:
        return ["near" if row // self.item_rows % 2 else "far" for row in ids.tolist()]


class _Harness:
    """Drives one sampler as the controller would, and checks each of its selections."""

    def __init__(self, suite: "SamplerSuite", factory: Callable[[], Any], epoch: int = 0) -> None:
        self._suite = suite
        self.sampler = sampler = factory()
        self._grouped = supports(sampler, protocols.SupportsWholeGroups) and sampler.whole_groups
        self.item_rows = suite.group_size if self._grouped else 1
        self.request = partial(Request, size=suite.step_size, epoch=epoch)
        self.first_id = 0  # that of the row in place 0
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
        self._call(self.sampler.add, ids, [self._suite.tags(row) for row in ids], returned)

    def retag(self, ids: Sequence[int]) -> None:
        self._call(self.sampler.retag, ids, [self._suite.new_tags(row) for row in ids], False)

    def remove(self, ids: Sequence[int]) -> None:
        """Remove rows, and then the rest of their groups in a call of its own."""
        for leaving in (ids, sorted(self._with_their_groups(ids).difference(ids))):
            if leaving:
                self.held.difference_update(leaving)
                self.sampler.remove(np.array(leaving, np.int64))

    def select(self, *, sealed: bool = False, flush: bool = False) -> list[int]:
        selection = self.sampler.select(self.request(sealed=sealed, flush=flush))
        return [] if selection is None else self.accept(selection)

    def accept(self, selection: Selection) -> list[int]:
        """Check a selection, and return its step."""
        step = [int(row) for row in selection.ids]
        dropped = [int(row) for rows in selection.dropped.values() for row in rows]
        kept = [False] * len(step) if selection.kept is None else selection.kept
        assert len(kept) == len(step), "`kept` needs an entry for each draw"
        leaving = [row for row, stays in zip(step, kept, strict=True) if not stays] + dropped
        assert len(set(leaving)) == len(leaving), "a selection names a row twice"
        assert set(step).isdisjoint(dropped), "a selection drops a row of its own step"
        assert self.held.issuperset(step + dropped), "a selection names rows that are not held"
        assert all(isinstance(reason, str) for reason in selection.dropped)
        count = self._count_items(step, selection.sizes)
        assert count <= self._suite.step_size, "the step is too large"
        assert self._with_their_groups(dropped) == set(dropped), "part of a group is dropped"
        if (chances := selection.probabilities) is not None:
            assert len(chances) == len(step), "`probabilities` needs an entry for each draw"
            assert all(0 < chance <= 1 for chance in chances), "a probability is out of range"
        self.held.difference_update(leaving)
        self.selected += step
        return step

    def restart(self, factory: SamplerFactory) -> None:
        """Replace the sampler with a new one that loads its state, if it has `state_dict`."""
        if supports(self.sampler, _Saves):
            saved, self.sampler = encode(self.sampler.state_dict()), factory()
            loads = supports(self.sampler, protocols.SupportsStateDict)
            assert loads, "`state_dict` needs `load_state_dict`"
            self.sampler.load_state_dict(decode(Any, saved))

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
            if supports(self.sampler, protocols.SupportsNeedsTags):
                missing = set(self.sampler.needs_tags).difference(row_tags)
                assert not missing, f"override `tags` to give rows {sorted(missing)}"
            if supports(self.sampler, protocols.SupportsCheckTags):
                self.sampler.check_tags(row_tags)
        lengths = [self._suite.length(row) for row in ids]
        groups = [1 + row // self.item_rows for row in ids] if self._grouped else None
        rows = StaticRows(ids, tags=tags, lengths=lengths, groups=groups, returned=returned)
        rows.places -= self.first_id
        method(rows)
        rows.close()


class SamplerSuite:
    """The tests that every `Sampler` must pass.

    Inherit from this in a class named `Test...`, and override the fixture `factory`.

    A sampler that reads tags or lengths also overrides `tags` or `length`. Rows come in runs of
    consecutive ids that start at a multiple of `step_size`, so `row // 4` makes whole groups.
    A sampler with `whole_groups` gets them in groups of `group_size`. The test of an optional
    ability is skipped for a sampler that lacks it.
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
        for turn in range(4):
            for harness in harnesses:
                harness.add(harness.row_ids(3 * turn, steps=3))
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
        for turn in range(40):
            items = harness.items(harness.row_ids(turn * 2, steps=2))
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

    def test_questions_change_no_step(self, factory: SamplerFactory) -> None:
        """The calls that only ask, such as `explain_wait`, are not made again after a restart."""
        undisturbed, asked = harnesses = _Harness(self, factory), _Harness(self, factory)
        for harness in harnesses:
            harness.add(harness.row_ids(0, steps=3))
        if supports(asked.sampler, protocols.SupportsCheckTags):
            asked.sampler.check_tags(self.tags(0))
        if supports(asked.sampler, protocols.SupportsStateDict):
            asked.sampler.state_dict()
        if supports(asked.sampler, protocols.SupportsExplainWait):
            reason = asked.sampler.explain_wait(len(asked.held), self.step_size)
            assert isinstance(reason, str | None), "`explain_wait` must give a str or None"
        if supports(asked.sampler, protocols.SupportsRateLimit):
            asked.sampler.holds_back_puts(self.step_size)
        for harness in harnesses:
            harness.drain()
        assert asked.selected == undisturbed.selected

    def test_shed_rows_are_gone(self, factory: SamplerFactory) -> None:
        harness = _Harness(self, factory)
        sampler = _require(harness.sampler, protocols.SupportsShed)
        for turn in range(4):
            harness.add(harness.row_ids(3 * turn, steps=3))
            harness.accept(Selection(dropped=sampler.shed() or {}))
        harness.drain()

    @pytest.mark.parametrize("epoch", [0, 1])
    @pytest.mark.parametrize("step_size", [5, 8])  # so that some steps end inside a block of rows
    def test_it_can_rewind_to_any_step(
        self, factory: SamplerFactory, epoch: int, step_size: int
    ) -> None:
        """Rewind as the controller does: give a new sampler the rows after a key, with new ids."""
        self.step_size = step_size
        unbroken = _Harness(self, factory, epoch)
        _require(type(unbroken.sampler), protocols.SupportsRewind)  # a forwarded one never counts
        order = _unless_declined(unbroken.sampler.rewind_order(epoch))
        unbroken.add(rows := unbroken.row_ids(0, steps=5))
        places, cursor, reach = np.array(rows), 0.0, 0
        keys, steps = order.keys(places), []
        assert (np.isfinite(keys) & (keys >= 0)).all(), "a key is negative or not finite"
        while step := unbroken.select(sealed=True):
            steps.append(step)
            cursor = max(cursor, order.keys(np.array(step)).max())
            reach = max(reach, order.reach(np.array(step), len(rows)))
            assert type(reach) is int, "`reach` must give an int"
            left = places[(places >= reach) | (keys > cursor)]
            assert set(left.tolist()) == unbroken.held, "the steps do not follow `keys` and `reach`"
            assert (keys[: order.start(cursor)] <= cursor).all(), "`start` passes a row to come"
            resumed = _Harness(self, factory, epoch)
            resumed.first_id, resumed.request = len(rows), partial(resumed.request, reach=reach)
            resumed.add((left + len(rows)).tolist())
            steps.append([row - len(rows) for row in resumed.select(sealed=True)])
        assert steps[1::2] == [*steps[2::2], []], "a new sampler goes on in another order"

    def test_with_a_feed_window_timing_changes_no_step(self, factory: SamplerFactory) -> None:
        make = _require(factory, protocols.SupportsFeedWindow).with_feed_window
        early = _Harness(self, lambda: _unless_declined(make(_WINDOW, {})))
        late = _Harness(self, lambda: make(_WINDOW, {}))
        early.add(rows := early.row_ids(0, steps=30))
        for item in late.items(rows):
            late.add(item)
            late.select()
        for harness in (early, late):
            harness.drain()
        assert late.selected == early.selected

    def test_with_locality_far_rows_go_last(self, factory: SamplerFactory) -> None:
        make, units = _require(factory, protocols.SupportsLocality).with_unit_locality, _TwoUnits()
        harness = _Harness(self, lambda: _unless_declined(make(units, {})))
        units.item_rows = harness.item_rows
        harness.add(harness.row_ids(0, steps=4))
        steps = [harness.select(flush=True) for _ in range(4)]
        assert "far" not in units.units_of(np.array(steps[0])), "far rows go before near ones"
        assert all(steps), "the sampler waits to avoid far rows"


def _require(plugin: object, protocol: Callable[..., T]) -> T:
    """The plugin, if it has this protocol. Otherwise the test is skipped."""
    if not supports(plugin, protocol):
        pytest.skip(f"the sampler has no {protocol.__name__}")
    return plugin


def _unless_declined(answer: T | None) -> T:
    if answer is None:
        pytest.skip("the sampler declines this ability")
    return answer
