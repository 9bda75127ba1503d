"""A checkpoint's state is mutated, restored, and then used. Unchanged, it must always restore."""

import itertools
from typing import Any

from tests.fuzz import mutation
from tests.fuzz.machine import BYSTANDER, LIMITS, Bench
from tests.fuzz.talker import WORDS
from tqasync import _wire as wire
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._formats.encoding import decode, encode
from tqasync._schema import Declaration, Field


def run(rng):
    source = Bench(rng, capacity=1 << 20)
    source.talk(rng.choice([30, 90]), wildness=rng.choice([0, 0, 0.3]))
    if rng.random() < 0.3 and len(source.machine.ledger.partitions) < LIMITS.max_partitions:
        _add_old_epochs_and_sparse_fields(source)
    source.tell(BYSTANDER, wire.BeginCheckpoint(1))
    for session in rng.sample("ab", 2):  # either may be writing a checkpoint
        if not source.received:
            source.tell(session, wire.Goodbye(2**62 + 1))
    [frozen], state = source.received, b""
    while True:
        source.tell(BYSTANDER, wire.ReadCheckpoint(2, frozen.id))
        if (page := source.received[-1].page) is None:
            break
        state += page.state
    reply = _restore(rng, source.talker, state)
    assert isinstance(reply, wire.Done), reply
    for _ in range(12):
        _restore(rng, source.talker, mutated(rng, state))


def _add_old_epochs_and_sparse_fields(bench):
    """Fill a partition of its own with what random talk is too short for."""
    ids = itertools.count(2**41)

    def write(names, rows, targets=None):
        fields = dict.fromkeys(names, Field("dense", "int64"))
        revision = bench.machine.ledger.partitions[BYSTANDER].schema.revision
        header = wire.WriteHeader(BYSTANDER, rows, 8, revision, fields, targets)
        blobs = [wire.StoredBlob(f"old-{next(ids)}", 8, rows)]
        bench.tell(
            BYSTANDER, wire.Write(next(ids), header, blobs, bytearray(16 * rows * len(names)))
        )

    bench.tell(BYSTANDER, wire.Declare(next(ids), BYSTANDER, Declaration()))
    write(["x"], 300)
    write([f"f{n}" for n in range(60)], 1, wire.pack_ids([bench.machine.ledger.next_row - 1]))
    config = wire.TaskConfig(("x",), 3, sampler="shuffle", max_deliveries=3)
    for epoch in range(6):
        task, step = (BYSTANDER, "t", epoch), bench.machine.ledger.next_step
        bench.tell(BYSTANDER, wire.Join(next(ids), "old", task, config, wire.ConsumerParams()))
        for ack in (), (step,):
            bench.tell(BYSTANDER, wire.Next(next(ids), task, "old", ack, 0.0))
        bench.tell(BYSTANDER, wire.Leave(next(ids), task, "old", (), True))
    bench.received.clear()


def mutated(rng, state):
    if rng.random() < 0.1:
        return mutation.of_bytes(rng, state)
    tree = decode(Any, state)
    places = list(_places(tree))
    for holder, key in rng.sample(places, min(len(places), rng.choice([1, 1, 2]))):
        if key == "state" and isinstance(holder[key], bytes):  # a sampler's
            holder[key] = mutated(rng, holder[key])
        else:
            holder[key] = mutation.of_value(rng, holder[key], WORDS)
    return encode(tree)


def _places(tree):
    """Every named part, so that a deep one is as likely to change as any."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield tree, key
            yield from _places(value)
    elif isinstance(tree, list):
        for value in tree:
            yield from _places(value)


def _restore(rng, talker, state):
    try:
        sizes = decode(Snapshot, state).extents
        request = wire.Restore(1, state, sizes, [f"copy-{n}" for n in range(len(sizes))])
        request = wire.decode_as(wire.Restore, encode(request))
    except (ValueError, TypeError):
        request = wire.Restore(1, state, [])
    bench = Bench(rng, capacity=1 << 20)
    bench.talker = talker  # who knows the rows, and the plans of the tasks
    bench.tell(BYSTANDER, request)
    [reply] = [each for each in bench.received if not isinstance(each, wire.Restored)]
    if isinstance(reply, wire.Done) and _can_name_all(bench):
        if rng.random() < 0.5:
            _consume(bench)
        bench.talk(30, wildness=0)
        bench.tell(BYSTANDER, wire.GetStatus(2))
        bench.tell(BYSTANDER, wire.BeginCheckpoint(3))
        bench.tell(BYSTANDER, wire.Cancel(3))
        bench.check_that_all_can_be_freed()
    return reply


def _consume(bench):
    """Every task takes and acks some steps, on up to two ranks."""
    ledger, ids = bench.machine.ledger, itertools.count(2**40)
    for partition in list(ledger.partitions.values()):
        for name, archive in partition.archives.items():
            for number, epoch in list(archive.epochs.items()):
                key, params = (partition.name, name, number), wire.ConsumerParams()
                bench.tell("b", wire.Join(next(ids), "reopening", key, epoch.config, params))
    for task in [
        task for partition in ledger.partitions.values() for task in partition.tasks.values()
    ]:
        rank_ids = {"one": (0, 0), "two": (1, 0) if task.config.shares > 1 else (0, 1)}
        for stream, rank_id in rank_ids.items():
            bench.tell(
                "b",
                wire.Join(next(ids), stream, task.key, task.config, wire.ConsumerParams(rank_id)),
            )
        for stream in [*rank_ids] * 3:
            bench.tell("b", wire.Next(next(ids), task.key, stream, tuple(task.steps), 0.0))


def _can_name_all(bench):
    return all(len(name) <= LIMITS.max_name_length for name in bench.machine.ledger.partitions)
