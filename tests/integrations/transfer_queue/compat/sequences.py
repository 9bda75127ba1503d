"""Seeded sequences of calls, for either package, each on an empty system in polling mode.

They keep clear only of the differences that docs/transfer_queue.md lists.
"""

import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from tests.integrations.transfer_queue.compat.observing import Observer

FIELDS = ("ids", "score", "grid", "note", "any")


@dataclass
class Point:
    x: int


def tensor(rng, shape, dtype=torch.int64):
    values = [rng.randrange(50) / 2 for _ in range(torch.Size(shape).numel())]
    return torch.tensor(values).to(dtype).reshape(shape)


def plain(rng):
    number = rng.randrange(9)
    return rng.choice(
        [
            *(number, number / 4, f"é{number}", None, True, b"\0\xff", [], (number, "a"), {number}),
            *([[number], [1, 2]], {"k": (number,), 3: None}, np.int32(number), np.arange(number)),
            *(Point(number), {"t": torch.tensor([number])}),
        ]
    )


def value(rng, field):
    if field == "ids":
        return tensor(rng, [rng.randrange(4)]) if rng.random() < 0.9 else None
    if field == "score":
        return tensor(rng, [], torch.bfloat16)
    if field == "grid":
        return tensor(rng, rng.choice([(2, 2), (2, 2), (2, 3), (1, 2)]), torch.float32)
    if field == "note" or rng.random() < 0.2:
        return plain(rng)
    dtype = rng.choice([torch.int32, torch.int32, torch.float64, torch.bool])
    return tensor(rng, rng.choice([(), (1,), (3,), (3,), (2, 1)]), dtype)


def column(rng, field, rows):
    if rng.random() < 0.4 or field == "note":
        return NonTensorStack(*[value(rng, field) for _ in range(rows)])
    if field == "ids" and rng.random() < 0.6:
        parts = [tensor(rng, [rng.randrange(1, 4)]) for _ in range(rows)]
        return torch.nested.as_nested_tensor(parts, layout=torch.jagged)
    while not isinstance(model := value(rng, field), torch.Tensor):
        pass
    return tensor(rng, [rows, *model.shape], model.dtype)


def table(rng, rows):
    fields = rng.sample(FIELDS, rng.randint(1, 4))
    return TensorDict({field: column(rng, field, rows) for field in fields}, [rows])


def tag(rng):
    return {name: plain(rng) for name in rng.sample(["a", "b", "c", 7], rng.randrange(3))}


def either(rng, owner, name):
    return getattr(owner, rng.choice([name, f"async_{name}"]))


def keyed(tq, rng, record, steps):
    client, names = tq.get_client(), [*"abcdef", "", "\0row:0"]
    for partition in "pq":
        # The original forgets a field, if its dtype has changed, along with its earliest rows.
        record("anchor", tq.kv_put, "anchor", partition, dict.fromkeys(FIELDS, torch.ones(1)))
    for _ in range(steps):
        partition, keys = rng.choice("pppq"), rng.sample(names, rng.randint(1, 3))
        selected = rng.choice([None, None, "ids", rng.sample([*FIELDS, "absent"], 3), []])
        name = rng.choices(["put", "batch", "get", "list", "clear", "meta"], [4, 4, 5, 1, 1, 2])[0]
        label = f"{name} {partition} {keys} {selected}"
        if name == "put":
            row = {field: value(rng, field) for field in rng.sample(FIELDS, rng.randint(1, 5))}
            fields, tags = rng.choice([row, row, table(rng, 1), None]), rng.choice([None, tag(rng)])
            record(label, either(rng, tq, "kv_put"), keys[0], partition, fields, tags)
        elif name == "batch":
            fields = rng.choice([None, *[table(rng, len(keys))] * 3])
            tags = rng.choice([None, [tag(rng) for _ in keys]])
            if meta := record(
                label, either(rng, tq, "kv_batch_put"), keys, partition, fields, tags
            ):
                record(label, either(rng, tq, "kv_batch_get_by_meta"), meta, selected)
        elif name == "get":
            asked = rng.choice([keys, keys, keys[0], keys + keys])
            record(label, either(rng, tq, "kv_batch_get"), asked, partition, selected)
        elif name == "list":
            record(label, either(rng, tq, "kv_list"), rng.choice([None, partition, "absent"]))
        elif name == "clear":
            record(label, either(rng, tq, "kv_clear"), rng.choice([keys, keys[0]]), partition)
        else:
            by_meta(client, rng, record, label, keys, partition)
    record("the end", tq.kv_list)


def by_meta(client, rng, record, label, keys, partition):
    """As verl's workers go from keys to data and back."""

    def shown(meta):
        return meta.size and [meta.field_names, meta.custom_meta, meta.is_ready]

    create = rng.random() < 0.3
    if meta := record(label, client.kv_retrieve_meta, keys, partition, create, shown=shown):
        record(label, either(rng, client, "get_data"), meta)
        record(label, either(rng, client, "kv_retrieve_keys"), meta.global_indexes, partition)
        meta.update_custom_meta([tag(rng) for _ in range(meta.size)])
        record(label, either(rng, client, "put"), table(rng, meta.size), meta, shown=shown)


def indexed(tq, rng, record, steps):
    client, metas = tq.get_client(), []
    makers = {
        "ids": lambda rows: tensor(rng, [rows, 3]),
        "score": lambda rows: tensor(rng, [rows], torch.float32),
        "text": lambda rows: NonTensorStack(*[f"t{rng.randrange(9)}" for _ in range(rows)]),
        "tokens": lambda rows: torch.nested.as_nested_tensor(
            [tensor(rng, [rng.randint(1, 3)]) for _ in range(rows)], layout=torch.jagged
        ),
    }

    def data(rows):
        return TensorDict({key: makers[key](rows) for key in rng.sample(list(makers), 3)}, [rows])

    def every_row(meta):
        tags = [sorted(tag.items()) for tag in meta.custom_meta]
        rows = zip(meta.global_indexes, meta.production_status, tags, strict=True)
        return sorted(rows, key=lambda row: row[0])

    def call(name, *arguments, **keywords):
        return record(name, either(rng, client, name), *arguments, **keywords)

    for step in range(steps):
        partition, task, size = rng.choice("ppq"), rng.choice("tu"), rng.randint(1, 4)
        fields, meta = rng.sample(list(makers), rng.randint(1, 2)), rng.choice(metas or [None])
        # No row is added once any is cleared, since the original would reuse its index.
        adding = step < 0.8 * steps
        match rng.randrange(10):
            case 0 | 1 if adding:
                metas.append(call("put", data(size), None, partition))
            case 2 if adding:
                meta = call("get_meta", fields, size, partition, "insert", shown=every_row)
                metas.append(call("put", data(size), meta, shown=every_row))
            case 0 | 1 | 2 if meta:
                call("clear_samples", metas.pop(metas.index(meta)), shown=str)
            case 3 | 4:
                meta = call("get_meta", fields, size, partition, "fetch", task)
                call("get_data", pickle.loads(pickle.dumps(meta)))
            case 5 if meta:
                meta.update_custom_meta([{rng.choice("ab"): step} for _ in range(meta.size)])
                record("update", either(rng, client, "put"), data(meta.size), meta, shown=every_row)
            case 6 if meta:
                meta.clear_custom_meta()
                meta.update_custom_meta([{rng.choice("abc"): step} for _ in range(meta.size)])
                record("set_custom_meta", either(rng, client, "set_custom_meta"), meta)
            case 7:
                call("get_production_status", fields, partition)
                call("check_production_status", fields, partition)
                call("get_meta", fields[:1], size, partition, "force_fetch", shown=every_row)
            case 8:
                call("get_consumption_status", task, partition)
                call("check_consumption_status", task, partition)
            case 9:
                call("reset_consumption", partition, rng.choice([None, task]))
                call("get_partition_list")
    if client.get_partition_list()[:1] == ["p"] and client.get_meta([], 0, "p", "force_fetch"):
        call("clear_partition", "p")
        call("get_partition_list")


def mistakes(tq, rng, record, steps):
    client, rows = tq.get_client(), TensorDict({"x": torch.ones(2, 1)}, [2])
    jagged = torch.nested.as_nested_tensor([torch.ones(1)], layout=torch.jagged)
    meta, indexed_meta = tq.kv_batch_put(["a", "b"], "p", rows), client.put(rows, None, "q")
    calls = [
        (tq.kv_put, "a", "p"),
        (tq.kv_put, 3, "p", None, {}),
        (tq.kv_put, "a", "p", [1]),
        (tq.kv_put, "a", "p", {"x": jagged}),
        (tq.kv_put, "a", "p", {"x": torch.ones(1)}, None, lambda fields: 3),
        (tq.kv_put, "a", "p", {"x": torch.ones(1)}, None, lambda fields: {"y": fields["x"]}),
        (tq.kv_put, "a", "p", {"x": torch.ones(1)}, None, lambda fields: {"x": [1, 2]}),
        (tq.kv_put, "c", "p", {"x": "3"}, None, lambda row: {"x": [torch.ones(int(*row["x"]))]}),
        (tq.kv_batch_get, "c", "p"),
        (tq.kv_batch_put, ["a"], "p"),
        (tq.kv_batch_put, ["a"], "p", rows),
        (tq.kv_batch_put, ["a", "b"], "p", rows, [{}]),
        (tq.kv_batch_put, ["a", "a"], "p", rows),
        (tq.kv_batch_put, [], "p", None, []),
        (tq.kv_batch_put, ("a", "b"), "p", rows),
        (tq.kv_batch_get, [], "p"),
        (tq.kv_batch_get, ["a"], "absent"),
        (tq.kv_batch_get_by_meta, meta, "absent"),
        (tq.kv_batch_get_by_meta, tq.KVBatchMeta(["a"], [{}])),
        (tq.kv_clear, [], "p"),
        (tq.kv_clear, ["absent"], "absent"),
        (tq.load_checkpoint, "/absent/checkpoint"),
        (client.put, rows),
        (client.put, rows, tq.BatchMeta.empty()),
        (client.get_meta, ["x"], 1, "q"),
        (client.get_meta, ["x"], 1, "q", "peek"),
        (client.get_meta, ["x"], 1, "absent", "force_fetch"),
        (client.get_meta, ["x"], 0, "q", "insert"),
        (client.get_meta, ["x"], 1, "absent", "fetch", "t"),
        (client.get_data, tq.BatchMeta.empty()),
        (client.kv_retrieve_meta, ["a"], "absent"),
        (client.kv_retrieve_keys, [], "p"),
        (client.kv_retrieve_keys, ["0"], "p"),
        (client.kv_retrieve_keys, 0, "absent"),
        (client.kv_retrieve_keys, [99, indexed_meta.global_indexes[0]], "q"),
        (client.get_consumption_status, "t", "absent"),
        (client.get_production_status, ["absent"], "q"),
        (client.clear_partition, "absent"),
        (client.clear_samples, indexed_meta),
        (client.get_data, indexed_meta),
        (client.get_production_status, ["x"], "q"),
        (client.check_consumption_status, "t", "q"),
        (tq.kv_list,),
    ]
    for number, (call, *arguments) in enumerate(calls):
        record(f"{number} {call.__name__}", call, *arguments)


def verl(tq, rng, record, steps):
    """Prompts that have only tags, a field that changes its layout, and a resumed job."""
    client, keys = tq.get_client(), [f"0_{row}" for row in range(4)]
    jagged = torch.nested.as_nested_tensor([tensor(rng, [n]) for n in (1, 3)], layout=torch.jagged)
    record("prompts", tq.kv_batch_put, ["0", "1"], "train", None, [{"status": "pending"}] * 2)
    record("no fields", tq.kv_batch_get, ["0"], "train")
    for rows, responses in [
        (keys, tensor(rng, [4, 2])),
        (keys[:2], jagged),
        (keys[2:], NonTensorStack(tensor(rng, [2]), None)),
    ]:
        batch = TensorDict({"responses": responses}, [len(rows)])
        record("put", tq.kv_batch_put, rows, "train", batch, [{"step": 1}] * len(rows))
        record("get", tq.kv_batch_get, keys, "train")
    record("finish", tq.kv_put, "0", "train", None, {"status": "finished"})
    meta = client.kv_retrieve_meta(keys[::-1], "train")
    record("get_data", client.get_data, meta.select_fields(["responses"]))
    logprobs = TensorDict({"logprobs": tensor(rng, [4, 2], torch.float32)}, [4])
    record("write back", client.put, logprobs, meta, shown=lambda meta: meta.field_names)
    record("consume", client.get_meta, ["logprobs"], 1, "train", "fetch", "update")
    with tempfile.TemporaryDirectory() as folder:
        record("save", tq.save_checkpoint, Path(folder, "step"), metadata={"step": 1})
        record("clear", tq.kv_clear, keys[:3], "train")
        record("later", tq.kv_put, "late", "val", {"x": 1})
        record("load", tq.load_checkpoint, Path(folder, "step"))
    record("list", tq.kv_list)
    record("get", tq.kv_batch_get, keys, "train")
    record("old meta", client.get_data, meta)
    record("resume", client.get_meta, ["logprobs"], 3, "train", "fetch", "update")
    record("new rows", client.put, logprobs, None, "train")


def offline(tq, rng, record, steps):
    """The samplers and the metas, which need no system."""

    class Lengths:
        def get_custom_meta(self, indexes):
            return {index: {"total_lengths": index * 7 % 5 + 1} for index in indexes}

    for _ in range(steps // 10):
        size, ranks = rng.randint(1, 3), rng.randint(1, 3)
        sampler = rng.choice(
            [
                *(tq.SequentialSampler(), tq.RankAwareSampler(), tq.GRPOGroupNSampler(size)),
                *[tq.SeqlenBalancedSampler(size, ranks)] * 2,
            ]
        )
        for _ in range(4):
            ready = [index for index in range(40) if rng.random() < 0.85]
            config = {"dp_rank": rng.randrange(ranks), "batch_index": rng.randrange(3)}
            record("cached", sampler.has_cached_result, "p", "t", config)
            config |= {"partition_id": "p", "task_name": "t", "partition": Lengths()}
            record(type(sampler).__name__, sampler, ready, size * rng.randint(1, 4), **config)

        rows, order = rng.randint(1, 5), rng.sample(range(4), 4)
        tags = [{"row": row} for row in range(rows)]
        meta = tq.BatchMeta(range(rows), rng.choices("pq", k=rows), custom_meta=tags)
        meta.add_fields(
            TensorDict({"ids": column(rng, "ids", rows), "n": torch.ones(rows)}, [rows])
        )
        other = meta.select_fields(["n", "absent"])
        other.set_extra_info("step", 3)
        by_key = tq.KVBatchMeta([f"k{row}" for row in range(rows)], tags, "p", ["ids"], {"a": 1})
        for batch in (meta, by_key):
            chunks = record("chunk", batch.chunk, rng.randint(1, 4))
            record("concat", type(batch).concat, chunks[::-1])
            record("reorder", batch.reorder, order)
            record("str", str, batch)
        record("select_keys", by_key.select_keys, [f"k{row}" for row in order[:2]])
        record("select_samples", meta.select_samples, order[:2])
        record("item", meta.__getitem__, rng.choice([-1, 3, slice(None, None, -2), "a"]))
        record("by partition", meta.chunk_by_partition)
        record("union", other.union, meta)
        record("concat", tq.BatchMeta.concat, [meta, other])
        record("sample", lambda row: [row.global_index, dict(row.custom_meta)], meta.samples[-1])


KINDS = {kind.__name__: kind for kind in (keyed, indexed, mistakes, verl, offline)}


def names(seeds):
    random = [f"{kind}-{seed}" for kind in ("keyed", "indexed", "offline") for seed in range(seeds)]
    return ["mistakes-0", "verl-0", *random]


def play(tq, name, steps=60):
    """What each call of the sequence gave. `tq` is the package."""
    record = Observer()
    KINDS[name.partition("-")[0]](tq, Random(name), record, steps)
    return record.steps
