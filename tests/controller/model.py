"""What one task's consumers may see, judged only by what they were sent and what they did."""

from collections import Counter, defaultdict

from tqasync import _wire as wire


def places(offer):
    """Where its values lie, by blob name: a restarted controller numbers the blobs anew."""
    layout = offer.layout
    cells = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields)).reshape(-1, 4)
    return layout.fields, [(layout.blobs[blob], *rest) for blob, *rest in cells.tolist()]


class TaskModel:
    def __init__(self, key, config):
        self.key = key
        self.config = config
        self.streams = []
        self.deliveries = Counter()  # by row and replica
        self.excuses = Counter()  # by row: failures and releases while it was out
        self.owners = defaultdict(set)  # by row: the streams, or dp_ranks, that have had it
        self.acks = defaultdict(set)  # by row: the replicas that have acked it
        self.done = set()  # rows that nothing may bring back
        self.consumed = set()
        self.steps = defaultdict(dict)  # by step: each rank's lease
        self.settled = defaultdict(set)  # by step: the ranks that have, since the last failure
        self.released = defaultdict(set)  # by step
        self.shaky = False  # a member left with rows in hand, which may yet count as a loss

    @property
    def rank_ids(self):
        ranks = self.config.dp_size or 2
        return [(rank, replica) for rank in range(ranks) for replica in range(self.config.replicas)]

    @property
    def rowwise(self):
        return not self.config.lockstep and self.config.replicas == 1

    def began(self, stream, lease):
        rank_id, step = stream.params.rank_id, lease.offer.step
        for row in lease.ids.values():
            assert row not in self.done or row in self.released[step], f"{row} was done"
            self.deliveries[row, rank_id[1]] += 1
            self.owners[row].add(rank_id[0] if self.config.ranked else stream.id)
            allowed = 1 + self.excuses[row]
            assert self.deliveries[row, rank_id[1]] <= allowed, f"{row} came twice"
            assert len(self.owners[row]) <= allowed, f"{row} went to two consumers"
        for other_rank_id, other in self.steps[step].items():
            assert lease.number == other.number
            assert len(lease.offer.micro_batches) == len(other.offer.micro_batches)
            if rank_id[0] == other_rank_id[0]:
                assert (lease.ids, places(lease.offer)) == (other.ids, places(other.offer))
            else:
                assert set(lease.ids.values()).isdisjoint(other.ids.values())
        assert all(lease.offer.micro_batches)
        self.steps[step][rank_id] = lease

    def settles(self, stream, lease, positions, *, release):
        step, rank_id = lease.offer.step, stream.params.rank_id
        rows = {lease.ids[position] for position in positions if position in lease.ids}
        if release:
            self.excuses.update(rows)
            self.released[step] |= rows
        else:
            for row in rows:
                self.acks[row].add(rank_id[1])
            if self.rowwise:
                self.done |= rows
        if lease.pending <= set(positions):
            self.settled[step].add(rank_id)
            if len(self.settled[step]) == self.config.shares * self.config.replicas:
                shares = self.steps[step].values()
                rows = {row for share in shares for row in share.ids.values()}
                self.done |= rows - self.released[step]

    def fails(self):
        """Something has happened that may void the partial acks, and repeat unfinished rows."""
        self.excuses.update(self.owners.keys() - self.done)
        self.settled.clear()

    def check_rows(self, status, rows, cleared):
        """At the end, each row was acked by every replica, or consumed, cleared or counted."""
        assert (status.ready, status.leased) == (0, 0)
        acked = {row for row, by in self.acks.items() if len(by) == self.config.replicas}
        missing = rows - cleared - acked - self.consumed
        assert len(missing) <= status.dropped.total(), f"rows {missing} were lost"
        assert len(rows - cleared) <= status.done + status.dropped.total() <= len(rows)
        assert self.config.tail == "drop" or not status.dropped["tail"]
        assert self.config.max_deliveries or not status.dropped["failed"]

    def check_steps(self, finished):
        """Every rank has had every finished step, and no two of them share a number."""
        config, shares = self.config, [self.steps[step] for step in finished]
        assert all(len(by_rank_id) == config.shares * config.replicas for by_rank_id in shares)
        if config.lockstep or not config.ranked:
            numbers = [next(iter(by_rank_id.values())).number for by_rank_id in shares]
            assert len(set(numbers)) == len(numbers)
