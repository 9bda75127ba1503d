"""The suite rejects backends that are broken in the ways that lose or mix up rows."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from tqasync import DataLost
from tqasync.protocols import View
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


class Able(Sound):
    """Has every optional ability."""

    shares_blobs = True
    undoes_puts = True
    local_units = ("here",)

    def checks(self, blob):
        return True

    def put_now(self, buffers):
        self.blobs[name := self.name()] = b"".join(buffers)
        return name

    def joined(self, spans):
        return b"".join(self.blobs.get(blob, b"")[at : at + size] for blob, at, size in spans)

    def maps(self, blobs):
        return True

    def get_now(self, targets):
        for target, spans in targets:
            if len(data := self.joined(spans)) < len(target):
                return False
            target[:] = data
        return True

    async def view(self, wanted):
        return [View(memoryview(bytearray(self.joined(spans))), []) for spans, _ in wanted]

    async def refresh_units(self):
        pass


class FlagAsMethod(Able):
    def shares_blobs(self):
        return False


class NoUndo(Able):
    async def put(self, buffers):
        name = self.put_now(buffers)
        await asyncio.sleep(0)
        return name


class ChecksWhatExists(Able):
    def checks(self, blob):
        return blob in self.blobs


class StoresAndDeclines(Able):
    def put_now(self, buffers):
        super().put_now(buffers)


class StoresOneBuffer(Able):
    def put_now(self, buffers):
        return super().put_now(buffers[:1])


class IgnoresOffsets(Able):
    def joined(self, spans):
        return super().joined([(blob, 0, size) for blob, _, size in spans])


class NeverDeclines(Able):
    def get_now(self, targets):
        super().get_now(targets)
        return True


class UnalignedViews(Able):
    async def view(self, wanted):
        return [View(memoryview(bytearray(b"." + self.joined(s)))[1:], []) for s, _ in wanted]


class WritesThroughViews(Able):
    async def view(self, wanted):
        [(blob, at, size), *_], _ = wanted[0]
        self.blobs[blob] = bytearray(self.blobs[blob] + self.blobs[blob][:100])
        return [View(memoryview(self.blobs[blob])[at : at + size + 100], []), None]


class ReusesViews(Able):
    views = ()

    async def view(self, wanted):
        self.views = await super().view(wanted)
        return self.views

    async def put(self, buffers):
        for view in self.views:
            view.memory[:] = bytes(len(view.memory))
        return await super().put(buffers)


class UnitsAsText(Able):
    local_units = "here"


class UnitsWithDashes(Able):
    local_units = ("this-host",)


class RefreshForgets(Able):
    async def refresh_units(self):
        self.blobs = {}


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


VIEWS = StorageSuite.test_a_view_is_aligned_private_and_outlasts_its_blob


@pytest.mark.parametrize(
    ("broken", "test"),
    [
        (FlagAsMethod, StorageSuite.test_shares_blobs_is_a_flag),
        (NoUndo, StorageSuite.test_with_undoes_puts_a_cancelled_put_leaves_nothing),
        (ChecksWhatExists, StorageSuite.test_checks_depends_on_the_name_alone),
        (StoresAndDeclines, StorageSuite.test_put_now_stores_a_blob_or_nothing),
        (StoresOneBuffer, StorageSuite.test_put_now_stores_a_blob_or_nothing),
        (IgnoresOffsets, StorageSuite.test_get_now_fills_its_targets_or_declines),
        (NeverDeclines, StorageSuite.test_get_now_fills_its_targets_or_declines),
        (IgnoresOffsets, VIEWS),
        (UnalignedViews, VIEWS),
        (WritesThroughViews, VIEWS),
        (ReusesViews, VIEWS),
        (UnitsAsText, StorageSuite.test_local_units_are_ids_that_can_start_a_name),
        (UnitsWithDashes, StorageSuite.test_local_units_are_ids_that_can_start_a_name),
        (RefreshForgets, StorageSuite.test_blobs_can_be_read_after_refresh_units),
    ],
)
async def test_an_ability_is_tested_in_a_backend_that_has_it(broken, test, monkeypatch):
    monkeypatch.setattr("tqasync.testing._storage._UNDO_SECONDS", 0)
    with pytest.raises(pytest.skip.Exception):
        await run(test, Sound)
    try:
        await run(test, Able)
        with pytest.raises((AssertionError, DataLost)):
            await run(test, broken)
    except pytest.skip.Exception:
        pytest.fail("the suite overlooked the ability")


def test_the_suites_and_the_backends_do_not_import_torch():
    modules = "tqasync.testing, tqasync.backends.redis, tqasync.backends.fsspec"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
