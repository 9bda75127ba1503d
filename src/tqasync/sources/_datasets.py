"""The datasets of Hugging Face and Ray, which are read as the Arrow that they hold."""

from collections.abc import AsyncGenerator, Generator
from typing import Any

from tqasync.sources import _arrow as arrow
from tqasync.sources._base import Chunk, IndexedSource, Rows, SequentialSource
from tqasync.sources._iterables import WINDOW
from tqasync.sources._sequences import SequenceSource
from tqasync.sources._thread_iter import stepped


def hugging_face(dataset: Any) -> IndexedSource:
    """Rows that have a format, a transform or media to decode are left to the dataset."""
    from datasets.features.features import require_decoding

    style = dataset.format
    if style["type"] or style["output_all_columns"]:
        return SequenceSource(dataset)
    names = style["columns"] or dataset.column_names
    if any(require_decoding(dataset.features[name]) for name in names):
        return SequenceSource(dataset)
    return HuggingFace(dataset, names)


class HuggingFace(IndexedSource):
    def __init__(self, dataset: Any, names: list[str]) -> None:
        self._dataset = dataset.with_format("arrow", columns=names)
        self._fields = arrow.fields_of(dataset.data.table.select(names))

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, rows: Rows) -> Chunk:
        return arrow.chunk_of(self._dataset[rows.tolist()], self._fields)

    def __repr__(self) -> str:
        return "the Hugging Face dataset"


class RayData(SequentialSource):
    repeatable = True

    def __init__(self, dataset: Any, seed: int | None = None) -> None:
        self._dataset = dataset
        self._seed = seed

    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        return stepped(self._chunks(size))

    def shuffled(self, seed: int) -> SequentialSource:
        return RayData(self._dataset, seed)

    def _chunks(self, size: int) -> Generator[Chunk, None, None]:
        # A copy, so that the order is kept without a change to the user's own settings.
        dataset = self._dataset.copy(self._dataset, _deep_copy=True)
        dataset.context.execution_options.preserve_order = True
        shuffle = {}
        if self._seed is not None:
            shuffle = {
                "local_shuffle_buffer_size": WINDOW,
                "local_shuffle_seed": self._seed % 2**32,
            }
        for table in dataset.iter_batches(batch_size=size, batch_format="pyarrow", **shuffle):
            yield arrow.chunk_of(table, arrow.fields_of(table))

    def __repr__(self) -> str:
        return "the Ray dataset"
