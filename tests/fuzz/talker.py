"""Makes up a client's messages, most of them sensible enough to reach deep into the controller."""

import itertools

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from tests.fuzz.feeder import Feeder
from tqasync import _wire as wire
from tqasync._schema import Declaration, Field

PARTITIONS = ["p", "p", "p", "q"]
TYPES = {"x": Field("dense", "int64"), "y": Field("ragged", "int64", (-1,)), "z": Field("object")}
SAMPLERS = {
    "fifo": {},
    "shuffle": {"seed": 1, "window": 3},
    "group": {"drop_uniform": "n"},
    "priority": {"tag": "n", "alpha": 1.0, "max_size": 8, "max_times_sampled": 2},
}
WORDS = [*PARTITIONS, *TYPES, *SAMPLERS, "t", "u", "n", "k0", "dense", "ragged", "object", "pad"]


class Talker:
    """It remembers what it was told, to name real rows, steps and groups later."""

    def __init__(self, rng):
        self.rng = rng
        self.words = list(WORDS)
        self._new_id = itertools.count(1).__next__
        self._id = 0
        self._revisions = {}
        self._asked = {}
        self._plans = {}
        self._joins = []
        self._offers = []
        self._recalls = [0.0]
        self._groups = []
        self._reserved = []
        self._values = []
        self._rows = [0]
        self._marks = [wire.Watermark()]
        self._feeder = Feeder(rng, PARTITIONS)

    def hear(self, message):
        request = self._asked.get(getattr(message, "id", None))
        self._feeder.hear(request, message)
        if isinstance(message, wire.Begin):
            self._marks.append(message.mark)
        elif isinstance(message, wire.Offer):
            self._offers += message.split()
        elif isinstance(message, wire.Consent):
            self._marks += (begin.mark for begin in message.steps)
        elif isinstance(message, wire.Recall):
            self._recalls.append(message.time)
        elif isinstance(message, wire.GroupAdmitted) and isinstance(request, wire.OpenGroup):
            self._groups.append((request, message.group))
        elif isinstance(request, wire.Write | wire.Reserve):
            if isinstance(message, wire.Reserved):
                self._reserved.append(request)
            if isinstance(message, wire.Written):
                self._rows += range(message.first, message.first + request.header.rows)
            if schema := getattr(message, "schema", None):
                self._revisions[request.header.partition] = schema.revision

    def say(self):
        self._id = self._new_id()
        kinds = {self._write: 8, self._join: 2, self._move: 8, self._other: 3, self._ending: 0.5}
        kinds |= {self._load: 1, lambda: self._feeder.say(self._id): 2}
        [make] = self.rng.choices(list(kinds), list(kinds.values()))
        message = self._asked[self._id] = make()
        return message

    def _maybe(self, value, chance=0.3):
        return value if self.rng.random() < chance else None

    def _recent(self, things):
        return self.rng.choice(things[-4:]) if things else None

    def _ids(self, count):
        pool = [*dict.fromkeys(self._rows[-12:]), *[-1] * count]
        return wire.pack_ids(self.rng.sample(pool, count))

    def _lease_ref(self):
        offer = self._recent(self._offers)
        join = next((each for each in self._joins if offer and each.stream == offer.stream), None)
        if join is None:
            return None
        share = range(offer.start, offer.start + offer.layout.rows)
        positions = tuple(self.rng.sample(share, self.rng.choice([1, len(share)])))
        padding = set(positions) <= set(offer.padding)
        return wire.LeaseRef(
            join.task, join.stream, join.params.rank_id, offer.step, positions, padding
        )

    def _header(self):
        rng, maybe = self.rng, self._maybe
        partition, rows = rng.choice(PARTITIONS), rng.randint(1, 4)
        fields = {name: TYPES[name] for name in rng.sample(list(TYPES), rng.choice([0, 1, 3, 3]))}
        ids, keys, grouping = maybe(self._ids(rows), 0.2), None, None
        if ids is None:
            keys = maybe([f"k{n}" for n in rng.sample(range(12), rows)])
            grouping = maybe(wire.FixedGroups([self._id // 4 + n // 2 for n in range(rows)], 2))
            if entered := maybe(self._recent(self._groups)):
                partition, grouping = entered[0].partition, entered[1]
        partition, batch_id = maybe(self._feeder.batch_id()) or (partition, None)
        version = rng.choice([rng.randrange(3), [rng.randrange(3) for _ in range(rows)]])
        return wire.WriteHeader(
            partition, rows, 8 * rows * len(fields) + 64, self._revisions.get(partition, 0), fields,
            ids, keys, maybe(self._lease_ref(), 0.15), grouping, maybe(version, 0.1),
            batch_id, caller=maybe(self._caller()),
        )  # fmt: skip

    def _caller(self):
        return wire.Caller(tuple(join.task[:2] for join in self._joins[-2:]), self._maybe("b"))

    def _shared_values(self, header):
        """The last field's value: in a new blob, or in one that an earlier write has named."""
        earlier, cell = self._maybe(self._recent(self._values)), np.uint32([0, 0, 1, 0]).tobytes()
        name, fields = earlier or f"values-{self._id}", tuple(header.fields)[-1:]
        self._values.append(name)
        nbytes, of_group = 0 if earlier else 8, self.rng.random() < 0.7
        return [wire.SharedValues(name, nbytes, fields, cell, not earlier, of_group)]

    def _write(self):
        rng, maybe = self.rng, self._maybe
        if rng.random() < 0.1:
            return wire.Reserve(self._id, self._header(), maybe(1.0))
        reserve = maybe(self._recent(self._reserved), 0.2)
        header = reserve.header if reserve else self._header()
        values = maybe(self._shared_values(header), 0.2) if header.fields else None
        count = header.rows * (len(header.fields) - bool(values))
        cells = np.zeros((count, 4), np.uint32)
        cells[:, wire.OFFSET], cells[:, wire.SIZE] = 8 * np.arange(count), 1
        shared = rng.random() < 0.2
        name = f"shared-{self._id // 8}" if shared else f"own-{self._id}"
        self.words.append(name)
        blobs = [wire.StoredBlob(name, 8 * count, header.rows, shared)] if count else []
        tags = [msgpack.encode({"n": rng.randint(1, 3)}) for _ in range(header.rows)]
        return wire.Write(
            self._id, header, blobs, bytearray(cells), maybe(tags, 0.8), reserve and reserve.id,
            maybe(1.0), values,
        )  # fmt: skip

    def _config(self):
        rng, maybe = self.rng, self._maybe
        sampler, ranked = rng.choice(["fifo", *SAMPLERS]), rng.random() < 0.5
        balance, micro = maybe("y", 0.2), maybe(1)
        return wire.TaskConfig(
            ("x", "y"), rng.randint(1, 3), micro, ranked,
            rng.choice([None, 1, 2]) if ranked else None,
            rng.choice([None, 1, 1, 2]) if ranked else 1,
            sampler, SAMPLERS[sampler], rng.choice(["keep", "pad", "drop"]), maybe(2), balance,
            maybe(2) if balance and not micro else None, maybe(("n",), 0.1) or (),
            maybe(2, 0.1) or 1, maybe(2, 0.2) or 1, maybe(2, 0.1) or 1, maybe("n", 0.05),
        )  # fmt: skip

    def _join(self):
        rng, maybe = self.rng, self._maybe
        partition = maybe(self._feeder.partition()) or rng.choice(PARTITIONS)
        task = (partition, rng.choice("ttu"), rng.choice([0, 0, 0, 1]))
        config = self._plans[task] = maybe(self._plans.get(task), 0.9) or self._config()
        rank_id = (
            rng.randrange(config.dp_size or 1 + config.ranked),
            rng.randrange(config.replicas or 1),
        )
        manual, prefetch = rng.random() < 0.5, rng.randrange(3)
        params = wire.ConsumerParams(
            rank_id, manual, prefetch, maybe(3, 0.1), maybe(0.5), maybe(6, 0.1)
        )
        params = replace(params, progress=rng.random() < 0.3)
        self._joins.append(wire.Join(self._id, f"s{self._id}", task, config, params))
        self.words.append(f"s{self._id}")
        return self._joins[-1]

    def _load(self):
        join = self._recent(self._joins) or self._join()
        task, config, mark = join.task, join.config, self._recent(self._marks)
        return self.rng.choice(
            [
                wire.Seek(self._id, task, config, join.params.rank_id, mark),
                wire.SeekAll(self._id, task[0], [wire.TaskPosition(task, config, mark)]),
                wire.GetPositions(self._id, task[0]),
            ]
        )

    def _move(self):
        rng, join, lease_ref = self.rng, self._recent(self._joins), self._lease_ref()
        if join is None:
            return self._join()
        steps = tuple(each.step for each in self._offers[-6:] if rng.random() < 0.4)
        ahead, offer = rng.choice([0, 2, wire.MAX_AHEAD]), self._recent(self._offers)
        match rng.randrange(15):
            case 0:
                return wire.Ack(join.task, join.stream, steps)
            case 5 | 6 if offer:
                return wire.Ack(join.task, offer.stream, steps, offer.step, ahead)
            case 7:
                return wire.Recalled(join.task, join.stream, self._recent(self._recalls))
            case 1:
                lost, yielded = rng.random() < 0.5, self._maybe(0)
                return wire.Leave(self._id, join.task, join.stream, steps, lost, yielded)
            case 2 | 3 | 4 if lease_ref:
                return wire.Settle(self._id, lease_ref, self._ids(2), rng.random() < 0.5)
        return wire.Next(self._id, join.task, join.stream, steps, self._maybe(1.0), ahead)

    def _other(self):
        rng, maybe, id = self.rng, self._maybe, self._id
        partition, entered = rng.choice(PARTITIONS), self._recent(self._groups)
        declaration = Declaration(
            maybe(("t", "u")) or (), maybe({"y": 0}) or {}, maybe({"x": "int64"}) or {}, maybe(2),
            maybe(600), maybe(1), maybe(3, 0.1),
        )  # fmt: skip
        return rng.choice(
            [
                wire.Declare(id, partition, declaration),
                wire.Describe(id, partition),
                wire.FindDeleted(id, [partition]),
                wire.Find(id, partition, maybe(["k0"]), maybe({"n": 1}) or {}, maybe(("x",))),
                wire.Find(id, partition, lost=id % 2 == 0, limit=maybe(2)),
                wire.Locate(id, partition, wire.pack_ids(self._rows[-2:]), maybe(("x",))),
                wire.Clear(id, partition, maybe(self._ids(2), 0.8)),
                wire.OpenGroup(
                    id,
                    partition,
                    rng.choice([id, "g"]),
                    maybe(self._lease_ref()),
                    maybe(1.0),
                    reserve=maybe(rng.randrange(1000)) or 0,
                    caller=maybe(self._caller()),
                ),
                wire.ConfirmAdmission(id, entered[0].id if entered else 0),
                wire.CloseGroup(id, entered[0].id if entered else 0, rng.random() < 0.7),
                wire.DropGroup(id, partition, id // 4),
                wire.SetVersion(id, partition, id // 30),
                wire.WaitVersion(id, partition, rng.randrange(4), maybe(1.0)),
                wire.WatchVersion(id, partition, maybe(rng.randrange(4))),
                wire.WatchVersion(id, partition, maybe(0)),
                wire.Cancel(max(id - rng.randrange(10), 0)),
                wire.Discard([rng.choice(self.words)]),
                wire.BeginCheckpoint(id, maybe(1.0)),
                wire.ReadCheckpoint(id, max(id - rng.randrange(10), 0)),
                wire.Reclaim(id, maybe(1.0)),
                wire.ReleaseBlobs(rng.randrange(4)),
                wire.BeginRestore(id, b"\x80", [], maybe(1.0)),
                wire.Restore(id, b"\x80", [], maybe([])),
                wire.CaughtUp(),
                wire.Fragment(id, maybe(3) or 0, msgpack.encode(wire.Clear(id + 1, partition))),
                wire.Reassemble(id),
                wire.GetStatus(id),
                wire.Ping(id),
            ]
        )

    def _ending(self):
        rng, id, partition = self.rng, self._id, self.rng.choice(PARTITIONS)
        seal = wire.Seal(id, partition, rng.choice("ab"), self._maybe("why", 0.2), id % 2 == 0)
        return rng.choice([seal, seal, wire.Delete(id, partition), wire.Goodbye(id, id % 2 == 0)])
