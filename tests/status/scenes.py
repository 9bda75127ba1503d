"""Staged jobs for the page, on the driver's made-up clock."""

from tests.status.staged import ROWS, Pipeline

STAGES = {
    "reward_model_scorer": "sequence_reward",
    "reference_log_probs": "ref_log_probs",
    "advantage_estimator": "advantages",
    "critic_value_update": "value_targets",
}


def five_stages(*, chained):
    """Four stages that each write a field, in a row or side by side, and a trainer."""
    pipeline = Pipeline(*STAGES, "actor_policy_update")
    pipeline.producer(2)
    reads = "ids"
    for index, (task, field) in enumerate(STAGES.items()):
        pipeline.consumer(task, [reads], 5 if index == 1 else 1, writes=field)
        reads = field if chained else reads
    pipeline.consumer("actor_policy_update", ["ids", *STAGES.values()], 1)
    pipeline.run(70)
    return pipeline


def ragged_ranks():
    """Eight ranks: one is absent, one is slow, and the others are level."""
    pipeline = Pipeline("update")
    pipeline.client.put("train", [{"ids": 0}] * 40 * 8 * ROWS)
    for rank in (0, 1, 2, 4, 5, 6, 7):
        pipeline.consumer("update", ["ids"], 2 if rank == 6 else 1, rank=(rank, 8))
    pipeline.run(20)
    return pipeline


def uniform_rewards():
    """Rollouts under admission, nine in ten of whose groups are dropped."""
    pipeline = Pipeline("update", groups_per_version=1, max_staleness=0)
    for _ in range(2):
        pipeline.rollout(1, lambda number: [0, 0, 0, number % 10 == 9])
    pipeline.trainer(1, drop_uniform="reward")
    pipeline.run(60)
    return pipeline


def two_causes():
    """A trainer that waits for new rows, and then for their reward."""
    pipeline = Pipeline("score", "update")
    pipeline.producer(10)
    pipeline.consumer("score", ["ids"], 2, writes="reward")
    pipeline.consumer("update", ["ids", "reward"], 1)
    pipeline.run(120)
    return pipeline
