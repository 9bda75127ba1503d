"""CSV and TSV files as a source."""

import csv as parser
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from tqasync import _checks as checks
from tqasync._schema import OBJECTS, Field
from tqasync.errors import ConfigError, SchemaError
from tqasync.sources._base import Indices
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names, infer_field
from tqasync.sources._files import File, Locations, Options, find, name_of
from tqasync.sources._formats.decoding import check_encoding
from tqasync.sources._formats.lines import BLOCK_BYTES, IndexWriter, LineIndex, LineSource
from tqasync.sources._numbers import plain_numbers
from tqasync.sources._suffixes import suffix_of

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 20
_CELL_CHARACTERS = 1 << 27
_BATCH_ROWS = 512
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")
_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder()


def csv(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    delimiter: str | None = None,
    columns: Iterable[str] | None = None,
    skip_rows: int = 0,
    quoted: bool | None = None,
    decimal: str = ".",
    encoding: str | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> LineSource:
    """A source of the rows in CSV or TSV files, whose first row names the columns.

    A column holds numbers if all its cells, in all files, are plain numbers or empty; an empty one
    is then None. Any other column holds its cells' text unchanged. Empty rows are skipped. The
    files may be compressed, and may have any name. Their first use, `len` included, checks and
    indexes them.

    Args:
        path: A path, a folder, a glob, an fsspec URL, or a list of them.
        fields: The columns to read. By default, all that any file has.
        delimiter: The character between cells. By default the comma, semicolon, tab or `|` that
            divides the file's first rows.
        columns: The names of all columns, for files without a header.
        skip_rows: The lines to skip at the top of each file, such as a title.
        quoted: Whether double quotes enclose a cell. If not, they are text like any other. By
            default they do, but a TSV file in which they seem to join rows is refused.
        decimal: The decimal mark of numbers: a point or a comma.
        encoding: The files' encoding, if it is not UTF-8.
        cache_dir: As for `jsonl`.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or no file matches. At first use: the cache folder cannot
            be written.
        SchemaError: At first use: a file is ambiguous, damaged or not in the encoding, or no file
            has one of `fields`.
        DataLost: At any use: a file has changed or gone since this call.
    """
    if delimiter is not None and (
        len(checks.name("delimiter", delimiter)) > 1 or delimiter in '"\r\n'
    ):
        raise ConfigError(
            f"the delimiter must be one character, as in `delimiter=';'`, not {delimiter!r}"
        )
    if columns is not None:
        columns = [checks.name("a column", name) for name in checks.list_of("columns", columns)]
        if not columns or len(set(columns)) < len(columns):
            raise ConfigError(f"`columns=` must give each column its own name, not {columns}")
    checks.instance("quoted", quoted, bool | None, "True or False")
    skip_rows = checks.integer("skip_rows", skip_rows, least=0)
    decimal = checks.one_of("`decimal=`", decimal, (".", ","))
    options = CsvOptions(delimiter, columns, skip_rows, quoted, decimal)
    cache, encoding = IndexCache(cache_dir), check_encoding(encoding)
    parts = [CsvIndex(file, cache, encoding, options) for file in find(path, storage_options)]
    return LineSource(parts, check_field_names(fields))


class CsvOptions(NamedTuple):
    delimiter: str | None
    columns: list[str] | None
    skip_rows: int
    quoted: bool | None
    decimal: str


class CsvIndex(LineIndex):
    """The index of a CSV file, whose rows are copied as JSON arrays of their cells' text.

    They stay text, since another file of the source may have `007` in a column of numbers.
    """

    kind = "csv"

    def __init__(
        self, file: File, cache: IndexCache, encoding: str | None, options: CsvOptions
    ) -> None:
        self._options = options
        self._default_delimiter = "\t" if suffix_of(name_of(file)) == "tsv" else ","
        super().__init__(file, cache, encoding, [*options, self._default_delimiter])

    def columns(self, rows: Indices, names: Sequence[str]) -> dict[str, list[Any]]:
        header = self.summary().names
        cells = _columns_of(_DECODER.decode_lines(self._read(rows)), len(header))
        columns = dict(zip(header, cells, strict=True))
        return {name: columns[name] for name in names}

    def _scan(self, path: Path, writer: IndexWriter) -> None:
        # The limit is the process's. Its default, 128 KiB, is less than a long prompt.
        parser.field_size_limit(max(parser.field_size_limit(), _CELL_CHARACTERS))
        with path.open(encoding="utf-8-sig", newline="") as stream:
            _Scanner(self.file, stream, self._options, self._default_delimiter, writer).scan()


class _Scanner:
    """Reads one file's header, and then checks, types and copies its rows a batch at a time."""

    def __init__(
        self, file: File, stream: IO[str], options: CsvOptions, default: str, writer: IndexWriter
    ) -> None:
        self._file, self._options, self._writer = file, options, writer
        self._skipped = sum(1 for _ in islice(stream, options.skip_rows))
        head = stream.readlines(BLOCK_BYTES)
        delimiter = options.delimiter
        if head and len(hint := head[0].rstrip("\r\n")) == 5 and hint.startswith("sep="):  # Excel's
            delimiter, head, self._skipped = delimiter or hint[-1], head[1:], self._skipped + 1
        self._head = head
        self._delimiter = delimiter or self._find_delimiter(default)
        first = [] if options.columns else next(iter(self._sample(self._delimiter).values()), [])
        spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
        self._reader = self._parse(
            chain(head, stream), self._delimiter, strict=True, skipinitialspace=spaced
        )
        self._header: list[str] = options.columns or []
        self._header_cells = self._header  # as they are written, with any spaces
        self._header_line = self._header_end = 0
        self._numbers: dict[str, None] = {}
        self._texts: dict[str, None] = {}
        self._warnings: dict[str, str] = {}

    def scan(self) -> None:
        while not self._header and (batch := self._next_batch(1)).rows:
            if not _is_blank(batch.rows[0]):
                self._read_header(batch)
                self._check_quotes(batch)
        names, size = _with_index_names(self._header), 16
        while (batch := self._next_batch(size)).rows:
            self._check_quotes(batch)
            rows, columns = self._regular(batch, names)
            if rows:
                data = _ENCODER.encode_lines(rows)
                pairs = zip(names, columns, strict=True)
                fields = {name: self._field_of(name, cells, batch) for name, cells in pairs if name}
                self._writer.add_converted(data, fields)
                size = min(len(rows) * BLOCK_BYTES // len(data) + 1, _BATCH_ROWS)
        self._finish(names)

    def _finish(self, names: list[str]) -> None:
        summary = self._writer.summary
        summary.names, summary.texts = names, list(self._texts)
        summary.numbers = [name for name in self._numbers if name not in self._texts]
        for position, name in enumerate(names):
            if not (self._header[position] or name in self._numbers or name in self._texts):
                summary.fields.pop(name, None)  # an empty margin, and no index
                names[position] = ""
        for name in summary.numbers if self._header_line else ():
            if plain_numbers([name]):
                self._warnings["header"] = (
                    f":{self._header_line}: the header has the number {name}. If this line is a "
                    "row, name the columns with `columns=`"
                )
        summary.warnings = list(self._warnings.values())

    def _parse(self, lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
        quoting: Any = parser.QUOTE_NONE if self._options.quoted is False else parser.QUOTE_MINIMAL
        return parser.reader(lines, delimiter=delimiter, quoting=quoting, **dialect)

    def _sample(self, delimiter: str) -> dict[int, list[str]]:
        """The first rows that are not blank, each by the count of the file's lines above it."""
        reader, sample, above = self._parse(self._head, delimiter), {}, self._skipped
        for row in reader:
            if not _is_blank(row):
                sample[above] = row
            if len(sample) == _SAMPLE_ROWS:
                break
            above = self._skipped + reader.line_num
        return sample

    def _find_delimiter(self, default: str) -> str:
        """The character that divides the first row, and the rows below it alike."""
        widths = {
            delimiter: list(map(len, self._sample(delimiter).values())) or [1]
            for delimiter in _DELIMITERS
        }
        dividing = [delimiter for delimiter in _DELIMITERS if widths[delimiter][0] > 1]
        even = [delimiter for delimiter in dividing if len(set(widths[delimiter])) == 1]
        if default == "\t" and (default in dividing or not even):
            return default
        if len(choices := even or dividing) > 1:
            raise SchemaError(
                f"{self._file}: both {choices[0]!r} and {choices[1]!r} divide its first row: "
                f"choose with `delimiter={choices[0]!r}` or `delimiter={choices[1]!r}`"
                + self._title_advice(_most_regular(widths, choices[0]))
            )
        chosen = choices[0] if choices else default
        if not even and (other := _most_regular(widths, chosen)) != chosen:
            raise SchemaError(
                f"{self._file}: {other!r} divides its rows, but not the first"
                f"{self._title_advice(other)}. If {other!r} is part of the text, pass "
                f"`delimiter={chosen!r}`"
            )
        return chosen

    def _title_advice(self, delimiter: str) -> str:
        """A sentence that names `skip_rows`, if a later row looks more like the header."""
        sample = self._sample(delimiter)
        width, rows = _commonest_width(map(len, sample.values()))
        filled = {above: sum(map(bool, row)) for above, row in sample.items() if len(row) == width}
        above = max(filled, key=filled.__getitem__, default=0)
        if rows < 2 or above == min(sample):
            return ""
        return f". If line {above + 1} is the header, pass `skip_rows={above}`"

    def _next_batch(self, size: int) -> "_Batch":
        batch = _Batch([], self._skipped + self._reader.line_num + 1)
        try:
            batch.rows.extend(islice(self._reader, size))
        except parser.Error as error:
            raise SchemaError(
                f"{self._file}:{batch.line_of(len(batch.rows))}: a quoted cell does not end "
                f"properly ({error}). If quotes are only text in this file, pass `quoted=False`"
            ) from None
        return batch

    def _read_header(self, batch: "_Batch") -> None:
        self._header_cells, self._header_line = batch.rows[0], batch.line
        self._header_end = self._skipped + self._reader.line_num
        self._header = [cell.strip() for cell in self._header_cells]
        name, times = Counter(filter(None, self._header)).most_common(1)[0]
        if times > 1:
            raise SchemaError(
                f"{self._file}:{batch.line}: the header has {name!r} more than once: name all "
                f"columns with `columns=`, and skip the header with `skip_rows={self._header_end}`"
            )

    def _regular(
        self, batch: "_Batch", names: list[str]
    ) -> tuple[list[list[str]], list[list[str]]]:
        """The batch as rows and as columns: without blank rows, and with one cell a column."""
        width = len(names)
        if set(map(len, batch.rows)) == {width}:
            columns = _columns_of(batch.rows, width)
            first = next(n for n, name in enumerate(self._header) if name)
            if (
                all(map(str.strip, columns[first]))
                and self._header_cells[-1] not in columns[-1]
                and not any(any(cells) for name, cells in zip(names, columns) if not name)  # noqa: B905
            ):
                return batch.rows, columns
        rows = list(self._mended(batch, names))
        return rows, _columns_of(rows, width)

    def _mended(self, batch: "_Batch", names: list[str]) -> Iterator[list[str]]:
        width = len(names)
        unnamed = [n for n, name in enumerate(names) if not name]
        for number, row in enumerate(batch.rows):
            if _is_blank(row) and (width > 1 or row != [""]):  # which pandas writes for a gap
                if len(row) == width == 1:
                    self._warn(batch, number, "has only spaces, and is skipped")
                continue
            if width > 1 and self._is_header(row):
                self._warn(batch, number, "repeats the header, and is skipped")
                continue
            if len(row) != width or unnamed:
                for n in chain(unnamed, range(width, len(row))):
                    if n < len(row) and row[n].strip():
                        raise self._unnamed_cell(batch.line_of(number), n, row[n])
                if any(names[len(row) :]):
                    self._warn(batch, number, "lacks its last cells, which are read as empty")
                row = (row + [""] * width)[:width]
            yield row

    def _is_header(self, row: list[str]) -> bool:
        """Whether a row repeats the header, as an appended file does after its byte-order mark."""
        first, *others = self._header_cells
        return row[1:] == others and row[0] in (first, f"\ufeff{first}", f'\ufeff"{first}"')

    def _check_quotes(self, batch: "_Batch") -> None:
        """Refuse a row of a TSV file whose lines are mostly whole rows, as stray quotes give.

        With one column, every line is a whole row. That is too little to refuse a file for.
        """
        lines_read = self._skipped + self._reader.line_num + 1 - batch.line
        if self._delimiter != "\t" or self._options.quoted or lines_read == len(batch.rows):
            return
        problem = (
            "has a quoted cell whose lines look like rows. If quotes are only text in this file, "
            "pass `quoted=False`; if they enclose cells, pass `quoted=True`"
        )
        for number, row in enumerate(batch.rows):
            lines = filter(None, "\t".join(row).encode().splitlines())
            whole = [line.count(b"\t") + 1 in (len(row), len(self._header)) for line in lines]
            if sum(whole) > max(len(whole) // 2, 1):
                if len(self._header) > 1:
                    raise SchemaError(f"{self._file}:{batch.line_of(number)}: this row {problem}")
                self._warn(batch, number, problem)

    def _warn(self, batch: "_Batch", number: int, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings[problem] = f":{batch.line_of(number)}: this row {problem}"

    def _unnamed_cell(self, line: int, position: int, cell: str) -> SchemaError:
        problem = f"{self._file}:{line}: cell {position + 1}, {cell[:40]!r}, has no name"
        otherwise = f"If {self._delimiter!r} is part of the text, quote that text"
        unused = [each for each in _DELIMITERS if not any(each in text for text in self._head)]
        if len(self._header) == 1 and unused:
            otherwise = f"If the file has one column, pass `delimiter={unused[0]!r}`"
        if not self._header_line:
            return SchemaError(f"{problem}: name every column in `columns=`. {otherwise}")
        return SchemaError(
            f"{problem} in the header on line {self._header_line}"
            f"{self._title_advice(self._delimiter)}. To name all columns yourself, pass `columns=` "
            f"and `skip_rows={self._header_end}`. {otherwise}"
        )

    def _field_of(self, name: str, cells: list[str], batch: "_Batch") -> Field:
        """The field that these cells need as numbers. It notes whether they are numbers or text."""
        if name in self._texts:
            return OBJECTS
        filled = cells if all(cells) else list(filter(None, cells))
        if (numbers := plain_numbers(filled, self._options.decimal)) is None:
            self._texts[name] = None
            self._warn_if_nearly_numeric(name, filled, batch)
        elif numbers:
            self._numbers[name] = None
        return (numbers and len(numbers) == len(cells) and infer_field(numbers)) or OBJECTS

    def _warn_if_nearly_numeric(self, name: str, cells: list[str], batch: "_Batch") -> None:
        """Name the cell that makes text of a column of numbers, unless it is a code like `007`."""
        others = [cell for cell in cells if not plain_numbers([cell], self._options.decimal)]
        if all(map(_THOUSANDS.fullmatch, others)):
            advice = ""  # as a decimal mark, the separator would divide the number by 1,000
        elif plain_numbers(cells, ","):
            advice = ". If ',' is its decimal mark, pass `decimal=','`"
        elif name in self._numbers or len(others) * 2 < len(cells):
            advice = ""
        else:
            return
        if not (others[0].isascii() and others[0].isdigit()):
            number = next(n for n, row in enumerate(batch.rows) if others[0] in row)
            problem = f"has {others[0][:40]!r}, no plain number, so column {name!r} is text"
            self._warn(batch, number, problem + advice)


class _Batch(NamedTuple):
    """Parsed rows, and the line on which the first of them starts."""

    rows: list[list[str]]
    line: int

    def line_of(self, number: int) -> int:
        rows = (",".join([*row, "\n"]).encode() for row in self.rows[:number])
        return self.line + sum(len(row.splitlines()) for row in rows)


def _with_index_names(header: list[str]) -> list[str]:
    """The header with pandas' names for the leading cells, where it writes an index without any."""
    names = header.copy()
    for position, _ in enumerate(takewhile(lambda name: not name, header)):
        choices = (f"Unnamed: {position}" + (f".{n}" if n else "") for n in count())
        names[position] = next(name for name in choices if name not in header)
    return names


def _commonest_width(widths: Iterable[int]) -> tuple[int, int]:
    """The commonest of the widths above one cell, and how many rows have it."""
    return next(iter(Counter(width for width in widths if width > 1).most_common(1)), (1, 0))


def _most_regular(widths: dict[str, list[int]], preferred: str) -> str:
    """The delimiter that gives the most rows one width, if those are at least half of the rows."""
    rows = {delimiter: _commonest_width(each)[1] for delimiter, each in widths.items()}
    best = max([preferred, *rows], key=rows.__getitem__)
    return best if rows[best] >= max(len(widths[best]) / 2, 2) else preferred


def _columns_of(rows: list[list[str]], width: int) -> list[list[str]]:
    cells = list(chain.from_iterable(rows))
    return [cells[position::width] for position in range(width)]


def _is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))
