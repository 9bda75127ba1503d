"""Groups, versions and token budgets work through the blocking queue and the loader."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tqasync
from tqasync import Rank


@pytest.fixture
def tq():
    with tqasync.sync.open(capacity="64MB") as queue:
        yield queue


def test_the_sync_twin_paces_groups_by_version(tq):
    tq.declare("train", tasks=["update"], max_staleness=0, groups_per_version=1)

    def produce():
        for key in range(3):
            with tq.group("train", key) as group:
                group.put({"x": [group.version] * 2})
        tq.wait_version("train", 3)
        tq.seal("train")

    seen = []
    with ThreadPoolExecutor() as threads:
        producing = threads.submit(produce)
        for batch, meta in tq.stream(
            "train", task="update", fields=["x"], batch_size=1, sampler="group"
        ):
            seen.append((batch["x"].tolist(), meta.groups, meta.versions))
            tq.set_version("train", meta.step + 1)
        producing.result()
    assert seen == [([step] * 2, (step,) * 2, (step,) * 2) for step in range(3)]


def test_the_sync_twin_drops_groups_of_both_kinds(tq):
    def fail():
        with tq.group("train", "entered") as group:
            group.put({"x": [0]})
            raise KeyError

    tq.declare("train", tasks=["update"])
    with pytest.raises(KeyError):
        fail()
    tq.put("train", {"x": [1]}, groups=["sized"], group_size=2)
    tq.drop_group("train", "sized")
    partition = tq.status().partitions["train"]
    assert (partition.rows, partition.tasks["update"].dropped) == (0, {"incomplete": 2})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_cuts_groups_by_tokens_and_takes_back_stale_steps(tq, workers):
    tq.declare("train", max_staleness=0)
    for key, (version, lengths) in enumerate([(0, [5, 4, 3]), (0, [1, 1]), (1, [2, 6, 8])]):
        tq.put(
            "train", {"x": [torch.full((length,), key) for length in lengths]},
            tags=[{"tokens": length} for length in lengths],
            groups=[key] * len(lengths), group_size=len(lengths), version=version,
        )  # fmt: skip
    tq.seal("train")
    dataset = tqasync.StreamingDataset(
        tq.address, "train", task="update", fields=["x"], batch_size=1, rank=Rank(0, 1),
        sampler="group", balance="x", max_tokens=8, totals=["tokens"],
    )  # fmt: skip
    seen = []
    with tqasync.StreamingDataLoader(dataset, num_workers=workers) as loader:
        for batch, meta in loader:
            seen.append((meta.step, batch["x"].values().tolist(), meta.totals["tokens"]))
            tq.set_version("train", 1)
    assert seen == [(0, [0] * 5, 12), (0, [0] * 7, 12), (1, [2] * 8, 16), (1, [2] * 8, 16)]
    assert tq.status().partitions["train"].tasks["update"].dropped == {"stale": 2}
