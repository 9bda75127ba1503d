"""The suite accepts any order, and rejects samplers that repeat, invent or strand rows."""

import itertools
from dataclasses import replace
from functools import partial

import pytest

from tqasync.protocols import Selection
from tqasync.samplers.fifo import Fifo
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.shuffle import Shuffle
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


class NeedsAnotherTag(NewestFirst):
    needs_tags = ("reward",)


class RefusesGoodTags(NewestFirst):
    def check_tags(self, tags):
        assert "reward" in tags


class ChangesWhenItChecks(NewestFirst):
    def check_tags(self, tags):
        self.held.reverse()


class OnlySaves(NewestFirst):
    def state_dict(self):
        return self.held


class LoadsBackwards(OnlySaves):
    def load_state_dict(self, state):
        self.held = state[::-1]


class ShedsAndKeeps(NewestFirst):
    def shed(self):
        return {"evicted": self.held[-1:]}


class ShedsSilently(NewestFirst):
    def shed(self):
        self.held.pop()


class ExplainsWithANumber(NewestFirst):
    def explain_wait(self, ready, size):
        return size - ready


class ChangesWhenItExplains(NewestFirst):
    def explain_wait(self, ready, size):
        self.held.reverse()


class StatesAnotherOrder(NewestFirst):
    def rewind_order(self, epoch):
        return Fifo().rewind_order(epoch)


class StatesOneEpoch(Shuffle):
    def rewind_order(self, epoch):
        return self.order(0)


class ShufflesByIds(Shuffle):
    rewind_order = Shuffle.order

    def add(self, rows):
        rows.places = rows.ids
        super().add(rows)


def fifo_whose_order(**methods):
    order = type("Wrong", (type(Fifo().rewind_order(0)),), methods)()
    return type("Wrong", (Fifo,), {"rewind_order": lambda self, epoch: order})


class IgnoresTheWindow(NewestFirst):
    @classmethod
    def with_feed_window(cls, window, options):
        return cls()


class IgnoresLocality(NewestFirst):
    @classmethod
    def with_unit_locality(cls, locality, options):
        return cls()


class WaitsForNearRows(NewestFirst):
    @classmethod
    def with_unit_locality(cls, locality, options):
        sampler = cls()
        sampler.locality = locality
        return sampler

    def add(self, rows):
        units = zip(rows.ids.tolist(), self.locality.units_of(rows.ids), strict=True)
        self.held += [row for row, unit in units if unit not in self.locality.far_units]


REWINDS = partial(SamplerSuite.test_it_can_rewind_to_any_step, epoch=1, step_size=8)


@pytest.mark.parametrize(
    ("broken", "test", "message"),
    [
        (NeedsAnotherTag, SamplerSuite.test_questions_change_no_step, "override `tags`"),
        (RefusesGoodTags, SamplerSuite.test_questions_change_no_step, "reward"),
        (ChangesWhenItChecks, SamplerSuite.test_questions_change_no_step, None),
        (OnlySaves, SamplerSuite.test_a_saved_state_goes_on_in_the_same_way, "needs `load_"),
        (LoadsBackwards, SamplerSuite.test_a_saved_state_goes_on_in_the_same_way, None),
        (ShedsAndKeeps, SamplerSuite.test_shed_rows_are_gone, "not held"),
        (ShedsSilently, SamplerSuite.test_shed_rows_are_gone, "stranded"),
        (ExplainsWithANumber, SamplerSuite.test_questions_change_no_step, "a str or None"),
        (ChangesWhenItExplains, SamplerSuite.test_questions_change_no_step, None),
        (StatesAnotherOrder, REWINDS, "do not follow"),
        (StatesOneEpoch, REWINDS, "do not follow"),
        (ShufflesByIds, REWINDS, "in another order"),
        (fifo_whose_order(keys=lambda self, places: places - 1.0), REWINDS, "negative"),
        (fifo_whose_order(reach=lambda self, places, placed: 1), REWINDS, "do not follow"),
        (fifo_whose_order(reach=lambda self, places, placed: places.max() + 1), REWINDS, "an int"),
        (fifo_whose_order(start=lambda self, key: int(key) + 2), REWINDS, "`start` passes"),
        (IgnoresTheWindow, SamplerSuite.test_with_a_feed_window_timing_changes_no_step, None),
        (IgnoresLocality, SamplerSuite.test_with_locality_far_rows_go_last, "go before near"),
        (WaitsForNearRows, SamplerSuite.test_with_locality_far_rows_go_last, "waits to avoid"),
    ],
)
def test_a_sampler_that_gets_an_optional_ability_wrong_fails(broken, test, message):
    with pytest.raises((AssertionError, pytest.skip.Exception), match=message) as caught:
        test(SamplerSuite(), broken)
    assert caught.type is AssertionError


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
