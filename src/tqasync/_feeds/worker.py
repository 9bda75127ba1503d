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
    """Every call may raise `WorkerDied`, or a `WorkFailed` of the work itself."""

    async def start(self) -> None: ...

    async def do(self, job: Job) -> int:
        """Returns once the batch is committed, as `BatchProcessor.do` does."""

    async def ping(self) -> None:
        """Returns if the worker's event loop is running."""

    async def aclose(self) -> None:
        """Once this returns, nothing of the worker is left."""


class LocalWorker:
    def __init__(self, brief: WorkerConfig, client: ClientContext, home: UserLoop) -> None:
        self._hand = BatchProcessor(brief, client, home)
        self.start, self.do, self.aclose = self._hand.start, self._hand.do, self._hand.aclose

    async def ping(self) -> None:
        pass


class WorkerMain:
    """The inside of a worker that has a process to itself."""

    def __init__(self, brief: WorkerConfig) -> None:
        self._brief = brief
        self._client: ClientContext | None = None
        torch.set_num_threads(1)
        # Forked workers would otherwise all draw the same numbers.
        seed = int(np.random.SeedSequence([brief.recipe.seed, brief.id]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    async def start(self) -> None:
        brief = self._brief
        try:
            self._client = await ClientContext.connect(brief.address, brief.settings)
        except Exception as error:
            raise WorkFailed.of(f"connecting worker {brief.id} to the queue", error) from error
        self._hand = BatchProcessor(brief, self._client, UserLoop())
        await self._hand.start()

    async def do(self, job: Job) -> int:
        return await self._hand.do(job)

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        """Says goodbye, so that the controller frees the worker's room at once."""
        if self._client:
            await self._client.aclose(lost=False)
