"""The default sampler."""

from tqasync.integrations.transfer_queue.samplers import SequentialSampler

__all__ = ["SequentialSampler"]
