"""The part of a talker that plays feeds, dataset managers and their ranks."""

from tqasync import _wire as wire


class Feeder:
    def __init__(self, rng, partitions):
        self._rng = rng
        self._partitions = partitions
        self._runs = []  # each one's partition, its name, and the number of its next batch

    def hear(self, request, message):
        if isinstance(message, wire.FeedOpened) and message.position:
            if isinstance(request, wire.OpenFeed):
                self._runs.append([request.partition, message.position.run, message.position.next])
        elif isinstance(message, wire.Assignments):
            self._runs += (
                [order.partition, order.position.run, 0] for order in message.assignments
            )

    def partition(self):
        return self._runs[-1][0] if self._runs else None

    def batch_id(self):
        if not self._runs:
            return None
        partition, name, number = run = self._rng.choice(self._runs[-2:])
        run[2] += 1
        return partition, wire.BatchId(name, max(number + self._rng.choice([0, 0, 0, 0, -1, 1]), 0))

    def say(self, id):
        rng, partition = self._rng, self._rng.choice(self._partitions)
        order = {"seed": 0, "rows": 9, "batch_size": 2}
        params = wire.FeedParams(
            rng.random() < 0.7,
            rng.choice([100, 10_000]),
            order,
            recipe=rng.choice([None, wire.Recipe(order, wire.SourceFingerprint({"rows": "#1"}))]),
            legacy=rng.choice([None, wire.LegacyOrder(10, leaks=True)]),
            ahead=rng.choice([None, 4]),
        )
        fed, run, number = rng.choice(self._runs[-3:] or [[partition, "none", 0]])
        ranks, key = rng.choice([1, 2, 2]), rng.choice([None, "k0"])
        rank_id, epoch = (rng.randrange(ranks), 0), rng.choice([None, 0])
        return rng.choice(
            [
                wire.OpenFeed(id, partition, key, f"run{id}", params, rng.choice([(), ("t", "u")])),
                wire.AdmitBatch(id, fed, run, number + rng.randrange(3)),
                wire.EndFeed(id, fed, run, rng.choice([None, "why"])),
                wire.ReweightFeed(id, fed, key or "#0", rng.choice([(1.0,), (0.25, 0.75)])),
                wire.GetRecipe(id, fed, wire.Watermark()),
                wire.WaitFeed(id, fed, key or "#0", rng.choice([None, 1.0])),
                wire.OpenCatalog(
                    id, "k0", f"caller{id}", {"d": wire.DatasetSpec(id % 3 > 0, params)}
                ),
                wire.WatchAssignments(id, "a", frozenset()),
                wire.BeginPass(
                    id, "a", "a", "d", "t", rank_id, ranks, 1, epoch, 1.0, has_set_epoch=epoch == 0
                ),
            ]
        )
