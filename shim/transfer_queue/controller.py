"""The controller as an actor class, for programs that patch its options. `init` ignores those."""

import ray

from tqasync.integrations.transfer_queue import actor

TransferQueueController = ray.remote(actor.TransferQueueController)
