"""Bytes that a store loses or changes are an error that names the rows, and never data."""

import fsspec
import pytest

import tqasync
from tests.backends.mounted import MountedFileSystem
from tests.backends.rows import drain, everything, numbers_in, rows, stream

DAMAGE = {
    "evicted": lambda store, name: store.remove(name),
    "truncated": lambda store, name: store.write(name, store.read(name)[:-1]),
    "changed": lambda store, name: store.write(name, store.read(name)[:-1] + b"\xff"),
}


async def put_and_damage(tq, store, number, how):
    before = store.blobs()
    meta = await tq.put("p", rows([number]), keys=[f"k{number}"])
    [name] = store.blobs() - before
    DAMAGE[how](store, name)
    return meta


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_damaged_blob_is_data_lost_with_its_ids_and_keys(store, how):
    async with tqasync.open(**store.settings) as tq:
        sound = await tq.put("p", rows([0, 1]), keys=["k0", "k1"])
        damaged = await put_and_damage(tq, store, 2, how)
        for read in (everything(tq), drain(tq, 3)):
            with pytest.raises(tqasync.DataLost, match="k2") as raised:
                await read
            assert (raised.value.ids, raised.value.keys) == (damaged.ids, ("k2",))
        assert numbers_in(await tq.get(sound)) == [0, 1]


async def test_a_change_is_noticed_by_a_read_of_just_that_cell_and_by_no_other(store):
    async with tqasync.open(**store.settings) as tq:
        meta = await tq.put("p", rows(range(4)))
        DAMAGE["changed"](store, *store.blobs())
        assert (await tq.get(meta, ["n"]))["n"].tolist() == [0, 1, 2, 3]
        assert numbers_in(await tq.get(meta[:3])) == [0, 1, 2]
        with pytest.raises(tqasync.DataLost, match="checksum") as raised:
            await tq.get(meta[3:], ["x"])
        assert raised.value.ids == meta.ids[3:]


async def test_other_ranks_lose_their_lease_and_all_resume_once_the_rows_are_cleared(store):
    ranks = [tqasync.Rank(dp_rank, 2) for dp_rank in range(2)]
    async with tqasync.open(**store.settings) as tq:
        await tq.put("p", rows(range(3)))
        await put_and_damage(tq, store, 3, "evicted")
        await tq.put("p", rows(range(4, 9)))
        await tq.seal("p")

        sound = stream(tq, 2, rank=ranks[0])
        assert numbers_in((await anext(sound))[0]) == [0, 1]
        with pytest.raises(tqasync.DataLost) as lost:
            await drain(tq, 2, rank=ranks[1])
        with pytest.raises(tqasync.LeaseLost):
            await anext(sound)

        await tq.clear(await tq.find("p", keys=lost.value.keys))
        assert [await drain(tq, 2, rank=rank) for rank in ranks] == [[0, 1, 5, 6], [2, 4, 7, 8]]


async def test_a_full_redis_refuses_a_put_and_can_still_be_drained(start_redis):
    server = start_redis("--maxmemory", "8mb")
    async with tqasync.open(server.url) as tq:
        await tq.put("p", rows([0], 100_000))
        with pytest.raises(tqasync.Full):
            await tq.put("p", rows(range(1, 60), 100_000))
        assert await everything(tq) == [0]


async def test_a_wrong_password_is_named_and_never_shown(start_redis):
    server = start_redis(password="right-one")
    with pytest.raises(tqasync.Unauthorized) as raised:
        await tqasync.open(server.url.replace("//", "//:wrong-one@"))
    assert "wrong-one" not in repr(raised.value)


async def test_a_put_rides_out_a_short_outage_and_names_a_long_one(start_redis):
    server = start_redis()
    async with tqasync.open(server.url, storage_options={"patience": 1}) as tq:
        await tq.put("p", rows([0]))
        server.command("CLIENT", "KILL", "TYPE", "normal")
        await tq.put("p", rows([1]))
        assert await everything(tq) == [0, 1]
        server.process.kill()
        with pytest.raises(tqasync.Disconnected, match=str(server.port)):
            await tq.put("p", rows([2]))
        assert (await tq.status()).partitions["p"].rows == 2


async def test_a_missing_bucket_is_named(s3_options):
    with pytest.raises(tqasync.ConfigError, match="no-such-bucket"):
        await tqasync.open("s3://no-such-bucket/x", storage_options=s3_options)


async def test_a_client_that_does_not_see_the_folder_is_told_the_path(tmp_path):
    async with tqasync.open(tmp_path / "here") as tq:
        (tmp_path / "here").rename(tmp_path / "elsewhere")
        with pytest.raises(tqasync.ConfigError, match=f"does not see .*{tmp_path}/here"):
            await tqasync.connect(tq.address)


async def test_a_scheme_that_only_fsspec_knows_holds_a_queue(tmp_path):
    fsspec.register_implementation("mounted", MountedFileSystem)
    async with tqasync.open(f"mounted://{tmp_path}") as tq:
        await tq.put("p", rows([5]))
        assert await everything(tq) == [5]


async def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(tqasync.ConfigError, match=r"'rediz'.*file, memory, redis"):
        await tqasync.open("rediz://127.0.0.1")


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_blob_that_lost_one_part_names_only_the_rows_in_that_part(start_redis, replaced):
    server = start_redis()
    async with tqasync.open(server.url, capacity="1GB") as tq:
        meta = await tq.put("p", {"x": rows(range(8), 100_000)["x"]})
        [first] = server.command("KEYS", "*.0")
        server.command("DEL", first)
        if replaced:
            server.command("LPUSH", first, "foreign")
        with pytest.raises(tqasync.DataLost) as raised:
            await tq.get(meta)
        assert raised.value.ids == meta.ids[:3]
        assert len(await tq.get(meta[3:])) == 5
