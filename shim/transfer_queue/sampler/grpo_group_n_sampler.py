"""The sampler of whole groups."""

from tqasync.integrations.transfer_queue.samplers import GRPOGroupNSampler

__all__ = ["GRPOGroupNSampler"]
