"""The ledger's records of a partition's groups, and of the admission slots that they take."""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct, field

from tqasync._controller.state.incremental_work import SLICE, SlicedWork
from tqasync._wire import GroupKey, LeaseRef, TaskKey

_MAX_DROPPED_KEYS = 100_000
_MAX_EMPTIED = 10_000
_SPARE_CHANGES = 1024


class GroupOwner(Struct, frozen=True, array_like=True, gc=False):
    """Who has opened a group, by which request, with which prompt, and for how long."""

    session: str
    request: int
    lease_ref: LeaseRef | None
    deadline: float | None = None  # in seconds, from its admission or a controller's restart


class HeldPrompt(Struct, eq=False):
    """The rows that a finished group has consumed, and that come back if it goes stale."""

    partition: str = field(name="partition")  # the group's
    task: TaskKey = field(name="task")
    ids: list[int] = field(name="ids")


class GroupRecord(Struct, eq=False):
    """Rows that are delivered together. Snapshots store it."""

    id: int = field(name="id")
    key: GroupKey = field(name="key")
    size: int | None = field(name="size")
    """None for a group that a producer opens, and completes by closing."""

    ids: list[int] = field(name="ids", default_factory=list)
    live: int = field(name="live", default=0)
    oldest: int | None = field(name="oldest", default=None)
    complete: bool = field(name="complete", default=False)
    broken: bool = field(name="broken", default=False)
    """The group can never be whole: it was dropped, lost a row, or the seal came first."""

    discarded: bool = field(name="discarded", default=False)
    """Its producer dropped it, which removed its rows."""

    owner: GroupOwner | None = field(name="entrant", default=None)
    admitted: int | None = field(name="admitted", default=None)
    """The version at which an open group was admitted."""

    filtered: str | None = field(name="filtered", default=None)
    """Why a task that samples groups dropped it, unless it was stale."""

    prompt: HeldPrompt | None = field(name="prompt", default=None)
    concluded: bool = field(name="concluded", default=False)
    """It was trained on, or never will be for a reason that a retry would not mend."""

    pinned_blob: int = field(name="pinned_blob", default=0)
    """While it is open: the number of the blob with its shared values, or 0."""

    reserved: int = field(name="reserved", default=0)
    """While it is open: the bytes of its `reserve` that its puts have yet to use."""

    @property
    def version(self) -> int:
        """The version by which steps are planned for it under `on_stale="wait"`.

        A running group may yet get rows of its admission's. One with a held prompt may go stale.
        """
        if self.prompt and self.admitted is not None:
            return self.admitted
        if self.complete or self.admitted is None:
            return self.oldest or 0
        return self.admitted if self.oldest is None else min(self.admitted, self.oldest)


class GroupRegistry:
    """Indexes one partition's groups by their stage: filling, waiting for a step, or started."""

    def __init__(self, last_id: int) -> None:
        self.running: dict[int, GroupRecord] = {}
        """Groups that a producer has opened and not yet closed."""

        self.sized: dict[GroupKey, GroupRecord] = {}
        """Groups of a fixed size, until the last of their rows has come and gone."""

        self.filling: set[GroupRecord] = set()
        """Groups of either kind that are neither complete nor broken."""

        self.dropped: OrderedDict[GroupKey, None] = OrderedDict()
        """Keys whose late rows are discarded. A forgotten one starts a group that never fills."""

        self.emptied: OrderedDict[GroupKey, None] = OrderedDict()
        """Keys of incomplete `sized` groups with no row left. The latest are kept for late rows."""

        # The admission slots that `groups_per_version` counts:
        self.waiting: set[GroupRecord] = set()  # in no step that has started
        self.started: set[GroupRecord] = set()  # in a step that started since the version last rose
        self.repeats = 0  # groups that came back since then, from a step of an earlier version
        self.first_id, self.last_id = last_id + 1, last_id

        self.with_prompt: dict[int, GroupRecord] = {}
        """Groups whose prompt is held."""

        self.filtered: set[GroupRecord] = set()
        """Groups that a task has filtered out, while they have rows."""

        # Derived:
        self.prompt_sources: set[tuple[str, str]] = set()  # each a partition and a task's name

        # Work lists, of `scheduling/prompts.py` and `scheduling/filtering.py`:
        self.to_review: dict[int, GroupRecord] = {}
        self.awaited_filtered: dict[GroupRecord, None] = {}

        self.changed: set[GroupRecord] | None = None
        """The work list of an `ExpiryPlanner`, while there is one that keeps up with it."""

    @property
    def slots_taken(self) -> int:
        return len(self.waiting) + len(self.started)

    def note_changed(self, groups: Iterable[GroupRecord]) -> None:
        """Note that these groups' stage, version or readiness may have changed."""
        if self.changed is not None:
            self.changed.update(groups)
            if len(self.changed) > len(self.waiting) + _SPARE_CHANGES:
                self.changed = None

    def create(self, key: GroupKey, size: int | None) -> GroupRecord:
        self.last_id += 1
        group = GroupRecord(self.last_id, key, size)
        if size is None:
            self.running[group.id] = group
        else:
            self.sized[key] = group
        self.filling.add(group)
        self.waiting.add(group)
        self.note_changed([group])
        return group

    def add_row(self, group: GroupRecord, id: int, version: int) -> None:
        if not group.live and group.size:
            self.emptied.pop(group.key, None)
        group.ids.append(id)
        group.live += 1
        group.oldest = version if group.oldest is None else min(group.oldest, version)
        if len(group.ids) == group.size:
            self.complete(group)

    def complete(self, group: GroupRecord) -> None:
        group.complete = True
        self.filling.discard(group)
        self._forget_if_over(group)

    def invalidate(self, group: GroupRecord) -> None:
        group.broken = True
        self.filling.discard(group)
        self.waiting.discard(group)
        self.note_changed([group])
        self.conclude([group])

    def conclude(self, groups: Iterable[GroupRecord]) -> None:
        """Have these groups' prompts count as done."""
        for group in groups:
            group.concluded = True
            self.review([group])

    def review(self, groups: Iterable[GroupRecord]) -> None:
        """Have the held prompts of these groups looked at again."""
        self.to_review.update((group.id, group) for group in groups if group.prompt)

    def filter_out(self, groups: Iterable[GroupRecord], reason: str) -> None:
        """Note that a task will write nothing to these groups."""
        for group in groups:
            group.filtered = group.filtered or reason
            self.filtered.add(group)
            self.awaited_filtered[group] = None

    def recheck_filtered(self) -> None:
        """Have all filtered groups looked at again, since a task's needs or rows have changed."""
        self.awaited_filtered |= dict.fromkeys(self.filtered)

    def drop_key(self, key: GroupKey) -> GroupRecord | None:
        """Discard later rows with this key, and return its fixed-size group, if any."""
        self.dropped[key] = None
        if len(self.dropped) > _MAX_DROPPED_KEYS:
            self.dropped.popitem(last=False)
        self.emptied.pop(key, None)
        return self.sized.pop(key, None)

    def forget_all(self) -> SlicedWork:
        """Keep only the running groups. The returned work frees the others."""
        work = _empty_in_slices(self.sized, self.filling, self.waiting)
        running = set(self.running.values())
        self.sized, self.filling, self.waiting = {}, self.filling & running, self.waiting & running
        self.conclude(self.with_prompt.values())
        self.filtered, self.awaited_filtered, self.changed = set(), {}, None
        self.dropped.clear()
        self.emptied.clear()
        return work

    def remove_rows(self, groups: Iterable[GroupRecord]) -> None:
        """Count one removed row for each group given."""
        for group in groups:
            group.live -= 1
            self._forget_if_over(group)

    def _forget_if_over(self, group: GroupRecord) -> None:
        if group.filtered and not group.live:
            self.filtered.discard(group)
        if group.complete and not group.live:
            self.waiting.discard(group)
            self.note_changed([group])
            if self.sized.get(group.key) is group:
                del self.sized[group.key]
        elif not group.live and self.sized.get(group.key) is group:
            self.emptied[group.key] = None
            if len(self.emptied) > _MAX_EMPTIED:
                self.invalidate(self.sized.pop(self.emptied.popitem(last=False)[0]))

    def start(self, groups: set[GroupRecord]) -> None:
        self.waiting -= groups
        self.started |= groups
        self.note_changed(groups)

    def free_started(self, count: int | None = None) -> None:
        """Free the admission slots of all started groups, or of so many, finished ones first.

        A step that is repeated has been counted already, so its slots are freed besides.
        """
        if count is None:
            self.started.clear()
        else:
            order = sorted(self.started, key=lambda group: (group.live > 0, group.id))
            self.started.difference_update(order[: count + self.repeats])
        self.repeats = 0

    def wait_again(self, groups: set[GroupRecord]) -> None:
        self.repeats += sum(not group.broken for group in groups - self.started - self.waiting)
        self.started -= groups
        self.waiting |= {group for group in groups if group.live and not group.broken}
        self.note_changed(groups)

    def free_slots(self, groups: set[GroupRecord]) -> None:
        """Free the admission slots of these groups."""
        self.waiting -= groups
        self.started -= groups
        self.note_changed(groups)


def _empty_in_slices(sized: dict[GroupKey, GroupRecord], *others: set[GroupRecord]) -> SlicedWork:
    """Empty these collections a slice at a time."""
    removals = [(len(sized), sized.popitem), *((len(groups), groups.pop) for groups in others)]
    for count, remove in removals:
        for done in range(1, count + 1):
            remove()
            if not done % SLICE:
                yield
