"""`StreamingTrainer` with the real `Trainer`, in this process and on two ranks."""

import json
import runpy
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import DataCollatorWithPadding, Trainer, TrainerCallback, default_data_collator

import tqasync
from tests.frameworks.documented import changed_code
from tests.frameworks.transformers import launch, pieces
from tests.frameworks.transformers.launch import documents_by_step, results
from tests.frameworks.transformers.pieces import (
    DOCUMENTS,
    POINTS,
    assert_same_weights,
    make_args,
    make_stream,
    make_trainer,
    managed,
    put_documents,
    train_on_shard,
    weights_after,
)
from tqasync import ConfigError
from tqasync.integrations import transformers as ours
from tqasync.integrations.transformers import StreamingTrainer, stream_arguments

pytestmark = pytest.mark.timeout(600)

UNCOUNTED = {"transform": lambda columns: columns}  # a shard with a transform has no length


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def unbroken(folder):
    return train_on_shard(make_args(folder / "unbroken", save_steps=1))


@pytest.fixture(scope="module")
def two_ranks(folder, unbroken):
    programs = "resumed own_token_counts stream line sharded_again dispatched killed"
    return launch.run_on_two_ranks(folder, *programs.split())


def checkpoint(trainer, step):
    return f"{trainer.args.output_dir}/checkpoint-{step}"


def documents(trainer):
    return [n for step in trainer.recorder.steps.values() for n in step]


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def test_the_public_names():
    assert ours.__all__ == ["StreamingTrainer", "stream_arguments"]


def test_each_epoch_has_every_row_once_and_the_schedule_ends_with_the_last(unbroken):
    first, second = documents(unbroken)[:113], documents(unbroken)[113:]
    assert sorted(first) == sorted(second) == list(range(113))
    assert first != second
    assert unbroken.state.global_step == unbroken.state.max_steps == 16
    assert_same_weights(
        unbroken.model.state_dict(), weights_after(unbroken.recorder.steps.values())
    )


@pytest.mark.parametrize("step", [3, 7, 8, 9, 15, 16])
def test_a_resume_gives_the_rows_the_log_and_the_weights_of_an_unbroken_run(
    unbroken, tmp_path, step, caplog
):
    resumed = train_on_shard(make_args(tmp_path), checkpoint(unbroken, step))
    assert resumed.recorder.steps == {n: unbroken.recorder.steps[n] for n in range(step, 16)}
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
    assert logged(resumed, "epoch") == [n / 8 for n in range(1, 17)]
    assert logged(resumed, "learning_rate") == logged(unbroken, "learning_rate")
    assert not resumed.args.ignore_data_skip
    assert [record for record in caplog.records if record.name.startswith("tqasync")] == []


@pytest.mark.parametrize("step", [8, 11, 16])
def test_a_shard_without_a_length_resumes_in_the_right_epoch(tmp_path, step):
    first = train_on_shard(make_args(tmp_path, max_steps=18, save_steps=step), options=UNCOUNTED)
    args = make_args(tmp_path / "again", max_steps=18)
    resumed = train_on_shard(args, checkpoint(first, step), options=UNCOUNTED)
    assert sorted(documents(first)[:226]) == sorted(2 * [*range(113)])
    assert resumed.recorder.steps == {n: first.recorder.steps[n] for n in range(step, 18)}
    assert_same_weights(resumed.model.state_dict(), weights_after(first.recorder.steps.values()))


@pytest.mark.parametrize("options", [{}, UNCOUNTED], ids=["length", "no length"])
def test_a_checkpoint_from_an_epochs_end_resumes_with_the_next(unbroken, tmp_path, options):
    args = make_args(tmp_path, max_steps=16, save_strategy="epoch")
    first = train_on_shard(args, options=options)
    resumed = train_on_shard(args, checkpoint(first, 8), options=options)
    assert documents(resumed) == documents(unbroken)[113:]


def test_a_resume_repeats_dropout_and_a_random_collator(tmp_path):
    def train(checkpoint=None):
        collate = pieces.make_collator()
        return train_on_shard(
            make_args(tmp_path, num_train_epochs=1),
            checkpoint,
            model=pieces.make_model(attention_dropout=0.5),
            data_collator=lambda rows: collate([rows[n] for n in torch.randperm(len(rows))]),
        )

    first = train()
    resumed = train(checkpoint(first, 5))
    assert documents(resumed) == documents(first)[80:]
    assert_same_weights(resumed.model.state_dict(), first.model.state_dict())


def test_a_checkpoint_taken_within_a_step_does_not_count_that_step(unbroken, tmp_path):
    class SaveOnSignal(TrainerCallback):  # as Trainer's `enable_jit_checkpoint` does
        def on_pre_optimizer_step(self, args, state, control, **others):
            if state.global_step in (3, 8):
                trainer._save_checkpoint(trainer.model, None)

    args = make_args(tmp_path, save_strategy="no")
    with managed({"train": DOCUMENTS}) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        trainer = make_trainer(shard, args, callbacks=[SaveOnSignal()])
        trainer.train()
    for step, rows in ((3, 48), (8, 113)):
        resumed = train_on_shard(args, checkpoint(trainer, step))
        assert documents(resumed) == documents(unbroken)[rows:]


def test_save_only_model_keeps_the_position(unbroken, tmp_path):
    first = train_on_shard(make_args(tmp_path, save_only_model=True, max_steps=10))
    resumed = train_on_shard(make_args(tmp_path), checkpoint(first, 10))
    assert documents(resumed) == documents(unbroken)[113 + 32 :]


def test_a_checkpoint_without_the_state_needs_ignore_data_skip(unbroken, tmp_path):
    copy = shutil.copytree(checkpoint(unbroken, 10), tmp_path / "checkpoint-10")
    (copy / "tqasync_state.json").unlink()
    with pytest.raises(ConfigError, match=r"which rows were trained on.*ignore_data_skip"):
        train_on_shard(make_args(tmp_path), copy)
    resumed = train_on_shard(make_args(tmp_path, ignore_data_skip=True), copy)
    assert documents(resumed) == documents(unbroken)[113 : 113 + 6 * 16]


def test_a_resume_after_one_with_ignore_data_skip_runs_to_the_schedules_end(unbroken, tmp_path):
    args = make_args(tmp_path, ignore_data_skip=True, save_steps=9)
    first = train_on_shard(args, checkpoint(unbroken, 3))
    resumed = train_on_shard(make_args(tmp_path / "again"), checkpoint(first, 9))
    assert resumed.recorder.steps == {n: first.recorder.steps[n] for n in range(9, 16)}
    assert resumed.state.num_train_epochs == 2
    assert documents(train_on_shard(make_args(tmp_path / "again"), True)) == []


def test_a_checkpoint_that_was_cut_short_before_the_trainers_own_state_is_refused(
    unbroken, tmp_path
):
    copy = shutil.copytree(checkpoint(unbroken, 10), tmp_path / "checkpoint-10")
    (copy / "trainer_state.json").unlink()
    with pytest.raises(ConfigError, match=r"incomplete.*trainer_state\.json"):
        train_on_shard(make_args(tmp_path), copy)


@pytest.mark.parametrize("options", [{}, UNCOUNTED], ids=["length", "no length"])
@pytest.mark.parametrize(("strategy", "step"), [("steps", 3), ("steps", 4), ("epoch", 3)])
def test_a_resume_keeps_to_the_epochs_that_a_callback_ended(tmp_path, strategy, step, options):
    class ShortEpochs(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step % 3 == 0

    limit = {"max_steps": 6} if options else {}
    args = make_args(tmp_path, save_strategy=strategy, save_steps=step, **limit)
    keywords = {"options": options, "callbacks": [ShortEpochs()]}
    first = train_on_shard(args, **keywords)
    resumed = train_on_shard(args, checkpoint(first, step), **keywords)
    assert resumed.recorder.steps == {n: first.recorder.steps[n] for n in range(step, 6)}


@pytest.mark.parametrize("stop", ["max_steps", "on_epoch_end"])
def test_a_run_that_stopped_where_a_callback_ended_an_epoch_goes_on_with_the_next(
    unbroken, tmp_path, stop
):
    class OneShortEpoch(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step == 3

        def on_epoch_end(self, args, state, control, **others):
            control.should_training_stop = True

    args = make_args(tmp_path, save_strategy="epoch", max_steps=3 if stop == "max_steps" else 16)
    first = train_on_shard(args, callbacks=[OneShortEpoch()])
    resumed = train_on_shard(make_args(tmp_path), checkpoint(first, 3))
    assert documents(resumed) == documents(unbroken)[113:]


def test_a_resume_goes_on_within_the_epoch_in_which_a_callback_stopped_the_run(unbroken, tmp_path):
    class TimeLimit(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 3:
                control.should_save = control.should_epoch_stop = True
                control.should_training_stop = True

    first = train_on_shard(make_args(tmp_path), callbacks=[TimeLimit()])
    resumed = train_on_shard(make_args(tmp_path), checkpoint(first, 3))
    assert documents(first) + documents(resumed) == documents(unbroken)


@pytest.mark.parametrize("options", [{}, UNCOUNTED], ids=["length", "no length"])
@pytest.mark.parametrize("ignore_data_skip", [False, True])
def test_a_resume_of_a_finished_run_takes_no_step(tmp_path, options, ignore_data_skip):
    first = train_on_shard(make_args(tmp_path, max_steps=3), options=options)
    args = make_args(tmp_path, max_steps=3, ignore_data_skip=ignore_data_skip)
    resumed = train_on_shard(args, True, options=options)
    assert (resumed.state.global_step, documents(resumed)) == (3, [])
    assert resumed.state.num_train_epochs == first.state.num_train_epochs


def test_a_resume_with_another_step_size_or_source_is_refused(unbroken, tmp_path):
    with pytest.raises(ConfigError, match=r"batch_size x dp_size 16, not 8.*gradient_accum"):
        train_on_shard(make_args(tmp_path, gradient_accumulation_steps=4), checkpoint(unbroken, 3))
    with pytest.raises(ConfigError, match="113"):
        train_on_shard(make_args(tmp_path), checkpoint(unbroken, 3), source=DOCUMENTS[1:])


def test_drop_last_drops_the_short_step_from_the_schedule_too(tmp_path):
    trainer = train_on_shard(make_args(tmp_path, dataloader_drop_last=True, num_train_epochs=1))
    assert (trainer.state.max_steps, len(set(documents(trainer)))) == (7, 112)


@pytest.mark.parametrize("remove", [True, False])
def test_the_collator_gets_lists_and_the_columns_that_trainer_would_give(tmp_path, remove):
    given = []

    def collate(rows):
        given.extend(rows)
        return pieces.make_collator()([{"input_ids": row["input_ids"]} for row in rows])

    args = make_args(tmp_path, max_steps=1, remove_unused_columns=remove)
    train_on_shard(args, options={"shuffle": False}, data_collator=collate)
    expected = [{"input_ids": row["input_ids"]} if remove else row for row in DOCUMENTS[:16]]
    assert given == expected


def test_a_padding_collator_takes_vectors_of_floats(tmp_path):
    rows = [{**row, "labels": [n / 4, 1.0]} for n, row in enumerate(DOCUMENTS[:2])]
    args, collator = make_args(tmp_path), DataCollatorWithPadding(pieces.make_tokenizer())
    with managed({"train": rows}, shuffle=False) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        (batch,) = make_trainer(shard, args, data_collator=collator).get_train_dataloader()
    assert batch["labels"].tolist() == [[0, 1], [0.25, 1]]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"shuffle": True}, {}, "order of its source's rows"),
        ({"shuffle": False, "ordered": False}, {}, "order of its source's rows"),
        ({"shuffle": False}, {"tail": "drop"}, "last rows would not be evaluated"),
    ],
)
def test_predictions_that_would_not_match_the_rows_are_refused(
    tmp_path, options, arguments, message
):
    args = make_args(tmp_path)
    with managed({"train": POINTS}, **options) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        trainer = StreamingTrainer(pieces.Line(), args, train_dataset=shard)
        with pytest.raises(ConfigError, match=message):
            trainer.predict(manager.get_dataset_shard("train", 0, **arguments))


def test_a_look_at_the_dataloader_changes_nothing(unbroken, tmp_path):
    args = make_args(tmp_path, num_train_epochs=1)
    with managed({"train": DOCUMENTS}) as manager:
        trainer = make_trainer(manager.get_dataset_shard("train", **stream_arguments(args)), args)
        batch = next(iter(trainer.get_train_dataloader()))
        trainer.train()
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}
    assert documents(trainer) == documents(unbroken)[:113]


def test_evaluating_on_a_shard_gives_the_loss_of_its_rows(tmp_path):
    args = make_args(tmp_path, eval_strategy="epoch")
    with managed({"train": POINTS, "valid": POINTS[:11]}, shuffle=False) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        valid = {"shard": manager.get_dataset_shard("valid", 0), "list": POINTS[:11]}
        trainer = StreamingTrainer(pieces.Line(), args, train_dataset=shard, eval_dataset=valid)
        trainer.train()
        last = trainer.evaluate(valid["shard"])["eval_loss"]
    shards, lists = (
        [entry[key] for entry in trainer.state.log_history if key in entry]
        for key in ("eval_shard_loss", "eval_list_loss")
    )
    assert shards == lists == [lists[0], last]


def test_the_documented_change_trains_and_resumes(unbroken, tmp_path):
    for resume in (None, checkpoint(unbroken, 10)):
        args = make_args(tmp_path, seed=0)
        names = {"model": pieces.make_model(), "args": args, "checkpoint": resume}
        names |= {"collator": pieces.make_collator(), "documents": DOCUMENTS}
        exec(changed_code("Hugging Face Trainer"), names)
        assert_same_weights(names["model"].state_dict(), unbroken.model.state_dict())


def test_the_policy_of_the_extra_examples_loads_and_samples(tmp_path):
    """That extra has the same lower bound, and no other environment runs it."""
    pieces.make_model().bfloat16().save_pretrained(tmp_path)
    pieces.make_tokenizer().save_pretrained(tmp_path)
    examples = Path(__file__).parents[3] / "examples"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(examples)
        policy = runpy.run_path(examples / "policies.py")["LanguageModel"](str(tmp_path))
    prompt = policy.encode("w3 w4")
    assert policy.decode(prompt) == "w3 w4"
    assert policy.logits(prompt[None]).dtype == torch.float32
    assert [0 < len(row) <= 4 for row in policy.sample(prompt, 2, 4)] == [True, True]


# Streams


def test_a_live_stream_is_acked_as_far_as_it_was_trained_on(tmp_path):
    args = make_args(tmp_path, max_steps=3)
    with tqasync.sync.open() as tq:
        tq.declare("train", tasks=["fit"])
        producer = threading.Thread(target=lambda: [put_documents(tq, [row]) for row in DOCUMENTS])
        producer.start()
        first, second = (make_trainer(make_stream(tq, args), args) for _ in range(2))
        first.train()
        second.train()
        producer.join()
        assert tq.status().partitions["train"].rows == 113 - 96
    assert documents(first) + documents(second) == list(range(96))


def test_short_steps_within_a_stream_are_one_optimiser_step_each(tmp_path):
    ends = [5, 21, 22, 38]

    class PutNext(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            put_documents(tq, DOCUMENTS[slice(*ends[state.global_step - 1 :][:2], 1)][:16])

    args = make_args(tmp_path, max_steps=4)
    with tqasync.sync.open() as tq:
        put_documents(tq, DOCUMENTS[:5])
        trainer = make_trainer(make_stream(tq, args, max_wait=0.01), args, callbacks=[PutNext()])
        trainer.train()
    steps = list(trainer.recorder.steps.values())
    assert [step[-1] + 1 for step in steps] == ends
    assert_same_weights(trainer.model.state_dict(), weights_after(steps))


def test_a_stream_that_ends_early_ends_the_training_with_a_checkpoint(tmp_path, caplog):
    args = make_args(tmp_path, max_steps=10**9)
    with tqasync.sync.open() as tq:
        put_documents(tq)
        tq.seal("train")
        trainer = make_trainer(make_stream(tq, args), args)
        trainer.train()
    assert documents(trainer) == list(range(113))
    assert "has ended after 8 steps" in caplog.text
    assert json.loads((tmp_path / "checkpoint-8" / "tqasync_state.json").read_text())["rows"] == 113


@pytest.mark.filterwarnings("ignore:mtime may not be reliable")  # Transformers 4, for quick saves
def test_the_last_steps_of_a_stream_that_ends_early_can_be_the_best(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 5, "load_best_model_at_end": True}
    args = make_args(tmp_path, max_steps=10**9, save_total_limit=1, **best)
    with tqasync.sync.open() as tq:
        put_documents(tq)
        tq.seal("train")
        trainer = make_trainer(make_stream(tq, args), args, eval_dataset=DOCUMENTS)
        trainer.train()
    assert [each["step"] for each in trainer.state.log_history if "eval_loss" in each] == [5, 8]
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]


@pytest.mark.parametrize(
    ("event", "flag", "trained"),
    [("on_substep_end", "should_training_stop", 0), ("on_step_end", "should_epoch_stop", 48)],
)
def test_a_callback_that_stops_neither_loses_nor_repeats_a_step(tmp_path, event, flag, trained):
    def stop(self, args, state, control, **others):
        setattr(control, flag, True)

    args, callback = (
        make_args(tmp_path, max_steps=3),
        type("Stop", (TrainerCallback,), {event: stop}),
    )
    with tqasync.sync.open() as tq:
        tq.declare("train", tasks=["fit"])
        put_documents(tq)
        make_trainer(make_stream(tq, args), args, callbacks=[callback]).train()
        after = make_trainer(make_stream(tq, args), args)
        after.train()
    assert documents(after) == list(range(trained, trained + 48))


def test_a_callback_that_ends_an_epoch_within_a_streams_step_loses_no_row(tmp_path):
    class Stop(TrainerCallback):
        def on_substep_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step == 1

    args = make_args(tmp_path, max_steps=3)
    with tqasync.sync.open() as tq:
        tq.declare("train", tasks=["fit"])
        put_documents(tq)
        with pytest.raises(ConfigError, match="ended the epoch within a step"):
            make_trainer(make_stream(tq, args), args, callbacks=[Stop]).train()
        after = make_trainer(make_stream(tq, args), args)
        after.train()
    assert documents(after) == list(range(16, 64))


def test_a_stream_resumes_with_the_queues_checkpoint_and_is_refused_if_its_rows_are_gone(tmp_path):
    class SaveQueue(TrainerCallback):
        def on_save(self, args, state, control, **others):
            tq.checkpoint(f"{args.output_dir}/checkpoint-{state.global_step}/queue")

    args = make_args(tmp_path, max_steps=7)
    with tqasync.sync.open() as tq:
        tq.declare("train", tasks=["fit"])
        put_documents(tq)
        first = make_trainer(make_stream(tq, args), args, callbacks=[SaveQueue()])
        first.train()
        with pytest.raises(ConfigError, match="freed"):
            make_trainer(make_stream(tq, args), args).train(checkpoint(first, 5))
    with tqasync.sync.open(restore=f"{checkpoint(first, 5)}/queue") as tq:
        resumed = make_trainer(make_stream(tq, args), args)
        resumed.train(checkpoint(first, 5))
    assert documents(resumed) == list(range(80, 112))
    assert_same_weights(resumed.model.state_dict(), first.model.state_dict())


# Two ranks


def test_two_ranks_killed_in_the_second_epoch_resume_on_one(folder, unbroken, two_ranks):
    launch.assert_resumes_as_unbroken(folder / "killed", unbroken, make_args(folder / "killed"))


def test_one_rank_resumes_on_two_with_workers(folder, unbroken, two_ranks):
    first, second = results(folder / "resumed")
    expected = documents_by_step(unbroken.recorder.steps)
    found = documents_by_step(first["steps"], second["steps"])
    assert found == {step: expected[step] for step in range(5, 16)}
    assert_same_weights(second["weights"], unbroken.model.state_dict())


def test_a_rank_without_rows_that_counts_only_its_own_tokens_adds_no_nan(folder, two_ranks):
    for result in results(folder / "own_token_counts"):
        assert all(weight.isfinite().all() for weight in result["weights"].values())


def test_two_ranks_train_on_a_stream_once(folder, two_ranks):
    launch.assert_stream_was_trained_on_once(folder / "stream")


def test_a_mean_loss_weighs_each_row_of_an_uneven_step_alike(folder, two_ranks):
    steps = [default_data_collator(rows) for rows in (POINTS[:16], POINTS[16:])]
    for result in results(folder / "line"):
        assert_same_weights(result["weights"], pieces.descend(pieces.Line(), 2 * steps))


def test_predictions_on_a_split_shard_have_each_row_once(folder, two_ranks):
    for result in results(folder / "line"):
        assert result["labels"] == [point["labels"] for point in POINTS[:17]]


def test_a_plain_trainer_or_accelerator_is_refused_on_two_ranks(folder, two_ranks):
    for rank, message in enumerate(results(folder / "sharded_again")):
        assert f"would shard <Shard of dataset 'train' for dp_rank {rank}> a second" in message
    messages, _ = results(folder / "dispatched")
    assert ["on rank 0 only (dispatch_batches)" in message for message in messages] == [True] * 3


# Refusals


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ({"batch_size": 8}, {}, "batch_size=8, not 16"),
        ({"micro_batch_size": None}, {}, "micro_batch_size=16, not 2"),
        ({"rank": tqasync.Rank(0, 2)}, {}, "dp_size=2.*, not Rank"),
        ({"rank": None}, {}, "rank=None"),
        ({"tail": "drop"}, {}, "tail='drop', not 'keep'"),
        ({"ack": "manual"}, {}, "`ack`"),
        ({"ack_lag": 1}, {}, "`ack_lag`"),
        ({"max_steps": 3}, {}, "`max_steps`"),
        ({"max_tokens": 9, "balance": "input_ids", "micro_batch_size": None}, {}, "`max_tokens`"),
        ({"mini_batches": 2}, {}, "`mini_batches`"),
        ({"passes": 2}, {}, "`passes`"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({}, {"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({}, {"max_steps": -1}, "needs max_steps.*may still be put"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, arguments, changes, message):
    args = make_args(tmp_path, **{"max_steps": 3} | changes)
    with tqasync.sync.open() as tq, pytest.raises(ConfigError, match=message):
        make_trainer(make_stream(tq, args, **arguments), args)


def test_what_is_no_dataset_to_train_or_evaluate_on_is_refused(tmp_path):
    args = make_args(tmp_path, max_steps=3)
    with tqasync.sync.open() as tq:
        stream = make_stream(tq, args)
        with pytest.raises(ConfigError, match="not a StreamingDataLoader"):
            make_trainer(tqasync.StreamingDataLoader(stream), args)
        with pytest.raises(ConfigError, match="cannot be evaluated on"):
            make_trainer(stream, args, eval_dataset=stream)


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance", "sequential"])
def test_an_order_that_a_shuffled_shard_would_ignore_is_refused(tmp_path, strategy):
    args = make_args(tmp_path)
    if hasattr(args, "train_sampling_strategy"):
        args.train_sampling_strategy = strategy
    else:  # Transformers 4 has only this one
        args.group_by_length, strategy = True, "group_by_length"
    with pytest.raises(ConfigError, match=f"`{strategy}` would have no effect"):
        train_on_shard(args)


def test_a_sequential_order_is_accepted_for_a_shard_in_its_sources_order(tmp_path):
    args = make_args(tmp_path, max_steps=1)
    args.train_sampling_strategy = "sequential"
    assert documents(train_on_shard(args, options={"shuffle": False})) == list(range(16))


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        (DOCUMENTS[:9], {"dataloader_drop_last": True}, "fewer rows than one optimiser step"),
        ([{"text": "w1", "label": 0}], {}, r"takes none of the columns \['label', 'text'\]"),
    ],
)
def test_a_shard_with_nothing_to_train_on_is_refused(tmp_path, source, changes, message):
    with pytest.raises(ConfigError, match=message):
        train_on_shard(make_args(tmp_path, **changes), source=source)


def test_model_parallelism_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "get_tp_size", lambda self: 2)
    with pytest.raises(ConfigError, match="no tensor, context or sequence parallelism"):
        train_on_shard(make_args(tmp_path))


@pytest.mark.parametrize("collator", [None, pieces.make_collator()])
def test_a_plain_trainer_is_refused_a_shard_in_one_process_too(tmp_path, collator):
    with managed({"train": DOCUMENTS}) as manager:
        shard = manager.get_dataset_shard("train", 0)
        with pytest.raises(ConfigError, match=r"collator takes rows.*StreamingTrainer"):
            Trainer(pieces.make_model(), make_args(tmp_path), collator, shard).train()


def test_a_plain_trainer_is_refused_a_resume_that_would_skip_new_rows(tmp_path):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            for batch, _ in stream:
                yield {"input_ids": batch["input_ids"][0].tolist()}

    args = make_args(tmp_path, max_steps=2, save_steps=1)
    with tqasync.sync.open() as tq:
        put_documents(tq)
        stream = make_stream(tq, args, batch_size=1, micro_batch_size=1)
        trainer = Trainer(pieces.make_model(), args, pieces.make_collator(), Rows())
        trainer.train()
        with pytest.raises(ConfigError, match="discard rows that were never trained on"):
            trainer.train(checkpoint(trainer, 1))


def test_a_plain_trainer_is_refused_a_loader(tmp_path):
    with managed({"train": DOCUMENTS}) as manager:
        loader = tqasync.StreamingDataLoader(manager.get_dataset_shard("train", 0))
        with pytest.raises(ConfigError, match="is no dataset for a torch DataLoader or a Trainer"):
            Trainer(pieces.make_model(), make_args(tmp_path), train_dataset=loader).train()
