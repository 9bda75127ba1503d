"""The requests of rollouts and trainers, for a driver that has no sockets."""

import numpy as np
from msgspec import msgpack

from tests.controller.driver import CELL, Driver
from tqasync import _wire as wire
from tqasync._schema import Field
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.priority import Priority

FIELDS = {"ids": Field("ragged", "int64", (-1,))}


def new_driver(**arguments):
    return Driver(samplers={"group": WholeGroups, "priority": Priority}, **arguments)


def config_for(ranks, *, fields=("ids",), **arguments):
    return wire.TaskConfig(fields=fields, ranked=True, dp_size=ranks, **arguments)


def store_shared(driver, field, value, nbytes):
    """Store a group's shared value, as its first put names it."""
    name = f"blob {driver.new_id()}"
    driver.storage[name] = [value]
    cells = np.zeros(4, np.uint32)
    cells[wire.SIZE] = 1
    return wire.SharedValues(name, nbytes, (field,), cells.tobytes(), is_new=True, of_group=True)


def put(client, lengths, *, tags=None, grouping=None, version=None, shared=None, row_bytes=CELL):
    """Put rows of these lengths into partition "train", and give their ids."""
    driver, rows = client.driver, len(lengths)
    blob = wire.StoredBlob(f"blob {driver.new_id()}", row_bytes * rows, rows)
    fields, nbytes = FIELDS, blob.nbytes
    if shared:
        fields = FIELDS | dict.fromkeys(shared.fields, Field("dense", "int64"))
        nbytes += shared.nbytes
    driver.storage[blob.name] = lengths
    cells = np.zeros((rows, 4), np.uint32)
    cells[:, wire.OFFSET], cells[:, wire.SIZE] = CELL * np.arange(rows), lengths
    revision = driver.machine.ledger.partitions["train"].schema.revision
    header = wire.WriteHeader(
        "train", rows, nbytes, revision, fields, grouping=grouping, version=version
    )
    encoded = tags and list(map(msgpack.encode, tags))
    write = header, [blob], bytearray(cells), encoded
    first = client.call(wire.Write, *write, shared=shared and [shared]).first
    return list(range(first, first + rows))


def retag(client, ids, tags):
    header = wire.WriteHeader("train", len(ids), 1, 0, {}, wire.pack_ids(ids))
    client.call(wire.Write, header, [], bytearray(), list(map(msgpack.encode, tags)))


def micro_batches(lease):
    """The row ids of each micro-batch of a share, padding included."""
    ids = iter(wire.unpack_ids(lease.offer.row_metadata.ids).tolist())
    return [[next(ids) for _ in range(size)] for size in lease.offer.micro_batches]


def mini_steps(lease):
    """The totals, and the row ids of each micro-batch, for each mini-step of a share."""
    offer = lease.offer
    if offer.mini_steps is None:
        return [(offer.totals, micro_batches(lease))]
    ids = wire.unpack_ids(offer.row_metadata.ids)
    return [
        (each.totals, [ids[rows].tolist() for rows in each.micro_batches])
        for each in offer.mini_steps
    ]


def ack(stream, lease):
    stream.settle(lease, sorted(lease.pending))
