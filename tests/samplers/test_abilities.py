"""The controller gives a sampler the optional abilities that it states, and no others."""

from functools import partial

import numpy as np
import pytest

import tqasync
from tests.client.streaming import fill, flat, numbered, reader, rest, take
from tests.resume.runs import ROWS, finish, job, resumed, saved
from tests.samplers.released_sampler import Highest
from tqasync import ConfigError, Timeout, protocols
from tqasync.samplers.fifo import Fifo
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.priority import Priority
from tqasync.samplers.shuffle import Shuffle
from tqasync.testing import SamplerSuite

MINE = {"sampler": "mine"}


def queue(factory):
    return tqasync.open(samplers={"mine": factory})


@pytest.mark.parametrize(
    ("plugin", "names"),
    [
        (Fifo(), {"StateDict", "Rewind", "Locality"}),
        (Shuffle(), {"StateDict", "Rewind", "FeedWindow", "ExplainWait"}),
        (WholeGroups(), {"StateDict", "NeedsTags", "WholeGroups"}),
        (Priority(), {"StateDict", "NeedsTags", "CheckTags", "Shed", "ExplainWait", "RateLimit"}),
        (Highest(), set()),
    ],
)
def test_isinstance_tells_a_samplers_abilities(plugin, names):
    optional = [name for name in protocols.__all__ if name.startswith("Supports")]
    found = [name for name in optional if isinstance(plugin, getattr(protocols, name))]
    assert {name.removeprefix("Supports") for name in found} == names


class TestTheReleasedExample(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Highest


class Cluttered(Highest):
    whole_groups = False
    order = window = rewind = explain = locality = keys = reach = start = "unrelated"
    with_locality = check_tags = None


class OnlySaves(Highest):
    def state_dict(self):
        return {}


class OnlyLoads(Highest):
    def load_state_dict(self, state):
        raise AssertionError("no state was saved")


@pytest.mark.parametrize("factory", [Highest, Cluttered, OnlySaves, OnlyLoads])
async def test_a_sampler_of_the_last_release_works_across_a_checkpoint(factory, tmp_path):
    async with queue(factory) as tq:
        await tq.put("p", numbered(6), tags=[{"score": score} for score in (3, 9, 1, 7, 5, 4)])
        await tq.seal("p")
        async with reader(tq, prefetch=0, ack="manual", **MINE) as stream:
            batch, meta = await anext(stream)
            assert batch["x"].tolist() == [1, 3]
            await tq.ack(meta)
            await tq.checkpoint(tmp_path / "saved")
    async with tqasync.open(samplers={"mine": factory}, restore=tmp_path / "saved") as tq:
        assert await rest(reader(tq, **MINE)) == [[4, 5], [0, 2]]


class Lifo(Fifo):
    def add(self, rows):
        self._deque.prepend(rows.ids[::-1])


class Reseeded(Shuffle):
    def order(self, epoch):
        return super().order(epoch + 1)


class Wrapper:
    def __init__(self, wrapped):
        self.wrapped = wrapped()

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


class TestASubclassOfFifo(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Lifo


class TestASubclassOfShuffle(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Reseeded


@pytest.mark.parametrize("factory", [Lifo, Reseeded, partial(Wrapper, Fifo), Highest])
async def test_a_subclass_or_a_wrapper_of_a_built_in_does_not_rewind(factory):
    async with queue(factory) as tq:
        await fill(tq, ROWS, declare=False)
        state = await saved(tq, 2, 3, **MINE)
        assert state["cursor"] == -1
        with pytest.raises(ConfigError, match="sampler 'mine' cannot repeat its steps"):
            await resumed(tq, state, **MINE)


async def test_a_subclass_rewinds_once_it_states_its_order():
    class Stated(Reseeded):
        rewind_order = Reseeded.order

    async with queue(Stated) as tq:
        await fill(tq, ROWS, declare=False)
        expected = await finish(job(tq, task="unbroken", **MINE))
        state = await saved(tq, 2, 3, **MINE)
        assert await finish(await resumed(tq, state, **MINE)) == expected[2:]


async def test_a_wrapper_forwards_the_other_abilities():
    async with queue(partial(Wrapper, Priority)) as tq, reader(tq, **MINE):
        with pytest.raises(tqasync.SchemaError, match="sampler 'mine' refuses row 0"):
            await tq.put("p", numbered(1), tags=[{"priority": -1}])


class Order:
    def keys(self, places):
        return places.astype(float)

    def reach(self, places, placed):
        return placed

    def start(self, key):
        return 0


def fail(*arguments):
    raise OSError("no")


def ordered(**methods):
    order = type("Faulty", (Order,), methods)()
    return type("Faulty", (Fifo,), {"rewind_order": lambda self, epoch: order})


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (type("Faulty", (Fifo,), {"rewind_order": fail}), r"raised OSError\('no'\)"),
        (ordered(keys=fail), r"raised OSError\('no'\)"),
        (ordered(keys=lambda self, places: places * np.nan), "gave the key nan"),
        (ordered(reach=lambda self, places, placed: None), "the reach None"),
    ],
)
async def test_a_faulty_order_fails_its_own_task_only_and_loses_no_row(factory, message):
    async with queue(factory) as tq:
        await fill(tq, 4, declare=False)
        with pytest.raises(ConfigError, match=f"sampler 'mine'.*{message}"):
            await rest(reader(tq, **MINE))
        assert await rest(reader(tq)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("explain", "text"),
    [
        (lambda self, ready, size: f"it has {ready} of {size}", "1 ready; it has 1 of 2;"),
        (fail, r"explain_wait raised OSError\('no'\)"),
    ],
)
async def test_a_timeout_has_the_samplers_own_reason(explain, text):
    async with queue(type("Explains", (Highest,), {"explain_wait": explain})) as tq:
        await fill(tq, 1, seal=False)
        with pytest.raises(Timeout, match=text):
            await take(reader(tq, timeout=0.01, **MINE))


@pytest.mark.parametrize("comes_first", [False, True])
async def test_a_factory_gets_the_window_of_an_ordered_feed(comes_first):
    made = []

    class Windowed(Highest):
        @classmethod
        def with_feed_window(cls, window, options):
            made.append((window, options))
            return Lifo()

    options = MINE | {"sampler_options": {"tag": "rank"}}
    async with queue(Windowed) as tq:
        (stream,) = job(tq, 1, **options)
        if comes_first:
            await stream.__aenter__()
        async with tq.feed("p", [{"x": x} for x in range(4)], tasks=["t"], batch_size=4):
            assert flat(await rest(stream)) == [3, 2, 1, 0]
    assert made == [(64, {"tag": "rank"})]


class Forwarding:
    def __getattr__(self, name):
        return getattr(self.inner, name)


async def test_a_sampler_whose_method_cannot_be_looked_up_fails_only_its_task():
    class LosesItsInner(Forwarding):
        inner = Fifo()

        def add(self, rows):
            self.inner = None

    async with queue(LosesItsInner) as tq:
        await tq.put("p", {"x": [1]})
        async with tq.stream("p", task="t", fields=["x"], batch_size=1, **MINE) as stream:
            with pytest.raises(ConfigError, match="sampler 'mine' raised AttributeError"):
                await anext(stream)
        assert (await tq.status()).partitions["p"].rows == 1


async def test_a_wrapper_that_replaces_its_inner_sampler_still_sheds(tmp_path):
    class Rebuilds(Forwarding):
        def __init__(self):
            self.inner = Priority(max_size=4)

        def load_state_dict(self, state):
            self.inner = Priority(max_size=4)
            self.inner.load_state_dict(state)

    async with queue(Rebuilds) as tq:
        await tq.declare("p", tasks=["t"])
        await tq.put("p", {"x": [0] * 4}, tags=[{"priority": 1}] * 4)
        async with tq.stream("p", task="t", fields=["x"], batch_size=1, prefetch=0, **MINE) as s:
            await anext(s)
        await tq.checkpoint(tmp_path)
    async with tqasync.open(samplers={"mine": Rebuilds}, restore=tmp_path) as tq:
        await tq.put("p", {"x": [0] * 20}, tags=[{"priority": 1}] * 20)
        assert (await tq.status()).partitions["p"].rows == 4
