"""Finds how much memory this process may use, from its host's free memory and its cgroups."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Past `memory.high` a process is not killed, but throttled until it nearly stands still.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def available_memory(proc: Path = Path("/proc")) -> int:
    """The free memory of this host, or the lowest limit of this process's cgroups if that is less.

    Slurm and systemd set their limits on a cgroup above the process's own.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [1024 * size for size in _numbers(proc / "meminfo", "MemAvailable:")]
    for folder in _memory_cgroups(proc):
        for name in _LIMIT_FILES:
            limits += _numbers(folder / name)
        # In cgroup v1, this also covers the ancestors that a container's mount hides.
        limits += _numbers(folder / "memory.stat", "hierarchical_memory_limit")
    return min(limits)


def _memory_cgroups(proc: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of their mounted ancestors."""
    own = {}  # by the type of the file system
    for line in _lines(proc / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(proc / "self/mountinfo"):
        _, _, _, root, mount_point, *_, kind, _, options = map(_unescape, line.split(" "))
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container may mount only its own part of the tree.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from (Path(mount_point, cgroup) for cgroup in (below, *below.parents))


def _unescape(field: str) -> str:
    """Undo the octal escapes of `mountinfo`, in which a space is `\\040`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _numbers(file: Path, key: str = "") -> list[int]:
    """The numbers that follow `key` at the start of a line."""
    return [int(number) for number in re.findall(rf"^{key} *(\d+)", _read(file), re.MULTILINE)]


def _lines(file: Path) -> list[str]:
    """A file's lines. `splitlines` would also split at characters that a mount's name may have."""
    return _read(file).split("\n")[:-1]


def _read(file: Path) -> str:
    """A file's text, or nothing if this system lacks the file."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
