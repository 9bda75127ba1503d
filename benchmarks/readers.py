"""Times each file reader against its library, and measures its peak memory on a larger file.

The library reads the whole file into Python's values at once, and the source a batch at a time.
A source's first pass starts with an empty index cache, and a later pass finds its index there.
"""

import argparse
import csv
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.feeds.timing import high_water_mb, interleaved, of_runs
from benchmarks.findings import Finding, report
from benchmarks.worker import Worker
from tqasync import sources

MAX_TIME, MAX_MEMORY = 2.0, 1.1
WORDS = 'the sum of two numbers is, in café prices, "twelve" and their product 35 so find both'


def _rows(count: int) -> Iterator[dict[str, Any]]:
    """Rows of about 600 bytes, like those of a maths dataset."""
    generator, words = random.Random(0), WORDS.split()
    for n in range(count):
        question, answer = (" ".join(generator.choices(words, k=size)) for size in (40, 75))
        yield {"id": n, "question": question, "answer": answer, "score": n % 100 / 100}


def _write_jsonl(path: Path, rows: int) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in _rows(rows))


def _write_json(path: Path, rows: int) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(list(_rows(rows)))))


def _write_csv(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(next(_rows(1))))
        writer.writeheader()
        writer.writerows(_rows(rows))


def _write_text(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{row['question']} {row['answer']}\n" for row in _rows(rows))


def _write_arrow(path: Path, rows: int) -> None:
    import pyarrow as pa

    table = pa.Table.from_pylist(list(_rows(rows)))
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def _read_jsonl(path: Path) -> int:
    return len(msgspec.json.Decoder().decode_lines(path.read_bytes()))


def _read_json(path: Path) -> int:
    return len(msgspec.json.decode(path.read_bytes()))


def _read_csv(path: Path) -> int:
    with path.open(encoding="utf-8", newline="") as file:
        return len(list(csv.reader(file))) - 1


def _read_text(path: Path) -> int:
    return len(path.read_text(encoding="utf-8").split("\n")) - 1


def _read_arrow(path: Path) -> int:
    import pyarrow as pa

    with pa.ipc.open_file(str(path)) as reader:
        return len(reader.read_all().to_pydict()["id"])


class Reader(NamedTuple):
    write: Callable[[Path, int], None]
    library: str
    read_by_library: Callable[[Path], int]


READERS = {
    "jsonl": Reader(_write_jsonl, "msgspec's decode_lines", _read_jsonl),
    "json": Reader(_write_json, "msgspec's decode", _read_json),
    "csv": Reader(_write_csv, "csv.reader", _read_csv),
    "text": Reader(_write_text, "read_text and split", _read_text),
    "arrow": Reader(_write_arrow, "pyarrow's read_all and to_pydict", _read_arrow),
}


def _read_by_source(name: str, batch: int, path: Path) -> int:
    source = getattr(sources, name)(path)
    total = len(source)
    starts = range(0, total, batch)
    return sum(source.read(np.arange(at, min(at + batch, total))).rows for at in starts)


def _empty_cache() -> None:
    shutil.rmtree(os.environ["TQASYNC_CACHE_DIR"], ignore_errors=True)


def _milliseconds(read: Callable[[Path], int], path: Path, rows: int, cold: bool = False) -> float:
    if cold:
        _empty_cache()
    started = time.perf_counter()
    if (found := read(path)) != rows:
        raise AssertionError(f"{path} gave {found:,} of its {rows:,} rows")
    return 1000 * (time.perf_counter() - started)


def times(name: str, path: Path, rows: int, batch: int, runs: int) -> Iterator[Finding]:
    reader, by_source = READERS[name], partial(_read_by_source, name, batch)
    timers = {
        reader.library: partial(_milliseconds, reader.read_by_library, path, rows),
        "first pass, with the index": partial(_milliseconds, by_source, path, rows, cold=True),
        "later pass": partial(_milliseconds, by_source, path, rows),
    }
    library, *passes = interleaved(timers, runs).items()
    size = f"{path.stat().st_size / 1e6:,.0f} MB"
    yield (baseline := of_runs(f"{name}, {size}: {library[0]}", "ms", library[1]))
    for what, times_ms in passes:
        yield of_runs(f"{name}: {what}", "ms", times_ms, baseline, at_most=MAX_TIME)


async def _peak_mb(_: None, name: str, batch: int, path: Path) -> float:
    """Index and read the file, and return the peak memory, mapped pages included."""
    _read_by_source(name, batch, path)
    return high_water_mb()


def peaks(name: str, paths: list[Path], batch: int) -> Iterator[Finding]:
    target = {} if name == "json" else {"at_most": MAX_MEMORY}  # an array is indexed whole
    baseline = None
    for path in paths:
        _empty_cache()
        with Worker("reader", nullcontext) as worker:
            peak = worker.call(_peak_mb, name, batch, path)
        what = f"{name}: peak memory for {path.stat().st_size / 1e6:,.0f} MB"
        yield (baseline := of_runs(what, "MB", [peak], baseline, **target))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.readers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--runs", type=int, default=5, help="after one that warms up")
    parser.add_argument("--rows", type=int, default=200_000, help="of the larger file")
    parser.add_argument("--batch-size", type=int, default=64, help="the rows of each read")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()

    findings: list[Finding] = []
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TQASYNC_CACHE_DIR"] = f"{folder}/indexes"
            small, large = Path(folder, "small"), Path(folder, "large")
            READERS[name].write(small, options.rows // 10)
            READERS[name].write(large, options.rows)
            findings += times(name, large, options.rows, options.batch_size, options.runs)
            findings += peaks(name, [small, large], options.batch_size)
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
