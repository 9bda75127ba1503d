"""A worker as its pool sees it, and the one that runs in the pool's own process."""

import random
from typing import Protocol

import numpy as np
import torch

from tqasync._client.context import ClientContext
from tqasync._feeds.jobs import Job
from tqasync._feeds.processor import BatchProcessor, WorkerConfig, WorkFailed
from tqasync._feeds.threads import UserLoop


class WorkerDied(Exception):
    """The worker is gone, and its jobs may or may not be done."""


class Worker(Protocol):
    """A worker as its pool sees it.

    Every call may raise `WorkerDied`, or a `WorkFailed` of the work itself.
    """

    async def start(self) -> None: ...

    async def process(self, job: Job) -> int:
        """Returns once the batch is committed, as `BatchProcessor.process` does."""

    async def ping(self) -> None:
        """Returns if the worker's event loop is running."""

    async def aclose(self) -> None:
        """Once this returns, nothing of the worker is left."""


class LocalWorker:
    """A worker in the pool's own process."""

    def __init__(self, config: WorkerConfig, client: ClientContext, user_loop: UserLoop) -> None:
        self._processor = BatchProcessor(config, client, user_loop)
        self.start, self.process, self.aclose = (
            self._processor.start,
            self._processor.process,
            self._processor.aclose,
        )

    async def ping(self) -> None:
        pass


class WorkerMain:
    """What runs inside a child process or an actor: a `BatchProcessor` with its own client."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._client: ClientContext | None = None
        torch.set_num_threads(1)
        # Forked workers would otherwise all draw the same numbers.
        seed = int(np.random.SeedSequence([config.batching.seed, config.id]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    async def start(self) -> None:
        config = self._config
        try:
            self._client = await ClientContext.connect(config.address, config.settings)
        except Exception as error:
            raise WorkFailed.of(f"connecting worker {config.id} to the queue", error) from error
        self._processor = BatchProcessor(config, self._client, UserLoop())
        await self._processor.start()

    async def process(self, job: Job) -> int:
        return await self._processor.process(job)

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        """Disconnect, so that the controller frees the worker's room at once."""
        if self._client:
            await self._client.aclose(lost=False)
