"""Bugs to plant in a run's processes, each with the faults that show it and the violation it is.

Each is narrow, so that the run still reaches its end.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from tests.chaos.run import run
from tests.chaos.scenarios import SCENARIOS
from tqasync import LeaseLost, Timeout
from tqasync import _wire as wire
from tqasync._controller import lookups
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.feeds.lifecycle import FeedSeeker
from tqasync._controller.gc import BlobCollectors
from tqasync._controller.machine import StateMachine
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.scheduling.prompts import PromptHandler
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Partition
from tqasync._controller.state.feeds import FeedRecord
from tqasync._controller.state.groups import GroupRegistry
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.handler import WriteHandler
from tqasync._controller.writes.partitions import clear_rows
from tqasync._net import silence, sockets

_MAX_RUNS = 4


def _follow(owner, name, afterwards):
    """Have each call of a method be followed by `afterwards`, with the same arguments."""
    method = getattr(owner, name)

    def followed(*arguments):
        result = method(*arguments)
        afterwards(*arguments)
        return result

    setattr(owner, name, followed)


def answer_puts_before_the_commit():
    write, commit, answers = WriteHandler._commit, ControllerDriver._commit, []

    def write_and_note(self, session, request, partition, ids):
        reply = write(self, session, request, partition, ids)
        if partition.name == "prompts":
            answers.append(reply)
        return reply

    def answer_and_commit(self):
        if not answers:
            return commit(self)
        for session, reply in (pair for effects in self._held for pair in effects.messages):
            if any(reply is answer for answer in answers) and session in self._channels:
                self._channels[session].confirm_committed()
                self._channels[session].send([reply])
        answers.clear()
        return asyncio.get_running_loop().call_soon(self._commit)  # after the socket's writer

    WriteHandler._commit, ControllerDriver._commit = write_and_note, answer_and_commit


def forget_the_answers_to_writes():
    """Forget the stored replies to writes, but only where no other check would end the run."""
    repeat_answer = StateMachine._repeat_answer

    def repeat_the_rest(self, session, message):
        forgotten = (
            isinstance(message, wire.Write)
            and message.header.partition == "prompts"
            and all(blob.shared for blob in message.blobs)
        )
        return not forgotten and repeat_answer(self, session, message)

    StateMachine._repeat_answer = repeat_the_rest


def ignore_the_blobs_of_the_dead():
    BlobCollectors.collect = lambda self, writer: None


def clear_the_rows_of_a_lost_unit():
    def clear(machine, *units):
        ledger = machine.ledger
        for name, partition in ledger.partitions.items() if machine.sessions else ():
            found = lookups.find(ledger, None, wire.Find(0, name, lost=True))
            ids = wire.unpack_ids(found.row_metadata.ids)
            clear_rows(ledger, machine._schedulers, partition, ids)

    _follow(StateMachine, "set_units", clear)


def allow_any_staleness():
    Partition.oldest_allowed = 0


def free_the_slot_of_a_complete_group():
    _follow(GroupRegistry, "complete", lambda groups, group: groups.free_slots({group}))


def save_no_sampler():
    CheckedSampler.save = lambda self: None


def reopen_a_feed_one_batch_late():
    position = FeedRecord.position.fget

    def late(feed):
        return structs.replace(position(feed), next=feed.next + (feed.state == "left"))

    FeedRecord.position = property(late)


def rewind_a_feed_one_batch_too_far():
    seek = FeedSeeker.seek

    def too_far(self, partition, task, mark):
        seek(self, partition, task, structs.replace(mark, batch=max(mark.batch - 1, 0)))

    FeedSeeker.seek = too_far


def restore_only_the_rows_of_the_saved_step():
    def clear(handler, saved):
        partition = handler._ledger.partitions["prompts"]
        waiting = partition.table.ids[partition.table.live()][4:]  # after the saved step's
        clear_rows(handler._ledger, handler._schedulers, partition, waiting)

    _follow(CheckpointHandler, "_install", clear)


def ack_the_prompt_of_a_late_group():
    end = GroupHandler._end

    def ack_and_end(self, group, error, **options):
        if isinstance(error, Timeout):
            self._schedulers.consume(group.owner.lease_ref)
        end(self, group, error, **options)

    GroupHandler._end = ack_and_end


def retry_a_prompt_that_was_trained_on():
    settle = PromptHandler._settle

    def retry_some(self, partition, groups, *, retry):
        for group in list(groups):
            settle(self, partition, [group], retry=retry or group.id % 4 == 0)

    PromptHandler._settle = retry_some


def time_leases_out():
    def start_timer(scheduler, member):
        clock, step = member.session.clock, member.record.latest

        def expire():
            if member.attached and step in member.leases and member.params.rank_id == (1, 0):
                scheduler.fail(LeaseLost("a lease has timed out"))

        clock.at(clock.now + 0.8, expire)

    _follow(TaskScheduler, "_begin", start_timer)


def give_up_on_a_brief_silence():
    silence.SILENCE_SECONDS, silence.CHECK_SECONDS = 0.3, 0.1
    disconnect = StateMachine.disconnect

    def at_once(machine, id, grace=None):
        disconnect(machine, id, 0 if machine.ledger.next_step else grace)

    StateMachine.disconnect = at_once


def wait_for_a_silent_host_for_ever():
    silence.SILENCE_SECONDS, sockets.PROBE_SECONDS = math.inf, 3600


class Planted(NamedTuple):
    bug: Callable
    scenario: str
    fault: str
    count: int
    kind: str
    time_scale: float = 1.0
    is_slow: bool = False  # too slow for the test suite

    async def violations(self, folder, seed):
        """Run the scenario with the bug, and return the violations of the expected kind.

        Timing decides whether a fault meets the bug, so a run that finds none is made again.
        """
        scenario = replace(SCENARIOS[self.scenario], time_scale=self.time_scale)
        options = {"only": [self.fault], "bug": self.bug, "gc_timeout": 0.1}
        for number in range(_MAX_RUNS):
            history = await run(
                folder / str(number), scenario, seed + number, self.count, **options
            )
            if found := [
                each for each in scenario.checker.check(history) if each.kind == self.kind
            ]:
                return found
        return []


_CONTROLLER = "kill a controller"

PLANTED = [
    Planted(
        answer_puts_before_the_commit, "files", f"{_CONTROLLER} before committing a put", 4, "lost"
    ),
    Planted(
        forget_the_answers_to_writes,
        "files",
        f"{_CONTROLLER} after committing a put",
        4,
        "duplicate",
    ),
    Planted(
        ignore_the_blobs_of_the_dead,
        "redis",
        "kill a producer between storing and committing",
        2,
        "left behind",
    ),
    Planted(clear_the_rows_of_a_lost_unit, "units", "kill a unit", 3, "lost"),
    Planted(allow_any_staleness, "staleness", "pause a roller", 6, "stale"),
    Planted(free_the_slot_of_a_complete_group, "staleness", "pause a trainer", 2, "admission"),
    Planted(save_no_sampler, "replay", f"{_CONTROLLER} after a compaction", 2, "draws"),
    Planted(reopen_a_feed_one_batch_late, "feeds", "kill a feeder", 3, "wrong rows"),
    Planted(rewind_a_feed_one_batch_too_far, "loads", "kill a trainer", 2, "wrong rows"),
    Planted(restore_only_the_rows_of_the_saved_step, "checkpoints", "kill a trainer", 2, "lost"),
    Planted(retry_a_prompt_that_was_trained_on, "retrying", "kill a trainer", 1, "repeat"),
    Planted(ack_the_prompt_of_a_late_group, "waiting", "pause a roller", 1, "lost", is_slow=True),
    Planted(time_leases_out, "pauses", "pause a trainer for long", 2, "needless error", 0.04),
    Planted(
        give_up_on_a_brief_silence, "silence", "silence a host briefly", 1, "needless error", 0.08
    ),
    Planted(
        wait_for_a_silent_host_for_ever, "silence", "silence a host until it is lost", 1, "not lost"
    ),
]
