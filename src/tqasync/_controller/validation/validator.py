"""Sends each message to its checks, and weighs it against what its client already has."""

from tqasync import _wire as wire
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.validation import feeds, rows, streams, values
from tqasync._controller.validation.values import malformed
from tqasync.errors import Error, NotFound


class RequestValidator:
    def __init__(self, ledger: Ledger, consumers: Schedulers) -> None:
        self._ledger = ledger
        self._limits = ledger.limits
        self._consumers = consumers

    def admits(self, session: Session, message: wire.ToController) -> bool:
        """Whether the rules may act on a message. If not, its sender has been told why."""
        try:
            if isinstance(message, wire.RpcRequest):
                self._weigh(session, message)
            if session.behind:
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

    def is_deaf(self, session: Session) -> bool:
        """Whether a client goes on asking, though it reads not even its refusals."""
        return session.unheard > 2 * self._limits.max_requests

    def _weigh(self, session: Session, request: wire.RpcRequest) -> None:
        limits = self._limits
        if session.backlog <= limits.max_backlog:
            session.unheard = 0
        else:
            session.unheard += 1
            if isinstance(request, wire.LOOKUPS):
                raise limits.too_much_unread(session.backlog)
        if request.id in session.holds:
            raise malformed(f"its id {request.id} is that of a call under way")
        if len(session.holds) >= limits.max_requests and wire.starts_work(request):
            raise limits.too_many_requests()

    def _check(self, session: Session, message: wire.ToController) -> None:
        limits, partitions = self._limits, self._ledger.partitions
        values.seconds("timeout", getattr(message, "timeout", None))
        if isinstance(message, wire.Write | wire.Reserve):
            rows.header(limits, message.header, partitions.get(message.header.partition))
            if isinstance(message, wire.Write):
                rows.write(limits, message, self._ledger.blobs)
            return
        if (partition := getattr(message, "partition", None)) is not None:
            values.name(limits, "partition", partition)
        match message:
            case wire.Next() | wire.Ack() | wire.Leave():
                self._check_own(session, message)
            case wire.Settle():
                values.ids(message.ids)
            case wire.Locate():
                values.ids(message.ids)
                values.fields(limits, message.fields)
            case wire.Find():
                values.names(limits, "key", message.keys)
                values.number("limit", message.limit)
                values.fields(limits, message.fields)
                values.nesting(limits, "the tags in `where`", message.where)
            case wire.Clear():
                values.ids(message.ids, distinct=True)
            case wire.OpenGroup() | wire.DropGroup():
                values.group_keys(limits, [message.key])
            case wire.SetVersion() | wire.WaitVersion():
                values.number("a version", message.version)
            case wire.Join():
                streams.join(limits, message)
                if self._consumers.member(message.task, message.stream):
                    raise malformed("its stream has joined already")
            case wire.Seek():
                streams.load(limits, message)
            case wire.OpenFeed():
                feeds.open_feed(limits, message)
            case wire.OpenCatalog():
                feeds.open_catalog(limits, message)
            case wire.BeginPass():
                feeds.begin_pass(limits, message)
            case wire.SeekAll():
                streams.load_all(limits, message)
            case wire.Declare():
                rows.declaration(limits, message.declaration, partitions.get(message.partition))
            case wire.Restore():
                values.names(limits, "blob", message.blobs)
                if any(map(self._ledger.blobs.in_use, message.blobs or ())):
                    raise malformed("a blob to restore belongs to an earlier write")
            case wire.Seal() if message.producer:
                values.name(limits, "producer", message.producer)

    def _check_own(self, session: Session, message: wire.Next | wire.Ack | wire.Leave) -> None:
        """Any client may settle a stream's rows, but only its own may move it on."""
        if found := self._consumers.member(message.task, message.stream):
            member = found[1]
            if member.session is not session:
                raise malformed("its stream is another client's")
            if member.asking and isinstance(message, wire.Next):
                raise malformed("its stream is waiting for a step already")


def _check_names_no_ids(message: wire.ToController) -> None:
    part = message.header if isinstance(message, wire.Write | wire.Reserve) else message
    if isinstance(part, wire.WriteHeader | wire.Locate | wire.Clear) and part.ids is not None:
        raise NotFound("these rows are from before a checkpoint was restored; find them again")
