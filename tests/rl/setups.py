"""The arguments and the faults of a random RL job."""

import random
from dataclasses import dataclass, replace

LONGEST = 12
MOST_ROWS = 6  # in a group

PROMPT_BYTES, ROW_BYTES, IMAGE_BYTES, WEIGHTS_BYTES = 16, 400, 2000, 4000
RESERVE = IMAGE_BYTES + MOST_ROWS * (ROW_BYTES + 32)  # with each row's tags

PRODUCER_FAULTS = ("failed rollout", "hung rollout", "dead worker", "dead stage", "restart")
FAULTS = (*PRODUCER_FAULTS, "clear", "lost rank", "release", "restore")


@dataclass(frozen=True)
class Setup:
    seed: int
    faults: tuple[str, ...]
    spare_room: int | None
    """How many groups the capacity holds beyond one step and the weights. None: plenty."""

    # Rollouts
    prompts: int
    workers: int
    max_unacked: int
    max_deliveries: int | None
    deadline: float | None
    lease_timeout: float | None
    resumes: bool

    # Admission
    on_stale: str
    max_staleness: int
    steps_per_version: int
    spare_slots: int

    # Stages
    scorer_batch_size: int
    advantage_batch_size: int | None
    """None: there is no such stage, and the trainer filters groups itself."""

    # The trainer
    ranks: int
    batch_size: int
    mini_batches: int
    passes: int
    align: int
    max_tokens: int
    prefetch: int
    tail: str
    publisher: str
    """`"ranks"` set the version before they ask for a step; `"other"` does when it gets to it."""

    @classmethod
    def at_random(cls, seed, possible_faults=FAULTS, **fixed):
        chance = random.Random(seed)
        batch_size = chance.randint(1, 2)
        setup = cls(
            seed=seed,
            faults=tuple(fault for fault in possible_faults if chance.random() < 0.6),
            spare_room=chance.choice([None, None, 0, 1, 3]),
            prompts=chance.randint(6, 20),
            workers=chance.randint(1, 3),
            max_unacked=chance.randint(1, 6),
            max_deliveries=chance.choice([None, 1, 2]),
            deadline=chance.choice([None, 8.0, 12.0]),
            lease_timeout=chance.choice([None, 10.0]),
            resumes=chance.random() < 0.5,
            on_stale=chance.choice(["drop", "retry", "wait"]),
            max_staleness=chance.randint(0, 2),
            steps_per_version=chance.choice([1, 1, 2]),
            spare_slots=chance.choice([0, 0, 1, 2]),
            scorer_batch_size=chance.randint(1, 9),
            advantage_batch_size=chance.choice([None, 1, 2, 3]),
            ranks=chance.randint(1, 4),
            batch_size=batch_size,
            mini_batches=chance.randint(1, batch_size),
            passes=chance.randint(1, 2),
            align=chance.choice([1, 4]),
            max_tokens=chance.randint(LONGEST, 4 * LONGEST),
            prefetch=chance.randint(0, 3),
            tail=chance.choice(["keep", "pad", "drop"]),
            publisher=chance.choice(["ranks", "other"]),
        )
        return replace(setup, **fixed)

    @property
    def step_size(self):
        return self.ranks * self.batch_size

    @property
    def groups_per_version(self):
        return self.step_size * self.steps_per_version + self.spare_slots

    @property
    def may_retry(self):
        return self.on_stale == "retry" or (self.on_stale == "wait" and self.resumes)

    @property
    def capacity(self):
        """A tight one needs overdrafts. Twice it holds all that the tasks keep for full steps."""
        if self.spare_room is None:
            return 1 << 30
        fixed = self.prompts * PROMPT_BYTES + WEIGHTS_BYTES + self.step_size * RESERVE
        in_stages = self.scorer_batch_size // 2 + (self.advantage_batch_size or 1) - 1
        most = fixed + in_stages * RESERVE + WEIGHTS_BYTES
        return max(fixed + self.spare_room * RESERVE, most // 2 + 1)
