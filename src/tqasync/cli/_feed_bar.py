"""The progress bar of `tqasync feed`. It stands apart, so that `serve` starts without rich."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console, RenderableType

if TYPE_CHECKING:
    from tqasync._feeds.feed import Feed


class FeedBar(progress.Progress):
    """A progress bar that reads the feed's row count whenever it is drawn."""

    def __init__(self, feeding: "Feed", earlier: int) -> None:
        """`earlier` counts the rows that were in before this run."""
        self._feeding = feeding
        self._earlier = earlier
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
        )
        self.add_task(feeding.partition, total=feeding.total, completed=earlier)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._earlier + self._feeding.rows)
        return super().get_renderables()
