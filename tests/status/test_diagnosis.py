"""Each way in which a pipeline can be held up gets its own finding, and no other."""

import pytest

from tests.controller.driver import CELL
from tests.rl.messages import ack, config_for, new_driver, put
from tests.status.staged import ROWS, Pipeline
from tqasync import _wire as wire


def three_stages(produce, score, update, **options):
    pipeline = Pipeline("score", "update", **options)
    pipeline.producer(produce)
    pipeline.consumer("score", ["ids"], score, writes="reward")
    pipeline.consumer("update", ["ids", "reward"], update)
    return pipeline


def test_a_slow_producer_is_named_and_not_the_stage_behind_it():
    assert three_stages(10, 2, 1).diagnosis(120) == [
        "the producers of partition 'train' are the slow stage: "
        "'update' waited 70% of the last minute for new rows, and 20% for 'reward'"
    ]


@pytest.mark.parametrize("capacity", [1 << 30, 8 * ROWS * CELL], ids=["with room", "when full"])
def test_a_slow_middle_stage_is_named(capacity):
    [finding] = three_stages(1, 5, 2, capacity=capacity).run(90).diagnosis
    assert (finding.kind, finding.partition, finding.task) == ("slow_task", "train", "score")
    assert str(finding) == (
        "task 'score' is the slow stage in partition 'train': "
        "'update' waited 60% of the last minute for 'reward'"
    )


def test_a_slow_rank_is_named_with_its_lag_and_host():
    pipeline = Pipeline("update")
    pipeline.client.put("train", [{"ids": 0}] * 60 * 4 * ROWS)
    for rank in range(4):
        pipeline.consumer("update", ["ids"], 5 if rank == 3 else 1, rank=(rank, 4))
    status = pipeline.run(50)
    assert [(finding.kind, finding.summary) for finding in status.diagnosis] == [
        ("slow_rank", "dp_rank 3 is 40 steps behind in partition 'train'")
    ]
    ranks = status.partitions["train"].tasks["update"].ranks
    assert [(rank.host, rank.step, rank.lag) for rank in ranks[2:]] == [
        ("host2", 49, 0),
        ("host3", 9, 40),
    ]


def test_a_slow_rank_is_named_where_memory_keeps_it_from_falling_behind():
    pipeline = Pipeline("update", capacity=8 * ROWS * CELL)
    pipeline.producer(1)
    for rank in range(4):
        pipeline.consumer("update", ["ids"], 10 if rank == 2 else 1, rank=(rank, 4))
    assert pipeline.diagnosis(70) == [
        "dp_rank 2 of task 'update' is the slow rank in partition 'train': "
        "it works 10 s on a step, and the others 1 s"
    ]


def test_full_memory_is_traced_to_the_task_that_nobody_consumes():
    pipeline = Pipeline("eval", "update", capacity=3 * ROWS * CELL)
    pipeline.producer(1)
    pipeline.consumer("update", ["ids"], 1)
    status = pipeline.run(20)
    assert [str(finding) for finding in status.diagnosis] == [
        "producers are blocked in partition 'train': task 'eval' is declared and has no consumer"
    ]
    train = status.partitions["train"]
    assert (train.blocked_puts, train.blocked, train.blocked_share) == (1, 16, 0.8)


def test_a_misspelt_field_is_named_with_the_one_that_was_meant():
    pipeline = Pipeline("score", "update")
    pipeline.producer(1)
    pipeline.consumer("score", ["ids"], 1, writes="reward")
    pipeline.consumer("update", ["ids", "rewrad"], 1)
    assert pipeline.diagnosis(10) == [
        "task 'update' reads 'rewrad', which no row has had in partition 'train': "
        "did you mean 'reward'?"
    ]


def test_a_field_whose_writer_is_at_its_first_step_is_not_called_misspelt():
    assert three_stages(1, 100, 1).diagnosis(20) == [
        "task 'score' is the slow stage in partition 'train': "
        "'update' waited 95% of the last 20 s for 'reward', and 5% for new rows"
    ]


def test_a_misspelt_partition_is_named():
    pipeline = Pipeline("update")
    pipeline.producer(1)
    pipeline.consumer("update", ["ids"], 1, of="trian")
    assert pipeline.diagnosis(3) == [
        "task 'update' reads partition 'trian', which has never had a row: did you mean 'train'?"
    ]


def test_a_slow_trainer_is_named_before_and_after_it_blocks_the_producers():
    assert three_stages(1, 1, 4).diagnosis(90) == [
        "task 'update' is the slow stage in partition 'train': "
        "it took 25% as many rows as were put in the last minute, and 264 are ready for it"
    ]
    assert three_stages(1, 1, 4, capacity=8 * ROWS * CELL).diagnosis(90) == [
        "task 'update' is the slow stage in partition 'train': "
        "the producers of 'train' were blocked 65% of the last minute"
    ]


def test_a_pipeline_in_balance_has_no_finding():
    assert three_stages(2, 2, 2).diagnosis(70) == []


def test_waits_are_followed_into_the_partition_that_feeds_this_one():
    pipeline = Pipeline("update")
    pipeline.client.put("prompts", [{"text": 0}] * 100)
    pipeline.consumer("rollout", ["text"], 5, feeds="train", of="prompts")
    pipeline.consumer("update", ["ids"], 1)
    status = pipeline.run(70)
    assert [(finding.partition, str(finding)) for finding in status.diagnosis] == [
        (
            "prompts",
            "task 'rollout' is the slow stage in partition 'prompts': "
            "'update' waited 80% of the last minute for new rows",
        )
    ]
    assert status.partitions["train"].sources == (("prompts", "rollout"),)


def test_a_rank_that_never_came_and_a_writer_that_left_are_named():
    pipeline = Pipeline("update")
    pipeline.producer(1)
    pipeline.consumer("update", ["ids"], 1, rank=(0, 2))
    assert [finding.summary for finding in pipeline.run(4).diagnosis] == [
        "dp_rank 1 has not connected in partition 'train'"
    ]

    pipeline = Pipeline("score", "update")
    pipeline.producer(1)
    pipeline.consumer("update", ["ids", "reward"], 1)
    assert pipeline.diagnosis(10) == [
        "task 'score' has no consumer in partition 'train': "
        "'update' waited 90% of the last 10 s for 'reward', and 10% for new rows; "
        "none has ever attached"
    ]


def test_rows_that_nothing_frees_are_named_with_the_way_out():
    pipeline = Pipeline(capacity=ROWS * CELL)
    pipeline.producer(1)
    [text] = pipeline.diagnosis(3)
    assert text.startswith("producers are blocked in partition 'train'")
    assert "partition 'train' keeps its 4 rows until they are cleared" in text


def test_groups_that_wait_for_admission_point_to_set_version_once_nobody_works():
    driver = new_driver()
    client = driver.connect()
    client.declare("train", groups_per_version=1, max_staleness=0)
    admitted = client.call(wire.OpenGroup, "train", "a")
    client.send(wire.OpenGroup(driver.new_id(), "train", "b"), lambda reply: None)
    driver.wait(5)
    assert client.status().diagnosis == ()  # the admitted rollout is at work
    assert client.status().partitions["train"].blocked == 5

    put(client, [1], grouping=admitted.group)
    client.call(wire.CloseGroup, admitted.id, complete=True)
    trainer = client.join(("train", "update", 0), config_for(1, batch_size=1, sampler="group"))
    trainer.ask()
    ack(trainer, trainer.begun[0])
    [finding] = client.status().diagnosis
    assert (finding.kind, finding.summary) == (
        "no_places",
        "producers are blocked in partition 'train'",
    )
    assert finding.reason.endswith("1 in started steps, which set_version frees")


def test_a_wait_that_times_out_gives_the_same_diagnosis():
    pipeline = three_stages(1, 50, 1)
    [finding] = pipeline.run(60).diagnosis
    config = wire.TaskConfig(("ids", "reward"), ROWS)
    stream = pipeline.driver.connect().join(("train", "update", 0), config, prefetch=0)
    stream.ask(timeout=0)
    [error] = stream.refusals
    assert finding.task == "score"
    assert str(error).endswith(f"partition 'train' is not sealed; {finding}")


def test_a_failed_producer_and_a_field_that_no_stream_writes_are_named():
    pipeline = Pipeline("update")
    ids = pipeline.client.put("train", [{"ids": 0}] * 2 * ROWS)
    pipeline.client.update("train", ids[:1], [{"reward": 0}])
    pipeline.consumer("update", ["ids", "reward"], 1)
    [finding] = pipeline.run(10).diagnosis
    assert (finding.field, finding.summary) == (
        "reward",
        "whatever writes 'reward' is the slow stage in partition 'train'",
    )
    pipeline.client.call(wire.Seal, "train", error="no such file")
    assert pipeline.diagnosis(0) == ["a producer of partition 'train' failed: no such file"]


def test_a_finding_ends_with_its_cause():
    pipeline = Pipeline("update")
    pipeline.consumer("update", ["ids"], 1)
    assert [finding.kind for finding in pipeline.run(30).diagnosis] == ["slow_producers"]
    pipeline.producer(1)
    assert pipeline.diagnosis(60) == []
