"""What a release has stored opens whole in every later one.

Never rewrite a fixture. For a new format, add a folder: `python -m tests.durable.test_formats N`.
"""

import asyncio
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import tqasync
from tests.backends.rows import drain, numbers_in, rows, stream
from tests.durable.controllers import restartable
from tqasync import Rank

FIXTURES = Path(__file__).parent / "fixtures"
REPLAY = {"sampler": "priority", "sampler_options": {"max_times_sampled": 2}}
OBJECTS = ["text", {"nested": [1, None, 2.5]}]


async def fill(tq):
    await tq.declare("p", tasks=["t"], max_staleness=5)
    await tq.set_version("p", 2)
    await tq.put("p", rows(range(8), 2), groups=[n // 2 for n in range(8)], group_size=2)
    await tq.seal("p")
    values = {
        "ragged": [torch.arange(3), torch.arange(0)],
        "half": torch.tensor([0.5, 2], dtype=torch.bfloat16),
        ("nested", "object"): OBJECTS,
    }
    await tq.put("kinds", values, keys=["a", "b"], tags=[{"priority": 1}, {"priority": 2}])
    await tq.seal("kinds")


async def go_half_way(tq, then):
    """Finishes one step of each task, and holds another."""
    replay = tq.stream("kinds", task="r", fields=["half"], batch_size=1, **REPLAY)
    async with stream(tq, 1, sampler="group", rank=Rank(0, 1)) as groups, replay:
        for batches in (groups, groups, replay, replay):
            await anext(batches)
        await then()


async def check(tq):
    meta = await tq.find("kinds", keys=["a", "b"])
    batch = await tq.get(meta)
    assert meta.tags == ({"priority": 1}, {"priority": 2})
    assert [row.tolist() for row in batch["ragged"].unbind()] == [[0, 1, 2], []]
    assert (batch["half"].dtype, batch["half"].tolist()) == (torch.bfloat16, [0.5, 2])
    assert batch.get(("nested", "object")).tolist() == OBJECTS
    meta = await tq.find("p")
    assert (numbers_in(await tq.get(meta)), set(meta.versions)) == ([2, 3, 4, 5, 6, 7], {2})
    assert await drain(tq, 1, sampler="group", rank=Rank(0, 1)) == [2, 3, 4, 5, 6, 7]
    replay = tq.stream("kinds", task="r", fields=["half"], batch_size=1, **REPLAY)
    assert len([meta async for _, meta in replay]) == 3


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
class TestEachFormat:
    async def test_a_checkpoint(self, release):
        async with tqasync.open(restore=release / "checkpoint") as tq:
            await check(tq)

    async def test_the_state_of_a_killed_controller_with_its_blobs(self, release, tmp_path):
        copy = shutil.copytree(release, tmp_path / "copy")
        place = {"storage": copy / "blobs", "state_dir": copy / "state", "port": 0}
        async with tqasync.open(**place, grace=0, reconnect_timeout=0) as tq:
            await check(tq)


async def write_fixture(release):
    with TemporaryDirectory() as name:
        folder = Path(name)
        place = {"storage": folder / "blobs", "state_dir": folder / "state", "token": "sample"}
        async with tqasync.open(**place) as tq:
            await fill(tq)
        with restartable(folder) as controller:
            async with tqasync.connect(controller.address) as tq:

                async def copy():
                    await tq.checkpoint(release / "checkpoint")
                    controller.freeze()
                    shutil.copytree(folder, release, dirs_exist_ok=True)
                    controller.thaw()

                await go_half_way(tq, copy)
    for name in ("lock", "journal.sqlite-shm"):
        (release / "state" / name).unlink()


if __name__ == "__main__":
    asyncio.run(write_fixture(FIXTURES / f"format-{sys.argv[1]}"))
