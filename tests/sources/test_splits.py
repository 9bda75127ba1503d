from itertools import combinations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tqasync
from tests.sources.reading import column, numbered, write_jsonl, write_megatron
from tqasync import Blend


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


def distinct_rows(parts):
    """The rows that each part gives, in order or shuffled."""
    return [
        {n for source in (part, part.shuffled(0), part.shuffled(1)) for n in column(source)}
        for part in parts
        if part
    ]


def test_a_blend_that_repeats_rows_is_split_source_by_source():
    blend = Blend([numbered(1000), numbered(1000, 1000)], [30, 70], size=4000)
    parts = tqasync.split(blend, "98,1,1")
    assert [len(part) for part in parts] == [3920, 40, 40]
    assert distinct_rows(parts) == [
        {*range(start, stop), *range(1000 + start, 1000 + stop)}
        for start, stop in [(0, 980), (980, 990), (990, 1000)]
    ]
    assert sum(n < 1000 for n in column(parts.valid)) == 12


LISTS = [numbered(size, 100 * index) for index, size in enumerate([20, 31, 47])]


@st.composite
def blends(draw, depth=1):
    source = st.sampled_from(LISTS)
    sources = draw(
        st.lists(source | blends(depth - 1) if depth else source, min_size=1, max_size=3)
    )
    weights = st.lists(st.integers(1, 4), min_size=len(sources), max_size=len(sources))
    blend = Blend(sources, draw(st.none() | weights), draw(st.none() | st.integers(20, 150)))
    if draw(st.booleans()):
        blend = blend.reweight(draw(weights), at=draw(st.integers(0, len(blend))))
    return blend


@settings(max_examples=60)
@given(blends())
def test_the_parts_of_any_blend_share_no_row_even_when_split_again(blend):
    train, valid, _ = tqasync.split(blend, "3,1")
    parts = [*tqasync.split(train, "2,1"), valid]
    assert not any(one & other for one, other in combinations(distinct_rows(parts), 2))


def test_a_file_that_a_blend_has_twice_is_split_alike(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(20))
    train, valid, _ = tqasync.split(Blend([path, str(path)], [3, 1]), "1,1")
    assert distinct_rows([train, valid]) == [set(range(10)), set(range(10, 20))]


def test_a_blend_that_repeats_no_row_is_cut_between_its_draws():
    blend = Blend(LISTS, [1, 2, 3], size=61)
    assert [n for part in tqasync.split(blend, "5,2,1") for n in column(part)] == column(blend)


def test_a_reweight_comes_at_the_same_fraction_of_each_part():
    blend = Blend(LISTS[:2], [1, 0], size=200).reweight([0, 1], at=100)
    train, valid, _ = tqasync.split(blend, "9,1")
    assert [n // 100 for n in column(train)] == [0] * 90 + [1] * 90
    assert [n // 100 for n in column(valid)] == [0] * 10 + [1] * 10


def test_a_source_too_small_for_a_part_is_left_out_of_it_with_a_warning(caplog):
    train, valid, _ = tqasync.split(Blend([numbered(2), numbered(10, 100)], [1, 1], 40), "9,1")
    assert (column(valid), len(train)) == ([109] * 4, 36)
    assert caplog.messages == [
        "source 0 of the blend (the list) has only 2 rows, so the valid part has none of them"
    ]
    with pytest.raises(tqasync.ConfigError, match=r"valid share .* too few distinct rows"):
        tqasync.split(Blend([numbered(2)], size=40), "9,1")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_folder_and_one_of_its_files_overlap(tmp_path, suffix):
    folder, link = tmp_path / "data", tmp_path / f"link.{suffix}"
    folder.mkdir()
    first, second = (folder / f"{name}.{suffix}" for name in "ab")
    for path, rows in {first: numbered(100), second: numbered(100, 100)}.items():
        if suffix == "jsonl":
            write_jsonl(path, rows)
        else:
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=30)
    link.symlink_to(first)
    for sources in ([folder, first], [folder, second], [[first, second], link]):
        with pytest.raises(tqasync.ConfigError, match="would share rows"):
            tqasync.split(Blend(sources), "9,1")
    train, valid, _ = tqasync.split(Blend([folder, [first, second]]), "9,1")
    assert set(column(valid)) == set(range(200)) - set(column(train))


@pytest.mark.parametrize("size", [None, 200])
def test_a_shuffled_part_within_a_blend_draws_no_row_that_is_held_out(size):
    rows = numbered(100)
    head = tqasync.split(Blend([rows], size=40), "1,1").train
    tail = tqasync.split(rows, "1,1").valid
    train, valid, _ = tqasync.split(Blend([head, tail], size=size), "3,1")
    assert not set(column(train.shuffled(0))) & set(column(valid))


def test_sources_that_overlap_in_part_are_refused_with_advice_that_works():
    rows = numbered(100)
    with pytest.raises(tqasync.ConfigError, match=r"would share rows.*split each source first"):
        tqasync.split(Blend([rows, tqasync.split(rows, "1,1").train]), "9,1")
    train, valid, _ = tqasync.split(rows, "9,1")
    blend = Blend([train, tqasync.split(train, "1,1").train])
    assert not set(column(blend)) & set(column(valid))


def hugging_face_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


TABLES = {
    "Arrow": pa.Table.from_pylist,
    "pandas": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "Hugging Face": hugging_face_dataset,
}


@pytest.mark.parametrize("library", TABLES)
def test_a_table_that_a_blend_has_twice_is_split_alike(library):
    table, other = TABLES[library](numbered(20)), TABLES[library](numbered(20, 100))
    for twice in (table, Blend([table])):
        train, valid, _ = tqasync.split(Blend([table, twice], [3, 1]), "1,1")
        assert distinct_rows([train, valid]) == [set(range(10)), set(range(10, 20))]
    with pytest.raises(tqasync.ConfigError, match="would share rows"):
        tqasync.split(Blend([table, tqasync.split(table, "1,1").train]), "9,1")
    blend = Blend([table, other], [3, 1])
    assert [n for part in tqasync.split(blend, "1,1")[:2] for n in column(part)] == column(blend)
