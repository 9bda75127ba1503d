"""Any job, saved anywhere and resumed by calls in any order, goes on as the unbroken one.

To try more cases than the suite does: `python -m tests.resume.test_any_order FIRST_SEED COUNT`.
"""

import random
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import tqasync
from tests.resume.jobs import FEEDS, ROLLOUT_STEPS, SAMPLERS, STEP, Job, Resources, Run

REWINDING = ("fifo", "shuffle", "window")


@dataclass(frozen=True)
class Case:
    """A job, how it is saved and stopped, and how it is resumed."""

    job: Job
    before: Resources
    after: Resources
    queue: str  # in which it resumes: the "same", a "new" one, or a "restored" checkpoint
    saves_feed: bool  # and not its readers
    saved_at: int  # after so many steps, or at the end
    version_first: bool  # whether `set_version` comes before the checkpoint
    overrun: int  # steps after the save
    crashes: bool
    calls: tuple[tuple[str, int], ...]  # each with its rank

    @property
    def refusals(self):
        """The reasons for which docs/resume.md lets this load be refused."""
        job, reasons = self.job, []
        moves = self.queue == "new" or (self.queue == "same" and self.overrun)
        if moves and not (self.after.ranks or self.saves_feed):
            reasons.append("only ranks in lockstep can be moved")
        if moves and job.sampler not in REWINDING:
            reasons.append("cannot repeat its steps")
        previews = any(call == "preview" for call, _ in self.calls)
        rewinds = (self.queue == "same" and self.overrun) or previews
        if rewinds and job.frees_rows and job.source in ("put", "generator"):
            reasons.append("freed or cleared")
        return reasons


def draw_job(rng, reader):
    sources = (
        ["list", "jsonl", "blend"] if reader == "shard" else [*FEEDS, *["put", "rollouts"] * 3]
    )
    source = rng.choice(sources)
    samplers = REWINDING if source in FEEDS else list(SAMPLERS)
    sampler = rng.choice(samplers)
    if source == "rollouts":
        sampler = rng.choice(["group", "group", "fifo", "shuffle", "priority"])
    frees_rows = source == "rollouts" or rng.random() < 0.6
    has_epochs = reader == "shard" or (reader == "loader" and not frees_rows)
    return Job(
        reader=reader,
        source=source,
        rows=rng.choice([12, 18, 23]),
        shuffle=source in FEEDS and source != "generator" and rng.random() < 0.5,
        sampler=sampler,
        staleness=rng.randrange(3) if source == "rollouts" else None,
        frees_rows=frees_rows,
        epochs=rng.choice([1, 2]) if has_epochs else 1,
    )


def draw_resources(rng, job, is_ranked):
    # These draw from the rollouts that have come, so a step depends on how early it is formed.
    is_timed = job.source == "rollouts" and job.sampler in ("shuffle", "priority")
    return Resources(
        ranks=rng.choice([1, 2, 4]) if is_ranked else None,
        loader_workers=int(job.reader != "stream" and not is_timed and rng.random() < 0.08),
        feed_workers=rng.choice([1, 3]),
        prefetch=0 if is_timed else rng.choice([0, 2, 5]),
    )


def draw_calls(rng, job, ranks):
    """The resuming calls in any order, but that a rank has rows and its state before it trains."""
    calls = [("produce", 0), ("set_version", 0)]
    for rank in range(ranks or 1):
        ahead = rng.choice([0, 1] if job.source == "rollouts" else [0, 1, 1, 2, 20])
        calls += [("enter", rank), ("load", rank), *[("advance", rank)] * ahead]
        if ranks and job.source != "rollouts" and job.sampler in REWINDING and rng.random() < 0.1:
            calls.append(("preview", rank))

    def is_due(call, rank):
        needs = {
            "advance": [("produce", 0), ("set_version", 0), ("enter", rank), ("load", rank)],
            "preview": [("produce", 0)],
            "load": [("preview", rank)],
        }
        return not any(needed in calls for needed in needs.get(call, ()))

    ordered = []
    while calls:
        ordered.append(rng.choice([call for call in calls if is_due(*call)]))
        calls.remove(ordered[-1])
    return tuple(ordered)


def draw_case(seed):
    rng = random.Random(seed)
    job = draw_job(rng, ("stream", "loader", "shard", "stream", "loader")[seed % 5])
    # Outside lockstep, a shuffle depends on how far the feed is ahead.
    needs_ranks = job.reader == "shard" or (job.source in FEEDS and job.sampler == "shuffle")
    is_ranked = needs_ranks or rng.random() < 0.75
    before, after = (draw_resources(rng, job, is_ranked) for _ in range(2))
    calls = draw_calls(rng, job, after.ranks)
    can_save_feed = job.source in FEEDS and job.reader == "stream"
    saves_feed = can_save_feed and all(call != "preview" for call, _ in calls)
    last = ROLLOUT_STEPS - 1 if job.source == "rollouts" else job.epochs * job.rows // STEP + 2
    return Case(
        job=job,
        before=before,
        after=after,
        queue="restored" if job.source == "rollouts" else rng.choice(["same", "new", "restored"]),
        saves_feed=saves_feed and rng.random() < 0.4,
        saved_at=rng.randint(0, last),
        version_first=rng.random() < 0.5,
        overrun=rng.choice([0, 0, 1, 3]),
        crashes=rng.random() < 0.5,
        calls=calls,
    )


def run_unbroken(job, folder):
    with tqasync.sync.open() as tq, (run := Run(tq, job, Resources(), folder)).stack:
        run.enter(0)
        run.produce()
        return run.finish()


def run_and_stop(tq, case, folder):
    """Return the saved state, how many steps it counts, and how many rollouts had been made."""
    run = Run(tq, case.job, case.before, folder)
    with suppress(InterruptedError), run.stack:
        run.produce()
        for rank in run.ranks:
            run.enter(rank)
        for _ in range(case.saved_at):
            run.set_version()
            run.step()
        if case.version_first:
            run.set_version()
        states = [each.state_dict() for each in ([run.feed] if case.saves_feed else run.readers)]
        assert all(state == states[0] for state in states)
        saved = states[0], run.version, run.rollouts
        if case.queue == "restored":
            tq.checkpoint(folder / "queue")
        for _ in range(case.overrun):
            run.set_version()
            run.step()
        if case.crashes:
            raise InterruptedError
    return saved


def resume(tq, case, folder, state, version, rollouts):
    run = Run(tq, case.job, case.after, folder, rollouts)
    run.version = version
    with run.stack:
        for call, rank in case.calls:
            if call == "load":
                (run.feed if case.saves_feed else run.readers[rank]).load_state_dict(state)
            elif call in ("enter", "preview", "advance"):
                getattr(run, call)(rank)
            elif call == "set_version":
                run.set_version()
            elif case.job.source != "put" or case.queue == "new":
                run.produce()
        return run.finish()


def check(case, folder):
    """Compare the resumed steps with the unbroken ones. Returns "resumed", or why it was not."""
    unbroken = run_unbroken(case.job, folder)
    assert len(unbroken) >= 3
    with ExitStack() as queues:
        tq = queues.enter_context(tqasync.sync.open())
        state, steps, rollouts = run_and_stop(tq, case, folder)
        if case.queue != "same":
            queues.close()
            restore = folder / "queue" if case.queue == "restored" else None
            tq = queues.enter_context(tqasync.sync.open(restore=restore))
        try:
            assert resume(tq, case, folder, state, steps, rollouts) == unbroken[steps:]
        except tqasync.ConfigError as error:
            if not (reasons := [reason for reason in case.refusals if reason in str(error)]):
                raise
            return reasons[0]
    return "resumed"


SEEDS = range(80)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_resumed_steps_are_the_unbroken_ones_or_the_load_says_why_not(seed, tmp_path, caplog):
    check(draw_case(seed), tmp_path)
    assert not caplog.messages


def test_most_of_the_cases_must_resume():
    """`check` fails on any refusal that a case does not list."""
    for reader in ("stream", "loader", "shard"):
        cases = [case for case in map(draw_case, SEEDS) if case.job.reader == reader]
        assert sum(not case.refusals for case in cases) >= 0.7 * len(cases)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    outcomes = Counter()
    for seed in range(first, first + count):
        with TemporaryDirectory() as folder:
            try:
                outcomes[check(draw_case(seed), Path(folder))] += 1
            except Exception:  # noqa: BLE001 - the other cases are still to be tried
                outcomes["FAILED"] += 1
                print(f"seed {seed}: {draw_case(seed)}\n{traceback.format_exc(limit=-1)}")
    print(dict(outcomes))
    sys.exit("FAILED" in outcomes)
