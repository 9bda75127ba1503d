"""Any history of requests and failures keeps the guarantees on ranks, delivery and memory."""

import itertools
import os

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.controller.driver import GRACE, Driver
from tests.controller.model import TaskModel
from tqasync import LeaseLost, NotFound, Sealed
from tqasync import _wire as wire
from tqasync._controller.state import facts

EXAMPLES = int(os.environ.get("STATE_MACHINE_EXAMPLES", "30"))
MODES = {
    "competitors": {},
    "lockstep": {"ranked": True, "dp_size": 2},
    "lockstep with replicas": {"ranked": True, "dp_size": 2, "replicas": 2},
    "own pace": {"ranked": True},
    "own pace with replicas": {"ranked": True, "replicas": 2},
}

picks = st.integers(0, 23)
masks = st.sampled_from([0b1111, 0b1111, 0b0001, 0b0110, 0b1101])
params = st.fixed_dictionaries(
    {
        "prefetch": st.integers(0, 2),
        "ahead": st.sampled_from([0, 4, 4]),
        "max_wait": st.sampled_from([None, None, 0.5]),
        "max_unacked": st.sampled_from([None, None, 4]),
    }
)
arguments = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1, 2]),
        "micro_batch_size": st.sampled_from([None, 1]),
        "fields": st.sampled_from([("x",), ("x", "y")]),
        "sampler": st.sampled_from(["fifo", "shuffle"]),
        "tail": st.sampled_from(["keep", "keep", "pad", "drop"]),
        "max_deliveries": st.sampled_from([None, None, None, 2]),
    }
)


def choose(options, pick):
    return options[pick % len(options)]


def subset(options, mask):
    return [option for index, option in enumerate(options) if mask >> index % 4 & 1] or options


class Machine(RuleBasedStateMachine):
    """One declared task on partition "in". Its consumers may put into "out"."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.driver = Driver()
        self.producer = self.driver.connect()
        self.producer.declare("in", tasks=("task",))
        self.task = None
        self.rows = {}  # for each row and field, the values that it has had
        self.cleared = set()
        self.sealed = False
        self.cut = set()
        self.new_value = itertools.count().__next__
        self.observed = {}

    @initialize(
        arguments=arguments,
        params=params,
        rows=st.integers(1, 12),
        whole=st.booleans(),
        quick=st.sampled_from([False, False, True]),
    )
    def start(self, arguments, params, rows, whole, quick):
        if quick:  # so that the first consumers get consent
            arguments, rows, whole = arguments | {"max_deliveries": None}, rows + 20, True
            params = {"ahead": 4, "prefetch": params["prefetch"] or 2}
        self.task = TaskModel(("in", "task", 0), wire.TaskConfig(**arguments, **self.mode))
        self.put(rows, whole)
        if quick and not self.task.config.ranked:
            self.join(0, params, same_process=False)
        else:
            self.join_all_ranks(params)
        if whole:  # start in mid-step, with one share acked, where failures matter most
            self.all_next(ack=False)
            for stream, lease in self.leases()[:1]:
                self.settle(stream, lease, sorted(lease.pending))

    def streams(self):
        return [
            stream
            for stream in self.task.streams
            if stream.attached and stream.client not in self.cut
        ]

    def free(self):
        return [stream for stream in self.streams() if not stream.asking and not stream.ended]

    def leases(self):
        return [(stream, lease) for stream in self.streams() for lease in stream.leases.values()]

    # The controller

    @rule()
    def compact(self):
        self.driver.compact()

    @rule()
    def restart(self):
        self.driver.restart()

    # Producers

    @rule(count=st.integers(1, 5), whole=st.booleans())
    def put(self, count, whole):
        rows = [{name: self.new_value() for name in "xy"[: 1 + whole]} for _ in range(count)]
        if self.sealed:
            with pytest.raises(Sealed):
                self.producer.put("in", rows)
            return
        for id, row in zip(self.producer.put("in", rows), rows, strict=True):
            self.rows[id] = {name: [value] for name, value in row.items()}

    @rule(pick=picks, mask=masks)
    def update(self, pick, mask):
        self.write_y(subset(list(self.rows)[pick % len(self.rows) :], mask))

    def write_y(self, ids):
        rows = [{"y": self.new_value()} for _ in ids]
        for id, row in zip(ids, rows, strict=True):
            self.rows[id].setdefault("y", []).append(row["y"])
        self.producer.update("in", ids, rows)

    @rule(pick=picks, count=st.integers(1, 3))
    def clear(self, pick, count):
        ids = list(self.rows)[pick % len(self.rows) :][:count]
        self.cleared.update(ids)
        self.producer.call(wire.Clear, "in", wire.pack_ids(ids))

    @rule()
    def seal(self):
        self.sealed = True
        self.producer.call(wire.Seal, "in")

    # Consumers come and go

    @rule(pick=picks, params=params, same_process=st.booleans())
    def join(self, pick, params, same_process):
        task = self.task
        rank_id = choose(task.rank_ids, pick) if task.config.ranked else (0, 0)
        taken = any(stream.attached and stream.params.rank_id == rank_id for stream in task.streams)
        if task.shaky or self.cut or (task.config.ranked and taken):
            task.fails()
        client = self.driver.connect(f"process {rank_id}" if same_process else None)
        task.streams.append(client.join(task.key, task.config, rank_id=rank_id, **params))

    @rule(params=params)
    def join_all_ranks(self, params):
        for pick, rank_id in enumerate(self.task.rank_ids):
            if not any(
                stream.params.rank_id == rank_id and not stream.ended for stream in self.streams()
            ):
                for ended in [
                    stream for stream in self.streams() if stream.params.rank_id == rank_id
                ]:
                    self.depart(ended, "leave")
                self.join(pick, params, same_process=False)

    @precondition(streams)
    @rule(pick=picks, how=st.sampled_from(["leave", "raise", "close", "die", "cut"]))
    def leave(self, pick, how):
        self.depart(choose(self.streams(), pick), how)

    def depart(self, stream, how):
        if stream.leases or how not in ("leave", "close"):
            self.task.shaky |= bool(stream.leases)
            self.task.fails()
        if how in ("leave", "raise"):
            stream.leave(lost=how == "raise")
        elif how == "close":
            stream.client.goodbye()
        else:
            self.cut.add(stream.client)
            stream.client.cut()
            if how == "die":
                self.wait(GRACE)
        if how in ("raise", "die") and self.task.config.lockstep and not stream.ended:
            assert all(stream.ended for stream in self.streams())
            for step in self.task.steps.keys() - self.finished_steps():
                del self.task.steps[step]  # so every rank must have it again

    @rule(seconds=st.sampled_from([1, GRACE]))
    def wait(self, seconds):
        # By halves, so that `max_wait` and a grace never run out in the same turn.
        for _ in range(int(2 * seconds)):
            self.observe()
            if self.cut:
                self.task.fails()
            self.driver.wait(0.5)
            self.cut &= set(self.driver.clients.values())

    # Consumers work

    @precondition(free)
    @rule(pick=picks, timeout=st.sampled_from([None, None, 0.0, 2.0]))
    def next(self, pick, timeout):
        choose(self.free(), pick).ask(timeout)

    @precondition(free)
    @rule(ack=st.booleans())
    def all_next(self, ack):
        for stream in self.free():
            for lease in list(stream.leases.values()) if ack else ():
                self.settle(stream, lease, sorted(lease.pending))
            if not stream.ended:
                stream.ask()
            self.observe()

    @precondition(free)
    @rule(pick=picks, count=st.integers(2, 4), ack=st.booleans())
    def take_several(self, pick, count, ack):
        stream = choose(self.free(), pick)
        for _ in range(count):
            for lease in list(stream.leases.values()) if ack else ():
                self.settle(stream, lease, sorted(lease.pending))
            if stream in self.free():
                stream.ask()
            self.observe()

    @precondition(streams)
    @rule(pick=picks, ahead=st.sampled_from([0, 2, 4]))
    def catch_up(self, pick, ahead):
        stream = choose(self.streams(), pick)
        stream.catch_up()
        stream.ahead = ahead

    @precondition(lambda self: any(stream.asking for stream in self.streams()))
    @rule(pick=picks)
    def cancel(self, pick):
        choose([stream for stream in self.streams() if stream.asking], pick).cancel()

    @precondition(leases)
    @rule(pick=picks, mask=masks, release=st.sampled_from([False, False, True]))
    def ack_or_release(self, pick, mask, release):
        stream, lease = choose(self.leases(), pick)
        self.settle(stream, lease, subset(sorted(lease.pending), mask), release=release)

    def settle(self, stream, lease, positions, *, release=False):
        self.task.settles(stream, lease, positions, release=release)
        stream.settle(lease, positions, release=release)
        self.observe()

    @precondition(leases)
    @rule(pick=picks, mask=masks)
    def consume(self, pick, mask):
        stream, lease = choose(self.leases(), pick)
        positions = [
            position for position in subset(sorted(lease.pending), mask) if position in lease.ids
        ]
        if stream.params.rank_id[1] or not positions:
            return
        rows = {lease.ids[position] for position in positions}
        offered = stream.leases.pop(lease.offer.step)  # its blobs may go with this very put
        try:
            stream.client.put("out", [{"x": 0}], consumes=stream.lease_ref(lease, positions))
        except LeaseLost:
            assert rows & self.task.released[lease.offer.step], "refused with no cause"
            return
        finally:
            stream.leases[lease.offer.step] = offered
        assert rows.isdisjoint(self.task.consumed), "rows were consumed twice"
        self.task.consumed |= rows
        self.task.settles(stream, lease, positions, release=False)
        stream.give_up(lease, positions)

    # What must hold

    @invariant()
    def observe(self):
        for stream in self.task.streams:
            for lease in stream.begun[self.observed.get(stream, 0) :]:
                self.task.began(stream, lease)
                if lease.offer.step in stream.leases:
                    self.check_values(lease)
            self.observed[stream] = len(stream.begun)
            assert not (stream.ended and stream.attached) or self.is_complete(), "ended early"
            assert stream.error is None or isinstance(stream.error, LeaseLost)
            assert self.sealed or not any(isinstance(error, NotFound) for error in stream.refusals)

    def is_complete(self):
        live = [row for id, row in self.rows.items() if id not in self.cleared]
        return self.sealed and all(row.keys() >= set(self.task.config.fields) for row in live)

    def finished_steps(self):
        retired = [fact for fact in self.driver.facts if isinstance(fact, facts.StepRetired)]
        return [fact.step for fact in retired if not fact.undone]

    def check_values(self, lease):
        read = self.driver.read(lease.offer.layout)
        for position, row in lease.ids.items():
            values = read[position - lease.offer.start]
            assert tuple(values) == self.task.config.fields
            assert all(value in self.rows[row][name] for name, value in values.items())

    @invariant()
    def facts_rebuild_the_ledger(self):
        self.driver.check_replay()

    @invariant()
    def rows_that_are_owed_keep_their_latest_values(self):
        if self.task.config.tail != "drop" and self.task.config.max_deliveries is None:
            owed = sorted(self.rows.keys() - self.cleared - self.task.acks.keys())
            located = self.producer.call(wire.Locate, "in", wire.pack_ids(owed), ("x",))
            assert self.driver.read(located.layout) == [
                {"x": self.rows[row]["x"][-1]} for row in owed
            ]
            self.producer.tell(wire.Cancel(located.id))

    def teardown(self):
        if self.task:
            self.finish()
            partition = self.producer.status().partitions["in"]
            assert (partition.rows, partition.bytes) == (0, 0)
            self.task.check_rows(partition.tasks["task"], self.rows.keys(), self.cleared)
            self.task.check_steps(self.finished_steps())
            self.producer.call(wire.Delete, "out")
            assert self.producer.status().bytes == 0
            assert self.driver.storage == {}
            self.driver.check_replay()

    def finish(self):
        """With no further failure every stream ends. Rows released late take new streams."""
        self.wait(GRACE)
        self.write_y(list(self.rows))
        self.seal()
        for _ in range(2):
            self.observe()
            self.ack_all()
            self.join_all_ranks({})
            for _ in range(2 * len(self.rows) + 4):
                if len(self.streams()) < len(
                    self.task.rank_ids
                ):  # a newcomer has evicted the others
                    self.join_all_ranks({})
                self.all_next(ack=True)
                self.ack_all()
                if all(stream.ended for stream in self.streams()):
                    break
            else:
                pytest.fail("a stream never ends")

    def ack_all(self):
        while leases := self.leases():
            stream, lease = leases[0]
            self.settle(stream, lease, sorted(lease.pending))


@pytest.mark.timeout(120 + EXAMPLES)
@pytest.mark.parametrize("mode", MODES)
def test_no_history_loses_or_repeats_a_row_or_leaks_a_byte(mode):
    run_state_machine_as_test(
        lambda: Machine(MODES[mode]),
        settings=settings(
            max_examples=EXAMPLES, stateful_step_count=40, report_multiple_bugs=False
        ),
    )
