"""TransferQueue's samplers. They run in the index service, and choose among global indexes."""

from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Sequence
from typing import Any, TypeAlias

Choice: TypeAlias = tuple[list[int], list[int]]
"""The indexes of a batch, and those that are now consumed."""


class BaseSampler(ABC):
    """Chooses a batch from the rows that are ready. Subclasses keep their state in `_states`."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    @abstractmethod
    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        """Choose a batch. `kwargs` holds the `sampling_config` of `get_meta`, and `partition`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Choice:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: dict[str, Any] | None = None
    ) -> bool:
        """Whether this batch was chosen before, so that it needs no ready rows."""
        config = sampling_config or {}
        if config.get("dp_rank") is None:
            return False
        ranks = self._states.get(partition_id, {}).get(task_name, {})
        return config.get("batch_index") in ranks.get(config["dp_rank"], ())

    def clear_cache(self, partition_id: str) -> None:
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        return {"_states": self._states}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._states = state["_states"]

    def _batches(self, partition_id: str, task_name: str, dp_rank: int) -> dict[Any, Any]:
        """The cache of batches that a rank has been given, by `batch_index`."""
        ranks = self._states.setdefault(partition_id, {}).setdefault(task_name, {})
        batches: dict[Any, Any] = ranks.setdefault(dp_rank, {})
        return batches


class SequentialSampler(BaseSampler):
    """Chooses the oldest rows."""

    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        return ready_indexes[:batch_size], ready_indexes[:batch_size]


class RankAwareSampler(BaseSampler):
    """Chooses the oldest rows, and repeats them for the same `dp_rank` and `batch_index`."""

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        dp_rank: int,
        batch_index: int,
        task_name: str,
        partition_id: str,
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        if dp_rank < 0:
            raise ValueError(f"dp_rank must be at least 0, not {dp_rank}")
        batches = self._batches(partition_id, task_name, dp_rank)
        if batch_index not in batches and len(ready_indexes) >= batch_size:
            batches[batch_index] = ready_indexes[:batch_size]
        chosen = batches.get(batch_index, ())
        return list(chosen), list(chosen)


class GRPOGroupNSampler(BaseSampler):
    """Chooses whole groups, each of `n_samples_per_prompt` consecutive indexes."""

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        if n_samples_per_prompt < 1:
            raise ValueError(f"n_samples_per_prompt must be positive, not {n_samples_per_prompt}")
        self.n_samples_per_prompt = n_samples_per_prompt

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        rank, batch_index = kwargs.get("dp_rank"), kwargs.get("batch_index")
        batches = {} if rank is None else self._batches(partition_id, task_name, rank)
        if batch_index not in batches and (chosen := self._groups(ready_indexes, batch_size)):
            batches[batch_index] = chosen, chosen
        sampled, consumed = batches.get(batch_index, ((), ()))
        return list(sampled), list(consumed)

    def _groups(self, ready_indexes: list[int], rows: int) -> list[int]:
        """The indexes of the first whole groups that fill `rows`, or none if too few are ready."""
        size = self.n_samples_per_prompt
        if rows % size:
            raise ValueError(f"batch_size {rows} is no multiple of n_samples_per_prompt, {size}")
        chosen: list[int] = []
        run: list[int] = []
        for index in sorted(ready_indexes):
            if run and run[-1] != index - 1:
                run.clear()
            run.append(index)
            if len(run) == size:
                chosen += run
                run.clear()
                if len(chosen) == rows:
                    return chosen
        return []


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Chooses whole groups for `dp_size` ranks at once, balanced by the tag "total_lengths"."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1) -> None:
        super().__init__(n_samples_per_prompt)
        if dp_size < 1:
            raise ValueError(f"dp_size must be positive, not {dp_size}")
        self.dp_size = dp_size

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        batch_index = kwargs.get("batch_index", 0)
        if batch_index not in self._batches(partition_id, task_name, 0) and (
            chosen := self._groups(ready_indexes, batch_size * self.dp_size)
        ):
            for rank, share in enumerate(self._shares(chosen, kwargs.get("partition"))):
                self._batches(partition_id, task_name, rank)[batch_index] = share, share
        batches = self._batches(partition_id, task_name, kwargs.get("dp_rank", 0))
        sampled, consumed = batches.get(batch_index, ((), ()))
        return list(sampled), list(consumed)

    def _shares(self, chosen: list[int], partition: Any) -> list[list[int]]:
        """Split the chosen groups into a share for each rank."""
        if partition is None:
            return _chunks(chosen, len(chosen) // self.dp_size)
        groups, tags = _chunks(chosen, self.n_samples_per_prompt), partition.get_custom_meta(chosen)
        if len(groups) % self.dp_size:
            raise ValueError(f"{len(groups)} groups cannot be shared by {self.dp_size} ranks")
        length = {index: tags.get(index, {}).get("total_lengths", 1) for index in chosen}
        lengths = [sum(length[index] for index in group) for group in groups]
        parts = _balance(lengths, self.dp_size)
        return [[index for group in part for index in groups[group]] for part in parts]


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


_Bin: TypeAlias = tuple[int, list[tuple[int, int]]]  # a sum, and each item's position and weight


def _balance(weights: Sequence[int], count: int) -> list[list[int]]:
    """Split items into `count` parts of equal size and similar weight, the heaviest first.

    This is Karmarkar and Karp's differencing method.
    """

    def spread(bins: list[_Bin]) -> tuple[int, _Bin]:
        return bins[0][0] - bins[-1][0], bins[0]

    lightest_first = sorted(range(len(weights)), key=weights.__getitem__)
    splits = [
        sorted([(weights[at], [(at, weights[at])]) for at in row], reverse=True)
        for row in _chunks(lightest_first, count)
    ]
    splits.sort(key=spread)
    while len(splits) > 1:
        pairs = zip(splits.pop(), reversed(splits.pop()), strict=True)
        merged = sorted([(a[0] + b[0], a[1] + b[1]) for a, b in pairs], reverse=True)
        insort(splits, merged, key=spread)
    return [sorted(at for at, _ in items) for _, items in splits[0]]
