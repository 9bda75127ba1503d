"""The suite accepts any order, and rejects samplers that repeat, invent or strand rows."""

import itertools
from dataclasses import replace

import pytest

from tqasync.protocols import Selection
from tqasync.samplers.group import WholeGroups
from tqasync.testing import SamplerSuite


class NewestFirst:
    def __init__(self):
        self.held = []

    def add(self, rows):
        self.held += rows.ids.tolist()

    def retag(self, rows):
        pass

    def remove(self, ids):
        self.held = [row for row in self.held if row not in ids]

    def select(self, request):
        if len(self.held) < request.size and not (request.sealed or request.flush):
            return None
        step, self.held = self.held[-request.size :], self.held[: -request.size]
        return Selection(step) if step else None


class WholePairs(NewestFirst):
    def __init__(self):
        super().__init__()
        self.groups = {}

    def add(self, rows):
        super().add(rows)
        self.groups |= {
            row: t["group"] for row, t in zip(rows.ids.tolist(), rows.tags, strict=True)
        }

    def select(self, request):
        members = itertools.groupby(sorted(self.held), self.groups.get)
        paired = [row for _, rows in members if len(pair := list(rows)) == 2 for row in pair]
        if len(paired) < request.size and not request.sealed:
            return None
        step = paired[: request.size]
        dropped = [] if step else self.held
        self.remove(step + dropped)
        return Selection(step, dropped={"incomplete": dropped})


class TestASamplerThatIsNotFifo(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return NewestFirst


class TestASamplerThatGroupsAndDrops(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return WholePairs

    def tags(self, row):
        return {"group": row // 2}


class IgnoresRemove(NewestFirst):
    def remove(self, ids):
        pass


class IgnoresSeal(NewestFirst):
    def select(self, request):
        return super().select(replace(request, sealed=False))


class Oversized(NewestFirst):
    def select(self, request):
        return super().select(replace(request, size=request.size + 1))


class RepeatsOnRetag(NewestFirst):
    retag = NewestFirst.add


class ForgetsReturned(NewestFirst):
    def add(self, rows):
        if not rows.returned:
            super().add(rows)


class KeepsRows(NewestFirst):
    def add(self, rows):
        super().add(rows)
        self.rows = rows

    def select(self, request):
        return super().select(request) if self.rows.tags else None


class DropsAll(NewestFirst):
    def select(self, request):
        dropped, self.held = self.held, []
        return Selection(dropped={"stale": dropped})


class CutsGroups(WholeGroups):
    def select(self, request):
        selection = super().select(request)
        rows = len(selection.ids)
        return replace(selection, sizes=[1, rows - 1]) if rows else selection


class GivesNoSizes(WholeGroups):
    def select(self, request):
        return replace(super().select(replace(request, size=1)), sizes=None)


class Replays(NewestFirst):
    chance = 1.0

    def add(self, rows):
        self.held = list(dict.fromkeys(self.held + rows.ids.tolist()))

    def select(self, request):
        step = self.held[-1:] * request.size
        return Selection(step, kept=[True] * len(step), probabilities=[self.chance] * len(step))


class TestASamplerThatReplaysForEver(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Replays


class RepeatsWithoutKeeping(Replays):
    def select(self, request):
        return replace(super().select(request), kept=None)


class DrawsTheImpossible(Replays):
    chance = 0.0


class KeepsAndForgets(NewestFirst):
    def select(self, request):
        selection = super().select(request)
        return selection and replace(selection, kept=[True] * len(selection.ids))


@pytest.mark.parametrize(
    ("broken", "test"),
    [
        (IgnoresRemove, SamplerSuite.test_removed_rows_are_never_selected),
        (IgnoresSeal, SamplerSuite.test_sealing_strands_no_row_of_a_short_last_step),
        (Oversized, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (RepeatsOnRetag, SamplerSuite.test_retagging_neither_repeats_nor_loses_a_row),
        (ForgetsReturned, SamplerSuite.test_returned_rows_are_selected_again),
        (KeepsRows, SamplerSuite.test_removed_rows_are_never_selected),
        (CutsGroups, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (GivesNoSizes, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (RepeatsWithoutKeeping, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (DrawsTheImpossible, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (KeepsAndForgets, SamplerSuite.test_the_same_history_gives_the_same_steps),
        (DropsAll, SamplerSuite.test_sealing_strands_no_row_of_a_short_last_step),
    ],
)
def test_a_broken_sampler_fails(broken, test):
    with pytest.raises(AssertionError):
        test(SamplerSuite(), broken)
