"""Encodes Python values and tags, with exactly the conversions that TransferQueue makes.

TransferQueue sends them as MessagePack, so a tuple or a set comes back as a list and a dataclass
as a dict, and pickles the rest. Programs written for it expect that.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from msgspec import MsgspecError, msgpack

_PICKLE = 1
_ENCODE_ERRORS = (TypeError, ValueError, OverflowError, RecursionError, MsgspecError)

# A queue's tags are plain values under string names, and can be set but not removed. Any other tag
# travels as bytes with a prefix, in a flagged row, so that ordinary rows need no second look.
_FLAG = "\0wrapped"
_WRAPPED = b"\0tag:"
_REMOVED = b"\0removed"
_PLAIN = (int, float, bool, str, type(None))


def encode(value: Any) -> bytes:
    try:
        return msgpack.encode(value, enc_hook=_pickle_ext)
    except _ENCODE_ERRORS:
        return msgpack.encode(_pickle_ext(value))


def decode(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=lambda code, content: pickle.loads(content))


def to_native(tag: Mapping[Any, Any] | None, removed: Iterable[Any] = ()) -> dict[str, Any]:
    """Convert a row's tags to tags of the queue, which also mark the `removed` names as gone."""
    native: dict[str, Any] = {_native_name(name): _REMOVED for name in removed}
    wrapped = bool(native)
    for name, value in (tag or {}).items():
        if _native_name(name) is name and _is_plain(value):
            native[name] = value
        else:
            native[_native_name(name)] = _WRAPPED + encode({name: value})
            wrapped = True
    return native | {_FLAG: True} if wrapped else native


def from_native(tags: Iterable[dict[str, Any]]) -> list[dict[Any, Any]]:
    """Convert each row's tags back from the queue's."""
    return [_unwrap(tag) if _FLAG in tag else tag for tag in tags]


def _unwrap(native: dict[str, Any]) -> dict[Any, Any]:
    tag = {}
    for name, value in native.items():
        if type(value) is bytes and value.startswith(_WRAPPED):
            tag.update(decode(value[len(_WRAPPED) :]))
        elif name != _FLAG and value != _REMOVED:
            tag[name] = value
    return tag


def _native_name(name: Any) -> str:
    return name if type(name) is str and not name.startswith("\0") else f"\0{name!r}"


def _is_plain(value: Any) -> bool:
    """Whether the queue can store a value unwrapped, so that other readers can filter by it."""
    kind = type(value)
    if kind is list or kind is tuple:
        return all(type(item) in _PLAIN and _is_plain(item) for item in value)
    return -(2**63) <= value < 2**64 if kind is int else kind in _PLAIN


def _pickle_ext(value: Any) -> msgpack.Ext:
    if type(value) is torch.Tensor:
        # A view would take its whole storage along, and a device might not be the reader's.
        value = value.detach().to("cpu", copy=True)
    return msgpack.Ext(_PICKLE, cloudpickle.dumps(value))
