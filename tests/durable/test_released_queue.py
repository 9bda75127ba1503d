"""A queue that 7db0600 stored in the middle of its work goes on as that release would have.

`scenario.py` has the work. `finished.json` is what the release itself found when it went on.
"""

import json
import shutil

import pytest

import tqasync
from tests.durable import scenario
from tests.durable.scenario import RELEASE, remaining_rows, unpickle

FINISHED = json.loads((RELEASE / "queue" / "finished.json").read_text())
STATES = json.loads((RELEASE / "states.json").read_text())


@pytest.fixture(params=["entries", "compacted"])
def killed(request, tmp_path):
    """The settings that restart a killed controller, whose journal was or was not compacted."""
    copy = shutil.copytree(RELEASE / "queue" / request.param, tmp_path / "copy")
    return {"storage": copy / "blobs", "state_dir": copy / "state", "port": 0}


async def test_a_checkpoint_opens_whole():
    async with tqasync.open(restore=RELEASE / "queue" / "checkpoint") as tq:
        assert await scenario.finish_work(tq) == FINISHED


async def test_a_killed_controllers_journal_opens_whole(killed):
    async with tqasync.open(**killed, grace=0, reconnect_timeout=0) as tq:
        assert await scenario.finish_work(tq) == FINISHED


async def test_a_pickled_meta_reads_and_acks_its_rows_after_a_restart(killed):
    meta, other_rank = unpickle("queue/metas")
    assert type(meta) is tqasync.BatchMeta
    assert (meta.partition, meta.fields, meta.ids) == ("rollouts", ("x",), (6, 7))
    assert (meta.keys, meta.tags) == ((None, None), ({"reward": 2.0}, {"reward": 2.5}))
    assert (meta.groups, meta.versions, meta.padding) == (("c", "c"), (2, 2), (False, False))
    assert (meta.totals, meta.probabilities) == ({"reward": 11.0}, None)
    assert (meta.step, meta.micro_step, meta.last_in_step) == (1, 0, True)

    async with tqasync.open(**killed) as tq:
        assert (await tq.get(meta))["x"].tolist() == [4, 5]
        before = (await tq.status()).partitions["rollouts"].tasks["t"]
        await tq.ack(meta)
        await tq.ack(other_rank)
        after = (await tq.status()).partitions["rollouts"].tasks["t"]
    assert (before.consumers, before.done, after.done) == (2, 4, 8)


async def test_a_pickled_shard_reads_its_part_of_a_pass_that_was_under_way(killed):
    async with tqasync.open(**killed) as tq:
        shard = unpickle("queue/shard", tq.address)
        assert type(shard) is tqasync.Shard
        assert repr(shard) == "<Shard of dataset 'train' for dp_rank 1>"
        rows = await remaining_rows(shard)
        assert shard.state_dict()["epoch"] == 1

    async with (
        tqasync.open() as tq,
        tqasync.DatasetManager(tq, scenario.DATASETS, scenario.SHARDS, 2) as manager,
    ):
        assert rows == await remaining_rows(await manager.get_dataset_shard("train", 1))
    assert [len(batch) for batch in rows] == [2, 2, 2]


@pytest.mark.parametrize(
    ("name", "run"), [("feed", scenario.feed_state), ("shard", scenario.shard_state)]
)
class TestSavedState:
    async def test_a_new_queue_goes_on_from_the_released_state(self, name, run):
        assert (await run(load=STATES[name]["state"]))["rest"] == STATES[name]["rest"]

    async def test_the_same_run_saves_the_same_keys_and_adds_only_a_recipe(self, name, run):
        found = await run()
        state = found["state"]
        if name == "shard":
            state["sampler"], _ = state["sampler"].split("\n")
        else:
            (task,) = json.loads(state["tasks"])
            del task["mark"]["checksum"], task["mark"]["feed"]
            state["tasks"] = json.dumps([task], separators=(",", ":"))
        assert found == STATES[name]
