"""Fuzzes all that crosses a socket. The state machine gets most cases, which reach deepest."""

from tests.fuzz import answers, machine, sockets


def run(rng):
    rng.choices([machine, sockets, answers], [16, 3, 1])[0].run(rng)
