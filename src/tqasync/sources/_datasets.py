"""Hugging Face and Ray datasets as sources, read through the Arrow tables that they hold."""

from collections.abc import AsyncGenerator, Generator
from dataclasses import replace
from typing import Any

from tqasync._async.threads import iterate_in_thread
from tqasync._ray_compat import copy_dataset
from tqasync.sources import _arrow as arrow
from tqasync.sources._base import Chunk, IndexedSource, Indices, SequentialSource
from tqasync.sources._records import SHUFFLE_ROWS, SequenceSource


def hugging_face(dataset: Any) -> IndexedSource:
    """A source for a dataset. Rows with a format, a transform or media are read one by one."""
    from datasets.features.features import require_decoding

    style = dataset.format
    if style["type"] or style["output_all_columns"]:
        return SequenceSource(dataset)
    names = style["columns"] or dataset.column_names
    if any(require_decoding(dataset.features[name]) for name in names):
        return SequenceSource(dataset)
    return HuggingFace(dataset, names)


class HuggingFace(IndexedSource):
    """A Hugging Face dataset, read as Arrow."""

    def __init__(self, dataset: Any, names: list[str]) -> None:
        self._dataset = dataset.with_format("arrow", columns=names)
        self._fields = arrow.fields_of(dataset.data.table.select(names))

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, rows: Indices) -> Chunk:
        return arrow.chunk_of(self._dataset[rows.tolist()], self._fields)

    def __repr__(self) -> str:
        return "the Hugging Face dataset"


class RayData(SequentialSource):
    """A Ray dataset, read in order or through Ray's local shuffle buffer."""

    repeatable = True

    def __init__(self, dataset: Any, seed: int | None = None) -> None:
        self._dataset = dataset
        self._seed = seed

    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        return iterate_in_thread(self._chunks(size))

    def shuffled(self, seed: int) -> SequentialSource:
        return RayData(self._dataset, seed)

    def _chunks(self, size: int) -> Generator[Chunk, None, None]:
        # A copy, so that the order is kept without a change to the user's own settings.
        dataset = copy_dataset(self._dataset)
        dataset.context.execution_options.preserve_order = True
        shuffle = {}
        if self._seed is not None:
            shuffle = {
                "local_shuffle_buffer_size": SHUFFLE_ROWS,
                "local_shuffle_seed": self._seed % 2**32,
            }
        for table in dataset.iter_batches(batch_size=size, batch_format="pyarrow", **shuffle):
            yield replace(arrow.chunk_of(table, arrow.fields_of(table)), provisional=True)

    def __repr__(self) -> str:
        return "the Ray dataset"
