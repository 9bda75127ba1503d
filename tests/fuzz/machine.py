"""Sends mutated messages to the state machine, beside a client that must notice nothing."""

from msgspec import DecodeError, msgpack

from tests.fuzz import mutation
from tests.fuzz.talker import TYPES, Talker
from tqasync import _wire as wire
from tqasync._controller.machine import StateMachine
from tqasync._controller.state import facts
from tqasync._limits import Limits
from tqasync.errors import ConfigError
from tqasync.samplers.fifo import Fifo
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.priority import Priority
from tqasync.samplers.shuffle import Shuffle

TO_CONTROLLER = msgpack.Decoder(wire.ToController)
TO_CLIENT = msgpack.Decoder(wire.ToClient)
SAMPLERS = {"fifo": Fifo, "group": WholeGroups, "priority": Priority, "shuffle": Shuffle}
# The defaults would let a case spend seconds on a step of millions of rows.
LIMITS = Limits(max_rows=300, max_ranks=300, max_prefetch=8, max_name_length=200, max_partitions=6)
BYSTANDER = "bystander"
BYSTANDER_BLOB = "its-blob"
TASK = (BYSTANDER, "t", 0)


def find_sampler(name):
    if name not in SAMPLERS:
        raise ConfigError(f"unknown sampler {name!r}")
    return SAMPLERS[name]


class Bench:
    def __init__(self, rng, capacity=None):
        self.machine = StateMachine(
            capacity=capacity or rng.choice([1500, 1 << 20]),
            find_sampler=find_sampler,
            grace=1.0,
            warn_after=5.0,
            limits=LIMITS,
        )
        self.talker = Talker(rng)
        self.talker.words.append(BYSTANDER_BLOB)
        self.received = []
        self.bystander_has_blob = False

    def tell(self, session, message):
        self.machine.connect(session, f"{session}/0")
        self.machine.handle(session, message)
        # A refused write's blobs are given up.
        applied = [
            fact for fact in self.machine.ledger.facts if not isinstance(fact, facts.SessionFact)
        ]
        for reply in (replies := self.run_until_idle()):
            if isinstance(reply, wire.Failed) and "malformed" in reply.failure.message:
                assert not applied, (message, applied)
        return replies

    def run_until_idle(self):
        effects = self.machine.run_until_idle()
        if self.bystander_has_blob and BYSTANDER in self.machine.ledger.partitions:
            assert BYSTANDER_BLOB not in effects.garbage
        replies = [TO_CLIENT.decode(msgpack.encode(message)) for _, message in effects.messages]
        for (session, _), reply in zip(effects.messages, replies, strict=True):
            (self.received.append if session == BYSTANDER else self.talker.hear)(reply)
        return replies

    def wait(self, seconds):
        self.machine.tick(self.machine.clock.now + seconds)
        self.run_until_idle()

    def talk(self, count, wildness):
        """Two clients say so many things, of which that share is mutated."""
        rng = self.talker.rng
        for _ in range(count):
            data = msgpack.encode(self.talker.say())
            if rng.random() < wildness:
                data = _mutated(rng, data, self.talker.words)
            self.tell("a" if rng.random() < 0.95 else "b", wire.decode(TO_CONTROLLER, data))
            if rng.random() < 0.05:
                if rng.random() < 0.2:
                    self.machine.disconnect(rng.choice("ab"))
                self.wait(rng.choice([0.6, 6.0]))

    def check_that_all_can_be_freed(self):
        ledger = self.machine.ledger
        for session in "ab":
            self.tell(session, wire.Goodbye(2**62 + 1))
        for name in list(ledger.partitions):
            self.tell(BYSTANDER, wire.Delete(5, name))
        assert (ledger.usage.held, ledger.usage.reserved, list(ledger.blobs.names)) == (0, 0, [])


def run(rng):
    bench = Bench(rng)
    bench.bystander_has_blob = True
    _bystander_begins(bench)
    bench.talk(150, wildness=rng.choice([0.05, 0.2, 0.5]))
    if not any(isinstance(message, wire.Restored) for message in bench.received):
        _bystander_ends(bench)  # unless a restore has replaced the whole queue, as any client may
    bench.check_that_all_can_be_freed()


def _mutated(rng, data, words):
    """A mutation that still decodes, since only those reach the state machine."""
    for _ in range(20):
        try:
            wire.decode(TO_CONTROLLER, changed := mutation.of_encoded(rng, data, words))
        except DecodeError:
            continue
        return changed
    return data


def _bystander_begins(bench):
    header = wire.WriteHeader(BYSTANDER, 2, 16, 0, {"x": TYPES["x"]})
    bench.tell(
        BYSTANDER, wire.Write(1, header, [wire.StoredBlob(BYSTANDER_BLOB, 16, 2)], bytearray(32))
    )
    bench.tell(
        BYSTANDER, wire.Join(2, "s", TASK, wire.TaskConfig(("x",), 1), wire.ConsumerParams())
    )
    bench.tell(BYSTANDER, wire.Next(3, TASK, "s"))
    bench.received.clear()


def _bystander_ends(bench):
    assert bench.received == []
    bench.tell(BYSTANDER, wire.Next(4, TASK, "s", (0,)))
    assert (type(bench.received[0]), bench.received[0].number) == (wire.Begin, 1)
    assert bench.machine.ledger.partitions[BYSTANDER].tasks[TASK].done == 1
