"""A few seeded cases of every target. `nox -s fuzz` runs them for minutes."""

import random
from typing import get_args

import fsspec
import pytest

import tqasync
from tests.fuzz import answers, blob, files, machine, sockets, states
from tqasync import _wire as wire
from tqasync._formats.checkpoint_file import CheckpointReader, CheckpointWriter

CASES = {machine: 25, sockets: 3, answers: 2, blob: 500, states: 4, files: 4}


@pytest.mark.parametrize("target", CASES, ids=lambda target: target.__name__.rpartition(".")[2])
def test_mutated_input_gives_only_errors_of_our_own(target):
    for seed in range(CASES[target]):
        target.run(random.Random(seed))


async def test_a_restored_row_that_lacks_a_totalled_tag_stops_no_controller(tmp_path):
    how = {"task": "t", "fields": ["x"], "batch_size": 1, "totals": ["tokens"], "prefetch": 0}
    async with tqasync.open() as tq:
        await tq.put("p", {"x": [0, 1]}, tags=[{"tokens": 3}, {"tokens": 4}])
        async with tq.stream("p", **how, max_steps=1) as stream:
            await anext(stream)
        await tq.checkpoint(tmp_path)

    local = fsspec.filesystem("file")
    reader = CheckpointReader(local, str(tmp_path))
    index, state = reader.begin()
    payloads = [reader.next() for _ in index.frames]
    reader.close()
    writer = CheckpointWriter(local, str(tmp_path))
    writer.begin(index, state.replace(b"tokens\x04", b"others\x04"))  # the second row's tag
    for payload in payloads:
        writer.add(payload)
    writer.finish()

    async with tqasync.open() as tq:
        await tq.restore(tmp_path)
        with pytest.raises(tqasync.SchemaError, match="tag 'tokens', but row id 1 has None"):
            await anext(tq.stream("p", **how))
        assert (await tq.put("p", {"x": [2]})).ids == (2,)


def test_the_fuzzer_sends_every_kind_of_message():
    bench = machine.Bench(random.Random(0))
    say, sent = bench.talker.say, []
    bench.talker.say = lambda: sent.append(say()) or sent[-1]
    bench.talk(2000, wildness=0)
    assert set(map(type, sent)) == set(get_args(wire.ToController))
