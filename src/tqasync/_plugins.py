"""Finds backends and samplers through entry points. Only the one asked for is imported."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoints, PackageNotFoundError, distribution, entry_points
from typing import Any, TypeGuard, TypeVar

from tqasync.errors import ConfigError
from tqasync.protocols import SamplerFactory, Site, Storage, StorageFactory

logger = logging.getLogger("tqasync.plugins")

T = TypeVar("T")

BACKENDS = "tqasync.backends"
SAMPLERS = "tqasync.samplers"


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def supports(plugin: object, protocol: Callable[..., T]) -> TypeGuard[T]:
    """Whether a plugin has every member of a protocol, and none of them is None.

    This is `isinstance`, except that it sees the members that a wrapper forwards with
    `__getattr__`, as `isinstance` did before Python 3.12.
    """
    return all(getattr(plugin, name, None) is not None for name in _members(protocol))


@cache
def _members(protocol: Callable[..., object]) -> tuple[str, ...]:
    return tuple({name for name in (*dir(protocol), *protocol.__annotations__) if name[0] != "_"})


def find_backend(url: str) -> StorageFactory:
    scheme = scheme_of(url)
    if scheme not in _registered(BACKENDS, scheme).names and _fsspec_knows(scheme):
        scheme = "file"
    factory: StorageFactory = _load(BACKENDS, "storage scheme", scheme)
    return factory


async def open_storage(site: Site, warn_after: float | None = None) -> Storage:
    """Open the backend for a site's URL, and log a warning if that takes over `warn_after`."""
    factory = find_backend(site.url)
    if warn_after is None:
        return await factory(site)
    text = f"waiting for {warn_after:.3g} s for the {scheme_of(site.url)}:// storage to open"
    warning = asyncio.get_running_loop().call_later(warn_after, logger.warning, text)
    try:
        return await factory(site)
    finally:
        warning.cancel()


def find_sampler(name: str, given: Mapping[str, SamplerFactory]) -> SamplerFactory:
    factory: SamplerFactory = given.get(name) or _load(SAMPLERS, "sampler", name, given)
    return factory


def _fsspec_knows(scheme: str) -> bool:
    import fsspec

    outermost = scheme.partition("::")[0]
    return outermost in fsspec.registry or outermost in fsspec.available_protocols()


def _registered(group: str, name: str) -> EntryPoints:
    """The entry points among which to look for `name`.

    The built-in ones come first: reading every package's takes over ten milliseconds, which each
    connection, and so each pass of a shard, would spend before its first batch.
    """
    return built_in(group) if name in built_in(group).names else entry_points(group=group)


@cache
def built_in(group: str) -> EntryPoints:
    """The entry points of tqasync itself, also where it is distributed under another name."""
    with suppress(PackageNotFoundError):
        return distribution("tqasync").entry_points.select(group=group)
    everyones = entry_points(group=group)
    return EntryPoints(entry for entry in everyones if entry.module.startswith("tqasync."))


def _load(group: str, what: str, name: str, others: Iterable[str] = ()) -> Any:
    installed = _registered(group, name)
    if name not in installed.names:
        known = ", ".join(sorted({*installed.names, *others}))
        raise ConfigError(
            f"unknown {what} {name!r}: use one of {known}, "
            f"or install a package that registers it under {group!r}"
        )
    try:
        return installed[name].load()
    except Exception as error:
        raise ConfigError(
            f"the {what} {name!r} could not be loaded from {installed[name].value}: {error!r}"
        ) from error
