"""The base of all samplers."""

from tqasync.integrations.transfer_queue.samplers import BaseSampler

__all__ = ["BaseSampler"]
