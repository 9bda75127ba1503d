import pickle

import pytest
import torch

import tqasync
from tests.sources.reading import CODES, column, plain, stored, write_megatron
from tqasync.sources import megatron

DOCUMENTS = [[[1, 2], [3]], [], [[4, 5, 6]], [[], [7, 8, 9, 10]]]
TOKENS = [[1, 2, 3], [], [4, 5, 6], [7, 8, 9, 10]]


@pytest.fixture
def prefix(tmp_path):
    return write_megatron(tmp_path / "web.v1", DOCUMENTS)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("gap", [0, 3])
def test_documents_and_samples_are_read_in_every_dtype(tmp_path, dtype, gap):
    prefix = write_megatron(tmp_path / "a", DOCUMENTS, dtype, gap)
    assert column(megatron(prefix), "tokens") == TOKENS
    assert column(megatron(prefix, 4), "tokens") == [[1, 2, 3, 4], [5, 6, 7, 8]]


async def test_documents_are_ragged_and_samples_dense(tq, prefix):
    documents = (await stored(tq, prefix))["tokens"]
    samples = (await stored(tq, megatron(prefix, seq_length=5), partition="q"))["tokens"]
    assert (plain(documents), documents.is_nested, documents.dtype) == (TOKENS, True, torch.int64)
    assert torch.equal(samples, torch.arange(1, 11).view(2, 5))


@pytest.mark.parametrize("name", ["web.v1", "web.v1.idx", "web.v1.bin", "web*", "*.bin"])
def test_a_corpus_is_known_by_its_prefix_or_either_file(prefix, name):
    assert column(prefix.with_name(name), "tokens") == TOKENS


def test_a_pair_that_is_named_by_both_files_is_read_once(prefix):
    assert column(megatron([f"{prefix}.bin", f"{prefix}.idx"]), "tokens") == TOKENS


def test_several_corpora_are_one_source_that_can_be_sent_and_shuffled(prefix):
    write_megatron(prefix.with_name("wiki"), [[[70000]]], "i4")
    source = pickle.loads(pickle.dumps(megatron(prefix.with_name("w*")).shuffled(0)))
    assert sorted(column(source, "tokens")) == sorted([*TOKENS, [70000]])


def test_an_index_cut_anywhere_is_refused_at_once(prefix):
    index = prefix.with_name("web.v1.idx")
    whole = index.read_bytes()
    for size in range(len(whole)):
        index.write_bytes(whole[:size])
        with pytest.raises(tqasync.SchemaError, match=r"web\.v1\.idx is truncated"):
            megatron(prefix)


@pytest.mark.parametrize(
    ("offset", "byte", "message"),
    [
        (0, 0, "not a Megatron index"),
        (9, 2, "version 2"),
        (17, 9, "9 is not the code of a dtype"),
        (37, 255, "negative"),
        (-8, 9, "boundaries"),
        (-16, 1, "boundaries"),
    ],
)
def test_a_damaged_index_is_named(prefix, offset, byte, message):
    index = prefix.with_name("web.v1.idx")
    content = bytearray(index.read_bytes())
    content[offset] = byte
    index.write_bytes(content)
    with pytest.raises(tqasync.SchemaError, match=rf"web\.v1\.idx .*{message}"):
        len(megatron(prefix))


def test_a_cut_or_missing_bin_is_named(prefix):
    data = prefix.with_name("web.v1.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(tqasync.SchemaError, match=r"web\.v1\.bin is truncated"):
        len(megatron(prefix))
    data.unlink()
    with pytest.raises(tqasync.ConfigError, match=r"web\.v1\.idx has no \.bin"):
        megatron(prefix)
