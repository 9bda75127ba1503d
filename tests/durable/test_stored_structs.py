"""Every struct that is stored or sent decodes from the bytes that a release wrote for it.

Structs are found by their tags and through their owners, so a class or a module may be renamed
freely. After renaming an attribute, add it to `RENAMED`.

Never rewrite a sample. After adding a fact, a message or an attribute, add a file of samples:
`python -m tests.durable.test_stored_structs tests/durable/fixtures/NEW/structs.jsonl`.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, get_args

import pytest
from msgspec import msgpack

from tests.durable.struct_samples import attributes, by_tag, is_struct, write_samples
from tqasync import Status
from tqasync import _wire as wire
from tqasync._controller.journal_writer import JournalBase, JournalEntry
from tqasync._controller.state.facts import Fact
from tqasync._formats import encoding
from tqasync._formats.checkpoint_file import CheckpointIndex
from tqasync._formats.encoding import encode
from tqasync._server.state_dir import Identity

RENAMED = {
    "attendees": "members",
    "entrant": "owner",
    "feeding": "feeds",
    "hollow": "emptied",
    "said": "sent",
    "seated": "entered",
    "spent": "consumed",
    "trail": "in_flight",
    "untidy": "orphan_writers",
    "facts.Departed.tidy": "clean",
    "feeding.Feeding.feeds": "records",
    "claim": "lease_ref",
    "intent": "header",
    "labels": "row_metadata",
    "lane": "cohort",
    "plan": "config",
    "seat": "rank_id",
    "shelf": "catalog",
    "shelves": "catalogs",
    "terms": "params",
    "checkpoints.TurnPage.freeze": "checkpoint_id",
    "feeds.Orders.orders": "assignments",
    "rollouts.Exit.entry": "open_id",
    "sessions.Goodbye.tidy": "clean",
    "streams.Terms.lags": "has_ack_lag",
    "rows.Intent.turn": "batch_id",
    "sessions.Welcome.patience": "restart_timeout",
}
"""Today's name of each renamed attribute, by its name in the samples.

A name alone stands for every struct. After a struct's label in the samples, it stands for that one.
"""

UNIONS = {
    "fact": Fact,
    "to client": wire.ToClient,
    "to controller": wire.ToController,
    "greeting": wire.Welcome | wire.Refusal,
}
UNTAGGED = {
    "base": JournalBase,
    "entry": JournalEntry,
    "identity": Identity,
    "index": CheckpointIndex,
    "hello": wire.Hello,
}
STRUCTS = UNTAGGED | {
    f"{name}: {tag}": kind for name, union in UNIONS.items() for tag, kind in by_tag(union).items()
}

SAMPLES = defaultdict(list)
for path in sorted(Path(__file__).parent.glob("fixtures/*/structs.jsonl")):
    for sample in map(json.loads, path.read_text().splitlines()):
        SAMPLES[sample["name"]].append(sample)


def decode(sample):
    """Decodes a tagged struct as the product does: through its union."""
    family = sample["name"].partition(":")[0]
    return encoding.decode((UNIONS | UNTAGGED)[family], bytes.fromhex(sample["encoded"]))


def current_name(label, name):
    return RENAMED.get(f"{label}.{name}") or RENAMED.get(name, name)


def check(value, expected, where, checked):
    """Asserts that a value is as its sample describes, and notes each attribute in `checked`."""
    match expected:
        case {"struct": label, "attributes": stored}:
            stored = {current_name(label, name): item for name, item in stored.items()}
            names = [attribute.name for attribute in attributes(type(value))]
            assert [name for name in names if name in stored] == list(stored), where
            for name, item in stored.items():
                check(getattr(value, name), item, f"{where}.{name}", checked)
                checked.add((type(value), name))
        case {"array": items, "dtype": dtype}:
            assert (value.tolist(), value.dtype.name) == (items, dtype), where
        case {"bytes": text}:
            assert value == text.encode(), where
        case {"items": items}:
            check(list(value.items()), items, where, checked)
        case {"set": items}:
            assert isinstance(value, set | frozenset), where
            check(sorted(value), items, where, checked)
        case list():
            assert len(value) == len(expected), where
            for index, item in enumerate(expected):
                check(value[index], item, f"{where}[{index}]", checked)
        case _:
            assert (value, type(value)) == (expected, type(expected)), where


def contains(written, stored):
    """Whether encoded data has all that was stored, in place. It may have more attributes."""
    if isinstance(stored, dict):
        return all(key in written and contains(written[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(written) >= len(stored) and all(map(contains, written, stored))
    return written == stored


def attributes_within(annotation):
    """Every attribute of every struct in a type. A `Status` is never stored, and grows freely."""
    if not is_struct(annotation):
        for argument in get_args(annotation):
            yield from attributes_within(argument)
    elif annotation is not Status:
        for attribute in attributes(annotation):
            yield annotation, attribute.name
            yield from attributes_within(attribute.type)


def unsampled():
    """The structs that have no sample, or whose samples leave out an attribute."""
    checked = set()
    for name, samples in SAMPLES.items():
        for sample in samples:
            check(decode(sample), sample["value"], name, checked)
    return {
        name: kind
        for name, kind in STRUCTS.items()
        if name not in SAMPLES or not checked.issuperset(attributes_within(kind))
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_released_bytes_give_each_attribute_its_value(name):
    for sample in SAMPLES[name]:
        value = decode(sample)
        assert type(value) is STRUCTS[name]
        check(value, sample["value"], name, set())


@pytest.mark.parametrize("name", SAMPLES)
def test_a_struct_is_written_with_the_tag_keys_and_order_of_its_release(name):
    decoder = msgpack.Decoder(Any)
    for sample in SAMPLES[name]:
        stored = decoder.decode(bytes.fromhex(sample["encoded"]))
        assert contains(decoder.decode(encode(decode(sample))), stored)


def test_every_fact_message_and_attribute_has_a_sample():
    assert list(unsampled()) == []


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(exist_ok=True)
    write_samples(target, unsampled(), encode)
