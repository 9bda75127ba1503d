"""The one interface through which the rest of the controller knows of feeds.

    The write path   asks `Feeds` whether a write that has a `batch_id` may go on
    Scheduling       relates saved positions to a feed, by the functions here; it explains a
                     wait by `Session.describe_feeds`, which is `Feeds.describe`
    Monitoring       uses `Feeds.blocked` and `Feeds.describe`, and the functions here
    The ledger       passes feeds' facts to its `FeedRegistry`, and reads nothing of it

The functions only read the ledger. Apart from them, only `feeds` and `persistence` read
`Ledger.feeds`. The monitor also lists `Ledger.running_feeds`.
"""

from collections.abc import Callable, Collection
from typing import Protocol

from msgspec.structs import replace

from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, Partition, Slots, Task, recipes
from tqasync._controller.state.feeds import DatasetPass, FeedRecord
from tqasync._formatting import show_changed_batch
from tqasync._wire import BatchId, RankId, Recipe, Reserve, TaskConfig, Watermark, Write
from tqasync.protocols import PlaceOrder

_STEPS_PER_WINDOW = 16
_BATCH_COLUMNS = ("batch", "base", "checksum")

_OTHER_FEED = "its rows came from a feed with another source or other arguments"


class Feeds(Protocol):
    """What depends on the batches that are under way. `BatchSequencer` implements it."""

    def holds_back(
        self, session: Session, request: Reserve | Write, retry: Callable[[], None]
    ) -> bool:
        """Whether a batch must wait. If so it is parked, and `retry` is called in its turn."""

    def is_repeat(self, partition: str, batch_id: BatchId) -> bool:
        """Whether the batch has been committed already."""

    def is_urgent(self, partition: Partition, batch_id: BatchId, nbytes: int) -> bool:
        """Whether the batch may exceed the capacity, as work under way does."""

    def check_fields(
        self, partition: Partition, batch_id: BatchId, fields: Collection[str]
    ) -> None:
        """Refuse a batch that would leave some rows of its feed without a field of numbers."""

    def record_commit(
        self, partition: Partition, batch_id: BatchId, rows: int, fields: Collection[str]
    ) -> None:
        """Record that a batch has been committed, and has added this many rows of these fields."""

    def blocked(self) -> list[tuple[str, int]]:
        """The partition of each feed that has filled its buffer, which counts as one put."""

    def describe(self, partition: str) -> str:
        """Say what each running feed of a partition waits for. Empty if it has no feed at all."""


def is_fed(ledger: Ledger, partition: str) -> bool:
    """Whether a partition has a feed, running or not."""
    return partition in ledger.feeds.records


def feeds_of(ledger: Ledger, partition: str) -> Collection[FeedRecord]:
    """A partition's feeds, running or not."""
    return ledger.feeds.records.get(partition, {}).values()


def pass_of(ledger: Ledger, partition: str) -> DatasetPass | None:
    """The pass over a managed dataset that a partition holds, if any."""
    return ledger.feeds.passes.get(partition)


def pass_task(ledger: Ledger, partition: str) -> Task | None:
    """The task of a pass's ranks, once one of them has joined it."""
    dataset_pass = ledger.feeds.passes[partition]
    key = partition, dataset_pass.task, dataset_pass.epoch
    return ledger.partitions[partition].tasks.get(key)


def is_read(dataset_pass: DatasetPass, task: Task, rank_id: RankId | None = None) -> bool:
    """Whether this rank, or else any, has gone beyond its first step of a pass."""
    if task.progress[""].finished.steps > (dataset_pass.start or 0):
        return True
    holders = task.rank_holders.get("", {})
    ranks = holders.keys() & {rank_id} if rank_id else holders.keys()
    if any(holders[rank].begun > 1 or holders[rank].ended for rank in ranks):
        return True
    return any(not step.acked.isdisjoint(ranks) for step in task.steps.values())


def step_fields(ledger: Ledger, partition: str, named: tuple[str, ...]) -> tuple[str, ...]:
    """The fields of a task's next step: those that it names, or all so far for some shards."""
    dataset_pass = pass_of(ledger, partition)
    if dataset_pass is None or not dataset_pass.all_fields:
        return named
    feed = ledger.feeds.records[partition][""]
    late = (name for name in feed.fields if name not in feed.first_fields)
    return tuple(dict.fromkeys((*named, *late)))


def is_managed(ledger: Ledger, dataset: str) -> bool:
    """Whether some manager has a dataset of this name."""
    return any(dataset in catalog.datasets for catalog in ledger.feeds.catalogs.values())


def ordered_feed(ledger: Ledger, partition: Partition) -> FeedRecord | None:
    """The feed that alone decides the order of the partition's rows, if there is one."""
    feeds = list(ledger.feeds.records.get(partition.name, {}).values())
    alone = len(feeds) == 1 and (partition.schema.declared.producers or 1) == 1
    return feeds[0] if alone and feeds[0].params.ordered else None


def feed_fingerprint(ledger: Ledger, partition: Partition) -> int:
    """A fingerprint of the partition's feed, or 0 if it has none.

    Feeds that put the same row in every place have the same fingerprint.
    """
    feeds = ledger.feeds.records.get(partition.name)
    if not feeds:
        return 0
    if feed := ordered_feed(ledger, partition):
        return recipes.hash_order(feed.recipe.order)
    return recipes.hash_of(next(iter(feeds.values())).first_run)


def feed_recipe(ledger: Ledger, partition: Partition, mark: Watermark) -> Recipe | None:
    """The recipe that a state saves with the watermark of these steps, if they have one."""
    feed = ordered_feed(ledger, partition)
    return feed.recipe if feed and (mark.recipe or feed.recipe.reweights) else None


def changed_recipe(ledger: Ledger, partition: Partition, mark: Watermark) -> Recipe | None:
    """The recipe with which the partition's feed must start again to resume from `mark`, if any."""
    feed = ordered_feed(ledger, partition)
    if feed is None or feed.params.recipe is None or not mark.needs_recipe:
        return None
    recipe = recipes.resumed(feed.params, mark, batch_size=partition.name in ledger.feeds.passes)
    return None if recipe == feed.recipe else recipe


def feed_conflict(ledger: Ledger, partition: Partition, mark: Watermark) -> str:
    """Why the partition's feed cannot give the rows that `mark` counts, with advice, or ""."""
    if feed := ordered_feed(ledger, partition):
        return recipe_conflict(changed_recipe(ledger, partition, mark) or feed.recipe, mark)
    if mark.recipe and feed_fingerprint(ledger, partition) not in (0, mark.recipe):
        advice = "use one feed, with ordered=True"
        if partition.name not in ledger.feeds.passes:
            advice += ", or restore a checkpoint of the queue that was taken with the state"
        return f"{_OTHER_FEED}, or in no set order, as they do here: {advice}"
    return ""


def recipe_conflict(recipe: Recipe, mark: Watermark) -> str:
    """Why a recipe does not give the rows that `mark` counts. Empty if it does."""
    differences = recipes.conflicts(recipe, mark)
    if differences is None:
        return ""
    if not differences:
        return f"{_OTHER_FEED}, or in no set order: open it as it was then, or load no state"
    return f"{_OTHER_FEED} (it had {differences}): give the same, or load no state"


def changed_rows(partition: Partition, slots: Slots, mark: Watermark) -> str:
    """A warning if these rows show that the batch named by `mark` has changed. Otherwise empty."""
    table = partition.table
    if not mark.checksum or "checksum" not in table.columns:
        return ""
    found = table.columns["checksum"][slots[table.places(slots) == mark.base]]
    if not found.any() or found[0] == mark.checksum:
        return ""
    return show_changed_batch(
        f"batch {mark.batch} of the feed of {partition}", "the state was saved"
    )


def with_feed_offset(
    ledger: Ledger, partition: Partition, slots: Slots, order: PlaceOrder | None, mark: Watermark
) -> Watermark:
    """Add the feed's fingerprint to a step's watermark, and the batch at which to resume.

    That is the latest of the step's batches before which every row has been taken.
    """
    if partition.name not in ledger.feeds.records:
        return mark
    mark = replace(mark, recipe=feed_fingerprint(ledger, partition))
    columns = partition.table.columns
    if order is None or "batch" not in columns:
        return mark
    slots = slots[columns["base"][slots] <= order.start(mark.cursor)]
    if not len(slots):
        return mark
    slot = slots[columns["batch"][slots].argmax()]
    found = {name: columns[name].item(slot) for name in _BATCH_COLUMNS if name in columns}
    return replace(mark, **found)


def window_for(ledger: Ledger, partition: Partition, config: TaskConfig) -> int | None:
    """The default shuffle window for a task that reads an ordered feed in lockstep.

    A shuffle of all ready rows would depend on how far the feed happens to be ahead.
    """
    feed = ordered_feed(ledger, partition)
    if feed is None or not config.lockstep:
        return None
    rows, epochs = feed.recipe.order.get("rows"), feed.params.order.get("epochs")
    if rows and epochs and not partition.schema.declared.tasks:  # they will all be here at once
        return max(rows, config.step_size)
    return _STEPS_PER_WINDOW * config.step_size
