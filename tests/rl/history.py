"""What the clients of a random RL job have done, and what must hold of its steps and its end."""

from collections import Counter
from dataclasses import dataclass, field

from tests.rl.messages import mini_steps
from tests.rl.setups import Setup


@dataclass(eq=False)
class Group:
    """One admitted attempt at a prompt."""

    prompt: int
    id: int
    version: int
    rows: list[int] = field(default_factory=list)
    complete: bool = False


@dataclass
class Step:
    version: int  # at its start
    shares: dict = field(default_factory=dict)
    released: set[int] = field(default_factory=set)
    has_weights: bool = False
    acks: int = 0


@dataclass
class History:
    """A checkpoint copies this, and a restore goes back to the copy."""

    setup: Setup
    version: int = 0
    unpublished: list[int] = field(default_factory=list)
    sealed: bool = False
    finished: dict[int, Group] = field(default_factory=dict)  # each prompt's last complete group
    group_of: dict[int, Group] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)
    rewards: dict[int, int] = field(default_factory=dict)
    cleared: set[int] = field(default_factory=set)
    trained: Counter = field(default_factory=Counter)  # by row
    drops: dict[str, dict] = field(default_factory=lambda: {"prompts": {}, "train": {}})
    """For each partition, the drop of each row that `find(dropped=True)` has given."""

    drop_counts: Counter = field(default_factory=Counter)  # when it was last called

    def is_uniform(self, group):
        return len({self.rewards[row] for row in group.rows}) == 1

    def check_share(self, step, lease, values):
        """Check one rank's share as it begins. `values` are those of its rows."""
        setup, rows = self.setup, list(lease.ids.values())
        groups = {self.group_of[row] for row in rows}
        assert len(groups) <= setup.batch_size
        assert sorted(rows) == sorted(row for group in groups for row in group.rows)
        for group in groups:
            assert group.complete
            assert not self.is_uniform(group)
            assert step.version - group.version <= setup.max_staleness
        labels = lease.offer.row_metadata
        for position, row in lease.ids.items():
            index, group = position - lease.offer.start, self.group_of[row]
            assert (labels.groups[index], labels.group_ids[index]) == (group.prompt, group.id)
            assert values[index]["image"] == group.id
            assert values[index]["ids"] == self.lengths[row]
        for _, batches in mini_steps(lease):
            for batch in batches:
                assert batch
                aligned = [self.lengths[row] + -self.lengths[row] % setup.align for row in batch]
                assert sum(aligned) <= setup.max_tokens

    def finish_step(self, step):
        """Check that all ranks have had the same beats, and count the rows as trained."""
        shares = list(step.shares.values())
        plans = [mini_steps(lease) for lease in shares]
        assert len({lease.number for lease in shares}) == 1
        assert len({tuple(len(batches) for _, batches in plan) for plan in plans}) == 1
        rows = [row for lease in shares for row in lease.ids.values()]
        groups = {self.group_of[row] for row in rows}
        per_pass = min(self.setup.mini_batches, len(groups))
        assert len(plans[0]) == per_pass * self.setup.passes
        for first in range(0, len(plans[0]), per_pass):
            one_pass = range(first, first + per_pass)
            yielded = [row for index in one_pass for row in self._check_mini_step(shares, index)]
            assert sorted(yielded) == sorted(rows)
        self.trained.update(row for row in rows if row not in step.released)
        return groups

    def _check_mini_step(self, shares, index):
        """Check a mini-step's groups and totals, and return its rows without the padding."""
        rows, totals = [], set()
        for lease in shares:
            offer = lease.offer
            if offer.mini_steps is None:
                rows += lease.ids.values()
            else:
                indexes = [at for batch in offer.mini_steps[index].micro_batches for at in batch]
                positions = [offer.start + at for at in indexes]
                rows += [lease.ids[position] for position in positions if position in lease.ids]
            totals.add(mini_steps(lease)[index][0]["tokens"])
        assert totals == {sum(self.lengths[row] for row in rows)}
        assert set(rows) == {each for row in rows for each in self.group_of[row].rows}
        return rows

    def outcome(self, prompt):
        """Check what became of a prompt, and return "trained", its reason, or "unlisted"."""
        dropped_prompts, dropped_rows = self.drops["prompts"], self.drops["train"]
        setup, group = self.setup, self.finished.get(prompt)
        if trained := {row for row in self.trained if self.group_of[row].prompt == prompt}:
            assert {self.trained[row] for row in trained} == {1}
            assert trained == set(group.rows)
            assert prompt not in dropped_prompts
            assert trained.isdisjoint(dropped_rows)
            return "trained"
        if drop := dropped_prompts.get(prompt):
            assert (drop.task, drop.reason) == ("roll", "failed")
            assert drop.error
            return "failed"
        drops = [dropped_rows[row] for row in group.rows if row in dropped_rows] if group else []
        is_true = {
            "uniform": lambda: self.is_uniform(group),
            "incomplete": lambda: not self.cleared.isdisjoint(group.rows),
            "tail": lambda: setup.tail == "drop",
            "stale": lambda: (
                setup.on_stale != "retry" and self.version - group.version > setup.max_staleness
            ),
        }
        assert all(is_true[drop.reason]() for drop in drops), drops
        if group and self.cleared.issuperset(group.rows):
            return "cleared"
        return drops[0].reason if drops else "unlisted"
