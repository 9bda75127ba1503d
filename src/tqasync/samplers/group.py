"""`sampler="group"`: whole groups, in the order in which they became ready."""

from collections import OrderedDict
from typing import Any

from tqasync import _checks as checks
from tqasync.protocols import Ids, Request, Rows, Selection


class WholeGroups:
    """Selects whole groups, oldest first.

    With `drop_uniform`, a group whose rows all have the same value of that tag is dropped.
    """

    whole_groups = True

    def __init__(self, drop_uniform: str | None = None) -> None:
        self._tag = None if drop_uniform is None else checks.name("drop_uniform", drop_uniform)
        self.needs_tags = () if self._tag is None else (self._tag,)
        self._groups: OrderedDict[int, dict[int, Any]] = OrderedDict()  # each row's tag, by group
        self._group_of: dict[int, int] = {}
        self._uniform: dict[int, None] = {}

    def add(self, rows: Rows) -> None:
        groups = self._record(rows)
        for group in reversed(groups) if rows.returned else ():
            self._groups.move_to_end(group, last=False)

    def retag(self, rows: Rows) -> None:
        if self._tag is not None:
            self._record(rows)

    def remove(self, ids: Ids) -> None:
        for row in ids.tolist():
            group = self._group_of.pop(row)
            del self._groups[group][row]
            if not self._groups[group]:
                self._take(group)

    def select(self, request: Request) -> Selection | None:
        dropped = [row for group in list(self._uniform) for row in self._take(group)]
        step = []
        if request.is_met_by(len(self._groups)):
            count = min(request.size, len(self._groups))
            step = [self._take(next(iter(self._groups))) for _ in range(count)]
        return Selection(
            [row for group in step for row in group],
            sizes=list(map(len, step)),
            dropped={"uniform": dropped} if dropped else {},
        )

    def state_dict(self) -> dict[str, Any]:
        return {"groups": dict(self._groups), "uniform": list(self._uniform)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._groups = OrderedDict(state["groups"])
        self._group_of = {row: group for group, rows in self._groups.items() for row in rows}
        self._uniform = dict.fromkeys(state["uniform"])

    def _record(self, rows: Rows) -> list[int]:
        """Store the rows' tag values, note which groups are uniform, and return their groups."""
        ids, groups = rows.ids.tolist(), rows.groups.tolist()
        values = [None] * len(ids) if self._tag is None else [tags[self._tag] for tags in rows.tags]
        for row, group, value in zip(ids, groups, values, strict=True):
            self._groups.setdefault(group, {})[row] = value
            self._group_of[row] = group
        touched = list(dict.fromkeys(groups))
        for group in touched if self._tag is not None else ():
            first, *others = self._groups[group].values()
            if all(value == first for value in others):
                self._uniform[group] = None
            else:
                self._uniform.pop(group, None)
        return touched

    def _take(self, group: int) -> list[int]:
        self._uniform.pop(group, None)
        rows = list(self._groups.pop(group))
        for row in rows:
            del self._group_of[row]
        return rows
