"""Real jobs, with real processes and a real clock, get the diagnoses that staged ones do."""

import asyncio
import os
import sys
from subprocess import PIPE

import pytest

import tqasync
from tests.server import cluster
from tests.status import collective


async def diagnosis_once(tq, is_expected):
    """The first diagnosis that is as expected."""
    while not is_expected(found := (await tq.status()).diagnosis):  # noqa: ASYNC110 - no event
        await asyncio.sleep(0.05)
    return found


@pytest.mark.server
async def test_a_collective_that_hangs_is_named_with_its_step(tmp_path):
    where = f"all 2 ranks are at step {collective.LAST_STEP}, as when a collective hangs"
    async with tqasync.open(warn_after=2) as tq:
        await tq.put("train", {"x": list(range(400))})
        job = await asyncio.create_subprocess_exec(
            *(sys.executable, collective.__file__, tq.address, tmp_path / "ranks"),
            stdin=PIPE,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        try:
            [finding] = await diagnosis_once(tq, lambda found: where in str(found))
        finally:
            job.stdin.close()
            await job.wait()
    assert (finding.kind, finding.partition, finding.task) == ("stalled_task", "train", "update")


async def silent_hosts(state, count):
    def is_complete(found):
        return len(found) >= count and any(finding.task for finding in found)

    return await diagnosis_once(state.tq, is_complete)


@pytest.mark.server
def test_a_silent_host_is_named_for_its_consumer_and_its_unit_before_it_is_lost():
    with cluster.running_queue(2) as ((_, far), head, node_on):
        head.call(cluster.put, "p", 0)
        consumer = node_on(far)
        consumer.call(cluster.take, "p")
        node_on(far, cluster.attach_unit)
        node_on(far).call(cluster.put, "p", 1)
        far.silence()
        clients, unit = head.call(silent_hosts, 2)
    assert (clients.kind, unit.kind) == ("silent_host", "silent_host")
    assert " s from a consumer of task 't'" in clients.reason
    assert unit.summary == f"storage on {far.ip!r} is silent, and may hold rows of partition 'p'"


async def test_one_queue_names_a_writer_of_tags_a_crashed_trainer_and_an_abandoned_feed():
    async def score():
        async for _, meta in tq.stream("tagged", task="score", fields=["x"], batch_size=1):
            await tq.update(meta, tags=[{"reward": 1.0}])
            if meta.step:
                await asyncio.Event().wait()

    async def train():
        options = {"fields": ["x"], "batch_size": 4, "totals": ["reward"]}
        async for _ in tq.stream("tagged", task="update", **options):
            pass

    async with tqasync.open(warn_after=2) as tq, asyncio.TaskGroup() as group:
        for partition in ("tagged", "crashed"):
            await tq.put(partition, {"x": list(range(8))})
        stages = [group.create_task(stage()) for stage in (score, train)]
        with pytest.raises(ZeroDivisionError):
            async with tq.stream("crashed", task="update", fields=["x"], batch_size=1) as stream:
                await anext(stream), 1 / 0
        async with tq.feed("fed", [{"x": 0}] * 8, epochs=None, tasks=["update"], ahead=8):
            pass
        expected = {
            ("abandoned_feed", "fed", None),
            ("no_consumer", "crashed", "update"),
            ("slow_task", "tagged", "score"),
        }

        def blamed(found):
            return {(finding.kind, finding.partition, finding.task) for finding in found}

        found = await diagnosis_once(tq, lambda found: blamed(found) >= expected)
        for stage in stages:
            stage.cancel()
    [crash] = [finding.reason for finding in found if finding.partition == "crashed"]
    assert f"process {os.getpid()} on " in crash
    assert "was left by an exception" in crash
