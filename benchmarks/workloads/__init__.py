"""The work that systems are given, one kind in each file."""

from benchmarks.workloads.backlog import Backlog
from benchmarks.workloads.bulk import DENSE, Bulk
from benchmarks.workloads.multimodal import Multimodal
from benchmarks.workloads.protocols import Workload
from benchmarks.workloads.rollout import Rollout
from benchmarks.workloads.wake import Wake

WORKLOADS: dict[str, Workload] = {
    "dense": DENSE,
    "mixed": Bulk(dense=3, ragged=3, text=3),
    "rollout1": Rollout(tasks=1),
    "rollout1_writer": Rollout(tasks=1, buffered=True),
    "rollout64": Rollout(tasks=64),
    "wake": Wake(),
    "backlog": Backlog(),
    "multimodal": Multimodal(),
}
