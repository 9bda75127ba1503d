"""All that crosses a socket. The rules get most cases, since theirs reach deepest."""

from tests.fuzz import answers, rules, sockets


def run(rng):
    rng.choices([rules, sockets, answers], [16, 3, 1])[0].run(rng)
