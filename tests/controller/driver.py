"""Drives the state machine with wire messages and a made-up clock, and no sockets.

It plays the controller's driver, the storage and the clients. After every run it checks what must
always hold: a request is answered once, a blob is deleted once and not while a consumer may read
it, and the facts alone rebuild the ledger.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.journal_writer import JournalEntry
from tqasync._controller.machine import StateMachine
from tqasync._controller.persistence import restore
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.task import READY, WAITING
from tqasync._formats.encoding import decode, encode
from tqasync._schema import Declaration, Field
from tqasync.samplers.fifo import Fifo
from tqasync.samplers.shuffle import Shuffle

GRACE = 3.0
CELL = 8
"""Every cell is dense, and this many bytes long."""

_TO_CONTROLLER = msgpack.Decoder(wire.ToController)
_TO_CLIENT = msgpack.Decoder(wire.ToClient)


class Driver:
    def __init__(self, *, capacity=1 << 30, samplers=None, warn_after=30.0):
        factories = {"fifo": Fifo, "shuffle": Shuffle, **(samplers or {})}
        self.new_machine = partial(
            StateMachine,
            capacity=capacity,
            find_sampler=factories.__getitem__,
            grace=GRACE,
            warn_after=warn_after,
        )
        self.machine = self.new_machine()
        self.machine.ledger.journaled = True
        self.saved, self.log = encode(Snapshot()), []
        self.replayed = Ledger()
        self.facts = []
        self.storage = {}
        """For each blob, its cells' values in order."""

        self.clients = {}
        self.new_id = itertools.count(1).__next__

    def connect(self, process=None):
        session = f"session {self.new_id()}"
        self.machine.connect(session, f"{process or session}/0")
        client = self.clients[session] = Client(self, session)
        return client

    def wait(self, seconds):
        self.machine.tick(self.machine.clock.now + seconds)
        self.run_until_idle()

    def compact(self):
        self.saved, self.log = encode(self.machine.snapshot()), []

    def restart(self):
        """Go on with a new controller, which knows only what the old one has journaled."""
        before, now = snapshot(self.machine.ledger), self.machine.clock.now
        was_clearing = bool(self.machine.ledger.pending_work)
        self.machine = self.new_machine()
        self.machine.ledger.journaled = True
        self.machine.tick(now)
        later = [fact for entry in self.log for fact in decode(JournalEntry, entry).facts]
        self.machine.recover(decode(Snapshot, self.saved), later)
        while not was_clearing and (work := self.machine.ledger.pending_work):
            work.run_slice()
        blobs = self.machine.ledger.blobs
        assert self.storage.keys().isdisjoint(blobs.garbage)
        blobs.garbage.clear()
        assert snapshot(self.machine.ledger) == before
        for client in self.clients.values():
            client.come_back()
        self.run_until_idle()

    def run_until_idle(self):
        effects = self.machine.run_until_idle()
        assert self.machine.monitor.failure is None
        self.facts += effects.facts
        self._journal(effects.facts)
        for session, message in effects.messages:
            self.clients[session].receive(_TO_CLIENT.decode(msgpack.encode(message)))
        for blob in effects.garbage:
            del self.storage[blob]
        for session in effects.departed:
            for stream in self.clients.pop(session).streams.values():
                stream.forget()
        for client in self.clients.values():
            for stream in client.streams.values():
                for offer in stream.readable:
                    assert self.storage.keys() >= set(offer.layout.blobs.values())

    def _journal(self, new_facts):
        if self.machine.ledger.reloaded:  # by a restore, which no fact describes
            self.machine.ledger.reloaded = False
            self.compact()
            self.replayed = Ledger()
            restore.load(self.replayed, decode(Snapshot, self.saved))
            return
        self.log.append(encode(JournalEntry(new_facts, sent=[])))
        for fact in decode(JournalEntry, self.log[-1]).facts:
            if not isinstance(fact, facts.SamplerFact):
                self.replayed.apply(fact)

    def read(self, layout):
        """The rows that a layout names, each as a dict of values."""
        cells = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields)).tolist()
        return [
            {
                name: self.storage[layout.blobs[cell[wire.BLOB]]][cell[wire.OFFSET] // CELL]
                for name, cell in zip(layout.fields, row, strict=True)
            }
            for row in cells
        ]

    def check_replay(self):
        assert snapshot(self.replayed) == snapshot(self.machine.ledger)


class Client:
    def __init__(self, driver, session):
        self.driver = driver
        self.session = session
        self.streams = {}
        self.notices = []
        self.ended_groups = {}
        self._pending = {}
        self._is_cut = False

    def come_back(self):
        for stream in self.streams.values():
            stream.offers.clear()
            stream.consent.clear()
        if self._is_cut:
            self.driver.machine.disconnect(self.session)
        for request, _ in self._pending.values():
            self.driver.machine.handle(self.session, request)

    def tell(self, message):
        self.driver.machine.handle(self.session, _TO_CONTROLLER.decode(msgpack.encode(message)))
        self.driver.run_until_idle()

    def send(self, request, answered):
        """Send a request that may wait. `answered` is given its reply."""
        self._pending[request.id] = request, answered
        self.tell(request)

    def call(self, kind, *arguments, **more):
        """Make a request that must be answered at once. A refusal is raised."""
        replies = []
        self.send(kind(self.driver.new_id(), *arguments, **more), replies.append)
        [reply] = replies
        if isinstance(reply, wire.Failed):
            raise reply.failure.error()
        return reply

    def receive(self, message):
        if isinstance(message, wire.Reply):
            self._pending.pop(message.id)[1](message)
        elif isinstance(message, wire.Notice):
            self.notices.append(message.text)
        elif isinstance(message, wire.GroupEnded):
            self.ended_groups[message.open_id] = message.failure.error()
        elif not isinstance(message, wire.Restored):
            self.streams[message.stream].receive(message)

    def declare(self, partition, **declaration):
        self.call(wire.Declare, partition, Declaration(**declaration))

    def store(self, partition, rows, *, ids=None, consumes=None):
        """Store rows, which are dicts of any values, and give the arguments of their `Write`."""
        fields = dict.fromkeys(rows[0], Field("dense", "int64"))
        values = [value for row in rows for value in row.values()]
        blob = wire.StoredBlob(f"blob {self.driver.new_id()}", CELL * len(values), len(rows))
        self.driver.storage[blob.name] = values
        cells = np.zeros((len(values), 4), np.uint32)
        cells[:, wire.OFFSET], cells[:, wire.SIZE] = CELL * np.arange(len(values)), 1
        revision = self.call(wire.Describe, partition).schema.revision
        targets = None if ids is None else wire.pack_ids(ids)
        header = wire.WriteHeader(
            partition, len(rows), blob.nbytes, revision, fields, targets, consumes=consumes
        )
        return header, [blob], bytearray(cells)

    def put(self, partition, rows, *, consumes=None):
        first = self.call(wire.Write, *self.store(partition, rows, consumes=consumes)).first
        return list(range(first, first + len(rows)))

    def update(self, partition, ids, rows):
        self.call(wire.Write, *self.store(partition, rows, ids=ids))

    def status(self):
        return self.call(wire.GetStatus).status

    def checkpoint(self):
        """The queue's state, and the size and the values of each of its blobs."""
        begun, pages = self.call(wire.BeginCheckpoint), []
        while page := self.call(wire.ReadCheckpoint, begun.id).page:
            pages.append(page)
        sizes = [size for page in pages for size in page.sizes]
        blobs = [self.driver.storage[name] for page in pages for name in page.blobs]
        self.tell(wire.Cancel(begun.id))
        return b"".join(page.state for page in pages), sizes, blobs

    def restore(self, state, sizes, blobs):
        """Replace all that the queue holds by a checkpoint."""
        begun = self.call(wire.BeginRestore, state, sizes)
        copies = {f"blob {self.driver.new_id()}": values for values in blobs}
        self.driver.storage |= copies
        self.call(wire.Restore, state, sizes, list(copies), True)
        self.tell(wire.Cancel(begun.id))

    def join(self, task, config, *, ahead=0, **params):
        stream = Stream(self, task, config, wire.ConsumerParams(**params), ahead)
        self.streams[stream.id] = stream
        self.call(wire.Join, stream.id, task, config, stream.params)
        return stream

    def cut(self):
        """Lose the socket. Once the grace has run out, the client is dead."""
        self._is_cut = True
        self.driver.machine.disconnect(self.session)
        self.driver.run_until_idle()

    def goodbye(self, *, lost=False):
        for stream in self.streams.values():
            stream.catch_up()
            stream.forget()
        self.call(wire.Goodbye, lost)


@dataclass(eq=False)
class Lease:
    """A share that a stream has begun."""

    offer: wire.Offer
    number: int
    ids: dict[int, int]
    """The row at each position that is not padding."""

    pending: set[int]

    def siblings(self, positions):
        groups = dict(enumerate(self.offer.row_metadata.groups, self.offer.start))
        named = {groups[position] for position in positions if position in self.ids}
        return [position for position, group in groups.items() if group in named]


class Stream:
    """With `ahead` it is quick. Its reports, and a recall, are then under way until `catch_up`."""

    def __init__(self, client, task, config, params, ahead):
        self.client = client
        self.id = f"stream {client.driver.new_id()}"
        self.task = task
        self.config = config
        self.params = params
        self.ahead = ahead
        self.consent = []
        self.unreported = []
        self.recall = None
        self.offers = {}
        self.leases = {}
        self.begun = []
        self.asking = None
        self.refusals = []
        self.ended = False
        self.attached = True
        self.error = None

    @property
    def readable(self):
        return [*self.offers.values(), *(lease.offer for lease in self.leases.values())]

    def ask(self, timeout=None):
        if self.consent and self.ahead:
            self.unreported.append(self.consent.pop(0))
            self._begin(self.unreported[-1])
            return
        self.catch_up()
        self.consent, self.asking = [], self.client.driver.new_id()
        request = wire.Next(self.asking, self.task, self.id, (), timeout, self.ahead)
        self.client.send(request, self._answered)

    def catch_up(self):
        """Report the steps that were begun by consent, and answer a recall."""
        begun, self.unreported = self.unreported, []
        reports = [wire.Ack(self.task, self.id, (), each.step, self.ahead) for each in begun]
        for report in wire.merge_acks(reports):
            self.client.tell(report)
        for each in begun if self.attached else ():
            task = self.client.driver.machine.ledger.partitions[self.task[0]].tasks[self.task]
            if step := task.steps.get(each.step):
                assert step.number == each.number
                assert step.position == each.mark or not self.config.ranked
        if recall := self.recall:
            self.consent, self.recall = [], None
            self.client.tell(wire.Recalled(self.task, self.id, recall.time))

    def cancel(self):
        self.client.tell(wire.Cancel(self.asking))

    def lease_ref(self, lease, positions):
        return wire.LeaseRef(
            self.task, self.id, self.params.rank_id, lease.offer.step, tuple(positions)
        )

    def settle(self, lease, positions, *, release=False):
        ids = wire.pack_ids([lease.ids.get(position, -1) for position in positions])
        whole_groups = release and self.config.sampler == "group"
        self.give_up(lease, [*positions, *(lease.siblings(positions) if whole_groups else ())])
        self.client.call(wire.Settle, self.lease_ref(lease, positions), ids, release)

    def give_up(self, lease, positions):
        lease.pending -= set(positions)
        if not lease.pending:
            del self.leases[lease.offer.step]

    def leave(self, *, lost=False):
        self.catch_up()
        self.forget()
        self.client.call(wire.Leave, self.task, self.id, (), lost)

    def forget(self):
        self.attached = False
        self.offers, self.leases, self.consent, self.unreported = {}, {}, [], []

    def receive(self, message):
        if not self.attached:
            return
        if isinstance(message, wire.Evict):
            self.error = message.failure.error()
            self.forget()
        elif isinstance(message, wire.Revoke) and self.params.lease_timeout:
            assert self.offers.pop(message.step, None) or self.leases.pop(message.step)
        elif isinstance(message, wire.Revoke):
            assert all(message.step != each.step for each in self.consent + self.unreported)
            del self.offers[message.step]
        elif isinstance(message, wire.Consent):
            self.consent += [] if self.asking else message.steps
        elif isinstance(message, wire.Recall):
            self.recall = message
        else:
            for offer in message.split():
                if all(offer.step != each.step for each in self.unreported):  # as after a restart
                    assert offer.step not in self.offers | self.leases
                    self.offers[offer.step] = _with_own_blobs(offer)

    def _answered(self, reply):
        self.asking = None
        if isinstance(reply, wire.Failed):
            self.refusals.append(reply.failure.error())
        elif isinstance(reply, wire.End):
            self.ended = True
        else:
            self._begin(reply)

    def _begin(self, begin):
        offer = self.offers.pop(begin.step)
        rows = dict(enumerate(wire.unpack_ids(offer.row_metadata.ids).tolist(), offer.start))
        real = {position: row for position, row in rows.items() if position not in offer.padding}
        self.leases[offer.step] = Lease(offer, begin.number, real, set(rows))
        self.begun.append(self.leases[offer.step])


def _with_own_blobs(offer):
    """An offer without the blobs of the steps with which it came."""
    layout = offer.layout
    used = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields))[..., wire.BLOB]
    blobs = {number: name for number, name in layout.blobs.items() if number in used}
    return replace(offer, layout=replace(layout, blobs=blobs))


def snapshot(ledger):
    """A ledger as plain values. READY reads as WAITING: it says only that a sampler was told."""

    def named(cells):
        names = ledger.blobs.named_in(cells)
        return [(names.get(blob), *rest) for blob, *rest in cells.reshape(-1, 4).tolist()]

    def task_values(task, live):
        steps = {
            id: (step.cohort, step.number, step.ids.tolist(), named(step.cells), step.open.tolist(),
                 step.padding, step.shares, step.acked, step.consumed)
            for id, step in task.steps.items()
        }  # fmt: skip
        states = [WAITING if state == READY else state for state in task.states[live].tolist()]
        present = {
            stream: (
                record.begun,
                record.ended,
                record.consented,
                {id: (lease.pending, lease.waiting) for id, lease in record.leases.items()},
            )
            for stream, record in task.member_records.items()
        }
        failures = task.failures[live].tolist()
        resuming = task.votes, task.just_loaded, {c: r for c, r in task.departed.items() if r}
        return task.config, task.done, task.dropped, states, failures, steps, present, resuming

    def partition_values(partition):
        table, live = partition.table, partition.table.live()
        return (
            (
                partition.schema,
                partition.sealed,
                partition.sealed_by,
                partition.error,
                partition.freed,
                partition.usage.held,
            ),
            (
                vars(partition.coverage),
                [(task.redelivered, task.acked) for task in partition.tasks.values()],
            ),
            (
                table.ids[live].tolist(),
                named(table.cells_at(live, table.fields)),
                partition.ids_by_key,
            ),
            {key: task_values(task, live) for key, task in partition.tasks.items()},
            encode(partition.archives),
        )

    partitions = {
        name: partition_values(partition) for name, partition in ledger.partitions.items()
    }
    counters = ledger.usage.held, ledger.next_row, ledger.next_step
    fences = encode(dict(ledger.fences)), ledger.fences.forgotten
    return partitions, ledger.blobs.names, counters, fences
