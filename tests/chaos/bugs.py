"""Bugs to plant in a running controller. Each is narrow, so that the run still reaches its end."""

import asyncio

from tqasync import wire
from tqasync.controller.core import Core
from tqasync.controller.rules import Controller
from tqasync.controller.sweeper import Sweepers
from tqasync.controller.writes import Writes


def answer_puts_before_the_commit():
    write, commit, answers = Writes._commit, Core._commit, []

    def write_and_note(self, request, partition, ids):
        reply = write(self, request, partition, ids)
        if partition.name == "prompts":
            answers.append(reply)
        return reply

    def answer_and_commit(self):
        if not answers:
            return commit(self)
        for session, reply in (pair for turn in self._held for pair in turn.messages):
            if any(reply is it for it in answers) and session in self._channels:
                self._channels[session].vouch()
                self._channels[session].send(reply)
        answers.clear()
        return asyncio.get_running_loop().call_soon(self._commit)  # after the socket's writer

    Writes._commit, Core._commit = write_and_note, answer_and_commit


def forget_the_answers_to_writes():
    recall = Controller.recall

    def recall_the_rest(self, session, said):
        recall(self, session, (it for it in said if not isinstance(it, wire.Written)))

    Controller.recall = recall_the_rest


def ignore_the_blobs_of_the_dead():
    Sweepers.collect = lambda self, writer: None
