"""Mistakes that a type checker must catch. `nox -- types` checks this file, and nothing runs it.

`mypy --strict` reports an `ignore` that silences nothing, so a mistake that passes fails the check.
"""

import tqasync
from tqasync import sync


def misspelt_names() -> None:
    _ = tqasync.Nmae  # type: ignore[attr-defined]
    _ = sync.Nmae  # type: ignore[attr-defined]


def misspelt_settings(address: str) -> None:
    tqasync.open(capcity="1GB")  # type: ignore[call-arg]
    tqasync.connect(address, alow_pickle=True)  # type: ignore[call-arg]
    sync.open(capcity="1GB")  # type: ignore[call-arg]
    tqasync.rendezvous(capcity="1GB")  # type: ignore[call-arg]
    sync.rendezvous(capcity="1GB")  # type: ignore[call-arg]
    sync.connect(address, alow_pickle=True)  # type: ignore[call-arg]


def misspelt_stream_arguments(tq: tqasync.Queue, blocking: sync.Queue, url: str) -> None:
    tq.stream("p", task="t", fields=[], batch_size=1, prefech=1)  # type: ignore[call-arg]
    blocking.stream("p", task="t", fields=[], batch_size=1, prefech=1)  # type: ignore[call-arg]
    tqasync.stream(url, "p", task="t", fields=[], batch_size=1, prefech=1)  # type: ignore[call-overload]
    tqasync.stream("p", task="t", fields=[], batch_size=1, prefech=1)  # type: ignore[call-overload]
    tqasync.stream("p", task="t", fields=[], batch_size=1, adress=url)  # type: ignore[call-overload]
    dataset = tqasync.StreamingDataset(url, "p", task="t", fields=[], batch_size=1, prefech=1)  # type: ignore[call-arg]
    tqasync.StreamingDataLoader(dataset, num_wokers=1)  # type: ignore[call-arg]


async def misspelt_feed_arguments(tq: tqasync.Queue, blocking: sync.Queue) -> None:
    tq.feed("p", [], shufle=True)  # type: ignore[call-arg]
    blocking.feed("p", [], shufle=True)  # type: ignore[call-arg]
    manager, twin = tqasync.DatasetManager(tq, {}), sync.DatasetManager(blocking, {})
    await manager.get_dataset_shard("train", 0, prefech=1)  # type: ignore[call-arg]
    twin.get_dataset_shard("train", 0, prefech=1)  # type: ignore[call-arg]


async def misspelt_put_arguments(tq: tqasync.Queue, blocking: sync.Queue) -> None:
    await tq.put("p", {}, kyes=[])  # type: ignore[call-arg]
    blocking.put("p", {}, kyes=[])  # type: ignore[call-arg]


def missing_arguments(address: str) -> None:
    tqasync.stream(address, "p", task="t", fields=["x"])  # type: ignore[call-overload]
    tqasync.StreamingDataset(address, "p", fields=["x"], batch_size=1)  # type: ignore[call-arg]


def wrong_types(address: str, manager: sync.DatasetManager, meta: tqasync.BatchMeta) -> None:
    tqasync.open(port="80")  # type: ignore[arg-type]
    sync.connect(address, warn_after="1")  # type: ignore[arg-type]
    tqasync.ExecutionOptions(dtypes=["x"])  # type: ignore[arg-type]
    manager.get_dataset_shard("train", 0, tail="kept")  # type: ignore[arg-type]
    _ = meta.step + "1"  # type: ignore[operator]


def a_controllers_setting_for_a_client(address: str) -> None:
    tqasync.connect(address, capacity="1GB")  # type: ignore[call-arg]


def assignments_to_properties(tq: sync.Queue, feed: sync.Feed, group: sync.Group) -> None:
    tq.address = ""  # type: ignore[misc]
    feed.rows = 0  # type: ignore[misc]
    group.version = 0  # type: ignore[misc]
