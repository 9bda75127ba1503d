"""Starts a queue on a Ray cluster, finds it from anywhere there, and removes it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, Unpack

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tqasync
from tqasync import _checks as checks
from tqasync._async.portal import call_on_new_loop
from tqasync._client.checkpoints import restore_at_start
from tqasync._hosting import is_hosted
from tqasync._net.address import Address
from tqasync._ray_compat import termination_of
from tqasync._settings import ConnectSettings, OpenSettings, Settings, StrPath
from tqasync._sizes import parse_size
from tqasync.errors import ConfigError, Disconnected, Error, NotFound, Timeout
from tqasync.integrations.ray.actors import NAMESPACE, Controller, Unit
from tqasync.protocols import SamplerFactory

if TYPE_CHECKING:
    from tqasync import sync
    from tqasync._api.connect import QueueContext

_NAME = "tqasync"
_RESERVE = 64 << 20
_START_SECONDS = 120.0
_STOP_SECONDS = 15.0
_UNIT_SETTINGS = (
    "capacity",
    "shared_memory",
    "connect_timeout",
    "reconnect_timeout",
    "tls_cert",
    "tls_key",
)


class Deployment:
    """The actors of one queue. They last until `close`, or until the launching process ends."""

    def __init__(self, name: str, controller: Any) -> None:
        self.name = name
        self._controller = controller
        self._units: list[Any] = []

    def __repr__(self) -> str:
        return f"<Deployment {self.name!r} with {len(self._units)} units>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """The address for `tqasync.connect`, inside Ray or outside. It holds the token."""
        return address(self.name)

    def close(self) -> None:
        """Tell the clients, and remove every actor."""
        if self._controller is None:
            return
        controller, units, self._controller, self._units = self._controller, self._units, None, []
        if ray.is_initialized():
            # A unit can just be killed, but the controller first tells its clients that it closes.
            ray.wait([controller.stop.remote()], timeout=_STOP_SECONDS)
            _remove_queue(controller, units)


def launch(
    storage: StrPath | None = None,
    *,
    name: str = _NAME,
    node_resource: str | None = None,
    reserve: int | str | None = None,
    samplers: Mapping[str, SamplerFactory] | None = None,
    timeout: float | None = _START_SECONDS,
    **settings: Unpack[OpenSettings],
) -> Deployment:
    """Start a controller on this node as a named actor, and with memory storage a unit on each.

    Ray is started if it is not running. If this call fails or is interrupted while the actors
    start, it removes them.

    Args:
        storage: As in `tqasync.open`.
        name: What `connect` and `address` find the queue by.
        node_resource: Keeps the units to the nodes that have this Ray resource.
        reserve: With memory storage, what the controller itself offers once the units are full. By
            default 64 MiB, or `capacity` if that is less.
        samplers: As in `tqasync.open`.
        timeout: The most seconds to wait for each actor, or None for no limit.
        **settings: Those of `tqasync.open`. With memory storage, `capacity` is that of each unit.

    Raises:
        ConfigError: An argument is wrong, the name is taken, or no node has `node_resource`.
        Timeout: An actor has not started in time.
        Disconnected: An actor is gone, and Ray cannot restart it.
    """
    loaded = Settings.load(storage=storage, **settings)
    given = {setting: getattr(loaded, setting) for setting in loaded.model_fields_set}
    unit_settings = {setting: given[setting] for setting in _UNIT_SETTINGS if setting in given}
    limit = checks.seconds("timeout", timeout)
    if not ray.is_initialized():
        ray.init()
    nodes = []
    if is_hosted(loaded.storage):
        nodes = _nodes_with(node_resource)
        given["capacity"] = parse_size(reserve or min(_RESERVE, loaded.capacity))

    # The controller restarts on the same node, where its address and its `state_dir` are.
    node_id = ray.get_runtime_context().get_node_id()
    actor_class = _on_node(node_id, Controller, name=checks.name("name", name), namespace=NAMESPACE)
    try:
        controller = actor_class.remote(given, dict(samplers or {}))
    except ValueError as error:
        raise ConfigError(
            f"this cluster already has a queue named {name!r}: close it, connect to it, "
            "or launch with another name"
        ) from error
    deployment = Deployment(name, controller)
    try:
        deployment._units = [_on_node(node, Unit).remote(name, unit_settings) for node in nodes]
        location = _wait_ready(controller, f"the controller of queue {name!r}", limit)
        for node, unit in zip(nodes, deployment._units, strict=True):
            _wait_ready(unit, f"the storage unit on node {node}", limit)
        # Restored here, once the units are there to take the rows, so that no restart repeats it.
        call_on_new_loop("tqasync-restore", restore_at_start(Address.parse(location), loaded))
    except BaseException:
        _remove_queue(controller, deployment._units)
        raise
    return deployment


def address(name: str = _NAME) -> str:
    """Return the address of a launched queue, for streams, datasets and processes outside Ray.

    Args:
        name: The name that `launch` was given.

    Raises:
        ConfigError: This process is not part of a Ray cluster.
        NotFound: The cluster has no queue of this name.
        Timeout: The controller has not started in two minutes.
        Disconnected: The controller is gone, and Ray cannot restart it.
    """
    if not ray.is_initialized():  # Ray would start a new cluster, only to find nothing in it
        raise ConfigError("this process is not part of a Ray cluster: call ray.init() first")
    try:
        controller = ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        raise NotFound(
            f"this cluster has no queue named {name!r}: call tqasync.integrations.ray.launch(), "
            "in a process that lasts as long as the queue is needed"
        ) from None
    return str(_wait_ready(controller, f"the controller of queue {name!r}", _START_SECONDS))


def connect(name: str = _NAME, **settings: Unpack[ConnectSettings]) -> "QueueContext":
    """`tqasync.connect` to a launched queue, from any task, actor or driver of its cluster.

    This call blocks while it looks up the address. Errors of connecting, and what a cancellation
    leaves behind, are then those of `tqasync.connect`.

    Args:
        name: The name that `launch` was given.
        **settings: Those of `tqasync.connect`.

    Raises:
        ConfigError: This process is not part of a Ray cluster, or a setting is wrong.
        NotFound: The cluster has no queue of this name.
        Timeout: The controller has not started in two minutes.
        Disconnected: The controller is gone, and Ray cannot restart it.
    """
    return tqasync.connect(address(name), **settings)


def connect_sync(name: str = _NAME, **settings: Unpack[ConnectSettings]) -> "sync.Queue":
    """As `connect`, with the same arguments and errors, but without `await`."""
    return tqasync.sync.connect(address(name), **settings)


def remove(*actors: Any) -> None:
    """Kill these actors, and return once they are dead and their names are free."""
    for actor in actors:
        ray.kill(actor)
    for actor in actors:
        with suppress(RayError):
            ray.get(termination_of(actor), timeout=_STOP_SECONDS)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _remove_queue(controller: Any, units: list[Any]) -> None:
    """Remove the units, and then the controller.

    A unit may be calling the controller, and Ray prints any call that a kill cuts off.
    """
    remove(*units)
    remove(controller)


def _nodes_with(resource: str | None) -> list[str]:
    """The ids of the live nodes that have this resource, or of all for None."""
    nodes = [node for node in live_nodes() if resource is None or node["Resources"].get(resource)]
    if not nodes:
        raise ConfigError(f"no node has the resource {resource!r}, which the storage units need")
    return [node["NodeID"] for node in nodes]


def _on_node(node: str, actor: type, **options: Any) -> Any:
    """An actor class that Ray starts on this node, and restarts there without limit."""
    # Without CPUs, these actors fit on a node whose every core is promised to the job.
    return ray.remote(actor).options(
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        **options,
    )


def _wait_ready(actor: Any, label: str, timeout: float | None) -> Any:
    """Return the result of an actor's `ready`. `label` names the actor in errors."""
    try:
        # `ray.get` would complain in an async actor, of a wait that is short and happens once.
        return actor.ready.remote().future().result(timeout)
    except RayTaskError as error:
        if isinstance(error.cause, Error):
            raise error.cause from None
        raise
    except (GetTimeoutError, TimeoutError):
        raise Timeout(
            f"{label} has not started in {timeout:.3g} s: see Ray's logs, or raise `timeout`"
        ) from None
    except RayError as error:
        raise Disconnected(f"{label} is gone, and Ray cannot restart it: {error}") from error
