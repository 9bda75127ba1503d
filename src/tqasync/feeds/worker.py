"""A worker as its pool sees it, and the one that runs in the pool's own process."""

import random
from typing import Protocol

import numpy as np
import torch

from tqasync.client.client import Client
from tqasync.feeds.hand import Brief, Failure, Hand
from tqasync.feeds.recipe import Job
from tqasync.feeds.threads import Home


class Died(Exception):
    """The worker is gone, and its jobs may or may not be done."""


class Worker(Protocol):
    """Every call may raise `Died`, or a `Failure` of the work itself."""

    async def start(self) -> None: ...

    async def do(self, job: Job) -> int:
        """Returns once the batch is committed, as `Hand.do` does."""

    async def ping(self) -> None:
        """Returns if the worker's event loop is running."""

    async def aclose(self) -> None:
        """Once this returns, nothing of the worker is left."""


class Inline:
    def __init__(self, brief: Brief, client: Client, home: Home) -> None:
        self._hand = Hand(brief, client, home)
        self.start, self.do, self.aclose = self._hand.start, self._hand.do, self._hand.aclose

    async def ping(self) -> None:
        pass


class Resident:
    """The inside of a worker that has a process to itself."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._client: Client | None = None
        torch.set_num_threads(1)
        # Forked workers would otherwise all draw the same numbers.
        seed = int(np.random.SeedSequence([brief.recipe.seed, brief.id]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    async def start(self) -> None:
        brief = self._brief
        try:
            self._client = await Client.connect(brief.address, brief.settings)
        except Exception as error:
            raise Failure.of(f"connecting worker {brief.id} to the queue", error) from error
        self._hand = Hand(brief, self._client, Home())
        await self._hand.start()

    async def do(self, job: Job) -> int:
        return await self._hand.do(job)

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        """Says goodbye, so that the controller frees the worker's room at once."""
        if self._client:
            await self._client.aclose(lost=False)
