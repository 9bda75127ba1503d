import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import tqasync
from tests.sources import gpt_cases as cases
from tests.sources.reading import column
from tqasync import DataConfig, ExecutionOptions, StreamingDataLoader
from tqasync.sources import gpt

WEIGHTED = ["30", "a", "70", "b"]


@pytest.fixture
def build(tmp_path):
    cases.write_corpora(tmp_path)
    return lambda items, **given: gpt(cases.data_path(tmp_path, items), **cases.ARGUMENTS | given)


def token_sets(parts):
    return [
        set(np.ravel(column(part, "tokens") + column(part, "labels"))) for part in parts if part
    ]


@pytest.mark.parametrize("case", cases.CASES)
def test_the_samples_and_their_order_are_megatrons(build, case):
    items, sizes = cases.CASES[case]
    found = [
        cases.summary(list(zip(column(part, "tokens"), column(part, "labels"), strict=True)))
        for part in build(items, sizes=sizes)
    ]
    assert found == json.loads(cases.RECORDED.read_text())[case]


def test_a_prefix_alone_is_a_list_of_one_and_a_folder_a_list_of_all(build, tmp_path):
    for data_path, items in [(tmp_path / "a", ["a"]), (str(tmp_path), ["a", "b"])]:
        train = gpt(data_path, **cases.ARGUMENTS).train
        assert column(train, "tokens") == column(build(items).train, "tokens")


def test_a_part_without_a_share_or_a_blend_without_a_size_is_none(build):
    assert build(["a"], split="9,0,1").valid is None
    train, valid, test = build(WEIGHTED, sizes=[10, 0])
    assert (len(train), valid) == (10, None)
    assert len(set(map(tuple, column(test, "tokens")))) == len(test) > 0


@pytest.mark.parametrize("items", [["a"], WEIGHTED])
def test_the_parts_share_no_token_even_when_split_again(build, items):
    train, valid, test = build(items, sizes=[700, 90, 41])
    tokens = token_sets([*tqasync.split(train, "3,1"), valid, test])
    assert len(set.union(*tokens)) == sum(map(len, tokens))


def test_changing_a_rows_labels_leaves_its_tokens(build):
    row = build(["a"]).train[0]
    tokens = row["tokens"].tolist()
    row["labels"][:] = -100
    assert row["tokens"].tolist() == tokens


def test_the_index_is_built_once_and_again_if_it_is_deleted(build, tmp_path, caplog):
    caplog.set_level("INFO", "tqasync.sources.cache")
    train = build(["a"], cache_dir=tmp_path / "cache").train
    rows = column(train, "tokens")
    assert column(pickle.loads(pickle.dumps(train)), "tokens") == rows
    assert sum("gpt-" in message for message in caplog.messages) == 1
    shutil.rmtree(tmp_path / "cache")
    assert column(train, "tokens") == rows
    assert column(build(["a"], cache_dir=tmp_path / "cache", seed=8).train, "tokens") != rows


@pytest.mark.parametrize(
    ("items", "given", "message"),
    [
        (["a"], {"split": "999,1"}, "valid share of .*a has 0 tokens.* make the share larger"),
        (["a"], {"seq_length": 5000}, "train share .* a sample needs 5001"),
        (WEIGHTED, {"split": "999,1", "sizes": [5, 5]}, "valid share of .*a has 0 tokens"),
        (["a"], {"seq_length": 0}, "seq_length must be"),
        (["a"], {"sizes": [1, 2, 3, 4]}, "three numbers at most"),
        (["a"], {"sizes": [-1]}, "a size must be an integer"),
        (["a"], {"sizes": 100}, "sizes must be"),
        (["a"], {"seed": 2**32}, "seed must be below"),
        (["1", "a", "b"], {}, "weights for only some"),
        (["missing"], {}, "missing"),
        ([], {}, "data_path is empty"),
    ],
)
def test_what_cannot_be_built_is_refused_at_once(build, items, given, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        build(items, **given)


def test_weights_and_prefixes_in_one_string_are_refused_with_advice():
    with pytest.raises(tqasync.ConfigError, match="give its words as a list"):
        tqasync.sources.gpt("30 a 70 b", 8, split="9,1")


def test_one_weight_for_several_corpora_is_refused(build, tmp_path):
    with pytest.raises(tqasync.ConfigError, match="one weight for 2 corpora"):
        build(["1", f"{tmp_path}/*.idx"])


@pytest.mark.parametrize(
    ("change", "name"), [({"seed": 8}, "seed of the samples"), ({"split": "81,11,8"}, "sequences")]
)
async def test_a_state_of_other_samples_is_refused(tq, build, change, name):
    read = {"task": "t", "fields": ["tokens"], "batch_size": 2, "rank": tqasync.Rank(0, 1)}
    async with tq.feed("p", build(WEIGHTED, sizes=[40]).train):
        stream = tq.stream("p", **read)
        await anext(stream)
        state = stream.state_dict()
    await tq.delete("p")
    async with tq.feed("p", build(WEIGHTED, sizes=[40], **change).train):
        with pytest.raises(tqasync.ConfigError, match=name):
            await tq.stream("p", **read).load_state_dict(state)


def test_samples_are_shuffled_sharded_and_resumed(build):
    train = build(WEIGHTED, sizes=[40]).train
    config = DataConfig("all", ExecutionOptions(batch_size=8, shuffle=True))

    def run(state=None):
        with (
            tqasync.sync.open() as tq,
            tqasync.sync.DatasetManager(tq, {"train": train}, config, 1) as manager,
            StreamingDataLoader(manager.get_dataset_shard("train", 0, batch_size=4)) as loader,
        ):
            if state:
                loader.load_state_dict(state)
            return [(batch, loader.state_dict()) for batch, _ in loader]

    batches, states = zip(*run(), strict=True)
    tokens, labels = (
        torch.cat([batch[name] for batch in batches]) for name in ("tokens", "labels")
    )
    assert (tokens.shape, tokens.dtype, len(tokens.unique(dim=0))) == ((40, 8), torch.int64, 40)
    assert torch.equal(tokens[:, 1:], labels[:, :-1])
    assert tokens.tolist() != column(train, "tokens")
    assert torch.equal(torch.cat([batch["tokens"] for batch, _ in run(states[2])]), tokens[12:])
