"""The systems that are measured, one file each."""

from collections.abc import Callable

from benchmarks.contenders.protocols import Contender
from benchmarks.contenders.tqasync import Tqasync, TqasyncOnRedis
from benchmarks.contenders.transfer_queue import TransferQueue

# Each is built from the storage URL, which matters only to those with a choice of storage.
CONTENDERS: dict[str, Callable[[str], Contender]] = {
    "tqasync": Tqasync,
    "tqasync-http": lambda storage: Tqasync("memory://", shared_memory=False),
    "tqasync-redis": lambda storage: TqasyncOnRedis(),
    "transferqueue": lambda storage: TransferQueue(),
}
