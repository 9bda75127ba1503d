"""Samplers given to `open`: what they are told, and what becomes of their faults."""

import pytest
import torch

import tqasync
from tests.client.streaming import counts, fill, numbered, reader, rest, take
from tqasync import ConfigError
from tqasync.protocols import Selection
from tqasync.samplers.fifo import Fifo


class Highest:
    """Takes the rows with the highest score, and drops those below `least`."""

    def __init__(self, least=0):
        self.least = least
        self.scores = {}

    def add(self, rows):
        self.scores |= zip(rows.ids.tolist(), self.score(rows), strict=True)

    retag = add

    def score(self, rows):
        return [tags["score"] for tags in rows.tags]

    def remove(self, ids):
        for row in ids.tolist():
            del self.scores[row]

    def select(self, request):
        low = [row for row, score in self.scores.items() if score < self.least]
        best = sorted(self.scores.keys() - low, key=self.scores.get, reverse=True)[: request.size]
        best = best if request.is_met_by(len(best)) else []
        for row in low + best:
            del self.scores[row]
        return Selection(best, dropped={"stale": low})


class Longest(Highest):
    def score(self, rows):
        return rows.lengths("tokens").tolist()


async def test_a_sampler_gets_its_options_and_hears_of_tags_and_of_cleared_rows():
    async with tqasync.open(samplers={"highest": Highest}) as tq:
        await tq.declare("p", tasks=["t"])
        meta = await tq.put(
            "p", numbered(6), tags=[{"score": score} for score in (3, 9, 1, 7, 5, 4)]
        )
        await tq.seal("p")
        stream = reader(tq, sampler="highest", sampler_options={"least": 2}, prefetch=0)
        assert await take(stream) == [1, 3]
        await tq.update(meta[0], tags=[{"score": 8}])
        await tq.clear(meta[4])
        assert await rest(stream) == [[0, 5]]
        assert (await counts(tq)).dropped == {"stale": 1}
        assert (await tq.status()).bytes == 0


async def test_a_sampler_sees_the_lengths_of_ragged_rows():
    async with tqasync.open(samplers={"longest": Longest}) as tq:
        await tq.put("p", numbered(3) | {"tokens": [torch.ones(length) for length in (2, 1, 5)]})
        await tq.seal("p")
        assert await rest(reader(tq, 3, fields=["x", "tokens"], sampler="longest")) == [[2, 0, 1]]


def answering(answer):
    return type("Faulty", (Fifo,), {"select": lambda self, request: answer})


def raising(method, error):
    def fail(self, argument):
        raise error

    return type("Faulty", (Fifo,), {method: fail})


FAULTS = {
    "raises in add": (raising("add", KeyError("group")), r"raised KeyError\('group'\)"),
    "raises in select": (raising("select", OSError("no")), r"raised OSError\('no'\)"),
    "exits": (raising("select", SystemExit(1)), r"raised SystemExit\(1\)"),
    "is no sampler": (object, "lacks add, retag, remove, select"),
    "returns a list": (answering([0, 1]), "returned list"),
    "invents a row": (answering(Selection([0, 99])), r"does not hold: \[99\]"),
    "selects a row in two steps": (answering(Selection([0, 1])), r"does not hold: \[0, 1\]"),
    "repeats a row": (answering(Selection([1, 1])), "a row twice"),
    "selects and drops a row": (answering(Selection([1], dropped={"stale": [1]})), "a row twice"),
    "selects too many": (answering(Selection([0, 1, 2])), "3 rows for a step of 2"),
    "selects floats": (answering(Selection([0.5])), "not a flat list"),
    "selects groups": (answering(Selection([[0], [1, 2]])), "not a flat list"),
    "drops without a reason": (answering(Selection(dropped=[0])), "by reason"),
    "strands rows": (answering(None), "neither selects nor drops the last 4 rows"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_sampler_fails_its_own_task_only_and_loses_no_row(fault):
    factory, message = FAULTS[fault]
    async with tqasync.open(samplers={"faulty": factory}) as tq:
        await fill(tq, 4, declare=False)
        other = reader(tq, task="other")
        assert await take(other) == [0, 1]
        with pytest.raises(ConfigError, match=f"sampler 'faulty'.*{message}"):
            await rest(reader(tq, sampler="faulty"))
        assert await rest(other) == [[2, 3]]
        assert await rest(reader(tq)) == [[0, 1], [2, 3]]


async def test_an_unknown_sampler_is_refused_with_the_known_names():
    async with tqasync.open(samplers={"highest": Highest}) as tq:
        with pytest.raises(ConfigError, match=r"'fefo'.*fifo.*highest.*shuffle"):
            await anext(reader(tq, sampler="fefo"))
