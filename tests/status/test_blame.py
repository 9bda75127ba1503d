"""Ordinary jobs, in which the stage that comes to mind first is not the one to blame."""

import pytest

from tests.controller.driver import CELL
from tests.rl.messages import ack
from tests.status.staged import ROWS, Pipeline
from tests.status.test_diagnosis import three_stages
from tqasync import _wire as wire


def join_rank(pipeline, rank):
    config = wire.TaskConfig(("ids",), ROWS, ranked=True, dp_size=2)
    return pipeline.driver.connect().join(("train", "update", 0), config, rank_id=(rank, 0))


def timeout_message(pipeline, task, fields):
    config = wire.TaskConfig(tuple(fields), ROWS)
    stream = pipeline.driver.connect().join(("train", task, 0), config, prefetch=0)
    stream.ask(timeout=0)
    return str(*stream.refusals)


def test_a_quick_scorer_that_waits_does_not_blame_the_producers_of_a_busy_trainer():
    assert three_stages(3, 1, 8).blamed(70) == [("slow_task", "update")]
    assert three_stages(4, 1, 4).blamed(70) == []


def test_ranks_that_come_and_go_a_little_apart_are_not_missing():
    pipeline = Pipeline("update")
    pipeline.client.put("train", [{"ids": 0}] * 2 * ROWS)
    pipeline.client.call(wire.Seal, "train")
    first = join_rank(pipeline, 0)
    first.ask()
    assert pipeline.blamed(1) == []
    join_rank(pipeline, 1).ask()
    ack(first, first.begun[0])
    first.ask()
    assert first.ended
    assert pipeline.blamed(10) == []


def test_a_rank_that_is_a_few_quick_steps_behind_is_named_only_if_it_stays_there():
    pipeline = Pipeline("update")
    pipeline.client.put("train", [{"ids": 0}] * 20 * ROWS)
    first, second = join_rank(pipeline, 0), join_rank(pipeline, 1)
    for stream in (second, *[first] * 6):
        stream.ask()
        ack(stream, stream.begun[-1])
    assert pipeline.blamed(1) == []
    assert pipeline.blamed(2) == [("slow_rank", "update")]


def test_a_field_is_not_unknown_while_its_writer_waits_for_its_first_step():
    pipeline = Pipeline("score", "update")
    pipeline.client.put("train", [{"ids": 0}])
    pipeline.consumer("score", ["ids"], 1, writes="reward")
    pipeline.consumer("update", ["ids", "reward"], 1)
    assert pipeline.blamed(10) == [("slow_producers", None)]


def test_a_longer_name_is_no_misspelling_of_a_field():
    pipeline = Pipeline("ref", "update")
    pipeline.client.put("train", [{"log_probs": 0}] * ROWS)
    pipeline.consumer("update", ["ref_log_probs"], 1)
    assert pipeline.blamed(10) == [("no_consumer", "ref")]


def test_a_declared_partition_is_no_misspelling_of_another():
    pipeline = Pipeline("update")
    pipeline.client.put("trains", [{"ids": 0}])
    pipeline.consumer("update", ["ids"], 1)
    assert pipeline.blamed(10) == [("slow_producers", None)]


def test_prompts_that_were_put_beforehand_do_not_pile_up():
    pipeline = Pipeline("rollout")
    pipeline.client.put("train", [{"ids": 0}] * 100 * ROWS)
    pipeline.consumer("rollout", ["ids"], 1)
    assert pipeline.blamed(10) == []


def test_a_feed_that_is_a_buffer_ahead_is_blocked_and_holds_up_nothing():
    pipeline = Pipeline("update")
    pipeline.feed(buffer=20)
    pipeline.consumer("update", ["ids"], 2)
    status = pipeline.run(10)
    assert (status.diagnosis, status.partitions["train"].blocked_share) == ((), 0.6)


def test_a_feed_is_not_blamed_for_the_task_that_keeps_its_buffer_full():
    pipeline = Pipeline("eval", "update")
    pipeline.feed(buffer=3)
    pipeline.consumer("update", ["ids"], 1)
    unread = (
        "producers are blocked in partition 'train': task 'eval' is declared and has no consumer"
    )
    assert pipeline.diagnosis(10) == [unread]
    pipeline.consumer("eval", ["ids"], 5)
    assert pipeline.blamed(30) == [("slow_task", "eval")]


def test_a_slow_rank_is_named_where_a_feed_keeps_it_from_falling_behind():
    pipeline = Pipeline("update")
    pipeline.feed(buffer=4)
    for rank in range(2):
        pipeline.consumer("update", ["ids"], 1 + 5 * rank, rank=(rank, 2))
    [finding] = pipeline.run(40).diagnosis
    assert finding.summary == "dp_rank 1 of task 'update' is the slow rank in partition 'train'"


def test_a_rank_that_hangs_is_named_where_a_feed_keeps_it_from_falling_behind():
    pipeline = Pipeline("update")
    pipeline.feed(buffer=4)
    for rank in range(2):
        pipeline.consumer("update", ["ids"], 1 + 1000 * rank, rank=(rank, 2))
    assert pipeline.diagnosis(30) == [
        "dp_rank 1 of task 'update' is the slow rank in partition 'train': "
        "it works 30 s on a step, and the others 1 s"
    ]


@pytest.mark.parametrize(
    ("rollout", "update", "slow"),
    [(3, 7, ("slow_task", "update")), (7, 3, ("slow_producers", None))],
)
def test_of_rollouts_and_a_trainer_that_alternate_the_longer_is_named_throughout(
    rollout, update, slow
):
    pipeline = Pipeline("update", groups_per_version=1, max_staleness=0)
    pipeline.client.put("prompts", [{"text": 0}] * 100)
    pipeline.rollout(rollout)
    pipeline.rollout(rollout)
    pipeline.trainer(update)
    pipeline.run(40)
    assert [pipeline.blamed(1) for _ in range(12)] == [[slow]] * 12


def test_a_timeout_names_what_blocks_the_producers():
    pipeline = Pipeline("eval", "update", capacity=3 * ROWS * CELL)
    pipeline.producer(1)
    pipeline.consumer("update", ["ids"], 1)
    [text] = pipeline.diagnosis(10)
    assert timeout_message(pipeline, "update", ["ids"]).endswith(f"is not sealed; {text}")


def test_a_timeout_names_a_slow_stage_of_another_partition():
    pipeline = Pipeline("update")
    pipeline.client.put("prompts", [{"text": 0}] * 100)
    pipeline.consumer("rollout", ["text"], 8, feeds="train", of="prompts")
    pipeline.consumer("update", ["ids"], 1)
    [text] = pipeline.diagnosis(20)
    assert text.startswith("task 'rollout' is the slow stage")
    assert timeout_message(pipeline, "update", ["ids"]).endswith(text)
