"""A field that few rows have costs only those rows, and reads as any other."""

import random
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from tests.controller.driver import Driver
from tqasync import NotFound
from tqasync import _wire as wire
from tqasync._controller.state import cells, table
from tqasync._controller.state.table import Table

WIDE = {f"f{number}": number for number in range(300)}
ROWS = 20_000
DENSE_BYTES = 16 * ROWS * len(WIDE)


@contextmanager
def at_most(nbytes):
    """Assert that a block never holds more than this much new memory."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= nbytes
    finally:
        tracemalloc.stop()


def get(client, ids, fields=None):
    layout = client.call(wire.Locate, "p", wire.pack_ids(ids), fields).layout
    return client.driver.read(layout)


@pytest.mark.parametrize("wide_first", [True, False])
def test_many_fields_on_one_row_cost_only_that_row(wide_first):
    driver = Driver()
    client = driver.connect()
    if wide_first:
        [wide] = client.put("p", [{"x": 0} | WIDE])
    narrow = client.store("p", [{"x": 0}] * ROWS)
    with at_most(DENSE_BYTES // 20):
        client.call(wire.Write, *narrow)
        if not wide_first:
            client.update("p", [wide := 7], [WIDE])
        assert client.call(wire.Find, "p").fields == ("x",)
        driver.compact()
    assert len(driver.saved) < DENSE_BYTES // 100
    assert get(client, [wide]) == [{"x": 0} | WIDE]
    assert get(client, [wide, 8]) == [{"x": 0}] * 2
    with pytest.raises(NotFound, match="lack field 'f3'"):
        get(client, [wide, 8], ("f3",))


@pytest.mark.parametrize("compacts", [True, False])
def test_sparse_fields_are_streamed_after_a_restart_and_then_freed(monkeypatch, compacts):
    monkeypatch.setattr(cells, "_FEW_CELLS", 0)
    driver = Driver()
    client = driver.connect()
    client.declare("p", tasks=("t",))
    ids = client.put("p", [{"x": number} for number in range(40)])
    client.call(wire.Clear, "p", wire.pack_ids(ids[:2]))
    client.update("p", [30, 5], [{"y": "a", "z": "b"}, {"y": "c", "z": "d"}])
    client.update("p", [5, 9], [{"y": "e"}, {"y": "f"}])
    if compacts:
        driver.compact()
    driver.restart()

    stream = client.join(("p", "t", 0), wire.TaskConfig(("z", "x", "y"), 2))
    stream.ask()
    [lease] = stream.begun
    rows = [{"x": 5, "y": "e", "z": "d"}, {"x": 30, "y": "a", "z": "b"}]
    assert driver.read(lease.offer.layout) == rows
    stream.settle(lease, [0, 1])
    fields = client.status().partitions["p"].fields
    assert {name: field.rows for name, field in fields.items()} == {"x": 36, "y": 1, "z": 0}
    assert len(driver.storage) == 2
    client.call(wire.Clear, "p")
    assert driver.storage == {}


@pytest.mark.parametrize("seed", range(3))
def test_sparse_fields_give_what_dense_ones_do_through_clears_and_restarts(monkeypatch, seed):
    monkeypatch.setattr(table, "_SMALLEST", 4)

    def play(few_cells):
        monkeypatch.setattr(cells, "_FEW_CELLS", few_cells)
        rng, driver, seen, sparse = random.Random(seed), Driver(), [], 0
        client = driver.connect()
        live = client.put("p", [{"x": 0}] * 20)
        for turn in range(30):
            row = dict.fromkeys(rng.sample("abc", rng.randint(1, 2)), turn)
            some = rng.sample(live, min(rng.choice([1, 2, 12]), len(live) - 1))
            match rng.choice(["put", "update", "clear", "restart"]):
                case "put":
                    live += client.put("p", [{"x": turn} | row] * rng.choice([1, 12]))
                case "update" if some:
                    client.update("p", some, [row] * len(some))
                case "clear":
                    client.call(wire.Clear, "p", wire.pack_ids(some))
                    live = [id for id in live if id not in some]
                case "restart":
                    if rng.random() < 0.5:
                        driver.compact()
                    driver.restart()
            seen.append(([get(client, [id]) for id in live[::4]], sorted(driver.storage)))
            sparse += driver.machine.ledger.partitions["p"].table.cells.sparse_count
        fields = client.status().partitions["p"].fields
        return (seen, {name: field.rows for name, field in fields.items()}), sparse

    (expected, none), (seen, some) = play(1 << 30), play(0)
    assert seen == expected
    assert none == 0 < some


@pytest.mark.parametrize("seed", range(8))
def test_a_table_gives_the_cells_that_were_written_as_its_fields_turn_sparse_and_dense(
    monkeypatch, seed
):
    monkeypatch.setattr(cells, "_FEW_CELLS", 16)
    monkeypatch.setattr(table, "_SMALLEST", 4)
    rng, stored, model, next_id = random.Random(seed), Table(), {}, 0
    stored.add_fields(names := list("abcdef"))
    layouts = set()

    def new_cells(ids, fields):
        values = np.random.default_rng(rng.getrandbits(32)).integers(1, 9, (len(ids), 3, 4))
        values = values[:, : len(fields)].astype(np.uint32)
        for id, row in zip(ids, values.tolist(), strict=True):
            model.setdefault(id, {}).update(zip(fields, row, strict=True))
        return values

    for _ in range(80):
        fields, count = rng.sample(names, rng.randint(0, 3)), rng.choice([1, 2, 5, 40])
        some = rng.sample(list(model), min(count, len(model)))
        slots = stored.slots_of(np.array(some, np.int64))
        match rng.choice(["append", "update", "remove", "remove"]):
            case "append":
                stored.append(next_id, fields, new_cells(range(next_id, next_id + count), fields))
                next_id += count
            case "update":
                stored.cells.write(slots, fields, new_cells(some, fields), stored.rows)
            case "remove":
                stored.remove(slots)
                model = {id: row for id, row in model.items() if id not in some}
        layouts.add(tuple(stored.cells.dense_columns))

        ids = rng.choices(list(model), k=30) if model else []
        slots, rows = stored.slots_of(np.array(ids, np.int64)), [model[id] for id in ids]
        wanted = rng.sample(names, rng.randint(1, 3))
        expected = [[row.get(name, [0] * 4) for name in wanted] for row in rows]
        assert stored.cells_at(slots, wanted).tolist() == expected
        assert stored.having(slots, wanted).tolist() == [row.keys() >= {*wanted} for row in rows]
        assert stored.cells.count(slots) == [sum(name in row for row in rows) for name in names]
        blobs = [[cell[wire.BLOB] for cell in row.values()] for row in rows]
        assert stored.cells.using(slots, [3]).tolist() == [3 in row for row in blobs]
        numbers = stored.cells.blobs(slots).ravel().tolist()
        assert sorted(filter(None, numbers)) == sorted(blob for row in blobs for blob in row)
    assert len(layouts) > 2
