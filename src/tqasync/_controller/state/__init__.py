"""The controller's state: the ledger, its parts, and the facts that change it."""

from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.table import Mask, Slots
from tqasync._controller.state.task import Lease, MemberRecord, Step, Task

__all__ = ["Lease", "Ledger", "Mask", "MemberRecord", "Partition", "Slots", "Step", "Task"]
