"""Checks a TransferQueue config, fills in its defaults, and translates it for `launch`."""

import os
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tqasync.integrations.transfer_queue import samplers
from tqasync.integrations.transfer_queue.samplers import BaseSampler

_BACKEND = "SimpleStorage"


def default_config() -> DictConfig:
    storage = {
        "total_storage_size": None,
        "num_data_storage_units": 2,
        "required_node_resource": None,
        "zmq_info": None,
        "ssd_offload": {"enabled": False, "path": None},
    }
    config = {
        "metrics": {"enabled": False, "port": 0},
        "controller": {"sampler": "SequentialSampler", "polling_mode": False, "zmq_info": None},
        "backend": {"storage_backend": _BACKEND, _BACKEND: storage},
        "tqasync": {},
    }
    return OmegaConf.create(config, flags={"allow_objects": True})


def with_defaults(given: Mapping[Any, Any] | None) -> DictConfig:
    """Merge a config into the defaults, and refuse a bad one before any actor starts."""
    if not isinstance(given, DictConfig):
        given = OmegaConf.create(dict(given or {}), flags={"allow_objects": True})
    config = OmegaConf.merge(default_config(), given)
    assert isinstance(config, DictConfig)
    check_backend(config.backend.storage_backend)
    storage = config.backend[_BACKEND]
    limit, offload = storage.total_storage_size, storage.ssd_offload
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"total_storage_size is a number of rows, or None, not {limit!r}")
    if offload and offload.enabled and not offload.path:
        raise ValueError("ssd_offload is enabled, so it needs a path")
    return config


def check_backend(name: str) -> None:
    if name != _BACKEND:
        raise ValueError(
            f"tqasync has no storage backend {name!r}: set backend.storage_backend to {_BACKEND}, "
            "and for Redis, files or S3 also tqasync.storage to a URL"
        )


def sampler_of(config: DictConfig) -> BaseSampler:
    """The config's sampler, given as an instance, a class, or the name of a built-in one."""
    given = config.controller.sampler
    sampler = getattr(samplers, given, None) if isinstance(given, str) else given
    if isinstance(sampler, type) and issubclass(sampler, BaseSampler):
        sampler = sampler()
    if not isinstance(sampler, BaseSampler):
        raise (ValueError if isinstance(given, str) else TypeError)(
            f"controller.sampler is {given!r}: give a BaseSampler, a subclass of it, or the name "
            "of a built-in one"
        )
    return sampler


def reservation() -> int | None:
    """How many indexes a new partition reserves, if this process's environment sets that."""
    if (text := os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM")) is None:
        return None
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"TQ_PRE_ALLOC_SAMPLE_NUM must be a positive integer, not {text!r}")
    return int(text)


def launch_arguments(config: DictConfig, node_memories: list[float]) -> dict[str, Any]:
    """The arguments of `launch`. The config's section `tqasync` overrides the others."""
    storage = config.backend[_BACKEND]
    arguments = {"node_resource": storage.required_node_resource}
    if storage.ssd_offload and storage.ssd_offload.enabled:
        arguments["spill"] = str(storage.ssd_offload.path)
    else:
        # A put must never wait, so the queue is promised more memory than the cluster has.
        arguments |= {"capacity": int(min(node_memories) / 2), "reserve": int(sum(node_memories))}
    if config.metrics.enabled:
        arguments |= {"public_metrics": True, "port": config.metrics.port}
    overrides = OmegaConf.to_container(config.tqasync, resolve=True)
    assert isinstance(overrides, dict)
    return arguments | {str(name): value for name, value in overrides.items()}
