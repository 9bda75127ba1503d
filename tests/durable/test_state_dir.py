"""What a state folder keeps between two queues that open it in turn."""

import shutil
import stat

import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tqasync import ConfigError, DataLost


@pytest.fixture
def place(tmp_path):
    return {"state_dir": tmp_path / "state", "storage": tmp_path / "blobs"}


def contents(folder):
    return {it.name: it.read_bytes() for it in folder.glob("*.sqlite")}


async def test_a_queue_goes_on_where_it_was_closed(storage, tmp_path):
    if "storage" not in storage:
        storage = {"storage": tmp_path / "blobs", "fsync": storage["shared_memory"]}
    async with tqasync.open(state_dir=tmp_path / "state", **storage) as tq:
        address = tq.address
        await tq.declare("p", tasks=["t"])
        await tq.put("p", rows(range(6)))
        await tq.seal("p")
        async with stream(tq, 2) as batches:
            assert numbers_in((await anext(batches))[0]) == [0, 1]
    del storage["storage"]
    async with tqasync.open(state_dir=tmp_path / "state", **storage) as tq:
        assert tq.address == address
        assert await drain(tq, 2) == [2, 3, 4, 5]
    assert list(tmp_path.glob("**/tqasync-*")) == []


async def test_only_its_owner_can_read_the_token(place):
    async with tqasync.open(**place) as tq:
        await tq.put("p", rows([0]))
        modes = {stat.S_IMODE(it.stat().st_mode) for it in place["state_dir"].glob("journal*")}
    assert modes == {0o600}


async def test_one_process_cannot_open_a_folder_twice(place):
    async with tqasync.open(**place):
        with pytest.raises(ConfigError, match="another controller is using state_dir"):
            await tqasync.open(**place)


async def test_the_journal_follows_the_live_rows(place):
    def size():
        return sum(it.stat().st_size for it in place["state_dir"].iterdir())

    tags = [{"text": "x" * 1000}] * 1000
    async with tqasync.open(**place) as tq:
        for _ in range(40):
            await tq.clear(await tq.put("p", None, tags=tags))
        assert size() < 16 << 20
        for _ in range(6):
            await tq.put("p", None, tags=tags)
    assert 6_000_000 < size() < 7_000_000
    async with tqasync.open(**place) as tq:
        await tq.clear("p")
    assert size() < 50_000


async def test_storage_may_move_but_not_be_swapped(place, tmp_path):
    async with tqasync.open(**place) as tq:
        await tq.put("p", rows([0]))
    for other in ("memory://", tmp_path / "elsewhere"):
        with pytest.raises(ConfigError, match="does not hold the rows of state_dir"):
            await tqasync.open(**place | {"storage": other})
    shutil.move(place["storage"], tmp_path / "moved")
    async with tqasync.open(**place | {"storage": tmp_path / "moved"}) as tq:
        assert await everything(tq) == [0]


async def test_a_new_journal_leaves_the_copy_of_an_old_one_alone(place):
    place["state_dir"].mkdir()
    (copy := place["state_dir"] / "journal.sqlite.bak").write_text("kept")
    async with tqasync.open(**place):
        assert copy.read_text() == "kept"


async def test_a_restart_with_the_first_start_s_restore_repeats_no_rows(place, tq, tmp_path):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows([0]))
    await tq.seal("p")
    await tq.checkpoint(url := tmp_path / "checkpoint")
    async with tqasync.open(**place, restore=url) as first:
        assert await drain(first) == [0]
    before = contents(place["state_dir"])
    with pytest.raises(ConfigError, match="leave out `restore` to go on"):
        await tqasync.open(**place, restore=url)
    assert contents(place["state_dir"]) == before


def newer(data):
    return data[:60] + (2).to_bytes(4) + data[64:]


def flipped(data):
    return data.replace(b"needle", b"noodle")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (newer, ConfigError, "has format 2, and this release reads up to 1"),
        (flipped, DataLost, "fails its checksum"),
        (lambda data: data[: len(data) // 2], DataLost, "is damaged"),
        (lambda data: b"", DataLost, "does not begin as a journal does"),
    ],
)
async def test_a_bad_journal_is_refused_by_name_and_left_alone(place, spoil, error, message):
    async with tqasync.open(**place) as tq:
        await tq.put("p", rows([0]), keys=["needle"])
    journal = place["state_dir"] / "journal.sqlite"
    sound = journal.read_bytes()
    journal.write_bytes(spoil(sound))
    before = contents(place["state_dir"])
    with pytest.raises(error, match=message) as raised:
        await tqasync.open(**place)
    assert str(journal) in str(raised.value)
    assert contents(place["state_dir"]) == before
    journal.write_bytes(sound)
    async with tqasync.open(**place) as tq:
        assert await everything(tq) == [0]


@pytest.mark.parametrize("state_dir", ["s3://bucket/state", ""])
def test_a_state_dir_is_a_local_folder(state_dir):
    with pytest.raises(ConfigError, match="give a folder on this host"):
        tqasync.open(state_dir=state_dir)
