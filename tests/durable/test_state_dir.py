"""What a state folder keeps between two queues that open it one after the other."""

import os
import shutil
import stat

import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tqasync import ConfigError, DataLost


@pytest.fixture
def settings(tmp_path):
    return {"state_dir": tmp_path / "state", "storage": tmp_path / "blobs"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.sqlite")}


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


async def test_only_its_owner_can_read_the_token(settings):
    async with tqasync.open(**settings) as tq:
        await tq.put("p", rows([0]))
        files = settings["state_dir"].glob("journal*")
        modes = {stat.S_IMODE(path.stat().st_mode) for path in files}
    assert modes == {0o600}


async def test_one_process_cannot_open_a_folder_twice(settings):
    async with tqasync.open(**settings):
        with pytest.raises(ConfigError, match="another controller is using state_dir"):
            await tqasync.open(**settings)


async def test_the_size_of_the_journal_follows_the_live_rows(settings):
    def size():
        return sum(path.stat().st_size for path in settings["state_dir"].iterdir())

    tags = [{"text": "x" * 1000}] * 1000
    async with tqasync.open(**settings) as tq:
        for _ in range(40):
            await tq.clear(await tq.put("p", None, tags=tags))
        assert size() < 16 << 20
        for _ in range(6):
            await tq.put("p", None, tags=tags)
    assert 6_000_000 < size() < 7_000_000
    async with tqasync.open(**settings) as tq:
        await tq.clear("p")
    assert size() < 50_000


async def test_storage_may_move_but_not_be_swapped(settings, tmp_path):
    async with tqasync.open(**settings) as tq:
        await tq.put("p", rows([0]))
    for other in ("memory://", tmp_path / "elsewhere"):
        with pytest.raises(ConfigError, match="does not hold the rows of state_dir"):
            await tqasync.open(**settings | {"storage": other})
    shutil.move(settings["storage"], tmp_path / "moved")
    async with tqasync.open(**settings | {"storage": tmp_path / "moved"}) as tq:
        assert await everything(tq) == [0]


async def test_a_new_journal_leaves_the_copy_of_an_old_one_alone(settings):
    settings["state_dir"].mkdir()
    (copy := settings["state_dir"] / "journal.sqlite.bak").write_text("kept")
    async with tqasync.open(**settings):
        assert copy.read_text() == "kept"


async def test_a_restart_with_the_first_start_s_restore_repeats_no_rows(settings, tq, tmp_path):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows([0]))
    await tq.seal("p")
    await tq.checkpoint(url := tmp_path / "checkpoint")
    async with tqasync.open(**settings, restore=url) as first:
        assert await drain(first) == [0]
    before = contents(settings["state_dir"])
    with pytest.raises(ConfigError, match="leave out `restore` to go on"):
        await tqasync.open(**settings, restore=url)
    assert contents(settings["state_dir"]) == before


def newer(data):
    return data[:60] + (2).to_bytes(4) + data[64:]


def flipped(data):
    return data.replace(b"needle", b"noodle")


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (newer, ConfigError, "has format 2, and this release reads up to 1"),
        (flipped, DataLost, "fails its checksum"),
        (lambda data: data[: len(data) // 2], DataLost, "is damaged"),
        (lambda data: b"", DataLost, "does not begin as a journal does"),
    ],
)
async def test_a_bad_journal_is_refused_by_name_and_left_alone(settings, corrupt, error, message):
    async with tqasync.open(**settings) as tq:
        await tq.put("p", rows([0]), keys=["needle"])
    journal = settings["state_dir"] / "journal.sqlite"
    intact = journal.read_bytes()
    journal.write_bytes(corrupt(intact))
    before = contents(settings["state_dir"])
    with pytest.raises(error, match=message) as raised:
        await tqasync.open(**settings)
    assert str(journal) in str(raised.value)
    assert contents(settings["state_dir"]) == before
    journal.write_bytes(intact)
    async with tqasync.open(**settings) as tq:
        assert await everything(tq) == [0]


@pytest.mark.parametrize("state_dir", ["s3://bucket/state", ""])
def test_a_state_dir_is_a_local_folder(state_dir):
    with pytest.raises(ConfigError, match="give a folder on this host"):
        tqasync.open(state_dir=state_dir)


@pytest.mark.parametrize(
    ("mount", "named"),
    [
        ("nfs4 server:/home", "nfs4"),
        ("lustre 10.0.0.1@tcp:/scratch", "lustre"),
        ("fuse.sshfs me@host:", "sshfs"),
        ("fuse mountpoint-s3", "mountpoint-s3"),
        ("ext4 /dev/nfs", None),
        ("fuse.fuse-overlayfs fuse-overlayfs", None),
    ],
)
async def test_a_folder_on_a_network_file_system_warns(tmp_path, monkeypatch, caplog, mount, named):
    device, table = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    table.write_text(
        "21 1 0:99999 / /home rw - nfs other:/home rw\n"
        f"22 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {mount} rw\n"
    )
    monkeypatch.setattr("tqasync._server.state_dir._MOUNTS", table)
    async with tqasync.open(capacity="1MB", state_dir=tmp_path / "new"):
        assert [f"network file system ({named})" in text for text in caplog.messages] == (
            [True] if named else []
        )
