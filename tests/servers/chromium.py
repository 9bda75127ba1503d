"""The system's Chromium, driven by Playwright."""

from contextlib import asynccontextmanager

from tests.servers.programs import CHROMIUM, locate

# Left alone, Chromium calls its maker's hosts at every start.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def run_chromium():
    from playwright.async_api import async_playwright  # most runs need no browser

    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=locate(CHROMIUM), args=FLAGS) as browser,
    ):
        yield browser
