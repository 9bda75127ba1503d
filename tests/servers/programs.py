"""Finds a server's program, and installs it if need be."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class Program(NamedTuple):
    name: str
    conda: str | None = None
    version: str | None = None
    debian: str | None = None


REDIS = Program("redis-server", "redis-server", "8.8.0", debian="redis-server")
SEAWEEDFS = Program("weed", "seaweedfs", "4.18")
CHROMIUM = Program("chromium", debian="chromium")


def locate(program: Program) -> str:
    found = shutil.which(program.name) or _from_conda(program) or _from_debian(program)
    if found is None:
        source = f"{program.conda} from conda-forge or" if program.conda else "it"
        pytest.fail(
            f"These tests need `{program.name}` on PATH: install {source} with your package "
            "manager.",
            pytrace=False,
        )
    return found


def _from_conda(program: Program) -> str | None:
    if program.conda is None:
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tqasync/servers"
    cache.mkdir(parents=True, exist_ok=True)
    prefix = cache / f"{program.conda}-{program.version}"
    binary = prefix / "bin" / program.name
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test processes install once
        if not binary.exists():
            source = ["--override-channels", "-c", "conda-forge"]
            package = f"{program.conda}={program.version}"
            _succeeds("micromamba", "create", "-y", "-p", str(prefix), *source, package)
    return str(binary) if binary.exists() else None


def _from_debian(program: Program) -> str | None:
    if program.debian and os.geteuid() == 0 and _succeeds("apt-get", "update"):
        _succeeds("apt-get", "install", "-y", "--no-install-recommends", program.debian)
    return shutil.which(program.name)


def _succeeds(*command: str) -> bool:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=600).returncode == 0
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return False
