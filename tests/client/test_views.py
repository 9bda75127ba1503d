"""`copy=False`: a view lasts as long as it lives, is its holder's alone, and holds up no put."""

import gc
from pathlib import Path

import pytest
import torch

import tqasync
from tests.client.forked import child, say_and_hang
from tests.client.streaming import reader
from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync.backends.memory import _pages as pages
from tqasync.backends.memory import _views as view_mapper
from tqasync.backends.memory._views import prefault_job

WIDTH = 1 << 17  # a row of float32 takes 512 KiB


def rows(count, start=0, width=WIDTH):
    return torch.arange(start, start + count * width, dtype=torch.float32).view(count, width)


def mapped(tensor):
    """The share of a tensor's bytes that lie in a unit's memory."""
    first, inside = tensor.data_ptr(), 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:tqasync" in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            inside += max(0, min(stop, first + tensor.nbytes) - max(start, first))
    return inside / tensor.nbytes


async def view_of(tq, data):
    """These rows as one batch, which is acked and so freed."""
    await tq.declare("p", tasks=["t"])
    await tq.put("p", {"x": data})
    async with reader(tq, len(data), copy=False) as stream:
        return (await anext(stream))[0]["x"]


async def deleted(tq):
    """Wait until the unit has heard of every row that is freed."""
    while await tq._client._storage.list():
        pass


async def churn(tq):
    """Write over every range that the unit takes to be free."""
    await deleted(tq)
    await tq.clear(await tq.put("noise", {"x": torch.full((16, WIDTH), -1.0)}))


@pytest.fixture
def prompt_release(monkeypatch):
    """No thread is still warming a view by the time that a test drops it."""

    def warm_at_once(regions):
        prefault_job(regions)()
        return lambda: None

    monkeypatch.setattr(view_mapper, "prefault_job", warm_at_once)


async def test_batches_are_copies_unless_views_are_asked_for(tq):
    await tq.put("p", {"x": rows(4)})
    copied, _ = await anext(reader(tq, 4))
    viewed, _ = await anext(reader(tq, 4, task="u", copy=False))
    assert (mapped(copied["x"]), mapped(viewed["x"])) == (0, 1)
    assert torch.equal(viewed["x"], rows(4))


async def test_a_view_joins_the_blobs_of_a_large_put(tq):
    view = await view_of(tq, rows(24))  # three blobs
    assert mapped(view) == 1
    assert torch.equal(view, rows(24))


@pytest.mark.parametrize("sampler", ["fifo", "shuffle"])
@pytest.mark.parametrize("batch_size", [1, 5, 14])
async def test_rows_of_any_layout_come_out_as_they_do_in_a_copy(tq, sampler, batch_size):
    data = {
        "x": rows(14, width=100_003),
        "ragged": [torch.arange(n * 9_001, dtype=torch.int32) for n in range(14)],
        "odd": rows(14, width=270_001) % 3 == 0,
        "nested": {"after": rows(14, width=40_001).double()},
        "small": torch.arange(14),
        "text": [str(n) * 300_000 for n in range(14)],
    }
    await tq.put("p", data)
    await tq.seal("p")
    shares = []
    async for batch, meta in reader(tq, batch_size, fields=list(data), sampler=sampler, copy=False):
        copied = await tq.get(meta)
        for key in ("x", "odd", ("nested", "after"), "small"):
            assert torch.equal(batch[key], copied[key])
            assert batch[key].data_ptr() % batch[key].itemsize == 0
        assert torch.equal(batch["ragged"].values(), copied["ragged"].values())
        assert list(batch["text"]) == list(copied["text"])
        shares.append(mapped(batch["x"]))
    assert batch_size > 1 or min(shares) > 0.9


async def test_a_write_to_a_view_is_seen_by_nobody_else(tq):
    meta = await tq.put("p", {"x": rows(4)})
    mine, _ = await anext(reader(tq, 4, copy=False))
    earlier, _ = await anext(reader(tq, 4, task="u", copy=False))
    mine["x"].fill_(7)
    later, _ = await anext(reader(tq, 4, task="v", copy=False))
    for other in (earlier, later, await tq.get(meta)):
        assert torch.equal(other["x"], rows(4))
    assert (mine["x"] == 7).all()


@pytest.mark.parametrize("end", ["ack", "clear", "delete"])
async def test_a_view_outlives_its_rows_and_its_connection(tq, end):
    await tq.declare("p", tasks=["t"] if end == "ack" else [])
    await tq.put("p", {"x": rows(4)})
    async with tqasync.connect(tq.address) as other, reader(other, 4, copy=False) as stream:
        view = (await anext(stream))[0]["x"][1:].numpy()
    if end != "ack":
        await getattr(tq, end)("p")
    assert (await tq.status()).bytes == 0
    await churn(tq)
    assert mapped(torch.from_numpy(view)) == 1
    assert (view == rows(4)[1:].numpy()).all()


async def test_a_view_outlives_an_attached_unit(tq):
    async with run_unit(Address.parse(tq.address), Settings.load(capacity="16MB")):
        await tq._client._storage.refresh_units()
        view = await view_of(tq, rows(4))
    assert mapped(view) == 1
    assert torch.equal(view, rows(4))


async def test_a_view_outlives_its_queue():
    async with tqasync.open(capacity="256MB") as tq:
        view = await view_of(tq, rows(4))
    gc.collect()
    assert mapped(view) == 1
    assert torch.equal(view, rows(4))


@pytest.mark.usefixtures("prompt_release")
async def test_a_forked_child_keeps_a_view_that_its_parent_has_dropped(tq):
    def compare_when_asked(pipe, held):
        pipe.recv()
        say_and_hang(pipe, held[0].numpy().tobytes() == expected)

    held, expected = [await view_of(tq, rows(4))], rows(4).numpy().tobytes()
    with child(compare_when_asked, held) as heir:
        held.clear()
        gc.collect()
        await churn(tq)
        heir.pipe.send(None)
        assert heir.hear()


@pytest.mark.usefixtures("prompt_release")
async def test_kept_views_hold_up_no_put_and_give_way_to_copies_at_the_capacity(caplog):
    async with tqasync.open(capacity="3MB") as tq:
        kept = [await view_of(tq, rows(1, start=n)) for n in range(14)]
        assert [mapped(batch) for batch in kept] == [1] * 5 + [0] * 9
        assert all(torch.equal(batch, rows(1, start=n)) for n, batch in enumerate(kept))
        assert caplog.text.count("views hold as much of the storage unit's memory") == 1

        kept.clear()
        gc.collect()
        assert mapped(await view_of(tq, rows(1))) == 1


@pytest.mark.usefixtures("prompt_release")
async def test_the_views_of_a_killed_process_pin_nothing():
    async with tqasync.open(capacity="1MB") as tq:
        held = [await view_of(tq, rows(1))]
        with child(say_and_hang, None):
            held.clear()
            gc.collect()
            assert mapped(await view_of(tq, rows(1))) == 0
        assert mapped(await view_of(tq, rows(1))) == 1


@pytest.mark.usefixtures("prompt_release")
async def test_the_ranges_of_dropped_views_are_used_again(tq):
    places = set()
    for n in range(4):
        await tq.declare("p", tasks=["t"])
        await tq.put("p", {"x": rows(4, start=n)})
        places |= {name.split("-")[1] for name in await tq._client._storage.list()}
        async with reader(tq, 4, copy=False) as stream:
            assert torch.equal((await anext(stream))[0]["x"], rows(4, start=n))
        del stream
        gc.collect()
        await deleted(tq)
    assert len(places) == 1


async def test_views_leave_a_process_most_of_its_mappings(tq, monkeypatch, caplog):
    monkeypatch.setattr(view_mapper, "_MAX_MAPPED_SPANS", 2)
    kept = [await view_of(tq, rows(1)) for _ in range(3)]
    assert [mapped(batch) for batch in kept] == [1, 1, 0]
    assert "views of over 2 ranges" in caplog.text


async def test_a_system_that_refuses_to_map_gives_copies_and_says_why(tq, monkeypatch, caplog):
    monkeypatch.setattr(pages._libc, "mmap", lambda *arguments: None)
    assert torch.equal(await view_of(tq, rows(2)), rows(2))
    assert "shared memory cannot be mapped" in caplog.text


async def test_other_storage_gives_copies(tmp_path):
    for settings in ({"storage": tmp_path.as_uri()}, {"shared_memory": False}):
        async with tqasync.open(**settings) as tq:
            batch = await view_of(tq, rows(2))
        assert mapped(batch) == 0
        assert torch.equal(batch, rows(2))


def test_the_blocking_queue_a_dataset_and_loader_workers_make_views():
    options = {"fields": ["x"], "batch_size": 2, "copy": False}
    with tqasync.sync.open(capacity="256MB") as tq:
        tq.put("p", {"x": rows(2)})
        tq.seal("p")
        dataset = tqasync.StreamingDataset(tq.address, "p", task="u", **options)
        for source in (tq.stream("p", task="t", **options), dataset):
            [(batch, _)] = source
            assert mapped(batch["x"]) == 1

        dataset = tqasync.StreamingDataset(tq.address, "p", task="v", **options)
        with tqasync.StreamingDataLoader(
            dataset,
            num_workers=1,
            multiprocessing_context="fork",
            transform=lambda batch: (batch["x"], mapped(batch["x"])),
        ) as loader:
            [((passed, share), _)] = loader
    assert share == 1
    assert torch.equal(passed, rows(2))


async def test_a_shard_makes_views(tq):
    config = tqasync.DataConfig(execution_options=tqasync.ExecutionOptions(batch_size=2))
    source = [{"x": row} for row in rows(2)]
    async with tqasync.DatasetManager(tq, {"train": source}, config) as manager:
        shard = await manager.get_dataset_shard("train", 0, copy=False)
        [values] = [batch["x"].values() async for batch, _ in shard]
    assert mapped(values) == 1
    assert torch.equal(values, rows(2).flatten())
