import pytest

import tqasync
from tests.sources.reading import column, numbered, write_jsonl, write_megatron


@pytest.mark.parametrize(
    ("rows", "shares", "sizes"),
    [
        (1000, "98,1,1", [980, 10, 10]),
        (250, "98,1,1", [245, 3, 2]),
        (250, " 0.98, 0.01, 0.01 ", [245, 3, 2]),
        (10, "8/0/2", [8, None, 2]),
        (10, "9,1", [9, 1, None]),
        (10, [0, 1], [None, 10, None]),
    ],
)
def test_parts_are_cut_at_the_rounded_shares(rows, shares, sizes):
    parts = tqasync.split(numbered(rows), shares)
    assert [part and len(part) for part in (parts.train, parts.valid, parts.test)] == sizes
    assert [n for part in parts if part for n in column(part)] == list(range(rows))


def test_a_part_has_its_own_indices(tmp_path):
    prefix = write_megatron(tmp_path / "a", [[[n]] for n in range(250)])
    valid = tqasync.split(prefix, "98,1,1").valid
    assert [valid[t]["tokens"].tolist() for t in (0, -1)] == [[245], [247]]
    with pytest.raises(IndexError):
        valid[3]


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ("98,1,1", "the valid share of '98,1,1' comes out empty.* only 10 rows"),
        ("9,-1,2", "negative"),
        ("9,,1", "must be finite numbers"),
        ("0,0,0", "all zero"),
        ("1,1,1,1", "three shares at most"),
    ],
)
def test_shares_that_cannot_be_met_are_refused(shares, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        tqasync.split(numbered(10), shares)


def test_a_share_that_comes_out_empty_can_be_made_larger_or_zero():
    with pytest.raises(tqasync.ConfigError, match="make it larger, or 0"):
        tqasync.split(numbered(10), "99,1")
    assert len(tqasync.split(numbered(10), "90,10").valid) == 1
    assert tqasync.split(numbered(10), "99,0").valid is None


def test_an_empty_source_is_refused_as_such():
    with pytest.raises(tqasync.ConfigError, match=r"^the list is empty, so it cannot be split$"):
        tqasync.split([], "9,1")


def test_every_source_takes_a_row_by_the_keyword_position(tmp_path):
    rows = numbered(4)
    file = tqasync.sources.jsonl(write_jsonl(tmp_path / "rows.jsonl", rows))
    blend = tqasync.Blend([rows])
    for source in (file, blend, blend.sources[0], tqasync.split(rows, [1]).train):
        assert source.row(position=2) == {"n": 2}
