"""The suite rejects backends that are broken in the ways that lose or mix up rows."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from tqasync import DataLost
from tqasync.testing import Backend, Sites, StorageSuite


class Sound:
    def __init__(self, queues, site):
        self.blobs = queues.setdefault(site.queue, {})
        self.writer = site.writer
        self.puts = 0

    def name(self):
        self.puts += 1
        return f"{self.writer}-{self.puts}"

    async def put(self, buffers):
        await asyncio.sleep(0)
        name = self.name()
        self.blobs[name] = b"".join(buffers)
        return name

    async def get(self, reads):
        for _ in range(5):
            await asyncio.sleep(0)
        for blob, offset, into in reads:
            data = self.blobs.get(blob, b"")[offset : offset + len(into)]
            into[: len(data)] = data
            if len(data) < len(into):
                raise DataLost(blob)

    async def delete(self, blobs):
        for blob in blobs:
            self.blobs.pop(blob, None)

    async def list(self, writer=None):
        return [blob for blob in self.blobs if writer in (None, blob.partition("-")[0])]

    async def aclose(self):
        pass


class ShortReads(Sound):
    async def get(self, reads):
        await super().get([read._replace(into=read.into[: 1 << 20]) for read in reads])


class SilentLoss(Sound):
    async def get(self, reads):
        with suppress(DataLost):
            await super().get(reads)


class ReusedNames(Sound):
    def name(self):
        return f"{self.writer}-{len(self.blobs)}"


class NoDelete(Sound):
    async def delete(self, blobs):
        pass


class OneNamespace(Sound):
    def __init__(self, queues, site):
        super().__init__(queues, site)
        self.blobs = queues.setdefault("all", {})


class WritersByPrefix(Sound):
    async def list(self, writer=None):
        return [blob for blob in self.blobs if blob.startswith(writer or "")]


class SwallowedCancellation(Sound):
    async def put(self, buffers):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        return await super().put(buffers)


class LateWrites(Sound):
    async def get(self, reads):
        await asyncio.shield(super().get(reads))


async def run(test, kind):
    queues = {}

    async def factory(site):
        return kind(queues, site)

    async with Sites(Backend(factory, "fake://")) as sites:
        await test(StorageSuite(), sites)


@pytest.mark.parametrize(
    ("broken", "test"),
    [
        (ShortReads, StorageSuite.test_a_large_blob_reads_back_whole_and_at_every_seam),
        (SilentLoss, StorageSuite.test_a_deleted_blob_is_data_lost_even_to_a_past_reader),
        (ReusedNames, StorageSuite.test_names_are_never_reused),
        (NoDelete, StorageSuite.test_delete_ignores_missing_blobs),
        (OneNamespace, StorageSuite.test_queues_on_one_site_keep_apart),
        (WritersByPrefix, StorageSuite.test_list_tells_writers_apart),
        (
            SwallowedCancellation,
            StorageSuite.test_a_cancelled_put_stops_and_leaves_only_what_list_reports,
        ),
        (LateWrites, StorageSuite.test_a_cancelled_get_lets_go_of_its_buffers),
    ],
)
async def test_a_broken_backend_fails_a_test_that_a_sound_one_passes(broken, test):
    await run(test, Sound)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        await run(test, broken)


def test_the_suites_and_the_backends_do_not_import_torch():
    modules = "tqasync.testing, tqasync.backends.redis, tqasync.backends.fsspec"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
