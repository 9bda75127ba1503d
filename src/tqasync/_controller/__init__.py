"""The controller: who has had which row, and where its cells lie.

`rules.Controller` is a state machine with no I/O and no clock. It decides; the ledger in `books`
remembers, and changes only by applying the facts that the rules state. `core.Core` drives both
from an event loop.
"""
