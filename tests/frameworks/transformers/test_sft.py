"""`StreamingTrainer` in front of TRL's `SFTTrainer`."""

import pytest
import trl
from datasets import Dataset
from trl import SFTConfig

import tqasync
from tests.frameworks.documented import changed_code
from tests.frameworks.transformers import launch, pieces
from tests.frameworks.transformers.pieces import (
    TEXTS,
    assert_same_weights,
    make_args,
    make_stream,
    make_trainer,
    managed,
    train_on_shard,
)
from tqasync import ConfigError
from tqasync.integrations.transformers import StreamingTrainer, stream_arguments

pytestmark = pytest.mark.timeout(600)

TEMPLATE = "{% for turn in messages %}{{ turn.content }} <end> {% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def two_ranks(folder):
    return launch.run_on_two_ranks(folder, "stream_sft", "sharded_again_sft", "killed_sft")


def test_two_ranks_killed_in_the_second_epoch_resume_on_one(folder, two_ranks):
    unbroken = train_on_shard(make_args(folder / "unbroken", SFTConfig))
    seen = [n for step in unbroken.recorder.steps.values() for n in step]
    assert sorted(seen[:113]) == sorted(seen[113:]) == list(range(113))
    killed = folder / "killed_sft"
    launch.assert_resumes_as_unbroken(killed, unbroken, make_args(killed, SFTConfig))


def test_two_ranks_train_on_a_stream_once_though_they_looked_at_it(folder, two_ranks):
    launch.assert_stream_was_trained_on_once(folder / "stream_sft")


def test_a_plain_sft_trainer_is_refused_an_adapter_on_two_ranks(folder, two_ranks):
    messages = launch.results(folder / "sharded_again_sft")
    assert ["a second time" in message for message in messages] == [True, True]


def test_the_documented_change_trains(tmp_path):
    names = {"model": pieces.make_model(), "tokenizer": pieces.make_tokenizer()}
    names["args"] = make_args(tmp_path, SFTConfig, num_train_epochs=1)
    with managed({"train": TEXTS[:20]}, shuffle=False) as names["manager"]:
        exec(changed_code("TRL's SFTTrainer"), names)
    expected = pieces.weights_after([range(16), range(16, 20)])
    assert_same_weights(names["model"].state_dict(), expected)


def split_text(n, row):
    first, _, rest = row["text"].partition(" ")
    return {"prompt": f"{first} ", "completion": rest}


def conversation(n, row):
    turns = zip(("user", "assistant"), split_text(n, row).values(), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.mark.parametrize(
    ("convert", "changes"),
    [
        (split_text, {}),
        (conversation, {"dataloader_num_workers": 2}),
        (lambda n, row: row, {"max_length": 3}),
        (lambda n, row: row, {"padding_free": True, "max_length": None}),
        # Truncation leaves the first micro-batch, and half of the second, without a label.
        (
            lambda n, row: {"prompt": "w1 " * (9 if n < 3 else 1), "completion": "w2"},
            {"max_length": 5},
        ),
    ],
    ids=["completions", "conversations", "truncated", "padding-free", "dropped rows"],
)
def test_rows_are_prepared_as_sft_trainer_prepares_a_dataset(tmp_path, convert, changes):
    rows = [convert(n, row) for n, row in enumerate(TEXTS[:15])]
    args, tokenizer = make_args(tmp_path, SFTConfig, **changes), pieces.make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    found = train_on_shard(args, source=rows, processing_class=tokenizer)
    plain = trl.SFTTrainer(
        pieces.make_model(),
        make_args(tmp_path, SFTConfig, **changes | {"dataloader_num_workers": 0}),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    plain.train()
    assert found.state.global_step == plain.state.global_step == 2
    assert_same_weights(found.model.state_dict(), plain.model.state_dict())


def test_a_stream_resumes_though_it_was_looked_at(tmp_path):
    args = make_args(tmp_path, SFTConfig, max_steps=7)
    trainers = []
    for checkpoint in (None, str(tmp_path / "checkpoint-5")):
        with tqasync.sync.open() as tq:
            tq.declare("train", tasks=["fit"])
            pieces.put_documents(tq)
            trainers.append(make_trainer(make_stream(tq, args), args))
            trainers[-1].train(checkpoint)
    first, resumed = trainers
    assert resumed.recorder.steps == {5: list(range(80, 96)), 6: list(range(96, 112))}
    assert_same_weights(resumed.model.state_dict(), first.model.state_dict())


def test_evaluating_on_a_shard_gives_the_loss_of_its_rows(tmp_path):
    args = make_args(tmp_path, SFTConfig)
    with managed({"train": TEXTS, "valid": TEXTS[:11]}, shuffle=False) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        valid = manager.get_dataset_shard("valid", 0)
        trainer = make_trainer(shard, args, eval_dataset=valid)
        losses = [trainer.evaluate(each)["eval_loss"] for each in (None, valid)]
        with pytest.raises(ConfigError, match=r"none of the columns \['text'\].*tokenize"):
            trainer.predict(valid)
    assert losses == 2 * [trainer.evaluate(Dataset.from_list(TEXTS[:11]))["eval_loss"]]


def test_an_evaluation_shard_is_prepared_once_from_its_own_nested_values(tmp_path):
    calls = [{"city": "Paris"}, {"a": 1, "b": 2}, {"b": 2.5, "a": 4}, {"a": "A7"}]
    rows = [{"words": ["w1", "w2"], "call": call} for call in calls]
    seen = {}

    def to_text(row):
        seen[repr(row["call"])] = None
        row["words"].append("w3")
        return " ".join(row["words"])

    args = make_args(tmp_path, SFTConfig)
    with managed({"train": rows[:1], "valid": rows}, shuffle=False) as manager:
        shard = manager.get_dataset_shard("train", **stream_arguments(args))
        valid = {"valid": manager.get_dataset_shard("valid", 0)}
        trainer = make_trainer(shard, args, eval_dataset=valid, formatting_func=to_text)
        assert list(seen) == list(map(repr, calls))
        prepared = [row["input_ids"] for row in trainer.eval_dataset["valid"]]
        assert prepared == 4 * [[1, 2, 3, pieces.END]]
        seen.clear()
        losses = [trainer.evaluate(each) for each in (None, None, trainer.eval_dataset)]
        assert not seen
        losses.append(trainer.evaluate(valid))
    assert len({each["eval_valid_loss"] for each in losses}) == 1


def test_rows_that_are_left_without_a_label_are_counted(tmp_path, caplog):
    rows = [{"prompt": "w1 " * (9 if n % 3 else 1), "completion": "w2"} for n in range(15)]
    args = make_args(tmp_path, SFTConfig, max_length=5)
    train_on_shard(args, source=rows, options={"shuffle": False})
    first, last = (each.message for each in caplog.records if each.name.startswith("tqasync"))
    assert "dropped 1 of this rank's 2 rows" in first
    assert "dropped 20 of this rank's 30 rows" in last


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ({}, {"packing": True}, "`packing`.*padding_free"),
        ({}, {"shuffle_dataset": True}, "`shuffle_dataset`"),
        ({"max_deliveries": 1}, {}, "max_deliveries=1"),
        ({}, {}, "has no row left"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, arguments, changes, message):
    args = make_args(tmp_path, SFTConfig, max_steps=3, **changes)
    with tqasync.sync.open() as tq:
        tq.declare("train", tasks=["fit"])
        tq.seal("train")
        with pytest.raises(ConfigError, match=message):
            make_trainer(make_stream(tq, args, **arguments), args)


def test_bases_in_the_wrong_order_are_refused():
    with pytest.raises(ConfigError, match=r"class Reversed\(StreamingTrainer, SFTTrainer\)"):

        class Reversed(trl.SFTTrainer, StreamingTrainer):
            pass


def test_another_of_trls_trainers_is_refused(tmp_path):
    class Preferences(StreamingTrainer, trl.DPOTrainer):
        pass

    args = make_args(tmp_path, max_steps=3)
    with tqasync.sync.open() as tq, pytest.raises(ConfigError, match="SFTTrainer, not DPOTrainer"):
        Preferences(pieces.make_model(), args, train_dataset=make_stream(tq, args))
