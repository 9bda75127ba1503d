"""Columns of long strings, which are decoded in shared memory or during a download."""

import gc
import random

import pytest
import torch

import tqasync
from tqasync._client.fetch import strings
from tqasync._codec.objects import utf8_of
from tqasync.backends.memory._copier import Copier

TEXTS = [f"{n:04d}" * 5000 + "é\udc80" * (n % 3) for n in range(300)]


@pytest.fixture
def decoded(monkeypatch):
    """The outcome of each attempt to decode a column early."""
    outcomes, strings_of = [], strings.strings_of
    monkeypatch.setattr(
        strings, "strings_of", lambda values: outcomes.append(strings_of(values)) or outcomes[-1]
    )
    return outcomes


@pytest.mark.parametrize("shared_memory", [True, False])
async def test_strings_are_decoded_early_and_other_objects_with_the_rest(decoded, shared_memory):
    columns = {"text": ["", *TEXTS, "", "", "end", ""], "other": [*TEXTS, *"abcd", {"k": 1}]}
    numbers = torch.rand(len(columns["text"]), 4096)
    async with tqasync.open(capacity="64MB", shared_memory=shared_memory) as tq:
        batch = await tq.get(await tq.put("p", columns | {"numbers": numbers}))
    assert torch.equal(batch["numbers"], numbers)
    assert {name: batch.get(name).tolist() for name in columns} == columns
    assert decoded == [columns["text"]]


async def test_a_download_names_the_lost_rows_of_strings_and_of_other_columns_alike():
    async with tqasync.open(capacity="64MB", shared_memory=False) as tq:
        storage, numbers = tq._client.reader._storage, torch.rand(len(TEXTS), 4096)
        meta = await tq.put("p", {"text": TEXTS, "numbers": numbers})
        kept = set(await storage._storage.list())
        await tq.update(meta[:1], {"text": ["new" * 100_000]})
        await tq.update(meta[1:2], {"numbers": numbers[:1]})
        await storage.delete(list(set(await storage._storage.list()) - kept))
        with pytest.raises(tqasync.DataLost) as lost:
            await tq.get(meta)
        assert list(lost.value.ids) == list(meta.ids[:2])


async def test_strings_whose_blob_is_freed_while_they_are_decoded_are_not_given(monkeypatch):
    async with tqasync.open(capacity="64MB") as tq:
        meta, threads = await tq.put("p", {"text": TEXTS}), tq._client.threads
        storage, run = tq._client.reader._storage, threads.run

        async def overtaken(work, mapped):
            monkeypatch.undo()
            await storage.delete([mapped[0][0].spans[0][0]])
            await run(work, mapped)

        monkeypatch.setattr(threads, "run", overtaken)
        with pytest.raises(tqasync.DataLost):
            await tq.get(meta)


def test_a_view_keeps_its_string_alive():
    views = utf8_of(str(n) * 300_000 for n in range(5))
    gc.collect()
    others = ["x" * 300_000 for _ in range(5)]
    assert views == [b"%d" % n * len(others[n]) for n in range(5)]


async def test_buffers_are_joined_across_the_bounds_of_jobs(monkeypatch):
    monkeypatch.setattr("tqasync.backends.memory._copier._JOB_BYTES", 1 << 18)
    sizes = [0, 1 << 18, 0, 0, 5, 1 << 20, (1 << 18) - 5, 0, 7, 9, 0]
    buffers = [memoryview(random.Random(size).randbytes(size)) for size in sizes]
    target, copier = bytearray(sum(sizes)), Copier()
    await copier.join(memoryview(target), buffers)
    copier.close()
    assert target == b"".join(buffers)
