"""Stores a controller's identity in `state_dir`, so that a restart keeps its address."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import SecretStr

from tqasync._controller.journal_writer import JournalBase
from tqasync._formats.encoding import decode, encode
from tqasync._formats.journal import Contents, Journal
from tqasync._hosting import UnitInfo
from tqasync._settings import Settings

logger = logging.getLogger("tqasync.server.listener")

_KEPT_SETTINGS = ("host", "port", "advertise_host", "storage", "spill")

_MOUNTS = Path("/proc/self/mountinfo")
_NETWORK_FILE_SYSTEMS = (
    *("9p", "afs", "beegfs", "blobfuse", "blobfuse2", "ceph", "ceph-fuse", "cifs", "daos"),
    *("gcsfuse", "gfs2", "glusterfs", "gpfs", "juicefs", "lustre", "mountpoint-s3", "nfs", "nfs4"),
    *("ocfs2", "panfs", "rclone", "s3fs", "smb3", "sshfs", "wekafs"),
)


class Identity(Struct, frozen=True):
    """What a controller keeps across restarts, in the journal: its token, address and storage."""

    queue: str = field(name="queue", default_factory=lambda: secrets.token_hex(8))
    token: str = field(name="token", default_factory=lambda: secrets.token_urlsafe(24))
    run: int = field(name="run", default=0)  # how often it has been started before
    host: str | None = field(name="host", default=None)
    port: int | None = field(name="port", default=None)
    advertise_host: str | None = field(name="advertise_host", default=None)
    storage: str | None = field(name="storage", default=None)
    spill: str | None = field(name="spill", default=None)
    units: list[UnitInfo] = field(name="units", default_factory=list)

    def fill_in(self, settings: Settings) -> Settings:
        """The settings, with those of the last run for any that are not given."""
        last_run = {name: getattr(self, name) for name in _KEPT_SETTINGS}
        last_run["token"] = SecretStr(self.token)
        given = settings.model_fields_set
        return settings.model_copy(
            update={k: v for k, v in last_run.items() if v is not None and k not in given}
        )


class StateDir:
    """A controller's journal and identity. Without a `state_dir` there is no journal."""

    def __init__(self, settings: Settings) -> None:
        self.journal = settings.state_dir and Journal(settings.state_dir, fsync=settings.fsync)
        self.contents: Contents | None = None
        self.identity = Identity()
        if settings.state_dir and (kind := _network_file_system(settings.state_dir)):
            logger.warning(
                "state_dir %s is on a network file system (%s), where SQLite's locks and "
                "write-ahead log are not safe, and a crash can damage the journal: choose a "
                "folder on a local disk, and keep checkpoints on the shared one",
                *(settings.state_dir, kind),
            )

    def close(self) -> None:
        if self.journal:
            self.journal.close()

    def read(self) -> None:
        """Load the last run's identity and the journal's contents, if there are any."""
        if self.journal and (contents := self.journal.read()):
            try:
                last = decode(Identity, contents.identity)
            except (ValueError, TypeError) as error:
                raise self.journal.damaged(error) from None
            self.contents, self.identity = contents, replace(last, run=last.run + 1)

    def begin(self, settings: Settings, token: str, port: int) -> None:
        """Write this run's identity. Call it only once the controller is certain to run."""
        kept = {name: getattr(settings, name) for name in _KEPT_SETTINGS}
        self.identity = replace(self.identity, **kept | {"token": token, "port": port})
        if self.journal and self.contents:
            self.journal.set_identity(encode(self.identity))
        elif self.journal:
            self.journal.create(encode(self.identity), encode(JournalBase()))
        self.contents = None

    def save_units(self, units: list[UnitInfo]) -> None:
        self.identity = replace(self.identity, units=units)
        if self.journal:
            self.journal.set_identity(encode(self.identity))


def _network_file_system(folder: Path) -> str | None:
    """The type of the network file system that holds a folder. None for any other, or off Linux."""
    with suppress(OSError):
        device = folder.stat().st_dev
        for mount in _MOUNTS.read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                kind, source, *_ = mount.partition(" - ")[2].split(" ")
                # A FUSE file system has its name in a subtype, or else in its source.
                name = source if kind == "fuse" else kind.removeprefix("fuse.")
                return name if name in _NETWORK_FILE_SYSTEMS else None
    return None
