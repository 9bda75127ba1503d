"""Every Python block of the docs stands alone, and runs as it would in a notebook."""

import ast
import asyncio
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import tqasync
from tqasync.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(*, on_ray):
    for page in PAGES:
        text = page.read_text()
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if block[1].startswith("import ray\n") != on_ray:
                continue
            line = text.count("\n", 0, block.start(1))
            # The blank lines make a traceback point into the page.
            yield pytest.param(page, "\n" * line + block[1], id=f"{page.name}:{line}")


@pytest.mark.parametrize(("page", "source"), list(blocks(on_ray=False)))
def test_a_block_runs(page, source, tmp_path, monkeypatch):
    module = ModuleType("block")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(awaiting := eval(code, vars(module))):
        asyncio.run(awaiting)


@pytest.mark.parametrize(("page", "source"), list(blocks(on_ray=True)))
def test_a_block_runs_on_ray(page, source, ray_cluster, tmp_path):
    ray_cluster.run("-c", source, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_the_whole_interface():
    names = {*tqasync.__all__, *Settings.model_fields}
    for name, call in inspect.getmembers(tqasync.Queue, inspect.isfunction):
        if not name.startswith("_"):
            names |= {name, *inspect.signature(call).parameters} - {"self"}
    words = re.findall(r"\w+", "".join(page.read_text() for page in PAGES))
    assert names - set(words) == set()
