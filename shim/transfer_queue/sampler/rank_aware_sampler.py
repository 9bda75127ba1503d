"""The sampler that gives a rank's replicas the same rows."""

from tqasync.integrations.transfer_queue.samplers import RankAwareSampler

__all__ = ["RankAwareSampler"]
