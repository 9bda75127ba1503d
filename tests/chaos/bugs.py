"""Bugs to plant in a running controller. Each is narrow, so that the run still reaches its end."""

import asyncio

from tqasync import _wire as wire
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.gc import BlobCollectors
from tqasync._controller.machine import StateMachine
from tqasync._controller.writes.handler import WriteHandler


def answer_puts_before_the_commit():
    write, commit, answers = WriteHandler._commit, ControllerDriver._commit, []

    def write_and_note(self, request, partition, ids):
        reply = write(self, request, partition, ids)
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
