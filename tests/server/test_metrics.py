"""`/metrics`, `/healthz` and `/status`, as Prometheus and a probe would ask for them."""

from collections import Counter

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tqasync
from tests.status.staged import AWKWARD
from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._net.address import Address
from tqasync._server import metrics


async def fetch(tq, path, *, token=True):
    address = Address.parse(tq.address)
    async with (
        aiohttp.ClientSession(headers=address.headers if token else {}) as session,
        session.get(address.url(path)) as response,
    ):
        return response.status, await response.text()


async def scrape(tq):
    """Each sample by its name, without the prefix, and by its labels' values."""
    _, text = await fetch(tq, "/metrics")
    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]
    found = {(s.name.removeprefix("tqasync_"), *s.labels.values()): s.value for s in samples}
    assert len(found) == len(samples)
    return found


async def test_the_counters_equal_what_the_clients_counted(tq):
    counted, seen = Counter(), set()
    for rows in (7, 9, 7):
        counted["put"] += len(await tq.put("p", {"x": list(range(rows))}))
    await tq.seal("p")
    for epoch in range(2):
        how = {"fields": ["x"], "batch_size": 4, "ack": "manual", "tail": "drop", "epoch": epoch}
        async for _, meta in tq.stream("p", task="t", **how):
            rows = {(epoch, id) for id in meta.ids}
            counted["again"] += len(rows & seen)
            seen |= rows
            if meta.step == 1:
                await tq.release(meta)
            else:
                await tq.ack(meta)
                counted["done"] += len(meta)
    assert counted == {"put": 23, "done": 40, "again": 8}

    found = await scrape(tq)
    assert found["rows_put_total", "p"] == counted["put"]
    assert found["rows_done_total", "p", "t"] == counted["done"]
    assert found["rows_redelivered_total", "p", "t"] == counted["again"]
    assert found["rows_dropped_total", "p", "tail", "t"] == 2 * counted["put"] - counted["done"]
    assert found["field_rows", "x", "p"] == found["partition_rows", "p"] == 23
    [unit] = [value for (name, *_), value in found.items() if name == "unit_used_bytes"]
    assert unit == found["used_bytes",] == 23 * 8


async def test_an_awkward_name_is_a_label_as_it_stands(tq):
    await tq.declare(AWKWARD, tasks=[AWKWARD])
    await tq.put(AWKWARD, {AWKWARD: [1]})
    found = await scrape(tq)
    assert (
        found["task_pending_rows", AWKWARD, AWKWARD] == found["field_rows", AWKWARD, AWKWARD] == 1
    )


async def test_names_beyond_the_bound_share_one_series(tq, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SERIES", 2)
    for number in range(1, 6):
        await tq.put(f"p{number}", {"x": [0] * number})
        await tq.set_version(f"p{number}", number)
    found = await scrape(tq)
    put = {key[1]: value for key, value in found.items() if key[0] == "rows_put_total"}
    assert (put, found["partition_version", ""]) == ({"p1": 1, "p2": 2, "": 12}, 5)
    await tq.delete("p5")
    await tq.delete("p1")
    await tq.put("p4", {"x": [0]})
    assert (await scrape(tq))["rows_put_total", ""] == 13


async def test_the_passes_over_a_dataset_are_one_series_that_never_falls(tq):
    datasets, taken = {"train": [{"n": n} for n in range(8)]}, 0
    async with tqasync.DatasetManager(tq, datasets, world_size=1) as manager:
        shard = await manager.get_dataset_shard("train", 0, task="t", batch_size=4)
        for _ in range(3):
            async for _, meta in shard:
                found = await scrape(tq)
                done = {key[1:]: it for key, it in found.items() if key[0] == "rows_done_total"}
                assert done == {("train", "t"): taken}
                taken += len(meta)
        scalars = (await tq.status()).scalars()
        assert (scalars["train/put"], scalars["train/t/done"], taken) == (24, 24, 24)
    assert (await tq.status()).past_passes == {}


async def test_a_loaded_state_moves_no_counter(tq):
    await tq.put("p", {"x": list(range(9))})
    await tq.seal("p")
    how = {"fields": ["x"], "batch_size": 2, "tail": "drop", "rank": tqasync.Rank(0, 1)}
    stream = tq.stream("p", task="t", **how)
    states = [stream.state_dict() async for _ in stream]
    async with tq.stream("p", task="t", **how) as stream:
        await stream.load_state_dict(states[1])
        assert sum([len(meta) async for _, meta in stream]) == 4
    found = await scrape(tq)
    assert found["rows_done_total", "p", "t"] == 8 + 4
    assert found["rows_dropped_total", "p", "tail", "t"] == 2


async def test_every_draw_of_a_row_counts(tq, capsys):
    await tq.put("p", {"x": [0, 1]}, tags=[{"priority": 1.0}] * 2)
    how = {"sampler": "priority", "max_steps": 5, "progress": True}
    async for _ in tq.stream("p", task="t", fields=["x"], batch_size=2, **how):
        pass
    assert (await scrape(tq))["rows_done_total", "p", "t"] == 10
    assert capsys.readouterr().err.splitlines()[-1].startswith("t  10 rows")


@pytest.mark.parametrize("broken", ["observe", "read"])
async def test_a_bug_in_the_monitor_does_not_stop_the_queue(tq, monkeypatch, caplog, broken):
    monkeypatch.setattr(PartitionHistory, broken, lambda *_: 1 / 0)
    monkeypatch.setattr(PartitionHistory, "age", lambda *_: 1 / 0)
    await tq.put("p", {"x": [1]})
    with pytest.raises(tqasync.Timeout, match="1 ready"):
        await anext(tq.stream("p", task="t", fields=["x"], batch_size=2, timeout=0.01))
    with pytest.raises(tqasync.Error, match="the queue goes on"):
        await tq.status()
    assert [(await fetch(tq, path))[0] for path in ("/metrics", "/healthz")] == [500, 200]
    assert len(await tq.find("p")) == 1
    assert caplog.text.count("monitoring has failed") == 1


@pytest.mark.parametrize("public", [False, True])
async def test_only_health_and_the_empty_page_need_no_token_unless_metrics_are_public(public):
    async with tqasync.open(capacity="1MB", public_metrics=public) as tq:
        await tq.put("private-name", {"x": [1]})
        paths = ["/healthz", "/", "/page/main.js", "/metrics", "/status", "/page/../status"]
        answers = [await fetch(tq, path, token=False) for path in paths]
    assert [code for code, _ in answers] == [200, 200, 200, 200 if public else 401, 401, 401]
    assert ["private-name" in text for _, text in answers] == [0, 0, 0, public, 0, 0]


async def test_what_has_spilled_is_a_unit_of_its_own(tmp_path):
    async with tqasync.open(capacity="1MB", spill=tmp_path, spill_capacity="8MB") as tq:
        for _ in range(3):
            await tq.put("p", {"x": [b"x" * 600_000]})
        status = await tq.status()
    own, spill = status.units.values()
    assert (own.capacity, spill.capacity) == (1 << 20, 8 << 20)
    assert (own.bytes // 600_000, spill.bytes // 600_000) == (1, 2)
    assert own.bytes + spill.bytes == status.bytes
