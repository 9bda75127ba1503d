"""`rendezvous`: rank 0 of a torchrun job opens a queue, and the other ranks connect to it.

Each other rank has one key in the job's store, which it and rank 0 write in turn:

    Stage       Written by  Says
    ----------  ----------  ----------------------------------------------------
    waiting     the rank    that it has arrived, with a new id for this attempt
    offered     rank 0      the queue's address, or why the queue did not open
    answered    the rank    its session, or why it could not connect
    decided     rank 0      that all ranks have connected, or the first failure

The store outlives torchrun's restarts and earlier rendezvous, and hosts count restarts differently.
So no key is named by a count: a rank overwrites whatever it finds, and rank 0 believes only answers
to its own offers. After that the store is not used. Rank 0 waits for the sessions to end, which
they also do when a rank dies.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from math import inf
from typing import Literal, Unpack

import msgspec

from tqasync import _checks as checks
from tqasync._api.connect import QueueContext, open, start_controller
from tqasync._api.queue import Queue
from tqasync._async.tasks import exponential_backoff, shielded
from tqasync._client.context import ClientContext
from tqasync._client.streaming.options import lists_keywords
from tqasync._formatting import abbreviate
from tqasync._net.address import Address
from tqasync._server.service import EmbeddedController
from tqasync._settings import OpenSettings, Settings, StrPath
from tqasync._torch.job import DistributedJob, JobStore, unreachable_store
from tqasync._wire import ErrorInfo
from tqasync.errors import ConfigError, Disconnected, Error, Timeout, Unauthorized
from tqasync.protocols import SamplerFactory

logger = logging.getLogger("tqasync.client.connection")

TIMEOUT = 1800.0
"""Seconds to wait for the other ranks, as `init_process_group` does."""

_WILDCARD_HOSTS = ("0.0.0.0", "::")
_FAILED = "rank 0 failed or was interrupted"


@lists_keywords
def rendezvous(
    storage: StrPath | None = None,
    *,
    samplers: Mapping[str, SamplerFactory] | None = None,
    timeout: float | None = TIMEOUT,
    **settings: Unpack[OpenSettings],
) -> QueueContext:
    """Give all ranks of a torchrun job one queue: rank 0 opens it, and the others connect.

    Every rank must call this, and entering waits for all of them. It needs no process group, and
    outside torchrun it is `open`. Leaving the block on rank 0 waits until every other rank has left
    or died, unless an exception is the cause. Cancelling either wait on rank 0 stops the queue.

    Args:
        storage: As for `open`.
        samplers: As for `open`.
        timeout: Seconds to wait for all ranks to enter, or None for no limit.
        **settings: Those of `open`. A controller's settings count on rank 0 alone. On several
            hosts, `host` is by default every interface, and `advertise_host` is MASTER_ADDR.

    Raises:
        ConfigError: A setting, or one of torchrun's variables, is wrong.
        Disconnected: The job's store cannot be reached, or a rank was lost while others entered.
        Timeout: Some ranks did not enter in time. The message names them.
        Error: What `open` or `connect` raised on any rank is raised on all.
    """
    seconds = checks.seconds("timeout", timeout)
    if (job := DistributedJob.from_env()) is None:
        return open(storage, samplers=samplers, **settings)
    loaded = Settings.load(storage=storage, **settings)

    async def start() -> Queue:
        attempt = _Attempt(job, loaded, seconds)
        return await (attempt.connect() if job.rank else attempt.open(dict(samplers or {})))

    return QueueContext(start)


class _Entry(msgspec.Struct, frozen=True):
    """The value of a rank's key."""

    attempt: str
    stage: Literal["waiting", "offered", "answered", "decided"]
    value: str = ""
    """The address in an offer, or the session in an answer."""

    failure: ErrorInfo | None = None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class _Attempt:
    """One rank's part in one rendezvous, until all ranks have connected or one has failed."""

    _store: JobStore

    def __init__(self, job: DistributedJob, settings: Settings, timeout: float | None) -> None:
        self._job = job
        self._settings = settings
        self._id = secrets.token_hex(8)
        self._began = time.monotonic()
        self._timeout = inf if timeout is None else timeout
        self._warn_at = settings.warn_after
        self._delays = exponential_backoff(0.005, 0.1)
        self._offered: dict[int, str] = {}  # on rank 0: each rank's attempt that has had the offer

    # Rank 0

    async def open(self, samplers: Mapping[str, SamplerFactory]) -> Queue:
        """Start the controller, and wait until every other rank has connected to it."""
        async with AsyncExitStack() as on_failure:
            controller = EmbeddedController()
            on_failure.push_async_callback(lambda: shielded(controller.aclose(_FAILED)))
            try:
                settings = await self._with_hosts()
                service = await start_controller(controller, settings, samplers)
                client = await _HostClient.connect(service.own_address, settings)
            except Exception as error:
                await self._gather(controller, "", self._failure("open the queue", error))
                raise
            on_failure.push_async_callback(client.aclose, lost=True)
            sessions = await self._gather(controller, self._offer(service.address), None)
            client.keep(controller, sessions)
            on_failure.pop_all()
        return Queue(client, service.address)

    async def _with_hosts(self) -> Settings:
        """The settings, with where the controller listens and how the ranks reach it.

        Both are always set, since a `state_dir` would bring back those of the last job's host.
        """
        job, settings = self._job, self._settings
        host = settings.host
        if "host" not in settings.model_fields_set and not job.on_one_host:
            host = await job.wildcard_host()
        advertised = settings.advertise_host or (
            job.master_addr if host in _WILDCARD_HOSTS else host
        )
        return settings.model_copy(update={"host": host, "advertise_host": advertised})

    def _offer(self, address: Address) -> str:
        """The address for the store, which anyone may read: without a token that the user set."""
        return (replace(address, token="") if self._settings.token else address).reveal()

    async def _gather(
        self, controller: EmbeddedController, address: str, failure: ErrorInfo | None
    ) -> dict[str, int]:
        """Offer the address or the failure to every rank, and return their ranks by session.

        Raises the first failure of another rank, once all have been told it.
        """
        if self._job.world_size == 1:
            return {}
        async with JobStore.connect(self._job, self._settings.connect_timeout) as self._store:
            await self._store.set(_key(0), _Entry(self._id, "waiting").encode())
            offer = _Entry("", "offered", address, failure)
            try:
                answers = await self._collect(controller, offer)
                failures = (answer.failure for answer in answers.values() if answer.failure)
                decision = failure or next(failures, None)
            except Error as error:
                answers, decision = {}, failure or ErrorInfo.of(error)
            await self._decide(decision)
        if decision and not failure:
            raise decision.error()
        return {answer.value: rank for rank, answer in answers.items()}

    async def _collect(self, controller: EmbeddedController, offer: _Entry) -> dict[int, _Entry]:
        """Make the offer to each rank that arrives, and return the answers once all are in."""
        missing = set(range(1, self._job.world_size))
        answers: dict[int, _Entry] = {}
        while True:
            await self._own_entry()
            for rank, entry in (await self._read(missing)).items():
                if entry.stage == "waiting":
                    self._offered[rank] = entry.attempt
                    await self._replace(rank, entry, offer)
                elif entry.stage == "answered" and entry.attempt == self._offered.get(rank):
                    answers[rank] = entry
            missing -= answers.keys()
            if not missing:
                return answers
            connected = {entry.value: rank for rank, entry in answers.items() if entry.value}
            if connected and (
                ended := connected.keys() - await controller.open_sessions(connected, 0)
            ):
                lost = _ranks([connected[session] for session in ended])
                raise Disconnected(f"{lost} died or gave up before {_ranks(missing)} entered")
            await self._pause(f"{_ranks(missing)} to enter")

    async def _decide(self, failure: ErrorInfo | None) -> None:
        """Tell the outcome to every rank that has had the offer, even while it answers."""
        for stage in ("offered", "answered"):
            for rank, entry in (await self._read(self._offered)).items():
                if (entry.attempt, entry.stage) == (self._offered[rank], stage):
                    await self._replace(rank, entry, _Entry("", "decided", failure=failure))

    # The other ranks

    async def connect(self) -> Queue:
        """Connect to the queue that rank 0 offers, and wait until every rank has."""
        job = self._job
        while not await job.store_listens(self._settings.connect_timeout):
            if job.has_agent_store:  # which was there before any rank
                raise unreachable_store(job, "nothing answers there")
            await self._pause("rank 0 to enter")
        async with (
            AsyncExitStack() as on_failure,
            JobStore.connect(job, self._settings.connect_timeout) as self._store,
        ):
            await self._store.set(_key(job.rank), _Entry(self._id, "waiting").encode())
            offer = await self._wait_for("offered", "rank 0 to enter", None)
            client, answer = await self._accept(offer)
            if client:
                on_failure.push_async_callback(client.aclose, lost=True)
            await self._replace(job.rank, offer, answer)
            await self._wait_for("decided", "other ranks to enter, which rank 0 names", client)
            assert client is not None
            on_failure.pop_all()
        return Queue(client, client.connection.address)

    async def _accept(self, offer: _Entry) -> tuple[ClientContext | None, _Entry]:
        """Connect if there is an address, and return the client with the answer for rank 0."""
        failure = offer.failure
        if failure is None:
            try:
                client = await ClientContext.connect(self._address_in(offer), self._settings)
                return client, _Entry(self._id, "answered", client.connection.session)
            except Exception as error:  # noqa: BLE001 - every rank raises it
                failure = self._failure("connect to the queue", error)
        return None, _Entry(self._id, "answered", failure=failure)

    def _address_in(self, offer: _Entry) -> Address:
        settings, address = self._settings, Address.parse(offer.value)
        if not self._job.on_one_host and not {"host", "advertise_host"} & settings.model_fields_set:
            address = replace(address, host=self._job.master_addr)  # rank 0's may be "localhost"
        if address.token:
            return address
        if settings.token is None:
            raise Unauthorized("rank 0 has a `token`: give every rank the same, or none to any")
        return replace(address, token=settings.token.get_secret_value())

    async def _wait_for(self, stage: str, awaited: str, client: ClientContext | None) -> _Entry:
        """Wait until rank 0 has written this stage. Raise a failure that it has decided."""
        while True:
            lost = client and client.connection.error  # read first: rank 0 decides, and then stops
            entry = await self._own_entry()
            if entry.stage == "decided" and entry.failure:
                raise entry.failure.error()
            if entry.stage == stage:
                return entry
            if lost:
                raise Disconnected(f"rank 0 was lost before all ranks had entered: {lost}")
            await self._pause(awaited)

    # All ranks

    async def _pause(self, awaited: str) -> None:
        """Sleep until the next look at the store. Warn of a long wait, or raise `Timeout`.

        A store can wait for a key, but only in a call that nothing can cancel.
        """
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            raise Timeout(
                f"the rendezvous timed out after {self._timeout:g} s: rank {self._job.rank} waited "
                f"for {awaited}; every rank must call it, or give a longer `timeout`"
            )
        if waited >= self._warn_at:
            self._warn_at = 2 * waited
            logger.warning("waiting for %.3g s in the rendezvous for %s", waited, awaited)
        await asyncio.sleep(next(self._delays))

    async def _replace(self, rank: int, old: _Entry, new: _Entry) -> None:
        """Write the next stage of a rank's attempt, unless its key has changed since `old`."""
        new = msgspec.structs.replace(new, attempt=old.attempt)
        await self._store.compare_set(_key(rank), old.encode(), new.encode())

    async def _read(self, ranks: Collection[int]) -> dict[int, _Entry]:
        values = zip(ranks, await self._store.get([*map(_key, ranks)]), strict=True)
        return {rank: msgspec.json.decode(value, type=_Entry) for rank, value in values if value}

    async def _own_entry(self) -> _Entry:
        rank = self._job.rank
        entry = (await self._read([rank]))[rank]
        if entry.attempt != self._id:
            raise ConfigError(
                f"rank {rank} is entering two rendezvous at once, which the other ranks could not "
                "tell apart: enter one after the other, in the same order on every rank"
            )
        return entry

    def _failure(self, action: str, error: Exception) -> ErrorInfo:
        kind, cause = (
            (type(error), error) if isinstance(error, Error) else (Disconnected, repr(error))
        )
        return ErrorInfo.of(kind(f"rank {self._job.rank} could not {action}: {cause}"))


class _HostClient(ClientContext):
    """Rank 0's client. Closing it waits for the other ranks, and then stops the controller."""

    _controller: EmbeddedController | None = None

    def keep(self, controller: EmbeddedController, ranks: Mapping[str, int]) -> None:
        """Take over the controller, until the sessions that are the keys of `ranks` have ended."""
        self._controller, self._ranks = controller, ranks

    async def aclose(self, *, lost: bool) -> None:
        controller, self._controller = self._controller, None
        if controller is None:
            return await super().aclose(lost=lost)
        reason: str | None = _FAILED
        try:
            await super().aclose(lost=lost)
            if not lost:  # or else the others may be in a collective that rank 0 will never join
                await self._wait_for_ranks(controller)
                reason = None
        finally:
            await shielded(controller.aclose(reason))

    async def _wait_for_ranks(self, controller: EmbeddedController) -> None:
        waited, delay = 0.0, self.settings.warn_after
        while sessions := await controller.open_sessions(self._ranks, delay):
            waited = delay = waited + delay
            logger.warning(
                "waiting for %.3g s for %s to leave the rendezvous, before rank 0 stops the queue",
                waited,
                _ranks([self._ranks[session] for session in sessions]),
            )


def _key(rank: int) -> str:
    return f"tqasync/rendezvous/{rank}"


def _ranks(ranks: Collection[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {abbreviate(sorted(ranks), len(ranks))}"
