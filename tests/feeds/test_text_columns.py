"""A feed's `dtypes` keep text that looks like numbers as it is written."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import tqasync
from tests.sources.reading import column, numbered, plain, write_jsonl, write_megatron
from tqasync.sources import csv

VERSIONS = ["3.10", "3.1", "1e3", "3"]


async def fed(tq, source, **options):
    async with tq.feed("p", source, batch_size=3, **options) as feed:
        await feed.wait()
    return await tq.get(await tq.find("p"))


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "a.csv").write_text("ver,n\n" + "".join(f"{ver},1\n" for ver in VERSIONS))
    return csv(tmp_path / "a.csv")


@pytest.mark.parametrize("dtype", [str, object])
async def test_a_csv_column_that_is_declared_as_text_comes_as_written(tq, sheet, dtype):
    batch = await fed(tq, sheet, dtypes={"ver": dtype})
    assert (list(batch["ver"]), batch["n"].tolist()) == (VERSIONS, [1] * 4)
    assert sheet[0]["ver"] == 3.1


async def test_text_is_kept_through_a_split_a_blend_and_a_shuffle(tq, sheet):
    blend = tqasync.Blend(tqasync.split(sheet, "1,1")[:2])
    assert len(column(blend, "ver")) == 4  # after which it has sampled the numbers
    batch = await fed(tq, blend, dtypes={"ver": str}, shuffle=True)
    assert sorted(batch["ver"]) == sorted(VERSIONS)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_jsonl(folder / "a.jsonl", numbered(1)),
        lambda folder: pq.write_table(pa.table({"n": [0]}), folder / "a.parquet"),
        lambda folder: feather.write_feather(pa.table({"n": [0]}), folder / "a.arrow"),
        lambda folder: write_megatron(folder / "a", [[[0]]]),
    ],
    ids=["jsonl", "parquet", "arrow", "megatron"],
)
async def test_a_folders_value_that_is_declared_as_text_comes_as_written(tq, tmp_path, write):
    (folder := tmp_path / "set/ver=3.9/year=2025").mkdir(parents=True)
    write(folder)
    batch = await fed(tq, tmp_path / "set", dtypes={"ver": str})
    assert (list(batch["ver"]), plain(batch["year"])) == (["3.9"], [2025])
