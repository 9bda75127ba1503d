"""verl's replay buffers, woken when a prompt ends. Needs the `verl` extra and the shim.

They select, evict and count with verl's own code, and replace only its sleep between two listings.
See docs/frameworks.md#verl.
"""

import copy
import inspect
from typing import Any

import transfer_queue
from verl.trainer.ppo.v1 import PPOTrainer
from verl.trainer.ppo.v1 import replay_buffer as buffers

from tqasync.errors import ConfigError
from tqasync.integrations.transfer_queue import get_client

__all__ = ["WokenReplayBuffer", "WokenReplayBufferAsync", "replay_buffer"]

_TERMINAL = ("finished", "failure")  # the statuses of a prompt whose rollouts have all ended


class WokenReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """verl's buffer for `trainer_mode=sync`, woken when a prompt finishes or fails.

    It takes verl's arguments. `poll_interval` bounds how late it sees any other change, such as a
    running prompt that is cleared.
    """

    poll_interval: float

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if transfer_queue.get_client is not get_client:
            raise ConfigError(
                "tqasync's replay buffer needs the shim, but `transfer_queue` is the original: "
                "install the shim and unset TQASYNC_SHIM, or remove `custom_sampler`"
            )
        super().__init__(*arguments, **keywords)

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> Any:
        interval = self.poll_interval
        get_client().wait_for_tag(partition_id, "status", _TERMINAL, timeout=interval)
        # verl's own wait logs what a long one is waiting for. Its trainer reads the interval too.
        self.poll_interval = 0
        try:
            return super()._wait_for_next_poll(partition_id, last_debug_time)
        finally:
            self.poll_interval = interval


class WokenReplayBufferAsync(WokenReplayBuffer, buffers.ReplayBufferAsync):  # type: ignore[misc]
    """verl's buffer for the async trainer modes, woken as `WokenReplayBuffer` is."""


def replay_buffer(*, refill_fn: Any, **arguments: Any) -> WokenReplayBuffer:
    """Make the woken form of the buffer that verl's trainer would have made for its config.

    This is the name for `trainer.v1.sampler.custom_sampler`. verl gives a custom sampler neither
    `algorithm.filter_groups` nor `sync_refill_failed_groups`, so naming one of the classes there
    would turn both off. The `arguments` that it does give are in the trainer's config too.
    """
    trainer = getattr(refill_fn, "__self__", None)
    if not isinstance(trainer, PPOTrainer):
        raise ConfigError(
            "replay_buffer is for verl's trainer to call, with its own method as refill_fn: "
            "elsewhere, make a WokenReplayBuffer or a WokenReplayBufferAsync"
        )
    default_trainer = copy.copy(trainer)
    default_trainer.config = copy.deepcopy(trainer.config)
    default_trainer.config.trainer.v1.sampler.custom_sampler.path = None
    default = default_trainer._build_replay_buffer()

    names = inspect.signature(buffers.ReplayBuffer).parameters
    settings = {name: getattr(default, name) for name in names} | {"refill_fn": refill_fn}
    is_async = isinstance(default, buffers.ReplayBufferAsync)
    return (WokenReplayBufferAsync if is_async else WokenReplayBuffer)(**settings)
