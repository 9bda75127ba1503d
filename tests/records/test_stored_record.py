"""A record that an earlier release wrote is still read and replayed.

`python -m tests.records.test_stored_record FOLDER` writes such a record.
"""

import asyncio
import sys
from pathlib import Path

import pyarrow.parquet as pq

import tqasync
from tests.records.recording import frozen, put_every_kind, recorded
from tqasync import Rank

FIXTURE = Path(__file__).parents[1] / "durable" / "fixtures" / "record-1"

# The ids of each batch, by rank: two passes over one padded step of 7 rows, in micro-batches of 2.
IDS = [[(0, 1), (2, 3), (0, 2), (1, 3)], [(4, 5), (6, 4), (6, 5), (4, 6)]]


async def write(folder):
    async with tqasync.open() as tq:
        fields = await put_every_kind(tq, rows=7)
        arguments = {"fields": fields, "batch_size": 4, "micro_batch_size": 2, "passes": 2}
        arguments |= {"tail": "pad", "pad": {"ids": -1}, "totals": ["n"]}
        await asyncio.gather(*(recorded(tq, folder, rank=Rank(r, 2), **arguments) for r in (0, 1)))


async def test_a_record_of_format_1_is_replayed(tq):
    fields = await put_every_kind(tq, rows=7)
    rows = await tq.find("p")
    for dp_rank, ids in enumerate(IDS):
        items = list(tqasync.replay(FIXTURE, rank=Rank(dp_rank, 2)))
        assert [meta.ids for _, meta in items] == ids
        for number, (batch, meta) in enumerate(items):
            own = rows[meta.ids]
            expected = await tq.get(own, sorted(fields), pad={"ids": -1})
            assert frozen(batch) == frozen(expected)
            assert (meta.keys, meta.tags, meta.groups) == (own.keys, own.tags, own.groups)
            assert (meta.step, meta.micro_step, meta.mini_step) == (0, number, number // 2)
            assert (meta.totals, meta.last_in_step) == ({"n": 21}, number == 3)
    table = pq.read_table(FIXTURE)
    assert table["padding"].to_pylist() == [False] * 7 + [True] * 2
    assert table["reward"].to_pylist()[:7] == [row / 4 for row in range(7)]


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
