"""Defines the facts: the typed changes to the ledger, which the journal stores.

A fact has been checked before it is applied, so applying it cannot fail, and applying the same
facts to an empty ledger gives the same ledger. Sockets and parked requests are not facts: clients
bring them again.

The journal stores each fact as its `tag` followed by its attributes in order, with no names. So
never change a tag or the order, and add attributes only at the end, with a default.
"""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from tqasync import _wire as wire
from tqasync._controller.state import feeds
from tqasync._controller.state.groups import GroupOwner
from tqasync._controller.state.table import Mask
from tqasync._schema import Declaration, Field, Inference
from tqasync.protocols import Ids, Request


class BaseFact(Struct, frozen=True, array_like=True, gc=False):
    """The attributes of a base class are stored before those of its subclasses."""


class SessionFact(BaseFact, frozen=True):
    """A change to the sessions, or to the blobs that their clients have stored."""


class SessionOpened(SessionFact, tag="Connected", frozen=True):
    session: str
    process: str


class SessionClosed(SessionFact, tag="Departed", frozen=True):
    """A session ended. Unless `clean`, its client may have left orphan blobs."""

    session: str
    clean: bool


class EvictionNoted(SessionFact, tag="EvictionNoted", frozen=True):
    """A session's consumer was evicted with a step in hand, or has since joined again."""

    session: str
    held: tuple[str, int] | None  # the step's partition and version


class RestoreJoined(SessionFact, tag="RestoreJoined", frozen=True):
    """A session's call to restore a checkpoint counts as a part of the last one."""

    session: str


class BlobShared(SessionFact, tag="Shared", frozen=True):
    """A blob is kept, since further writes of this session may name it."""

    session: str
    blob: str


class BlobsDiscarded(SessionFact, tag="Discarded", frozen=True):
    """No further write will name these blobs."""

    blobs: list[str]


class PartitionFact(BaseFact, frozen=True):
    partition: str


class PartitionDeclared(PartitionFact, tag="Declared", frozen=True):
    """The partition exists, with this whole declaration."""

    declaration: Declaration


class RowsWritten(PartitionFact, tag="Written", frozen=True):
    """Rows were added or changed. With `ids` None all are new; otherwise see `NEW` and `SKIP`."""

    rows: int
    ids: Ids | None
    fields: dict[str, Field]
    blobs: list[wire.StoredBlob]
    cells: wire.Cells
    keys: list[str] | None
    tags: list[bytes | None] | None
    grouping: wire.Grouping | None = None
    version: int | list[int] | None = None  # of all rows, or of each
    inferred: dict[str, Inference] = field(default_factory=dict)
    absent: Mask | None = None
    """The cells that are only defaults, and replace no value that their row has."""

    keeps_versions: bool = False
    """Whether `version` is only for the new rows."""

    shared: list[wire.SharedValues] | None = None
    """The fields that lie in none of `blobs`. `cells` has them for every row."""


SKIP = -1
NEW = -2


class RowsCleared(PartitionFact, tag="Cleared", frozen=True):
    """These rows are removed; or, with None, all rows and all memory of groups' keys."""

    ids: Ids | None


class DroppedRowsForgotten(PartitionFact, tag="DroppedRowsForgotten", frozen=True):
    """These dropped rows are kept no longer: their room is needed, or their bytes are lost."""

    ids: list[int]


class GroupOpened(PartitionFact, tag="Entered", frozen=True):
    key: wire.GroupKey
    owner: GroupOwner
    reserve: int = 0  # bytes


class GroupClosed(PartitionFact, tag="Exited", frozen=True):
    """An open group was completed, or else dropped."""

    group: int
    complete: bool
    error: str | None = None  # why it was dropped


class GroupDropped(PartitionFact, tag="GroupDropped", frozen=True):
    key: wire.GroupKey


class PromptHeld(PartitionFact, tag="PromptHeld", frozen=True):
    """These rows of a step leave it, and stay leased until their group's `PromptSettled`."""

    group: int
    key: wire.GroupKey | None  # of a group of a fixed size
    task: wire.TaskKey
    step: int
    positions: list[int]


class PromptSettled(PartitionFact, tag="PromptSettled", frozen=True):
    """A group's held prompt is done or, with `retry`, is to be selected again."""

    group: int
    retry: bool


class VersionSet(PartitionFact, tag="Versioned", frozen=True):
    """The partition has this version, and the groups of started steps free their slots."""

    version: int


class PartitionSealed(PartitionFact, tag="Sealed", frozen=True):
    """A producer has finished; if `final`, the partition has."""

    producer: str | None
    error: str | None
    final: bool


class PartitionUnsealed(PartitionFact, tag="Unsealed", frozen=True):
    """A partition takes rows again, because its feed was resumed or sent back."""


class PartitionDeleted(PartitionFact, tag="Deleted", frozen=True):
    """The partition is gone, with its rows, tasks and feeds."""


class TaskFact(BaseFact, frozen=True):
    task: wire.TaskKey


class TaskConfigured(TaskFact, tag="Planned", frozen=True):
    """The task exists, and its steps follow this configuration."""

    config: wire.TaskConfig
    grouped: bool = False
    tags: tuple[str, ...] = ()  # that a row needs to be ready


class StepFact(TaskFact, frozen=True):
    step: int


class StepFormed(StepFact, tag="Formed", frozen=True):
    """A step pins these fields of these rows, as they are now."""

    cohort: str
    fields: tuple[str, ...]
    ids: Ids
    padding: list[int]
    shares: list[list[int]]
    kept: Mask | None = None  # draws that leave their row in the sampler
    probabilities: list[float] | None = None
    totals: dict[str, int | float] = {}
    fault: wire.ErrorInfo | None = None  # what a member raises instead of beginning the step
    mark: wire.Watermark = wire.Watermark()
    mini_steps: list[list[wire.MiniStep]] | None = None  # of each share


class StepRepacked(StepFact, tag="Repacked", frozen=True):
    """A whole step is split anew, for another number of ranks. `order` lists its old positions."""

    order: list[int]
    padding: list[int]
    shares: list[list[int]]
    mini_steps: list[list[wire.MiniStep]] | None = None


class StepStarted(StepFact, tag="Started", frozen=True):
    """A step was yielded for the first time, which gives it its number."""


class StepRepeated(StepFact, tag="Repeated", frozen=True):
    """A step that a restart found unfinished is yielded again."""


class ShareAcked(StepFact, tag="Acked", frozen=True):
    """One rank has settled its whole share of a step."""

    rank_id: wire.RankId


class RowsConsumed(StepFact, tag="Spent", frozen=True):
    """A put consumed these rows of a step, so they must never be delivered again."""

    positions: list[int]


class AcksReset(TaskFact, tag="Voided", frozen=True):
    """The acks on a cohort's unfinished steps no longer count, and its rank ids are free."""

    cohort: str


class RankVacated(TaskFact, tag="RankVacated", frozen=True):
    """A rank that has left counts as never having joined, so its acks no longer count."""

    rank_id: wire.RankId
    cohort: str = ""


class DeliveryFailed(TaskFact, tag="Bounced", frozen=True):
    """These rows were yielded and have come back."""

    ids: Ids


class RowsFinished(StepFact, tag="Finished", frozen=True):
    """Rows of a step (None: all still open) are done, or dropped for a reason."""

    positions: list[int] | None = None
    reason: str | None = None
    error: str | None = None  # that ended their last delivery


class RowsReturned(StepFact, tag="Returned", frozen=True):
    """Rows of a step (None: all still open) are to be selected again."""

    positions: list[int] | None = None


class StepRetired(StepFact, tag="Retired", frozen=True):
    """A step is over. If it was `undone`, a later step takes its number, unless it was `stale`.

    Trainers count versions by steps, and the version that follows a stale step may be set already.
    """

    undone: bool = False
    stale: bool = False


class RowsDropped(TaskFact, tag="Dropped", frozen=True):
    """Rows that are in no step will never be delivered."""

    ids: Ids
    reason: str


class UndoneStepCounted(TaskFact, tag="Recounted", frozen=True):
    """A loaded state counts a step that was undone, so these rows of it are done after all."""

    cohort: str
    step: int
    ids: Ids
    stale: bool = False  # as in its `StepRetired`


class TaskRepositioned(TaskFact, tag="Moved", frozen=True):
    """A task with no step under way starts again, and will skip the rows that `mark` covers."""

    mark: wire.Watermark


class EpochFact(TaskFact, frozen=True):
    """A change to a task's `EpochArchive`."""


class EpochArchived(EpochFact, tag="EpochArchived", frozen=True):
    """An epoch with no member and no step is kept only as a record."""

    warning: str = ""  # for the consumers that reopen it


class EpochReopened(EpochFact, tag="EpochReopened", frozen=True):
    """An archived epoch is active again."""


class ArchivedEpochsReset(EpochFact, tag="ArchivedEpochsReset", frozen=True):
    """These archived epochs, and the forgotten ones from the task's on, count as never begun."""

    epochs: list[int]


class StateLoaded(TaskFact, tag="StateLoaded", frozen=True):
    """A cohort is starting from a saved position, which this rank, or else a feed, has loaded."""

    cohort: str
    mark: wire.Watermark
    session: str
    rank_id: wire.RankId | None
    peers: list[wire.RankId] | None
    """The ranks whose earlier loads of this position still count. None stands for all."""


class VotesCleared(TaskFact, tag="VotesCleared", frozen=True):
    """A cohort is no longer starting from a saved position."""

    cohort: str


class FeedRepositioned(TaskFact, tag="Refed", frozen=True):
    """A feed resumes in its empty partition at this place. The task has had all earlier rows."""

    feed: str
    place: int


class RowsSkipped(TaskFact, tag="Passed", frozen=True):
    """These rows count as done, since a loaded state covers them. After `last`, steps resume."""

    ids: Ids
    last: bool = False


class MemberFact(TaskFact, frozen=True):
    stream: str


class MemberJoined(MemberFact, tag="Joined", frozen=True):
    session: str
    params: wire.ConsumerParams
    cohort: str
    loaded: wire.Watermark | None = None


class LeaseGranted(MemberFact, tag="Handed", frozen=True):
    """A stream has begun its share of a step."""

    step: int


class LeaseEnded(MemberFact, tag="Relinquished", frozen=True):
    """A stream no longer holds these positions (None: any) of a step."""

    step: int
    positions: list[int] | None = None


class LeaseFenced(StepFact, tag="LeaseFenced", frozen=True):
    """The controller takes these rows back, so their holder may no longer ack or update them."""

    ids: Ids
    cause: str


class AdmissionAwaited(MemberFact, tag="AdmissionAwaited", frozen=True):
    """A group waits for admission with these positions of a lease, or has got it."""

    step: int
    positions: list[int]
    waiting: bool


class ConsentChanged(MemberFact, tag="ConsentChanged", frozen=True):
    """A stream may begin so many of its next steps without asking."""

    steps: int


class StreamEnded(MemberFact, tag="Ended", frozen=True):
    """A stream was told that no more steps will come."""


class MemberLeft(MemberFact, tag="Left", frozen=True):
    """A stream is a member no longer."""


class CohortClosed(TaskFact, tag="Closed", frozen=True):
    """A cohort takes no further step or, if not `closed`, takes steps again."""

    cohort: str
    closed: bool


class SamplerFact(BaseFact, frozen=True):
    """A call to a sampler. It leaves the ledger unchanged, and is stored for `SamplerReplay`."""

    task: wire.TaskKey


class SamplerReplaced(SamplerFact, tag="Sampling", frozen=True):
    """The task has discarded its sampler, if it had one. With `anew`, it has a new one."""

    anew: bool


class FieldsResolved(SamplerFact, tag="Resolved", frozen=True):
    """A row is ready for this sampler once it has these fields."""

    fields: tuple[str, ...]


class SamplerNotified(SamplerFact, tag="Told", frozen=True):
    """The sampler was told of rows.

    With "empty", the sampler loses all the rows that it holds, and `ids` names none.
    """

    what: Literal["add", "return", "retag", "remove", "empty"]
    ids: Ids


class SamplerSelected(SamplerFact, tag="Asked", frozen=True):
    """The sampler has selected rows, or, with no request, shed some."""

    request: Request | None
    digest: int


SamplerCall: TypeAlias = SamplerReplaced | FieldsResolved | SamplerNotified | SamplerSelected

Fact: TypeAlias = (
    SessionOpened | SessionClosed | EvictionNoted | RestoreJoined | BlobShared | BlobsDiscarded
    | MemberJoined | LeaseGranted | LeaseEnded | StreamEnded | MemberLeft | CohortClosed
    | ConsentChanged | LeaseFenced | AdmissionAwaited
    | PartitionDeclared | RowsWritten | RowsCleared | PartitionSealed | PartitionDeleted
    | DroppedRowsForgotten
    | GroupOpened | GroupClosed | GroupDropped | VersionSet | PromptHeld | PromptSettled
    | TaskConfigured | StepFormed | StepRepacked | StepStarted | StepRepeated | ShareAcked
    | RowsConsumed | AcksReset | RankVacated | DeliveryFailed
    | RowsFinished | RowsReturned | StepRetired | RowsDropped | UndoneStepCounted
    | StateLoaded | VotesCleared | TaskRepositioned | FeedRepositioned | RowsSkipped
    | EpochArchived | EpochReopened | ArchivedEpochsReset
    | PartitionUnsealed | SamplerCall | feeds.AnyFact
)  # fmt: skip
"""What the journal can decode. mypy lets no other fact be applied, and none be left out."""
