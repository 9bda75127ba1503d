"""How many rows of a partition have each field, so that nobody need scan them to tell."""

from collections.abc import Collection, Iterable, Mapping
from typing import Self

from tqasync._wire import BLOB, Cells


class FieldCoverage:
    """It counts the cells that are missing, so rows that have every field cost it nothing."""

    def __init__(self) -> None:
        self.put = 0
        """Rows that were ever added."""

        self.lacking: dict[str, int] = {}
        """For each field, in the table's order, the live rows without it."""

        self.missed: dict[str, int] = {}
        """For each field, the rows that left without it."""

    @classmethod
    def of(cls, fields: list[str], cells: Cells, put: int, missed: Mapping[str, int]) -> Self:
        """For a table that holds these rows already."""
        fill = cls()
        fill.put = max(put, len(cells))
        fill.lacking = dict(zip(fields, _gaps(cells), strict=True))
        fill.missed = {name: missed.get(name, 0) for name in fields}
        return fill

    def written(self) -> dict[str, int]:
        """For each field, the rows that ever had it."""
        return {name: self.put - rows - self.missed[name] for name, rows in self.lacking.items()}

    def add_fields(self, names: Iterable[str], live: int) -> None:
        for name in names:
            self.lacking.setdefault(name, live)
            self.missed.setdefault(name, self.put - live)

    def append(self, rows: int, fields: Collection[str]) -> None:
        self.put += rows
        if len(fields) < len(self.lacking):
            for name in self.lacking:
                if name not in fields:
                    self.lacking[name] += rows

    def overwrite(self, fields: Iterable[str], old: Cells) -> None:
        """These cells of these fields are about to be written."""
        for name, gaps in zip(fields, _gaps(old), strict=True):
            self.lacking[name] -= gaps

    def remove(self, cells: Cells) -> None:
        """The rows with these cells are about to leave the table."""
        if any(self.lacking.values()):
            for name, gaps in zip(self.lacking, _gaps(cells), strict=True):
                self.lacking[name] -= gaps
                self.missed[name] += gaps

    def remove_all(self) -> None:
        for name, gaps in self.lacking.items():
            self.lacking[name] = 0
            self.missed[name] += gaps


def _gaps(cells: Cells) -> list[int]:
    return list((cells[:, :, BLOB] == 0).sum(axis=0).tolist())
