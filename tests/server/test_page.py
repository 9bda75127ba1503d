"""The live page in real Chromium, on a running pipeline."""

import pytest
from playwright.async_api import expect

from tests.status.running import Restartable, stalled_scorer
from tests.status.staged import AWKWARD

PATIENCE = 60_000  # milliseconds


@pytest.fixture
async def page(browser):
    """Fails its test if the page throws, or asks another server for anything."""
    expect.set_options(timeout=PATIENCE)
    page, errors, hosts = await browser.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    assert (errors, len(hosts)) == ([], 1)


async def test_the_figures_move_and_the_slow_stage_is_marked_under_its_awkward_name(tq, page):
    async with stalled_scorer(tq, AWKWARD) as go:
        await page.goto(tq.page_url)
        done = page.locator("tbody tr", has_text="update").locator("td").nth(3)
        for rows in ("0", "2", "4"):
            await expect(done).to_have_text(rows)
            go.set()

        await expect(page.locator("h1")).to_contain_text("is the slow stage")
        await expect(page.locator(".verdict > p")).to_contain_text("for reward")
        marked = page.locator(".node", has=page.get_by_text("slow stage", exact=True))
        assert await marked.locator("h3").text_content() == AWKWARD
        assert await page.locator("main img").count() == 0
        await expect(page.locator(".edges path")).to_have_count(4)
        await expect(page.locator(".ranks li")).to_have_count(2)
        await expect(page.locator("polyline").first).to_be_attached()
        assert "token" not in page.url

        backgrounds = set()
        for scheme, width in (("light", 1280), ("dark", 340)):
            await page.emulate_media(color_scheme=scheme)
            await page.set_viewport_size({"width": width, "height": 800})
            await expect(page.locator(".flow.down")).to_have_count(int(width < 600))
            assert await page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


async def test_it_shows_nothing_without_the_token_and_outlasts_a_restart(page):
    controller, headline = Restartable(), page.locator("h1")
    async with controller.open() as tq:
        await tq.put("first", {"x": [1]})
        home = tq.page_url.partition("#")[0]
        for fragment, text in (("", "needs the queue's token"), ("#token=no", "refused the token")):
            await page.goto(home + fragment)
            await expect(headline).to_contain_text(text)
            assert "first" not in await page.content()
        await page.goto(tq.page_url)
        await expect(page.locator("h2")).to_have_text("first")

    await expect(headline).to_have_text("The controller does not answer")
    await expect(page.locator(".stale h2")).to_have_text("first")
    async with controller.open() as tq:
        await tq.put("second", {"x": [1]})
        await expect(page.locator("h2")).to_have_text("second")
        await expect(headline).to_have_text("Nothing is held up")
