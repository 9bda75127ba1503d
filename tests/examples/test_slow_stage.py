import asyncio

import pytest

pytestmark = pytest.mark.example


async def test_the_scorer_is_named_as_the_slow_stage(load, monkeypatch):
    main, lines = load("slow_stage.py")["main"], asyncio.Queue()
    monkeypatch.setitem(main.__globals__, "print", lambda text, **options: lines.put_nowait(text))
    running = asyncio.create_task(main())
    try:
        assert (await lines.get()).startswith("open http://127.0.0.1:")
        while not str(await lines.get()).startswith("task 'score' is the slow stage"):
            pass
    finally:
        running.cancel()
        await asyncio.wait([running])
