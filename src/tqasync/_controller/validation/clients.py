"""Validates what all messages share, and limits a client's open requests and unread replies."""

from tqasync import _wire as wire
from tqasync._controller.sessions import Session
from tqasync._controller.validation import values
from tqasync._limits import Limits
from tqasync.errors import NotFound


def check_request(limits: Limits, session: Session, request: wire.RpcRequest) -> None:
    """Check that a client may make a request now, and check its timeout and its partition."""
    if session.backlog <= limits.max_backlog:
        session.requests_over_backlog = 0
    else:
        session.requests_over_backlog += 1
        if isinstance(request, wire.LOOKUPS):
            raise limits.too_much_unread(session.backlog)
    if request.id in session.holds:
        raise values.malformed(f"its id {request.id} is that of a call under way")
    if len(session.holds) >= limits.max_requests and wire.starts_work(request):
        raise limits.too_many_requests()
    if session.has_stale_ids:
        part = request.header if isinstance(request, wire.Write | wire.Reserve) else request
        if isinstance(part, wire.WriteHeader | wire.Locate | wire.Clear) and part.ids is not None:
            raise NotFound("these rows are from before a checkpoint was restored; find them again")
    values.check_seconds("timeout", getattr(request, "timeout", None))
    if (partition := getattr(request, "partition", None)) is not None:
        values.check_name(limits, "partition", partition)
