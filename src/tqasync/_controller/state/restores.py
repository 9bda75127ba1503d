"""The ledger's record of the last replacing restore, by which a late rank's call is recognised."""

from msgspec import Struct, field

from tqasync._wire import TaskKey


class LastRestore(Struct, frozen=True):
    """The checkpoint that replaced the queue last, and who has asked for it. Snapshots store it."""

    digest: str = field(name="digest")
    callers: dict[str, str] = field(name="callers")
    """The process of each session."""

    steps: list[tuple[TaskKey, int]] = field(name="steps")
    """How many steps each task with several ranks had begun in the checkpoint."""
