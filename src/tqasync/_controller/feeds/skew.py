"""Warns when the ranks of one dataset work on different passes at once.

Their shares then come from different orders, so some rows are used twice and others never. Ranks do
not change passes at the same instant, though, and a preview is harmless. So a rank in one pass is
out of step with a peer that is beyond its first step in another only if

1. it has left the peer's pass well before the step that the peer is at, or
2. it is at least as far into its own pass as the peer is into the other, and so a whole pass away.

Where both have set their epochs, a rank that has read the peer's pass is only ahead of the peer.
"""

from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync._controller.feed_interface import pass_task
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.state import Ledger
from tqasync._controller.state.feeds import parse_pass_name
from tqasync._formatting import abbreviate


@dataclass
class SkewDetector:
    """Compares the passes of a series, and warns its ranks once."""

    _ledger: Ledger
    _schedulers: Schedulers
    _warned: set[tuple[str, str]] = field(default_factory=set)  # catalog and series

    def check(self, name: str) -> None:
        """Warn if a rank in another pass is out of step with those in this one."""
        registry, series = self._ledger.feeds, parse_pass_name(name)[0]
        key = registry.passes[name].catalog, series
        if key in self._warned:
            return
        for other in registry.passes_of(series):
            if other != name and registry.passes[other].entered and self._is_skewed(name, other):
                self._warned = {each for each in self._warned if each[0] in registry.catalogs}
                self._warned.add(key)
                self._warn(name, other)
                return

    def _is_skewed(self, name: str, other: str) -> bool:
        own, theirs = self._ledger.feeds.passes[name], self._ledger.feeds.passes[other]
        here, there = self._steps_begun(name), self._steps_begun(other)
        steps = [here.get(rank, 0) for rank in own.entered if rank not in theirs.left]
        if max(steps, default=0) < 2:
            return False
        others = set(theirs.entered)
        if own.epoch != theirs.epoch and own.has_set_epoch and theirs.has_set_epoch:
            others -= {rank for rank in own.left if rank in here}
        if any(here.get(rank, 0) + 1 < max(steps) for rank in own.left & others):
            return True
        return any(there.get(rank, 0) >= max(steps) for rank in others)

    def _steps_begun(self, name: str) -> dict[wire.RankId, int]:
        task = pass_task(self._ledger, name)
        holders = task.rank_holders.get("", {}) if task else {}
        return {rank_id: record.begun for rank_id, record in holders.items()}

    def _warn(self, *names: str) -> None:
        notice = wire.Notice(
            f"the ranks of dataset {self._ledger.feeds.passes[names[0]].dataset!r} work on "
            f"different passes at once: {'; '.join(map(self._describe, names))}. Their shares may "
            "overlap, and leave rows out. Each iteration of a shard is a pass, so iterate equally "
            "often on every rank, or call set_epoch with the same epoch on each, after any look at "
            "the data"
        )
        schedulers = (each for name in names for each in self._schedulers.in_partition(name))
        for session in {member.session for each in schedulers for member in each.members.values()}:
            session.send(notice)

    def _describe(self, name: str) -> str:
        dataset_pass = self._ledger.feeds.passes[name]
        ranks = [
            f"dp_rank {dp_rank}" + (f" replica {replica}" if dataset_pass.replicas > 1 else "")
            for dp_rank, replica in sorted(dataset_pass.entered)
        ]
        number = parse_pass_name(name)[1]
        return f"{abbreviate(ranks, len(ranks))} on pass {number} (epoch {dataset_pass.epoch})"
