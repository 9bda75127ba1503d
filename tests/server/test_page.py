"""The live page in real Chromium, on a running pipeline."""

import socket

import pytest
from msgspec import json
from playwright.async_api import expect

from tests.status import scenes
from tests.status.running import Restartable, stalled_scorer
from tests.status.staged import AWKWARD

PATIENCE = 60_000  # milliseconds
HOST = socket.gethostname()

CUT_OFF = """() => [...document.querySelectorAll("main :is(.name, .quoted, td, .cause)")]
  .filter((element) => {
    const box = element.getBoundingClientRect();
    const frame = element.closest("section").getBoundingClientRect();
    const isOutside = box.left < frame.left || box.right > frame.right + 1;
    return isOutside || element.scrollWidth > element.clientWidth + 1 || !box.width;
  })
  .map((element) => element.textContent)"""
"""Finds the names and figures that cannot be read whole."""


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
        await expect(done).to_have_text("0")
        for rows in ("2", "4"):
            go.set()
            await expect(done).to_have_text(rows)

        await expect(page.locator("h1")).to_contain_text("is the slow stage")
        await expect(page.locator(".verdict > p")).to_contain_text("for reward")
        marked = page.locator(".node", has=page.get_by_text("slow stage", exact=True))
        assert await marked.locator("h3").text_content() == AWKWARD
        assert await page.locator("main img").count() == 0
        await expect(page.locator(".edges path")).to_have_count(4)
        assert await page.locator("h1 .quoted").all_text_contents() == [AWKWARD, "train"]
        await expect(page.locator(".ranks li")).to_have_text(["all 2 rankslevelstep 1 · " + HOST])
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


async def test_fifty_partitions_are_listed_in_a_stable_order_and_each_is_a_click_away(tq, page):
    names = [*(f"env-{number}" for number in range(49)), "it's a\\b & #c=+é\u200d"]
    for name in reversed(names):
        await tq.put(name, {"x": [1]})
    listed, title = page.locator("nav li .name"), page.locator("h2")
    await page.goto(tq.page_url)
    await expect(listed).to_have_text(names)

    for name in names[20:40]:  # the busiest change, and nothing moves
        await tq.put(name, {"x": [1] * 100})
    await tq.put("env-0", {"x": [1]})
    await expect(page.locator(".facts li").first).to_have_text("2 rows")
    assert (await listed.all_text_contents(), await title.all_text_contents()) == (names, ["env-0"])

    await tq.seal("env-31", error="no such file")
    await expect(listed).to_have_text(["env-31", *(name for name in names if name != "env-31")])
    await expect(title).to_have_text("env-31")

    for name in ("env-48", names[-1]):
        await listed.get_by_text(name, exact=True).click()
        await expect(title).to_have_text(name)
        await expect(title).to_be_in_viewport()
        await expect(page.locator("polygon")).to_be_attached()  # of its history
    await page.reload()
    await expect(title).to_have_text(names[-1])
    await page.locator("h1 a").click()
    await expect(title).to_have_text("env-31")

    for name in names[:10]:
        await tq.seal(name, error=f"no file for {name}")
    await listed.get_by_text("env-0", exact=True).click()
    await expect(page.locator(".panel .findings")).to_contain_text("no file for env-0")


async def test_staged_jobs_can_be_read_whole_at_every_width(tq, page):
    async def show(pipeline, width):
        body = json.encode(pipeline.driver.machine.monitor.status(histories=1))
        await page.route("**/status?*", lambda route: route.fulfill(body=body))
        await page.set_viewport_size({"width": width, "height": 800})
        await page.reload()
        await expect(page.locator(".flow")).to_be_attached()
        assert await page.evaluate(CUT_OFF) == []
        assert await page.evaluate("document.documentElement.scrollWidth") <= width

    def causes(stage):
        return page.locator(".stage", has=page.locator("h3", has_text=stage)).locator(".cause")

    await page.goto(tq.page_url)
    await expect(page.locator("h1")).to_have_text("The queue is empty")
    for chained in (True, False):
        await show(scenes.five_stages(chained=chained), 900)

    await show(scenes.two_causes(), 1280)
    await expect(causes("update")).to_have_text(["waits 70% for new rows", "and 20% for reward"])

    await show(scenes.uniform_rewards(), 340)
    await expect(causes("Producers")).to_have_text(["waits 100% for admission"])
    await expect(page.locator("td[data-title=Dropped]")).to_have_text("uniform144")

    await show(scenes.ragged_ranks(), 900)
    lines = [line.split("\n") for line in await page.locator(".ranks li").all_inner_texts()]
    assert lines == [
        ["rank 3", "absent"],
        ["rank 6", "10", "step 9 · host6"],
        ["ranks 0\N{EN DASH}2, 4\N{EN DASH}5, 7", "level", "step 19 · 6 hosts"],
    ]
