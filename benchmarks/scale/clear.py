"""Small puts beside a clear of 1,000,000 rows."""

from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.findings import Finding
from benchmarks.scale.growth import expect, served
from benchmarks.scale.interference import PARTITION, Delays, fill, measure_delays, summarize

ROWS = 1_000_000


async def measure(size: float, runs: int) -> list[Finding]:
    rows = round(ROWS * size)
    what = f"a clear of {rows:,} rows"
    return [
        *await summarize(what, runs, partial(_run, rows)),
        *await summarize(f"{what} with keys and tags", runs, partial(_run, rows, keyed=True)),
        *await summarize(f"{what} with a journal", runs, partial(_run, rows, journaled=True)),
    ]


async def _run(rows: int, *, keyed: bool = False, journaled: bool = False) -> Delays:
    with TemporaryDirectory() as folder:
        flags = ["--state-dir", f"{folder}/state", "--storage", f"{folder}/blobs"]
        async with served(*flags if journaled else ()) as (_, queue):
            await fill(queue, rows, keyed=keyed)
            delays = await measure_delays(queue, partial(queue.clear, PARTITION))
            left = (await queue.status()).partitions[PARTITION]
            expect("the rows left", left.fields["number"].rows, 0)
            expect("the bytes left", left.bytes, 64 * left.rows)
    return delays
