"""The requests of rollouts and trainers, for a driver that has no sockets."""

import numpy as np
from msgspec import msgpack

from tests.controller.driver import CELL, Driver
from tqasync import _wire as wire
from tqasync._schema import Field
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.priority import Priority

FIELDS = {"ids": Field("ragged", "int64", (-1,))}


def new_driver():
    return Driver(samplers={"group": WholeGroups, "priority": Priority})


def config_for(ranks, **arguments):
    return wire.TaskConfig(fields=("ids",), ranked=True, dp_size=ranks, **arguments)


def put(client, lengths, *, tags=None, grouping=None, version=None):
    """Put rows of these lengths into partition "train", and give their ids."""
    driver, rows = client.driver, len(lengths)
    blob = wire.StoredBlob(f"blob {driver.new_id()}", CELL * rows, rows)
    driver.storage[blob.name] = lengths
    cells = np.zeros((rows, 4), np.uint32)
    cells[:, wire.OFFSET], cells[:, wire.SIZE] = CELL * np.arange(rows), lengths
    revision = driver.machine.ledger.partitions["train"].schema.revision
    header = wire.WriteHeader(
        "train", rows, blob.nbytes, revision, FIELDS, grouping=grouping, version=version
    )
    encoded = tags and list(map(msgpack.encode, tags))
    first = client.call(wire.Write, header, [blob], bytearray(cells), encoded).first
    return list(range(first, first + rows))


def retag(client, ids, tags):
    header = wire.WriteHeader("train", len(ids), 1, 0, {}, wire.pack_ids(ids))
    client.call(wire.Write, header, [], bytearray(), list(map(msgpack.encode, tags)))


def micro_batches(lease):
    """The row ids of each micro-batch of a share, padding included."""
    ids = iter(wire.unpack_ids(lease.offer.row_metadata.ids).tolist())
    return [[next(ids) for _ in range(size)] for size in lease.offer.micro_batches]


def ack(stream, lease):
    stream.settle(lease, sorted(lease.pending))
