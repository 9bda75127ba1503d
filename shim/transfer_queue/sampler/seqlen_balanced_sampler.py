"""The sampler that balances ranks."""

from tqasync.integrations.transfer_queue.samplers import SeqlenBalancedSampler

__all__ = ["SeqlenBalancedSampler"]
