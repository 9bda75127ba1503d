"""Two real ranks of a torch.distributed job, whose working folders stand for their hosts."""

import json
import logging
import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import tqasync
from tests.sources.reading import numbered, write_jsonl

PATHS = ("../shared", "../shared/not/yet", "../a.jsonl", ".", "not/yet", "../{rank}-not-yet")


class Builds(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += "building the index" in record.getMessage()


def run_rank(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(root / f"host{rank}")
    store = dist.FileStore(str(root / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 90))
    report = {path: tqasync.is_shared_path(path.format(rank=rank)) for path in PATHS}
    logger = logging.getLogger("tqasync.sources")
    logger.setLevel(logging.INFO)
    for folder in ("../shared", "own"):
        logger.addHandler(builds := Builds())
        dist.barrier()
        last = tqasync.sources.jsonl(root / "a.jsonl", cache_dir=folder)[-1]
        report[f"built in {folder}"] = [builds.count, last]
    dist.destroy_process_group()
    Path("report").write_text(json.dumps(report))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    write_jsonl(root / "a.jsonl", numbered(5000))
    for name in ("host0", "host1", "shared"):
        (root / name).mkdir()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(n, root), daemon=True) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return root


@pytest.fixture
def reports(root):
    return [json.loads((root / f"host{rank}" / "report").read_text()) for rank in range(2)]


def test_every_rank_learns_which_paths_are_shared(reports, root):
    for report in reports:
        assert [report[path] for path in PATHS] == [True] * 3 + [False] * 3
    assert list(root.rglob(".tqasync-probe*")) == []


@pytest.mark.parametrize(("folder", "builds"), [("../shared", [0, 1]), ("own", [1, 1])])
def test_an_index_is_built_once_in_each_folder(reports, folder, builds):
    found = sorted((report[f"built in {folder}"] for report in reports), key=lambda pair: pair[0])
    assert found == [[count, {"n": 4999}] for count in builds]


def test_outside_a_job_every_path_is_shared(tmp_path):
    assert tqasync.is_shared_path(tmp_path) is True
