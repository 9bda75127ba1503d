"""A message that makes no sense is refused before anything has changed."""

import math

import pytest
from msgspec.structs import replace

from tests.controller.driver import Driver, snapshot
from tqasync import ConfigError, LeaseLost
from tqasync import _wire as wire
from tqasync._schema import Declaration, Field, Inference

TASK = ("p", "t", 0)
PLAN = wire.TaskConfig(("x",), 1)
FIRST_TWICE = wire.pack_ids([0, 0])


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def client(driver):
    client = driver.connect()
    client.put("p", [{"x": 1}, {"x": 2}])
    return client


def refused(client, kind, *arguments, **more):
    before = snapshot(client.driver.machine.ledger)
    with pytest.raises(ConfigError, match="a request is malformed"):
        client.call(kind, *arguments, **more)
    assert snapshot(client.driver.machine.ledger) == before


@pytest.mark.parametrize(
    "change",
    [
        {"rows": -2},
        {"rows": 3},
        {"nbytes": -1},
        {"nbytes": 1},
        {"partition": ""},
        {"version": 2**63},
        {"ids": b"odd"},
        {"ids": FIRST_TWICE},
        {"keys": ["a", "a"]},
        {"keys": ["a", "b", "b"]},
        {"grouping": wire.FixedGroups(["g"], 2)},
        {"grouping": wire.FixedGroups(["g", "g"], 0)},
        {"fields": {"x": Field("dense", "float32")}},
        {"fields": {"x\x1finner": Field("dense", "int64")}},
        {"fields": {"y": Field("ragged", "int64", (2,))}},
        {"fields": {"y": Field("dense", "int64", (-1,))}},
    ],
    ids=str,
)
def test_a_write_whose_header_makes_no_sense_is_refused_and_its_blob_deleted(client, change):
    header, blobs, cells = client.store("p", [{"x": 3}, {"x": 4}])
    refused(client, wire.Write, replace(header, **change), blobs, cells)
    assert list(client.driver.storage.values()) == [[1, 2]]


@pytest.mark.parametrize(
    "change",
    [
        {"cells": bytearray(15)},
        {"tags": []},
        {"tags": [b""]},
        {"tags": [b"\x01"]},
        {"tags": [b"\x81\x01\x01"]},
        {"tags": [b"\x81\xa1a" * 5000]},
        {"timeout": math.nan},
        {"timeout": -1.0},
    ],
    ids=lambda change: f"{change!r:.30}",
)
def test_a_write_whose_parts_make_no_sense_is_refused(client, change):
    header, blobs, cells = client.store("p", [{"x": 3}])
    refused(client, wire.Write, header, blobs, **{"cells": cells} | change)


def write_of(client, field, inference=Inference("values")):  # noqa: B008 - it is frozen
    """The arguments of a write that gives the field "y" this type."""
    header, *rest = client.store("p", [{"y": 3}])
    inferred = {"y": inference} if inference else {}
    return replace(header, fields={"y": field}, inferred=inferred), *rest


@pytest.mark.parametrize(
    ("old", "inference", "new"),
    [
        (Field("dense", "int64"), None, Field("dense", "float64")),
        (Field("dense", "int64"), Inference("values", 53), Field("dense", "float32")),
        (Field("dense", "float32"), Inference("values"), Field("dense", "int64")),
        (Field("dense", "bool"), Inference("values"), Field("ragged", "bool", (-1,))),
        (Field("dense", "bool", (2**32,)), Inference("stacked"), Field("ragged", "bool", (-1,))),
        (Field("object"), Inference("arrays"), Field("dense", "bool")),
    ],
    ids=["strict", "rounded", "narrower", "no such axis", "too long", "objects"],
)
def test_a_widening_that_would_change_values_is_refused(client, old, inference, new):
    client.call(wire.Write, *write_of(client, old, inference))
    refused(client, wire.Write, *write_of(client, new, inference))


def test_a_write_that_waited_is_checked_against_the_schema_that_it_then_meets():
    client, replies = Driver(capacity=16).connect(), []
    narrow = Field("dense", "bool")
    [first] = client.put("p", [{"x": 1}])
    second = client.call(wire.Write, *write_of(client, narrow)).first
    header, *rest = write_of(client, narrow)
    future = replace(header, revision=header.revision + 1)
    client.send(wire.Write(client.driver.new_id(), future, *rest), replies.append)
    wider, *rest = write_of(client, Field("dense", "float32"))
    client.call(wire.Write, replace(wider, ids=wire.pack_ids([second])), *rest)
    client.call(wire.Clear, "p", wire.pack_ids([first]))
    [reply] = replies
    assert isinstance(reply, wire.Failed)
    assert client.call(wire.Describe, "p").schema.fields["y"].dtype == "float32"


def test_a_write_that_names_the_blob_of_other_rows_does_not_have_it_deleted(driver, client):
    [theirs], other = driver.storage, driver.connect()
    header, _, cells = other.store("q", [{"x": 3}])
    refused(other, wire.Write, header, [wire.StoredBlob(theirs, 8, 1)], cells)
    assert driver.storage[theirs] == [1, 2]


@pytest.mark.parametrize(
    "request_",
    [
        (wire.Clear, "p", b"odd"),
        (wire.Clear, "p", FIRST_TWICE),
        (wire.Locate, "p", b"odd"),
        (wire.SetVersion, "p", 2**63),
        (wire.WaitVersion, "p", 1, math.nan),
        (wire.Declare, "q", Declaration(capacity=-1)),
        (wire.Join, "s", TASK, replace(PLAN, batch_size=0), wire.ConsumerParams()),
        (
            wire.Join,
            "s",
            TASK,
            replace(PLAN, batch_size=3, micro_batch_size=2),
            wire.ConsumerParams(),
        ),
        (wire.Join, "s", TASK, replace(PLAN, ranked=True, dp_size=2), wire.ConsumerParams((2, 0))),
        (wire.Join, "s", TASK, PLAN, wire.ConsumerParams(max_wait=math.nan)),
        (wire.Seek, TASK, PLAN, (0, 0), wire.Watermark(cursor=math.nan)),
    ],
    ids=lambda request: request[0].__name__,
)
def test_other_requests_that_make_no_sense_are_refused(client, request_):
    refused(client, *request_)


def test_no_client_moves_or_takes_the_stream_of_another(driver, client):
    stream, other = client.join(TASK, PLAN), driver.connect()
    stream.ask()
    [step] = stream.leases
    other.tell(wire.Ack(TASK, stream.id, (step,)))
    refused(other, wire.Next, TASK, stream.id, (step,))
    refused(other, wire.Leave, TASK, stream.id)
    refused(other, wire.Join, stream.id, TASK, PLAN, wire.ConsumerParams())
    assert client.status().partitions["p"].tasks["t"].done == 0


@pytest.mark.parametrize("lease_ref", [{"step": 99}, {"positions": (5,), "only_padding": True}])
def test_rows_that_were_never_leased_cannot_be_consumed(client, lease_ref):
    stream = client.join(TASK, replace(PLAN, ranked=True, dp_size=1))
    stream.ask()
    with pytest.raises(LeaseLost):
        client.put(
            "q", [{"x": 3}], consumes=replace(stream.lease_ref(stream.begun[0], [0]), **lease_ref)
        )


def test_a_reservation_that_was_never_made_gives_no_room():
    client = Driver(capacity=8).connect()
    client.put("p", [{"x": 1}])
    with pytest.raises(TimeoutError):
        client.call(wire.Write, *client.store("p", [{"x": 2}]), reservation=99, timeout=0.0)


def test_offers_do_not_pile_up_for_a_consumer_that_has_stopped(driver):
    producer, stopped, busy = driver.connect(), driver.connect(), driver.connect()
    sleeper, worker = stopped.join(TASK, PLAN), busy.join(TASK, PLAN, prefetch=0)
    sent, receive = [], sleeper.receive
    sleeper.receive = lambda message: (sent.append(message), receive(message))
    for number in range(200):
        producer.put("p", [{"x": number}])
        worker.ask()
    assert (len(worker.begun), len(sent)) == (200, 2 * 64)

    producer.put("p", [{"x": 200}, {"x": 201}])
    sleeper.ask()
    assert (len(sleeper.begun), len(sleeper.offers)) == (1, 1)
