"""One rank's part of a managed dataset."""

from dataclasses import replace
from typing import Any, NamedTuple

from tqasync import checks, wire
from tqasync.client.client import Client
from tqasync.client.entry import dialer
from tqasync.client.loader import StreamingDataset
from tqasync.client.options import Options
from tqasync.client.stream import Stream
from tqasync.rank import Rank
from tqasync.schema import field_key


class Origin(NamedTuple):
    """How the controller knows a shard."""

    shelf: str
    manager: str
    dataset: str
    rank: Rank
    split: bool


class Shard(StreamingDataset):
    """Each iteration is its rank's next pass. Get one from `DatasetManager.get_dataset_shard`.

    It works with `async for`, `for` and `StreamingDataLoader`, and in any process to which it is
    pickled, for as long as its manager is open.
    """

    def __init__(self, origin: Origin, address: str, arguments: dict[str, Any]) -> None:
        self._origin = origin
        self._epoch: int | None = arguments.get("epoch")
        self._all_fields = arguments.get("fields") is None
        if self._all_fields:  # until a pass tells them, those that other arguments name must do
            pad, balance = arguments.get("pad"), arguments.get("balance")
            named = [*(pad if isinstance(pad, dict) else ()), *([balance] if balance else ())]
            arguments = arguments | {"fields": named}
        rank = origin.rank if origin.split else replace(origin.rank, dp_rank=0, dp_size=1)
        super().__init__(address, origin.dataset, rank=rank, **arguments)

    def __repr__(self) -> str:
        return (
            f"<Shard of dataset {self._origin.dataset!r} for dp_rank {self._origin.rank.dp_rank}>"
        )

    def __aiter__(self) -> Stream:
        settings = dict(self._settings)
        return Stream(dialer(settings.pop("address"), settings), self._options, None, self._locate)

    def set_epoch(self, epoch: int) -> None:
        """Shuffle the passes from now on as this epoch, and not as their own number."""
        self._epoch = checks.whole("epoch", epoch, least=0)

    async def _locate(self, client: Client, options: Options) -> Options:
        """Begin the pass, which this rank is in until the client closes."""
        connection, (shelf, manager, dataset, rank, _) = client.connection, self._origin
        assert rank.dp_size is not None
        assert rank.replicas is not None
        request = wire.BeginPass(
            connection.new_id(), shelf, manager, dataset, options.task,
            (rank.dp_rank, rank.replica), rank.dp_size, rank.replicas, self._epoch, options.timeout,
        )  # fmt: skip
        begun = await connection.call(request, options.timeout)
        assert isinstance(begun, wire.PassBegun)
        known = self._all_fields and begun.fields
        fields = list(map(field_key, begun.fields)) if known else options.fields
        return replace(options, partition=begun.partition, fields=fields, epoch=begun.epoch)
