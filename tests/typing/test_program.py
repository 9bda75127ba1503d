"""The typed program runs, and the keywords that a type checker sees are those that work."""

import inspect
from dataclasses import MISSING, fields
from typing import get_type_hints

import pytest

import tqasync
from tests.typing import program
from tqasync._client.streaming.options import StreamOptions
from tqasync._settings import Settings


async def test_the_async_program_runs(tmp_path):
    await program.main(tmp_path)


def test_the_blocking_program_runs(tmp_path):
    program.blocking_main(tmp_path)


def test_stream_arguments_equal_the_stream_options():
    options = get_type_hints(StreamOptions)
    del options["partition"], options["_"]
    assert get_type_hints(tqasync.StreamArguments) == options
    required = {field.name for field in fields(StreamOptions) if field.default is MISSING}
    assert tqasync.StreamArguments.__required_keys__ == required - {"partition"}


def test_a_shard_takes_the_arguments_of_a_ranks_dataset_and_requires_none():
    expected = get_type_hints(tqasync.DatasetArguments)
    del expected["rank"], expected["lease_timeout"]  # which ranks refuse
    for name in ("task", "fields", "batch_size", "epoch", "prefetch"):
        expected[name] |= None
    assert get_type_hints(tqasync.ShardArguments) == expected
    assert not tqasync.ShardArguments.__required_keys__


def test_open_settings_equal_the_settings():
    assert {"storage", "address", *get_type_hints(tqasync.OpenSettings)} == {*Settings.model_fields}
    assert not tqasync.OpenSettings.__required_keys__


@pytest.mark.parametrize("call", [tqasync.stream, tqasync.StreamingDataset])
def test_a_signature_shows_each_stream_argument_with_its_type_and_default(call):
    shown = inspect.signature(call).parameters
    expected = dict(inspect.signature(tqasync.Queue.stream).parameters)
    del expected["self"], expected["partition"]
    assert {name: shown[name] for name in expected} == expected
