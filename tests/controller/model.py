"""What one task's consumers may see, judged only by what they were sent and what they did."""

from collections import Counter, defaultdict

from tqasync import _wire as wire


def places(offer):
    """Where its values lie, by blob name: a restarted controller numbers the blobs anew."""
    layout = offer.layout
    cells = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields)).reshape(-1, 4)
    return layout.fields, [(layout.blobs[blob], *rest) for blob, *rest in cells.tolist()]


class TaskModel:
    def __init__(self, key, plan):
        self.key = key
        self.plan = plan
        self.streams = []
        self.deliveries = Counter()  # by row and replica
        self.excuses = Counter()  # by row: failures and releases while it was out
        self.owners = defaultdict(set)  # by row: the streams, or dp_ranks, that have had it
        self.acks = defaultdict(set)  # by row: the replicas that have acked it
        self.done = set()  # rows that nothing may bring back
        self.consumed = set()
        self.steps = defaultdict(dict)  # by step: each seat's lease
        self.settled = defaultdict(set)  # by step: the seats that have, since the last failure
        self.released = defaultdict(set)  # by step
        self.shaky = False  # a member left with rows in hand, which may yet count as a loss

    @property
    def seats(self):
        ranks = self.plan.dp_size or 2
        return [(rank, it) for rank in range(ranks) for it in range(self.plan.replicas)]

    @property
    def rowwise(self):
        return not self.plan.lockstep and self.plan.replicas == 1

    def began(self, stream, lease):
        seat, step = stream.terms.seat, lease.offer.step
        for row in lease.ids.values():
            assert row not in self.done or row in self.released[step], f"{row} was done"
            self.deliveries[row, seat[1]] += 1
            self.owners[row].add(seat[0] if self.plan.ranked else stream.id)
            allowed = 1 + self.excuses[row]
            assert self.deliveries[row, seat[1]] <= allowed, f"{row} came twice"
            assert len(self.owners[row]) <= allowed, f"{row} went to two consumers"
        for other_seat, other in self.steps[step].items():
            assert lease.number == other.number
            assert len(lease.offer.micro_batches) == len(other.offer.micro_batches)
            if seat[0] == other_seat[0]:
                assert (lease.ids, places(lease.offer)) == (other.ids, places(other.offer))
            else:
                assert set(lease.ids.values()).isdisjoint(other.ids.values())
        assert all(lease.offer.micro_batches)
        self.steps[step][seat] = lease

    def settles(self, stream, lease, positions, *, release):
        step, seat = lease.offer.step, stream.terms.seat
        rows = {lease.ids[position] for position in positions if position in lease.ids}
        if release:
            self.excuses.update(rows)
            self.released[step] |= rows
        else:
            for row in rows:
                self.acks[row].add(seat[1])
            if self.rowwise:
                self.done |= rows
        if lease.pending <= set(positions):
            self.settled[step].add(seat)
            if len(self.settled[step]) == self.plan.shares * self.plan.replicas:
                shares = self.steps[step].values()
                self.done |= {row for it in shares for row in it.ids.values()} - self.released[step]

    def fails(self):
        """Something has happened that may void the partial acks, and repeat unfinished rows."""
        self.excuses.update(self.owners.keys() - self.done)
        self.settled.clear()

    def check_rows(self, status, rows, cleared):
        """At the end, each row was acked by every replica, or consumed, cleared or counted."""
        assert (status.ready, status.leased) == (0, 0)
        acked = {row for row, by in self.acks.items() if len(by) == self.plan.replicas}
        missing = rows - cleared - acked - self.consumed
        assert len(missing) <= status.dropped.total(), f"rows {missing} were lost"
        assert len(rows - cleared) <= status.done + status.dropped.total() <= len(rows)
        assert self.plan.tail == "drop" or not status.dropped["tail"]
        assert self.plan.max_deliveries or not status.dropped["failed"]

    def check_steps(self, finished):
        """Every seat has had every finished step, and no two of them share a number."""
        plan, shares = self.plan, [self.steps[step] for step in finished]
        assert all(len(by_seat) == plan.shares * plan.replicas for by_seat in shares)
        if plan.lockstep or not plan.ranked:
            numbers = [next(iter(by_seat.values())).number for by_seat in shares]
            assert len(set(numbers)) == len(numbers)
