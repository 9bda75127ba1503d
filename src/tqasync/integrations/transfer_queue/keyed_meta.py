"""TransferQueue's `KVBatchMeta`: rows by key."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tqasync.integrations.transfer_queue.metadata import even_slices, merge_extra_info

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


@dataclass
class KVBatchMeta:
    """Keys of one partition, each with its tags, and the fields that all of them have."""

    keys: list[str] = field(default_factory=list)
    tags: list[dict[str, Any]] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise ValueError(f"there are {len(self.keys)} keys, but {len(self.tags)} tags")
        check_unique("keys", self.keys)
        check_unique("fields", self.fields or ())
        self.tags = list(map(_deep_copy, self.tags))
        self.extra_info = _deep_copy(self.extra_info)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return (
            f"KVBatchMeta(size={self.size}, field_names={self.fields}, "
            f"extra_info={self.extra_info})"
        )

    @property
    def size(self) -> int:
        return len(self.keys)

    def select_keys(self, keys_to_select: list[str]) -> Self:
        check_unique("keys", keys_to_select)
        tags = dict(zip(self.keys, self.tags, strict=True))
        if unknown := [key for key in keys_to_select if key not in tags]:
            raise RuntimeError(f"this KVBatchMeta has none of the keys {unknown}")
        return replace(self, keys=keys_to_select, tags=[tags[key] for key in keys_to_select])

    def reorder(self, indexes: Sequence[int]) -> None:
        if len(indexes) != self.size or len(set(indexes)) != self.size:
            raise ValueError(f"{indexes} does not name each of {self.size} rows once")
        self.keys = [self.keys[row] for row in indexes]
        self.tags = [self.tags[row] for row in indexes]

    def chunk(self, chunks: int) -> list[Self]:
        parts = even_slices(self.size, chunks)
        return [replace(self, keys=self.keys[part], tags=self.tags[part]) for part in parts]

    @classmethod
    def concat(cls, data: Iterable[Self | None]) -> Self:
        if not (parts := [part for part in data or () if part]):
            return cls()
        first = parts[0]
        for part in parts:
            if part.fields is not None and set(part.fields) != set(first.fields or ()):
                raise ValueError(f"concat needs like fields, not {first.fields} and {part.fields}")
            if part.partition_id != first.partition_id:
                raise ValueError(
                    f"concat needs one partition, not {first.partition_id} and {part.partition_id}"
                )
        return cls(
            [key for part in parts for key in part.keys],
            [tag for part in parts for tag in part.tags],
            first.partition_id,
            first.fields,
            merge_extra_info(part.extra_info for part in parts) or None,
        )


def _deep_copy(values: Any) -> Any:
    """Copy deeply, with a shortcut for flat dicts: `deepcopy` is a tenth of a small put's time."""
    flat = type(values) is dict and _IMMUTABLE.issuperset(map(type, values.values()))
    return values.copy() if flat else deepcopy(values)


def check_unique(what: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise ValueError(f"{what} must differ, but {repeated!r} is repeated")


def key_list(keys: list[str] | str) -> list[str]:
    """Check a `keys` argument, and return the keys as a list."""
    names = [keys] if isinstance(keys, str) else keys
    if not isinstance(names, list) or not all(isinstance(key, str) for key in names):
        raise TypeError("keys must be a string or a list of strings")
    if not names:
        raise ValueError("the list of keys is empty")
    return names
