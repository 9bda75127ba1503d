"""What makes a restarted controller the same one: its token, its address and its storage."""

import secrets
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import SecretStr

from tqasync._controller.journal_writer import JournalBase
from tqasync._formats.encoding import Decoder, encode
from tqasync._formats.journal import Contents, Journal
from tqasync._settings import Settings
from tqasync.backends.memory._protocol import UnitInfo


class Identity(Struct, frozen=True):
    """The journal stores it."""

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
        known = {
            "host": self.host,
            "port": self.port,
            "advertise_host": self.advertise_host,
            "storage": self.storage,
            "spill": self.spill,
            "token": SecretStr(self.token),
        }
        given = settings.model_fields_set
        return settings.model_copy(
            update={name: it for name, it in known.items() if it is not None and name not in given}
        )


class StateDir:
    """Without a `state_dir` it has no journal, and every controller is new."""

    def __init__(self, settings: Settings) -> None:
        self.journal = settings.state_dir and Journal(settings.state_dir, fsync=settings.fsync)
        self.contents: Contents | None = None
        self.identity = Identity()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self.journal:
            self.journal.close()

    def read(self) -> None:
        if self.journal and (contents := self.journal.read()):
            try:
                last = Decoder[Identity](Identity).decode(contents.identity)
            except (ValueError, TypeError) as error:
                raise self.journal.damaged(error) from None
            self.contents, self.identity = contents, replace(last, run=last.run + 1)

    def begin(self, settings: Settings, token: str, port: int) -> None:
        """The first write, once it is certain that this controller will run."""
        self.identity = replace(
            self.identity, token=token, host=settings.host, port=port,
            advertise_host=settings.advertise_host, storage=settings.storage, spill=settings.spill,
        )  # fmt: skip
        if self.journal and self.contents:
            self.journal.set_identity(encode(self.identity))
        elif self.journal:
            self.journal.create(encode(self.identity), encode(JournalBase()))
        self.contents = None

    def remember(self, units: list[UnitInfo]) -> None:
        self.identity = replace(self.identity, units=units)
        if self.journal:
            self.journal.set_identity(encode(self.identity))
