"""A server's process gives back the holes in its C heap."""

import asyncio

import psutil

from tqasync._server import malloc


async def test_holes_in_the_heap_stop_being_resident(monkeypatch):
    monkeypatch.setattr(malloc, "TRIM_SECONDS", 0)
    process = psutil.Process()
    with malloc.trimming_malloc():
        for _ in range(2):
            buffers = [b"x" * 64_000 for _ in range(1000)]
            resident = process.memory_info().rss
            buffers = buffers[::10]
            while process.memory_info().rss > resident - 40e6:  # noqa: ASYNC110
                await asyncio.sleep(0)
