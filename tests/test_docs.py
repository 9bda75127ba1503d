"""Runs the docs' code and checks their links.

The tutorial runs as files from a shell. Every other Python block stands alone, as in a notebook.
"""

import ast
import asyncio
import inspect
import os
import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import pytest

import tqasync
from tqasync._settings import Settings

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(*, on_ray):
    for page in PAGES:
        if page == TUTORIAL:
            continue
        text = page.read_text()
        for block in CODE_BLOCK.finditer(text):
            if block["language"] != "python" or block["code"].startswith("import ray\n") != on_ray:
                continue
            line = text.count("\n", 0, block.start("code"))
            # The blank lines make a traceback point into the page.
            yield pytest.param(page, "\n" * line + block["code"], id=f"{page.name}:{line}")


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


def tutorial_steps():
    """Each step saves a file, runs shell commands on all files so far, and shows their output."""
    code_blocks = list(CODE_BLOCK.finditer(TUTORIAL.read_text()))
    assert [block["language"] for block in code_blocks] == ["python", "sh", "text"] * 4
    files = {}
    for start in range(0, len(code_blocks), 3):
        source, commands, output = (block["code"] for block in code_blocks[start : start + 3])
        files = files | {source.splitlines()[0].removeprefix("# "): source}
        yield pytest.param(files, commands, output, id=f"step {start // 3 + 1}")


@pytest.mark.example
@pytest.mark.parametrize(("files", "commands", "expected"), list(tutorial_steps()))
def test_a_tutorial_step_prints_what_the_page_shows(files, commands, expected, tmp_path):
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    variables = {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    # A file, unlike a pipe, can be read while a failed script's background processes still run.
    with (
        (tmp_path / "output").open("w") as output,
        subprocess.Popen(
            ["bash", "-ec", commands],
            cwd=tmp_path,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        ) as shell,
    ):
        try:
            assert shell.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert (tmp_path / "output").read_text() == expected


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, origin):
    """Whether a link's file exists, with its anchor if it has one. `origin` holds the link."""
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("examples/*/README.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_pages_and_headings_that_code_names_exist():
    folders = ("src", "shim", "examples", "benchmarks")
    links = [
        (str(file.relative_to(ROOT)), link)
        for folder in folders
        for file in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"\bdocs/\w+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert links
    assert [(file, link) for file, link in links if not resolves(link, README)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\|[^|]*\| \[[^]]+\]\((docs/\w+\.md)\)", README.read_text(), re.MULTILINE)
    assert sorted(ROOT / link for link in listed) == sorted(ROOT.glob("docs/*.md"))


def test_the_reference_names_the_whole_interface():
    names = {*tqasync.__all__, *Settings.model_fields}
    for name, call in inspect.getmembers(tqasync.Queue, inspect.isfunction):
        if not name.startswith("_"):
            names |= {name, *inspect.signature(call).parameters} - {"self"}
    words = re.findall(r"\w+", "".join(page.read_text() for page in PAGES))
    assert names - set(words) == set()
