"""`is_shared_path`, which tells whether all ranks of a job see the same folder."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

from tqasync.errors import ConfigError


def is_shared_path(path: str | os.PathLike[str]) -> bool:
    """Whether all ranks of the torch.distributed job see what one of them writes at `path`.

    Every rank must call it, as with any collective. Outside a job it is True. Rank 0 writes
    and removes a small file there.

    Args:
        path: A file or a folder, which need not exist yet. A URL counts as shared, except for
            `memory://`, and `file://`, which is a path.

    Raises:
        ConfigError: On every rank, if rank 0 cannot write in the nearest folder that exists.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return True
    name = os.fspath(path).removeprefix("file://")
    if "://" in name:
        return not name.startswith("memory://")
    # The path may be a file, or not be there yet.
    target = Path(name).expanduser().resolve()
    folder = next(parent for parent in (target, *target.parents) if os.path.isdir(parent))
    rest = str(target.relative_to(folder))
    with ExitStack() as cleanup:
        sent: list[str | None] = [f".tqasync-probe-{uuid4().hex}", None]
        if dist.get_rank() == 0:
            try:
                cleanup.callback(_remove, folder / str(sent[0]))
                (folder / str(sent[0])).write_text(rest)
            except OSError as error:
                sent[1] = f"rank 0 cannot write in {folder} ({error.strerror})"
        dist.broadcast_object_list(sent, src=0)
        probe, fault = sent
        if fault:
            raise ConfigError(f"cannot tell whether {name} is shared: {fault}")
        seen = [False] * dist.get_world_size()
        dist.all_gather_object(seen, _read(folder / str(probe)) == rest)
    dist.barrier()  # so that no rank finds the probe afterwards
    return all(seen)


def _read(probe: Path) -> str | None:
    try:
        os.close(os.open(probe.parent, os.O_RDONLY))  # which makes NFS look at the folder anew
        return probe.read_text()
    except OSError:
        return None


def _remove(probe: Path) -> None:
    with suppress(OSError):
        probe.unlink()
