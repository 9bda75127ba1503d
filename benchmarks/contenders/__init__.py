"""The systems that are measured, one file each."""

from collections.abc import Callable

from benchmarks.contenders.protocols import Contender
from benchmarks.contenders.tqasync import Tqasync
from benchmarks.contenders.transfer_queue import TransferQueue

# Each is built from the storage URL, which matters only to those with a choice of storage.
CONTENDERS: dict[str, Callable[[str], Contender]] = {
    "tqasync": Tqasync,
    "transferqueue": lambda storage: TransferQueue(),
}
