"""Opens `memory://` as the conformance suite does any backend: the owner starts the servers."""

from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from tqasync._server.service import run_service
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync.backends.memory import open_memory


async def open_hosted(site):
    """The options are `folder`, for the address, `shared_memory` and the number of `units`."""
    file = Path(site.options["folder"], site.queue)
    async with AsyncExitStack() as stack:
        if site.owner:
            settings = Settings.load(capacity="64MB")
            service = await stack.enter_async_context(run_service(settings, {}))
            for _ in range(site.options["units"]):
                await stack.enter_async_context(run_unit(service.address, settings))
            file.write_text(service.address.reveal())  # noqa: ASYNC240
        options = {**site.options, "address": file.read_text(), "connect_timeout": 10}  # noqa: ASYNC240
        storage = await open_memory(replace(site, options=options))
        stack.push_async_callback(storage.aclose)
        storage.aclose = stack.pop_all().aclose
    return storage
