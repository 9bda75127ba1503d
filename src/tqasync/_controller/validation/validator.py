"""Validates each message, and limits the open requests and unread replies of its client."""

from tqasync import _wire as wire
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.validation import requests, values
from tqasync._controller.validation.values import malformed
from tqasync.errors import Error, NotFound


class RequestValidator:
    """Picks the checks for each kind of message, and refuses a message that fails one."""

    def __init__(self, ledger: Ledger, schedulers: Schedulers) -> None:
        self._ledger = ledger
        self._limits = ledger.limits
        self._schedulers = schedulers

    def accepts(self, session: Session, message: wire.ToController) -> bool:
        """Whether a handler may act on a message. If not, its sender has been told why."""
        try:
            if isinstance(message, wire.RpcRequest):
                self._check_limits(session, message)
            if session.has_stale_ids:
                _check_names_no_ids(message)
            self._check(session, message)
        except Error as error:
            if isinstance(message, wire.Write):
                own = [blob.name for blob in message.blobs if not blob.shared]
                self._ledger.apply(facts.BlobsDiscarded(own))
            if isinstance(message, wire.RpcRequest):
                session.refuse(message.id, error)
            return False
        return True

    def ignores_replies(self, session: Session) -> bool:
        """Whether a client goes on asking, though it reads not even its refusals."""
        return session.requests_over_backlog > 2 * self._limits.max_requests

    def _check_limits(self, session: Session, request: wire.RpcRequest) -> None:
        limits = self._limits
        if session.backlog <= limits.max_backlog:
            session.requests_over_backlog = 0
        else:
            session.requests_over_backlog += 1
            if isinstance(request, wire.LOOKUPS):
                raise limits.too_much_unread(session.backlog)
        if request.id in session.holds:
            raise malformed(f"its id {request.id} is that of a call under way")
        if len(session.holds) >= limits.max_requests and wire.starts_work(request):
            raise limits.too_many_requests()

    def _check(self, session: Session, message: wire.ToController) -> None:
        limits, partitions = self._limits, self._ledger.partitions
        values.check_seconds("timeout", getattr(message, "timeout", None))
        if isinstance(message, wire.Write | wire.Reserve):
            requests.check_header(limits, message.header, partitions.get(message.header.partition))
            if isinstance(message, wire.Write):
                requests.check_write(limits, message, self._ledger.blobs)
            return
        if (partition := getattr(message, "partition", None)) is not None:
            values.check_name(limits, "partition", partition)
        match message:
            case wire.Next() | wire.Ack() | wire.Leave():
                self._check_own(session, message)
            case wire.Settle():
                values.check_ids(message.ids)
            case wire.Locate():
                values.check_ids(message.ids)
                values.check_fields(limits, message.fields)
            case wire.Find():
                values.check_names(limits, "key", message.keys)
                values.check_number("limit", message.limit)
                values.check_fields(limits, message.fields)
                values.check_nesting(limits, "the tags in `where`", message.where)
            case wire.Clear():
                values.check_ids(message.ids, distinct=True)
            case wire.OpenGroup() | wire.DropGroup():
                values.check_group_keys(limits, [message.key])
            case wire.SetVersion() | wire.WaitVersion():
                values.check_number("a version", message.version)
            case wire.Join():
                requests.check_join(limits, message)
                if self._schedulers.member(message.task, message.stream):
                    raise malformed("its stream has joined already")
            case wire.Seek():
                requests.check_seek(limits, message)
            case wire.OpenFeed():
                requests.check_open_feed(limits, message)
            case wire.OpenCatalog():
                requests.check_open_catalog(limits, message)
            case wire.BeginPass():
                requests.check_begin_pass(limits, message)
            case wire.SeekAll():
                requests.check_seek_all(limits, message)
            case wire.Declare():
                requests.check_declaration(
                    limits, message.declaration, partitions.get(message.partition)
                )
            case wire.Restore():
                values.check_names(limits, "blob", message.blobs)
                if any(map(self._ledger.blobs.in_use, message.blobs or ())):
                    raise malformed("a blob to restore belongs to an earlier write")
            case wire.Seal() if message.producer:
                values.check_name(limits, "producer", message.producer)

    def _check_own(self, session: Session, message: wire.Next | wire.Ack | wire.Leave) -> None:
        """Refuse to advance another client's stream. Any client may settle a stream's rows."""
        if found := self._schedulers.member(message.task, message.stream):
            member = found[1]
            if member.session is not session:
                raise malformed("its stream is another client's")
            if member.asking and isinstance(message, wire.Next):
                raise malformed("its stream is waiting for a step already")


def _check_names_no_ids(message: wire.ToController) -> None:
    part = message.header if isinstance(message, wire.Write | wire.Reserve) else message
    if isinstance(part, wire.WriteHeader | wire.Locate | wire.Clear) and part.ids is not None:
        raise NotFound("these rows are from before a checkpoint was restored; find them again")
