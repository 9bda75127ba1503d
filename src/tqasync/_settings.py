"""Deployment settings. Each is an argument, a flag or a `TQASYNC_*` variable, in that order.

`Settings` checks them. `ConnectSettings` and `OpenSettings` type them as keyword arguments.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias, TypedDict

from msgspec import msgpack
from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError
from pydantic_settings import PydanticBaseSettingsSource as Source

from tqasync._host_memory import available_memory
from tqasync._limits import Limits
from tqasync._net.address import Address
from tqasync._net.outages import OUTAGE_SECONDS, SHORT_SECONDS, OutagePolicy
from tqasync._sizes import parse_size
from tqasync._wire import ProcessId
from tqasync.errors import ConfigError

_RESTART_SECONDS = 60.0

logger = logging.getLogger("tqasync.client.connection")

StrPath: TypeAlias = str | os.PathLike[str]


def as_url(location: Any) -> Any:
    """Make a local path absolute, so that it means the same to every process."""
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if not isinstance(location, str):
        return location
    if "://" not in location and ":" in location.partition("/")[0]:
        raise ValueError(
            "this is no URL, and unlikely to be a folder: give a string that starts with a scheme "
            "and '://', as in redis://host:port, or start a folder's name with './'"
        )
    path = location.removeprefix("file://")
    return location if "://" in path else f"file://{os.path.abspath(os.path.expanduser(path))}"


def checked_url(location: object, what: str) -> str:
    """`as_url` for an argument, which an error calls `what`."""
    try:
        url = as_url(location)
    except ValueError as error:
        raise ConfigError(f"{what}: {error}") from None
    if not location or not isinstance(url, str):
        raise ConfigError(f"{what} must be a path or a URL, not {location!r:.60}")
    return url


def _as_folder(location: Any) -> Any:
    url = as_url(location) if location != "" else None
    if not isinstance(url, str) or not url.startswith("file://"):
        raise ValueError("give a folder on this host; only a checkpoint can go to a URL")
    return url.removeprefix("file://")


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _paths_as_text(item) for name, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Size = Annotated[int, BeforeValidator(parse_size)]
Count = Annotated[int, Field(gt=0, lt=2**60)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Location = Annotated[str, BeforeValidator(as_url)]
Folder = Annotated[Path, BeforeValidator(_as_folder)]
Options = Annotated[dict[str, Any], BeforeValidator(_paths_as_text)]

_LIMITS = Limits()


class Settings(BaseSettings):
    """The settings of a controller and of its clients; docs/interface.md describes each."""

    model_config = SettingsConfigDict(env_prefix="TQASYNC_", env_ignore_empty=True, frozen=True)

    # A controller's
    storage: Location = Field("memory://", repr=False)
    capacity: Size = Field(default_factory=lambda: available_memory() // 4)
    spill: Location | None = Field(None, repr=False)
    spill_capacity: Size | None = None
    host: str = "127.0.0.1"
    port: int = Field(0, ge=0, le=65535)
    advertise_host: str | None = None
    token: SecretStr | None = None
    grace: Seconds = SHORT_SECONDS  # unless it is given, `grace_policy` waits longer
    state_dir: Folder | None = None
    fsync: bool = False
    restore: Location | None = Field(None, repr=False)
    public_metrics: bool = False

    # A controller's, or a unit's
    tls_cert: Path | None = None
    tls_key: Path | None = None

    # A client's
    address: SecretStr | None = None
    allow_pickle: bool = False
    connect_timeout: Seconds = Field(10.0, gt=0)
    reconnect_timeout: Seconds = SHORT_SECONDS  # unless it is given, the controller decides

    # Both
    storage_options: Options = Field(default_factory=dict, repr=False)
    shared_memory: bool = True
    warn_after: Seconds = Field(30.0, gt=0)

    # A controller's limits
    max_message_size: Size = Field(_LIMITS.max_message_size, ge=4096)
    max_rows: Count = _LIMITS.max_rows
    max_name_length: Count = _LIMITS.max_name_length
    max_tag_size: Size = _LIMITS.max_tag_size
    max_tag_depth: Count = Field(_LIMITS.max_tag_depth, le=256)  # decoding them recurses
    max_ranks: Count = _LIMITS.max_ranks
    max_prefetch: Count = _LIMITS.max_prefetch
    max_fields: Count = _LIMITS.max_fields
    max_partitions: Count = _LIMITS.max_partitions
    max_connections: Count = _LIMITS.max_connections
    max_requests: Count = _LIMITS.max_requests
    max_backlog: Size = _LIMITS.max_backlog

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits.__struct_fields__))

    @property
    def restart_timeout(self) -> float | None:
        """How long clients wait for this controller to restart, and it then waits for them."""
        if self.state_dir is None:
            return None
        given = "reconnect_timeout" in self.model_fields_set
        return self.reconnect_timeout if given else _RESTART_SECONDS

    @property
    def outage_timeout(self) -> float:
        """How long clients reconnect by default: not much longer than this controller waits."""
        return min(max(self.grace_policy().seconds, SHORT_SECONDS), OUTAGE_SECONDS)

    def grace_policy(self, process: ProcessId | None = None) -> OutagePolicy:
        """How long this controller waits for a disconnected client or unit."""
        if "grace" in self.model_fields_set:
            return OutagePolicy.fixed(self.grace)
        return OutagePolicy(OUTAGE_SECONDS, self.grace, process)

    def reconnect_policy(self, default: OutagePolicy) -> OutagePolicy:
        """How long a client or unit reconnects to a controller that suggests `default`."""
        if "reconnect_timeout" in self.model_fields_set:
            return OutagePolicy.fixed(self.reconnect_timeout, restarts=default.restarts)
        return default

    def check_sendable(self) -> None:
        """Refuse `storage_options` that the controller could not send to its clients."""
        for name, value in self.storage_options.items():
            try:
                msgpack.encode(value)
            except (TypeError, ValueError, OverflowError):
                raise ConfigError(
                    f"storage option {name!r} cannot be sent to the queue's clients: "
                    "use only strings, bytes, numbers, paths, lists and dicts"
                ) from None

    def controller(self) -> Address:
        """The address to connect to, with `token` if it has none of its own."""
        if self.address is None:
            raise ConfigError(
                "no address: give the controller's as `address`, or set TQASYNC_ADDRESS"
            )
        address = Address.parse(self.address.get_secret_value())
        if self.token and not address.token:
            return replace(address, token=self.token.get_secret_value())
        return address

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Source, ...]:
        """No file holds settings, and looking for them would slow every connection."""
        return sources["init_settings"], sources["env_settings"]

    @classmethod
    def load(cls, **arguments: Any) -> Self:
        """Read the settings. An argument that is None counts as not given."""
        if unknown := sorted(arguments.keys() - cls.model_fields.keys()):
            known = ", ".join(cls.model_fields)
            raise ConfigError(f"there is no setting {unknown[0]!r}; the settings are {known}")
        try:
            return cls(**{key: value for key, value in arguments.items() if value is not None})
        except SettingsError as error:
            raise ConfigError(f"{error}: give it as JSON") from None
        except ValidationError as error:
            # Pydantic's own message shows the input, which may be a secret.
            problem = error.errors()[0]
            name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            raise ConfigError(f"{name} (or TQASYNC_{name.upper()}): {reason}") from None


class ConnectSettings(TypedDict, total=False):
    """The settings that a client reads, other than `address`: the keywords of `connect`."""

    token: str | None
    allow_pickle: bool | None
    connect_timeout: float | None
    reconnect_timeout: float | None
    storage_options: Mapping[str, Any] | None
    shared_memory: bool | None
    warn_after: float | None


class OpenSettings(ConnectSettings, total=False):
    """The settings of a controller and its first client, other than `storage`, for `open`."""

    capacity: float | str | None
    spill: StrPath | None
    spill_capacity: float | str | None
    host: str | None
    port: int | None
    advertise_host: str | None
    grace: float | None
    state_dir: StrPath | None
    fsync: bool | None
    restore: StrPath | None
    public_metrics: bool | None
    tls_cert: StrPath | None
    tls_key: StrPath | None
    max_message_size: float | str | None
    max_rows: int | None
    max_name_length: int | None
    max_tag_size: float | str | None
    max_tag_depth: int | None
    max_ranks: int | None
    max_prefetch: int | None
    max_fields: int | None
    max_partitions: int | None
    max_connections: int | None
    max_requests: int | None
    max_backlog: float | str | None


CONTROLLER_SETTINGS = Settings.model_fields.keys() - {"address", *ConnectSettings.__annotations__}


def warn_of_controller_settings(arguments: Mapping[str, Any]) -> None:
    """Log one warning that names each controller's setting among a client's arguments."""
    if names := sorted(name for name in CONTROLLER_SETTINGS if arguments.get(name) is not None):
        logger.warning(
            "ignoring %s, which only a controller reads: give such settings to tqasync.open or "
            "`tqasync serve`, and not to a client",
            ", ".join(names),
        )
