"""Runs the docs' code, and checks their links and what they say of the source.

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
import tomllib
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import pytest

import tqasync
from tqasync._controller.scheduling import scheduler
from tqasync._settings import Settings

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
ARCHITECTURE = ROOT / "docs" / "architecture.md"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
SOURCE = ROOT / "src" / "tqasync"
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
    [*PAGES, CONTRIBUTING, *sorted(ROOT.glob("examples/*/README.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def quoted_in(text):
    return re.findall(r"`([^`]+)`", text)


def test_the_source_paths_that_pages_name_exist():
    paths = {
        (page.name, word)
        for page in {*PAGES, CONTRIBUTING} - {TUTORIAL}  # which names the reader's own files
        for quoted in quoted_in(prose_of(page))
        for word in quoted.split()
        if re.fullmatch(r"\w[\w./-]*(\.py|/)", word)
    }
    assert ("architecture.md", "_controller/machine.py") in paths
    roots = ROOT, SOURCE, ROOT / "examples"
    missing = [
        (page, path) for page, path in paths if not any((root / path).exists() for root in roots)
    ]
    assert missing == []


@pytest.mark.parametrize("page", [ARCHITECTURE, CONTRIBUTING], ids=lambda page: page.name)
def test_the_classes_that_the_internal_pages_name_exist(page):
    source = "".join(file.read_text() for file in SOURCE.rglob("*.py"))
    defined = set(re.findall(r"^(?:class )?(_?[A-Z]\w+)[(:]", source, re.MULTILINE))
    named = set(re.findall(r"`(_?[A-Z][a-z]\w+)[`.]", prose_of(page)))
    assert "Ledger" in named
    assert named - defined <= {"BlockingPortal", "DataLoader"}  # anyio's and torch's


def table_rows(page, heading):
    """The cells of each row of the table whose first column has this heading."""
    table = re.search(
        rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE
    )
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in table[1].splitlines()]


def test_the_architecture_page_has_the_layers_that_are_checked():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    contracts = [contract for contract in linter["contracts"] if contract["type"] == "layers"]
    assert contracts
    for contract in contracts:
        rows = table_rows(ARCHITECTURE, f"In `{contract['containers'][0]}`")
        assert [" | ".join(quoted_in(row[0])) for row in rows] == contract["layers"]


def test_the_architecture_page_has_the_schedulers_table_of_states():
    ruler, lines = re.search(
        r"^( +-[- ]+)\n(.*?)\n\n", scheduler.__doc__, re.MULTILINE | re.DOTALL
    ).groups()
    columns = [slice(*dashes.span()) for dashes in re.finditer("-+", ruler)]
    rows = []
    for line in lines.splitlines():
        cells = [line[column].strip() for column in columns]
        if not cells[0]:  # the line continues the previous row
            cells = [" ".join(parts).strip() for parts in zip(rows.pop(), cells, strict=True)]
        rows.append(cells)
    on_page = table_rows(ARCHITECTURE, "State")
    assert [[cell.replace("`", "") for cell in row] for row in on_page] == rows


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
