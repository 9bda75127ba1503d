import pickle

import numpy as np
import pytest
import torch


@pytest.fixture
async def meta(tq):
    tags = [{"n": n} for n in range(4)]
    return await tq.put("p", {"x": range(4)}, keys=list("abcd"), tags=tags)


async def test_every_kind_of_index_gives_a_meta_of_those_rows(tq, meta):
    for index, rows in (
        (slice(1, 3), [1, 2]),
        (slice(None, None, -2), [3, 1]),
        (2, [2]),
        (-1, [3]),
        (np.int64(1), [1]),
        (torch.tensor(1), [1]),
        ([3, 0, 3], [3, 0, 3]),
        (torch.tensor([1, 0]), [1, 0]),
        ([True, False, False, True], [0, 3]),
        (torch.arange(4) > 1, [2, 3]),
        (list(np.arange(4) < 1), [0]),
    ):
        part = meta[index]
        assert part.keys == tuple("abcd"[row] for row in rows)
        assert part.tags == tuple({"n": row} for row in rows)
        assert (len(part), part.padding) == (len(rows), (False,) * len(rows))
        assert (await tq.get(part))["x"].tolist() == rows
    assert len(meta[[]]) == len(meta[4:]) == 0


def test_an_index_that_does_not_fit_is_an_index_error(meta):
    for index in (4, [0, 4], [True, False]):
        with pytest.raises(IndexError):
            meta[index]


def test_a_meta_is_a_small_frozen_value(meta):
    copy = pickle.loads(pickle.dumps(meta))
    assert (copy, hash(copy)) == (meta, hash(meta))
    assert len(pickle.dumps(meta)) < 300
    assert [row.keys for row in meta] == [("a",), ("b",), ("c",), ("d",)]
    assert repr(meta) == "BatchMeta('p', 4 rows, ids=[0, 1, 2, 3])"
    with pytest.raises(AttributeError):
        meta.step = 1


async def test_a_pickled_slice_of_a_streamed_meta_acks_just_its_rows(tq, meta):
    stream = tq.stream("p", task="t", fields=["x"], batch_size=4, ack="manual")
    _, leased = await anext(stream)
    assert (leased.step, leased.micro_step, leased.last_in_step) == (0, 0, True)
    await tq.ack(pickle.loads(pickle.dumps(leased[1:][:2])))
    await stream.aclose()
    _, rest = await anext(tq.stream("p", task="t", fields=["x"], batch_size=2))
    assert rest.keys == ("a", "d")
