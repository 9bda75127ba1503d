"""Training jobs of every kind, described as data, that can run unbroken or stop and resume."""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import tqasync
from tests.resume.runs import real_rows
from tqasync import Blend, DataConfig, ExecutionOptions, Rank, StreamingDataLoader, StreamingDataset

STEP = 4
ROLLOUT_STEPS = 6
FEEDS = ("list", "generator", "jsonl", "blend")
SAMPLERS = {
    "fifo": {},
    "shuffle": {"sampler": "shuffle", "sampler_options": {"seed": 3}},
    "window": {"sampler": "shuffle", "sampler_options": {"seed": 3, "window": 10}},
    "priority": {"sampler": "priority", "sampler_options": {"max_times_sampled": 2}},
    "group": {"sampler": "group"},
}


@dataclass(frozen=True)
class Job:
    """All that decides a job's steps."""

    reader: str  # "stream", "loader" or "shard"
    source: str  # "put", "rollouts", or one of `FEEDS`
    rows: int
    shuffle: bool
    sampler: str
    staleness: int | None
    frees_rows: bool
    epochs: int


@dataclass(frozen=True)
class Resources:
    """What a job runs on, which must not change its steps."""

    ranks: int | None = 1  # None for one consumer without a rank
    loader_workers: int = 0
    feed_workers: int = 1
    prefetch: int = 0


class Run:
    """One run of a job on a queue. Each method is a call that the job's program would make."""

    def __init__(self, tq, job, resources, folder, rollouts=0):
        self.tq, self.job, self.resources, self.folder = tq, job, resources, folder
        self.rollouts = rollouts  # how many have been made, which the job saves with its model
        self.version = 0
        self.ranks = range(resources.ranks or 1)
        self.shares = [[] for _ in self.ranks]
        self.stack, self._producers = ExitStack(), ExitStack()
        self.stack.enter_context(self._producers)
        self.feed = self._feed() if job.source in FEEDS and job.reader != "shard" else None
        self._manager = self._open_manager() if job.reader == "shard" else None
        self.readers = [self._reader(rank) for rank in self.ranks]
        self._loops = [self._loop(reader) for reader in self.readers]
        self._entered = set()

    def produce(self):
        """Put the rows, open the feed, or make the rollouts that the next step needs."""
        job, tq = self.job, self.tq
        if self.feed:
            self._producers.enter_context(self.feed)
        elif job.source == "rollouts":
            self.roll_out()
        elif job.source == "put":
            tq.declare("p", tasks=["t"] if job.frees_rows else None)
            rows = list(range(job.rows))
            tags = [{"priority": 1.0 + row} for row in rows]
            tq.put("p", {"x": rows}, tags=tags, groups=rows, group_size=1)
            tq.seal("p")

    def roll_out(self):
        """Make as many groups as are admitted, or keep rows two steps ahead. Some are late."""
        tq, job = self.tq, self.job
        slots = STEP if job.sampler == "group" else None
        tq.declare("p", tasks=["t"], max_staleness=job.staleness, groups_per_version=slots)
        current = tq.wait_version("p", 0)
        with suppress(tqasync.Timeout):
            while slots or self.rollouts < (current + 1) * 2 * STEP:
                key = self.rollouts
                version = max(current - job.staleness, 0) if key % 3 == 0 else current
                with tq.group("p", key, timeout=0) as group:
                    rows = {"x": [key] * (1 + key % 2 if slots else 1)}
                    group.put(rows, tags=[{"priority": 1.0}] * len(rows["x"]), version=version)
                self.rollouts += 1

    def set_version(self):
        if self.job.source == "rollouts":
            self.tq.set_version("p", self.version)

    def enter(self, rank):
        """Enter a rank's stream or loader. Lightning also makes an iterator that it never uses."""
        if rank not in self._entered:
            self._entered.add(rank)
            iter(self.stack.enter_context(self.readers[rank]))

    def preview(self, rank):
        """Look at one batch, as a program does to learn its shapes."""
        next(iter(self.readers[rank]), None)

    def advance(self, rank):
        """Give a rank its next share. False at the end."""
        if self.job.source == "rollouts":
            if self.version == ROLLOUT_STEPS:
                return False
            self.roll_out()
        share = next(self._loops[rank], None)
        self.shares[rank] += [share] if share else []
        return share is not None

    def step(self):
        """Bring every rank to the end of the next step that some have yet to train on."""
        done = min(map(len, self.shares))
        behind = [rank for rank in self.ranks if len(self.shares[rank]) == done]
        outcomes = {self.advance(rank) for rank in behind}
        assert len(outcomes) == 1, "only some ranks have ended"
        self.version += outcomes == {True}
        return outcomes.pop()

    def finish(self):
        """Train to the end, and return each step's epoch, number, rows and their versions."""
        self.version += min(map(len, self.shares))
        self.set_version()
        while self.step():
            self.set_version()
        steps = []
        for shares in zip(*self.shares, strict=True):
            (name,) = {name for name, _ in shares}
            steps.append((name, [row for _, rows in shares for row in rows]))
        return steps

    def _loop(self, reader):
        for epoch in range(self.job.epochs):
            if self.job.reader != "stream":
                reader.set_epoch(epoch)
            for batch, meta in reader:
                versions = [
                    v for v, pad in zip(meta.versions, meta.padding, strict=True) if not pad
                ]
                yield (epoch, meta.step), list(zip(real_rows((batch, meta)), versions, strict=True))

    def _reader(self, rank):
        job, resources = self.job, self.resources
        options = {"batch_size": STEP // len(self.ranks), "prefetch": resources.prefetch}
        options |= {"timeout": 60, **SAMPLERS[job.sampler]}
        if self._manager:
            dataset = self._manager.get_dataset_shard("d", rank, **options)
        else:
            options |= {"task": "t", "fields": ["x"]}
            options["rank"] = resources.ranks and Rank(rank, resources.ranks)
            if job.reader == "stream":
                return self.tq.stream("p", **options)
            dataset = StreamingDataset(self.tq.address, "p", **options)
        return StreamingDataLoader(dataset, num_workers=resources.loader_workers)

    def _source(self):
        rows = [{"x": x} for x in range(self.job.rows)]
        if self.job.source == "jsonl":
            path = self.folder / f"{len(rows)}.jsonl"
            if not path.exists():
                path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            return str(path)
        if self.job.source == "blend":
            return Blend([rows, [{"x": 100 + x} for x in range(5)]], [2, 1], size=len(rows))
        return iter(rows) if self.job.source == "generator" else rows

    def _execution(self):
        workers = tqasync.Collocated(self.resources.feed_workers)
        return {"batch_size": 3, "shuffle": self.job.shuffle, "workers": workers}

    def _feed(self):
        tasks = ["t"] if self.job.frees_rows else None
        return self.tq.feed("p", self._source(), tasks=tasks, key="k", **self._execution())

    def _open_manager(self):
        config = DataConfig("all", ExecutionOptions(**self._execution()))
        manager = tqasync.sync.DatasetManager(
            self.tq, {"d": self._source()}, config, len(self.ranks)
        )
        return self._producers.enter_context(manager)
