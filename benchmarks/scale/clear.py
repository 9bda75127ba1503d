"""Small puts beside a clear of 1,000,000 rows."""

from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.findings import Finding
from benchmarks.scale.bystanders import PARTITION, Delays, beside, fill, judge
from benchmarks.scale.growth import expect, served

ROWS = 1_000_000


async def measure(size: float, runs: int) -> list[Finding]:
    rows = round(ROWS * size)
    what = f"a clear of {rows:,} rows"
    return [
        *await judge(what, runs, partial(_run, rows)),
        *await judge(f"{what} with keys and tags", runs, partial(_run, rows, keyed=True)),
        *await judge(f"{what} with a journal", runs, partial(_run, rows, journaled=True)),
    ]


async def _run(rows: int, *, keyed: bool = False, journaled: bool = False) -> Delays:
    with TemporaryDirectory() as folder:
        flags = ["--state-dir", f"{folder}/state", "--storage", f"{folder}/blobs"]
        async with served(*flags if journaled else ()) as (_, queue):
            await fill(queue, rows, keyed=keyed)
            delays = await beside(queue, partial(queue.clear, PARTITION))
            left = (await queue.status()).partitions[PARTITION]
            expect("the rows left", left.fields["number"].rows, 0)
            expect("the bytes left", left.bytes, 64 * left.rows)
    return delays
