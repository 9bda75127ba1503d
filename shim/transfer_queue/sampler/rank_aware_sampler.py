"""The sampler for replicas."""

from tqasync.integrations.transfer_queue.samplers import RankAwareSampler

__all__ = ["RankAwareSampler"]
