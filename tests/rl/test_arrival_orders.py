"""Groups stay whole and every row is accounted for, however the rows arrive."""

import random
from collections import Counter

from tests.rl.messages import ack, config_for, new_driver, put
from tqasync import _wire as wire


def rollout(client, key, rng, rows, outcomes):
    """One prompt's rollouts. It yields wherever another's rows may come in between."""
    size, outcome = rng.randint(1, 4), rng.choice(["whole"] * 4 + ["failed", "abandoned"])
    entered = rng.random() < 0.5
    admitted = client.call(wire.OpenGroup, "train", key) if entered else None
    grouping = admitted.group if entered else wire.FixedGroups([key], size)
    outcomes[key], rows[key], failure = outcome, [], rng.randrange(size)
    for row in range(size):
        yield
        if row != failure or outcome == "whole":
            rows[key] += put(client, [1], grouping=grouping)
        elif entered:
            break
        elif outcome == "failed":
            client.call(wire.DropGroup, "train", key)
    if entered and outcome != "abandoned":
        client.call(wire.CloseGroup, admitted.id, outcome == "whole")


def check_one_order(seed):
    rng, rows, outcomes = random.Random(seed), {}, {}
    client = new_driver().connect()
    client.declare("train", tasks=("update",))
    ranks = rng.randint(1, 2)
    config = config_for(ranks, batch_size=rng.randint(1, 2), sampler="group")
    streams = [client.join(("train", "update", 0), config, rank_id=(n, 0)) for n in range(ranks)]

    def train():
        for stream in streams:
            while not stream.asking and not stream.ended:
                for lease in list(stream.leases.values()):
                    ack(stream, lease)
                stream.ask()

    running = [rollout(client, key, rng, rows, outcomes) for key in range(5)]
    while running:
        if next(current := rng.choice(running), "over") == "over":
            running.remove(current)
        train()
    whole = {key: ids for key, ids in rows.items() if outcomes[key] == "whole"}
    assert {len(stream.begun) for stream in streams} == {len(whole) // config.step_size}
    client.call(wire.Seal, "train")
    train()

    delivered = []
    for lease in (lease for stream in streams for lease in stream.begun):
        share = {}
        for position, row in lease.ids.items():
            key = lease.offer.row_metadata.groups[position - lease.offer.start]
            share.setdefault(key, []).append(row)
        assert len(share) <= config.batch_size
        delivered += share.items()
    assert sorted(delivered) == sorted(whole.items())
    assert all(stream.ended for stream in streams)
    partition = client.status().partitions["train"]
    task, done = partition.tasks["update"], sum(map(len, whole.values()))
    assert (partition.rows, task.done) == (0, done)
    assert task.dropped == Counter(incomplete=sum(map(len, rows.values())) - done)


def test_no_step_holds_part_of_a_group_in_a_thousand_orders():
    for seed in range(1000):
        check_one_order(seed)
