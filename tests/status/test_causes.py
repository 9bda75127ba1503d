"""Stages that are hung, gone or cut off are named, and healthy jobs that resemble them are not."""

import pytest

from tests.controller.driver import CELL, GRACE
from tests.rl.messages import put
from tests.status.staged import HANG, ROWS, Pipeline
from tqasync import _wire as wire


def with_rows(*tasks, steps=200):
    pipeline = Pipeline(*tasks)
    pipeline.client.put("train", [{"ids": 0}] * steps * ROWS)
    return pipeline


# Stalls


@pytest.mark.parametrize("tasks", [(), ("update",)], ids=["undeclared", "declared"])
def test_a_trainer_that_hangs_is_named_until_it_goes_on(tasks):
    pipeline = with_rows(*tasks)
    pipeline.client.call(wire.Seal, "train")
    pipeline.consumer("update", ["ids"], [1] * 10 + [40] + [1] * 10)
    assert pipeline.diagnosis(29) == []
    assert pipeline.diagnosis(11) == [
        "task 'update' has stalled in partition 'train': it has begun no step for 30 s, where a "
        "step took 1 s; it runs in process 7 on host0"
    ]
    assert pipeline.diagnosis(11) == []


def test_a_task_with_long_steps_stalls_only_after_several_of_them():
    pipeline = with_rows("update")
    pipeline.consumer("update", ["ids"], [30] * 5)
    assert [pipeline.blamed(seconds) for seconds in (150 + 149, 1)] == [
        [],
        [("stalled_task", "update")],
    ]


def test_a_pause_that_recurs_is_a_stall_only_the_first_time():
    pipeline = with_rows("update")
    pipeline.consumer("update", ["ids"], ([1] * 20 + [35]) * 3)
    assert [bool(pipeline.blamed(seconds)) for seconds in (54, 55, 55, 80)] == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("steps", [0, 3])
def test_a_starved_worker_that_hangs_does_not_pass_the_blame_to_its_producers(steps):
    pipeline = Pipeline()
    pipeline.client.declare("prompts")
    pipeline.consumer("update", ["ids"], 1)
    pipeline.consumer("generate", ["ids"], [1] * steps, of="prompts", feeds="train")
    for _ in range(steps + 1):
        pipeline.run(10)
        pipeline.client.put("prompts", [{"ids": 0}] * ROWS)
    # Before its first put, nothing tells that the worker is the trainer's producer.
    expected = ("slow_task", "prompts") if steps else ("slow_producers", "train")
    assert [(each.kind, each.partition) for each in pipeline.run(8).diagnosis] == [expected]


def test_a_first_step_and_a_stream_that_is_never_read_are_given_a_minute():
    pipeline = with_rows()
    pipeline.consumer("update", ["ids"], [])
    pipeline.stop(pipeline.consumer("eval", ["ids"], 1).client)
    assert pipeline.diagnosis(59) == []
    assert [finding.reason.partition(";")[0] for finding in pipeline.run(1).diagnosis] == [
        "it has been at its first step for 60 s",
        "it has asked for no step in the 60 s since it attached",
    ]


@pytest.mark.parametrize(
    ("steps", "where"),
    [
        ((8, 8, 8), "all 3 ranks are at step 8, as when a collective hangs"),
        ((9, 8, 9), "dp_rank 1 on 'host1' is at step 8, and the others are further on"),
    ],
)
def test_ranks_that_all_hang_are_named_with_those_that_the_others_await(steps, where):
    pipeline = Pipeline("update")
    pipeline.feed(buffer=12)
    for rank, count in enumerate(steps):
        pipeline.consumer("update", ["ids"], [1] * count, rank=(rank, 3))
    [finding] = pipeline.run(40).diagnosis
    assert (finding.kind, finding.reason.rpartition("; ")[2]) == ("stalled_task", where)


def test_a_starved_trainer_that_hangs_stops_blaming_the_producers_before_it_has_stalled():
    pipeline = Pipeline("update")
    pipeline.producer(5)
    pipeline.consumer("update", ["ids"], [1] * 6)
    assert pipeline.blamed(35) == [("slow_producers", None)]
    assert pipeline.blamed(10) == []
    assert pipeline.blamed(10) == [("stalled_task", "update")]


def test_a_scorer_that_hangs_is_not_called_slow():
    pipeline = Pipeline("score", "update")
    pipeline.producer(1)
    pipeline.consumer("score", ["ids"], [1] * 5, writes="reward")
    pipeline.consumer("update", ["ids", "reward"], 1)
    assert pipeline.blamed(30) == [("stalled_task", "score")]


def test_a_stage_whose_puts_wait_for_a_hung_trainer_has_not_stalled():
    pipeline = Pipeline("update")
    pipeline.client.declare("train", capacity=4 * ROWS * CELL)
    pipeline.client.put("prompts", [{"text": 0}] * 100 * ROWS)
    pipeline.consumer("rollout", ["text"], 1, feeds="train", of="prompts")
    pipeline.consumer("update", ["ids"], [1] * 10)
    assert pipeline.blamed(100) == [("stalled_task", "update")]


def test_a_stage_whose_process_waits_for_a_version_has_not_stalled():
    pipeline = with_rows()
    client = pipeline.consumer("rollout", ["ids"], [1] * 5).client
    assert pipeline.blamed(30) == [("stalled_task", "rollout")]
    client.send(wire.WaitVersion(pipeline.driver.new_id(), "policy", 1), lambda reply: None)
    assert pipeline.blamed(1) == []


def test_a_put_and_a_group_that_wait_for_a_hung_trainer_are_warned_of_it():
    full = Pipeline("update", capacity=4 * ROWS * CELL)
    producer = full.producer(1)
    full.consumer("update", ["ids"], [1] * 10)
    paced = Pipeline("update", groups_per_version=1, max_staleness=0)
    rollout = paced.rollout(1)
    paced.trainer(HANG)
    for pipeline, client in ((full, producer), (paced, rollout)):
        pipeline.run(130)
        assert "; task 'update' has stalled in partition 'train': " in client.notices[-1]


def test_of_two_stalls_the_older_comes_first():
    pipeline = with_rows()
    pipeline.consumer("first", ["ids"], [1] * 9)
    pipeline.consumer("second", ["ids"], [1] * 5)
    assert pipeline.blamed(40) == [("stalled_task", "second"), ("stalled_task", "first")]


def test_a_consumer_that_polls_for_rows_has_not_stalled_when_they_come():
    pipeline = Pipeline("update")
    stream = pipeline.client.join(("train", "update", 0), wire.TaskConfig(("ids",), 1), prefetch=0)
    for _ in range(7):
        stream.ask(timeout=10)
        pipeline.driver.wait(10)
    pipeline.client.put("train", [{"ids": 0}])
    assert pipeline.blamed(1) == [("slow_producers", None)]


def test_a_consumer_that_never_acks_is_told_of_its_limit():
    pipeline = with_rows("update")
    config = wire.TaskConfig(("ids",), ROWS)
    stream = pipeline.client.join(("train", "update", 0), config, manual=True, max_unacked=8)
    for _ in range(3):
        stream.ask()
    [text] = pipeline.diagnosis(60)
    assert text.endswith("; it has 8 unacked rows and max_unacked=8")


# Consumers that have gone, or never came


def test_a_trainer_that_never_came_is_named_and_the_producers_never_are():
    pipeline = Pipeline("score", "update")
    pipeline.producer(3)
    pipeline.consumer("score", ["ids"], 1, writes="reward")
    assert pipeline.diagnosis(15) == []
    assert pipeline.diagnosis(15) == [
        "task 'update' has no consumer in partition 'train': "
        "it has 36 rows, and none has ever attached"
    ]


@pytest.mark.parametrize("tasks", [(), ("update",)], ids=["undeclared", "declared"])
def test_a_trainer_that_died_is_named_with_its_process_until_another_comes(tasks):
    pipeline = with_rows(*tasks, steps=50)
    client = pipeline.consumer("update", ["ids"], 1).client
    pipeline.run(5)
    pipeline.kill(client)
    assert pipeline.diagnosis(int(GRACE) + 20) == [
        "task 'update' has no consumer in partition 'train': it has 184 rows, and its last "
        "consumer, process 7 on host0, died or lost its connection 20 s ago"
    ]
    pipeline.consumer("update", ["ids"], 1)
    assert pipeline.diagnosis(1) == []


def test_a_task_without_a_consumer_hides_no_slow_stage():
    pipeline = Pipeline("eval", "score", "update")
    pipeline.producer(1)
    pipeline.consumer("score", ["ids"], 5, writes="reward")
    pipeline.consumer("update", ["ids", "reward"], 1)
    assert pipeline.blamed(30) == [("no_consumer", "eval"), ("slow_task", "score")]


def visit(pipeline, task, seconds):
    stream = pipeline.consumer(task, ["ids"], 1)
    pipeline.run(seconds)
    pipeline.stop(stream.client)
    stream.leave()


def test_a_look_at_the_rows_is_forgotten_once_another_task_reads_them():
    pipeline = with_rows()
    visit(pipeline, "look", 1)
    assert pipeline.blamed(20) == [("no_consumer", "look")]
    pipeline.consumer("update", ["ids"], 1)
    assert pipeline.blamed(1) == []


def test_a_task_that_comes_at_intervals_is_missed_only_when_it_is_late():
    pipeline = with_rows("eval")
    visit(pipeline, "eval", 1)
    pipeline.run(30)
    visit(pipeline, "eval", 1)
    assert [pipeline.blamed(seconds) for seconds in (59, 1)] == [[], [("no_consumer", "eval")]]


# Hosts and connections


def test_a_silent_host_is_named_with_its_rank_and_not_as_a_stall():
    pipeline = with_rows("update")
    streams = [pipeline.consumer("update", ["ids"], 1, rank=(rank, 2)) for rank in range(2)]
    pipeline.run(5)
    pipeline.silence(streams[1].client)
    assert pipeline.diagnosis(20) == [
        "host 'host1' of partition 'train' is silent: "
        "no packet has come for 26 s from dp_rank 1 of task 'update'"
    ]
    pipeline.driver.machine.note_silence(streams[1].client.session, 0)
    assert pipeline.blamed(0) == [("slow_rank", "update")]


def test_a_silent_producer_is_named_before_and_after_it_is_lost():
    pipeline = Pipeline("update")
    producer = pipeline.producer(1, process="9 on far")
    pipeline.consumer("update", ["ids"], 1)
    pipeline.run(5)
    pipeline.silence(producer)
    assert pipeline.diagnosis(0) == [
        "host 'far' of partition 'train' is silent: no packet has come for 6 s from a producer"
    ]
    producer.cut()
    [finding] = pipeline.run(int(GRACE) + 70).diagnosis
    assert finding.kind == "silent_host"
    assert finding.reason.endswith("process 9 on far, was lost with its silent host 70 s ago")


def test_a_client_without_a_connection_is_named_once_it_could_have_come_back():
    pipeline = with_rows("update")
    client = pipeline.consumer("update", ["ids"], 1).client
    pipeline.stop(client)
    pipeline.driver.machine.disconnect(client.session, 30)
    assert pipeline.diagnosis(4) == []
    assert pipeline.diagnosis(1) == [
        "partition 'train' has lost the connection to process 7 on host0: "
        "nothing has been heard for 5 s from a consumer of task 'update'"
    ]


def test_producers_that_have_all_left_without_a_seal_are_said_to_have():
    pipeline = Pipeline("update")
    producer = pipeline.producer(1, process="9 on far")
    pipeline.consumer("update", ["ids"], 1)
    pipeline.run(3)
    pipeline.stop(producer)
    producer.goodbye()
    [text] = pipeline.diagnosis(10)
    assert text.endswith("its last producer, process 9 on far, left 10 s ago, and it is not sealed")


def test_an_abandoned_feed_is_named_while_its_rows_last():
    pipeline = Pipeline("update")
    owner = pipeline.feed(buffer=20)
    pipeline.consumer("update", ["ids"], 5)
    pipeline.run(30)
    pipeline.stop(owner)
    owner.goodbye()
    assert pipeline.diagnosis(1) == []
    [text] = pipeline.diagnosis(1)
    assert text.startswith("the feed of partition 'train' was abandoned: the feed's owner, ")


# Dropped rows


@pytest.mark.parametrize("admission", [{}, {"groups_per_version": 1, "max_staleness": 1}])
def test_a_step_that_drop_uniform_starves_is_not_blamed_on_the_rollouts(admission):
    pipeline = Pipeline("update", **admission)
    pipeline.rollout(1, lambda number: [0, 0, 0, number % 10 == 9])
    pipeline.trainer(1, drop_uniform="reward")
    [finding] = pipeline.run(60).diagnosis
    assert (finding.kind, finding.task) == ("dropped_rows", "update")
    task = pipeline.run(0).partitions["train"].tasks["update"]
    dropped = task.dropped["uniform"]
    assert finding.reason == (
        f"{dropped} of its last {dropped + task.done} rows were dropped by `drop_uniform`; "
        "'update' waited 92% of the last minute for new rows"
    )


def test_drops_are_blamed_between_rollouts_that_take_over_a_minute():
    pipeline = Pipeline("update")
    pipeline.rollout(80, lambda number: [0] * ROWS)
    pipeline.trainer(1, drop_uniform="reward")
    assert pipeline.blamed(150) == [("dropped_rows", "update")]


def test_a_few_drops_do_not_excuse_slow_rollouts():
    pipeline = Pipeline("update")
    pipeline.rollout(5, lambda number: [0, 0, 0, number % 4])
    pipeline.trainer(1, drop_uniform="reward")
    assert pipeline.blamed(60) == [("slow_producers", None)]


# Tags


def tagging(produce, score, needs=("reward",), tags=None):
    pipeline = Pipeline("score", "update")
    pipeline.producer(produce, tags={"length": 1})
    pipeline.consumer("score", ["ids"], score, tags=tags or {"reward": 1})
    pipeline.consumer("update", ["ids"], 3, needs=needs)
    return pipeline


def test_a_slow_stage_that_writes_a_tag_is_named_with_the_tag_that_is_missing():
    assert tagging(1, 6, needs=("length", "reward")).diagnosis(70) == [
        "task 'score' is the slow stage in partition 'train': "
        "'update' waited 50% of the last minute for tag 'reward'"
    ]


def test_a_quick_stage_that_writes_a_tag_does_not_blame_the_producers_of_a_busy_trainer():
    assert tagging(3, 1).diagnosis(70) == []


def test_a_slow_writer_of_a_tag_is_told_from_a_quick_writer_of_a_field():
    pipeline = Pipeline("reference", "score", "update")
    pipeline.producer(1)
    pipeline.consumer("reference", ["ids"], 2, writes="logprob")
    pipeline.consumer("score", ["ids"], 6, tags={"reward": 1})
    pipeline.consumer("update", ["ids", "logprob"], 1, needs=["reward"])
    assert pipeline.blamed(70) == [("slow_task", "score")]


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ("rewrad", "did you mean 'reward'?"),
        ("lenght", "did you mean 'length'?"),
        ("score", "their tags so far are 'reward', 'length'"),
        ("ids", "they have a field of that name: write it in `tags` as well"),
    ],
)
def test_a_tag_that_no_row_has_is_named(needs, reason):
    assert tagging(1, 1, needs=[needs]).diagnosis(10) == [
        f"task 'update' needs tag {needs!r}, which the rows of partition 'train' lack: {reason}"
    ]


def test_a_balance_that_was_taken_for_a_tag_is_named_with_the_field_that_it_resembles():
    pipeline = with_rows("update")
    pipeline.consumer("update", ["ids"], 3, balance_tag="idss")
    [finding] = pipeline.diagnosis(10)
    assert finding.endswith("lack: did you mean balance='ids'?")


def test_a_tag_whose_writer_is_at_its_first_step_is_not_called_misspelt():
    assert tagging(1, 50, needs=["lengths"], tags={"lengths": 1}).blamed(20) == [
        ("slow_task", "score")
    ]


def test_a_tag_that_is_read_as_a_field_is_pointed_out():
    pipeline = Pipeline("update")
    pipeline.producer(1, tags={"reward": 1})
    pipeline.consumer("update", ["ids", "reward"], 1)
    [text] = pipeline.diagnosis(10)
    assert text.endswith("its rows have a tag of that name, which is read from `meta.tags`")


# What producers wait for


def test_waiting_for_admission_is_told_from_waiting_for_room():
    paced = Pipeline("update", groups_per_version=1, max_staleness=0)
    paced.rollout(3)
    paced.trainer(7)
    status = paced.run(70)
    assert list(status.partitions["train"].blocked_for) == ["admission"]
    assert status.diagnosis[0].reason.endswith("% of the last minute for admission")
    assert "% for admission" in str(status)

    full = Pipeline("update", capacity=ROWS * CELL, groups_per_version=8, max_staleness=0)
    full.client.put("train", [{"ids": 0}] * ROWS)
    full.rollout(1)
    assert full.run(10).partitions["train"].blocked_for == {"room": 1}


# A trainer that evaluates now and then


def test_a_stream_that_is_set_aside_while_its_process_reads_another_has_not_stalled():
    pipeline = with_rows()
    pipeline.client.put("val", [{"ids": 0}] * 100 * ROWS)
    for name in ("train", "val"):
        pipeline.client.call(wire.Seal, name)
    pipeline.consumer("eval", ["ids"], [1] * 5, of="val")
    pipeline.consumer("update", ["ids"], [1] * 100)
    assert pipeline.blamed(100) == []
    assert pipeline.blamed(30) == [("stalled_task", "update")]


def test_a_task_that_stopped_early_is_not_missed_while_its_process_reads_another_partition():
    pipeline = with_rows()
    pipeline.client.put("val", [{"ids": 0}] * 100 * ROWS)
    for name in ("train", "val"):
        pipeline.client.call(wire.Seal, name)
    stream = pipeline.consumer("eval", ["ids"], 1, of="val")
    pipeline.run(5)
    pipeline.stop(stream.client), stream.leave()
    trainer = pipeline.consumer("update", ["ids"], 1)
    assert pipeline.blamed(100) == []
    pipeline.kill(trainer.client)
    assert sorted(pipeline.blamed(30)) == [("no_consumer", "eval"), ("no_consumer", "update")]


# Rows that are there, and of no use


def test_consumers_that_fill_the_queue_with_unacked_rows_are_told_to_ack():
    pipeline = Pipeline("update", capacity=2 * ROWS * CELL)
    pipeline.producer(1)
    config = wire.TaskConfig(("ids",), ROWS)
    stream = pipeline.client.join(("train", "update", 0), config, manual=True, prefetch=0)
    for _ in range(3):
        stream.ask()
        pipeline.run(3)
    [finding] = pipeline.run(5).diagnosis
    assert finding.reason.startswith(
        "task 'update' holds 8 unacked rows while it waits for more: ack or release some; "
    )


def test_a_rollout_that_never_ends_is_named_by_its_group():
    pipeline = Pipeline("update")
    client = pipeline.rollout(HANG)
    pipeline.trainer(1)
    [text] = pipeline.diagnosis(10)
    assert text.endswith(f"for new rows; group '{client.session} 0' is still open")


def test_groups_that_never_fill_are_named_with_their_size():
    pipeline = Pipeline("update")
    for key in "abc":
        put(pipeline.client, [1, 1], grouping=wire.FixedGroups([key] * 2, 4))
    pipeline.trainer(1)
    [text] = pipeline.diagnosis(10)
    assert text.endswith("group 'a', the oldest of 3 incomplete groups, has 2 of its 4 rows")


@pytest.mark.parametrize("by_task", [False, True], ids=["by a producer", "by a task"])
@pytest.mark.parametrize("kind", ["field", "tag"])
def test_a_name_that_only_some_writers_misspell_is_pointed_out(kind, by_task):
    pipeline = Pipeline("update", *["score"] * by_task)
    is_tag = kind == "tag"
    pipeline.consumer("update", ["ids"] if is_tag else ["reward"], 1, needs=["reward"] * is_tag)
    if by_task:
        pipeline.producer(3)
    for name in ("reward", "rewrad"):
        if by_task:
            written = {"tags": {name: 1}} if is_tag else {"writes": name}
            stream = pipeline.consumer("score", ["ids"], 1, **written)
            pipeline.run(5 if name == "reward" else 30)
            if name == "reward":
                pipeline.stop(stream.client), stream.leave()
        elif is_tag:
            producer = pipeline.producer(1, tags={name: 1})
            pipeline.run(3)
            pipeline.stop(producer)
        else:
            pipeline.client.put("train", [{name: 0}] * ROWS)
    [text] = pipeline.diagnosis(20)
    assert text.endswith(f"rows that lack it have {'tag ' * is_tag}'rewrad': is that misspelt?")
