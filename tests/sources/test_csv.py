import csv as stdlib_csv
import io

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tqasync
from tests.sources.reading import advised, column, plain, stored
from tqasync.sources import csv
from tqasync.sources._resolve import as_source

ROWS = [{"q": 'Één, "a";\nb', "n": 1, "note": ""}, {"q": "c", "n": 2, "note": "d"}]
CLEAN = 'q,n,note\n"Één, ""a"";\nb",1,\nc,2,d\n'
SAVED = {
    "clean": CLEAN,
    "by Excel": '\ufeffq;n;note\r\n"Één, ""a"";\nb";1;\r\n;;\r\nc;2;d\r\n;;\r\n',
    "with Excel's hint": 'sep=;\nq;n;note\n"Één, ""a"";\nb";1;\nc;2;d',
    "tabs": 'q\tn\tnote\n"Één, ""a"";\nb"\t1\t\nc\t2\td\n',
    "old Mac": 'q,n,note\r"Één, ""a"";\nb",1,\rc,2,d\r',
    "all quoted": '"q","n","note"\n"Één, ""a"";\nb","1",""\n"c","2","d"\n',
    "blank lines": "\n,,\n" + CLEAN + "\n  \n",
    "empty margins": ',q,n,note,,\n,"Één, ""a"";\nb",1,,,\n,c,2,d,,\n',
    "a delimiter after each row": 'q,n,note\n"Één, ""a"";\nb",1,,\nc,2,d,\n',
    "typed with spaces": 'q, n, note\n"Één, ""a"";\nb", 1,\nc, 2, "d"\n',
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_sheet_reads_the_same_however_it_was_saved(write, text, caplog):
    assert repr(list(as_source(write(text)))) == repr(ROWS)
    assert not caplog.messages


@given(
    cells=st.lists(st.tuples(st.text('a ,;\t|"\r\n\\é'), st.integers()), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
)
def test_what_the_standard_library_writes_is_read(tmp_path_factory, cells, delimiter):
    stdlib_csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("a", "b"), *cells])
    (path := tmp_path_factory.mktemp("sheet") / "a.csv").write_bytes(text.getvalue().encode())
    quoted = True if delimiter == "\t" else None  # a cell with tabs and line ends may be ambiguous
    assert [tuple(row.values()) for row in csv(path, quoted=quoted)] == cells


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["7", "-8"], [7, -8]),
        (["7", "0.5", "1E+3"], [7.0, 0.5, 1000.0]),
        (["7", ""], [7, None]),
        (["1234567890123456789", "0.5"], [1234567890123456789, 0.5]),
        (["123456789012345678901234", "1"], [123456789012345678901234, 1]),
        *(
            (["7", cell, ""], ["7", cell, ""])
            for cell in ("007", "+1", "1,5", "1_0", "nan", "null", "true", "[1]", "1e999", "٣")
        ),
        (["", ""], ["", ""]),
    ],
)
def test_a_column_is_numeric_only_if_every_cell_is_a_plain_number(write, cells, values):
    path = write("k;n\n" + "".join(f"a;{cell}\n" for cell in cells))
    assert repr(column(path, size=1)) == repr(values)


async def test_all_rows_of_all_files_decide_a_column(tq, write, tmp_path):
    write("id,x,only\n" + "1.50,1,1\n" * 2000, "a.csv")
    write("x\tid\n0.5\t007\n", "b.tsv")
    batch = (await stored(tq, tmp_path, size=1000))[-2:]
    assert (plain(batch["id"]), plain(batch["only"])) == (["1.50", "007"], [1, None])
    assert (plain(batch["x"]), batch["x"].dtype) == ([1, 0.5], torch.float32)


def test_a_cell_may_be_long(write):
    assert column(write(f'n,m\n"{"a," * 500_000}",1\n')) == ["a," * 500_000]


@pytest.mark.parametrize(
    "header", [",q", ",Unnamed: 0,q", ",Unnamed: 0.1,Unnamed: 0,q", ",,q", ",,Unnamed: 0,q"]
)
def test_the_index_that_pandas_writes_has_the_name_that_pandas_gives_it(write, header):
    path = write(f"{header}\n{'7,' * header.count(',')}a\n")
    assert list(csv(path)) == pd.read_csv(path).to_dict("records")


@pytest.mark.parametrize(
    ("saved", "read"),
    [([None, "a", ""], ["", "a", ""]), ([0.5, None, 1.5], [0.5, None, 1.5])],
)
def test_a_single_column_keeps_the_gaps_that_pandas_writes(write, saved, read):
    assert column(write(pd.DataFrame({"n": saved}).to_csv(index=False) + "\n")) == read


@pytest.mark.parametrize(
    ("name", "text", "cells"),
    [
        ("a.csv", 'n\n"a, b"\nc; d\ne\n', ["a, b", "c; d", "e"]),
        ("a.tsv", "n\na, b\nc, d\n", ["a, b", "c, d"]),
        ("a.csv", "n\n", []),
        ("a.csv", "", []),
    ],
)
def test_a_file_may_have_one_column_or_no_rows(write, name, text, cells):
    assert column(write(text, name)) == cells


TWO = [{"q": "a", "n": 1}, {"q": "b", "n": 2}]


@pytest.mark.parametrize(
    ("text", "cause", "names", "more", "rows"),
    [
        ("q,n;m\na,1;2\n", "both ',' and ';'", ["delimiter"], {}, [{"q": "a", "n;m": "1;2"}]),
        ("Title\n\nq,n\na,1\nb,2\n", ":3: cell 2, 'n', has no name", ["skip_rows"], {}, TWO),
        ("Title,\n,\nq,n\na,1\nb,2\n", ":3: cell 2, 'n', has no name", ["skip_rows"], {}, TWO),
        ("Title\nq;n\na;1\nb;2\n", "but not the first", ["skip_rows"], {}, TWO),
        ("Title\nq|n\na|1\nb|2\n", "but not the first", ["skip_rows"], {}, TWO),
        ("Sales, 2025\n\nq;n\na;1\nb;2\n", "but not the first", ["skip_rows"], {}, TWO),
        ("Sales; 2025\nq,n\na,1\nb,2\n", "but not the first", ["skip_rows"], {}, TWO),
        ("a, b; c; d\nq;n\na;1\nb;2\n", "both", ["skip_rows"], {}, TWO),
        ('"Two\nlines"\nby me,\nq,n\na,1\nb,2\n', "has no name", ["skip_rows"], {}, TWO),
        ("Title\nby a, b, c\nq,n\na,1\nb,2\n", "has no name", ["skip_rows"], {}, TWO),
        (
            '"q\nr","q\nr"\na,1\nb,2\n',
            "more than once",
            ["skip_rows"],
            {"columns": ["q", "n"]},
            TWO,
        ),
        ("q\na;\nb;\n", "but not the first", ["delimiter"], {}, [{"q": "a;"}, {"q": "b;"}]),
        ("q\na, b\n", ":2: cell 2.*one column", ["delimiter"], {}, [{"q": "a, b"}]),
        ("q,q\na,1\nb,2\n", "'q' more than once", ["skip_rows"], {"columns": ["q", "n"]}, TWO),
        (
            "q\na,1\nb,2\n",
            "`columns=` and `skip_rows=1`",
            [],
            {"columns": ["q", "n"], "skip_rows": 1},
            TWO,
        ),
        ('q\tn\n"A" b\t1\n', ":2: a quoted cell", ["quoted"], {}, [{"q": '"A" b', "n": 1}]),
    ],
)
def test_an_ambiguity_is_named_with_the_argument_that_settles_it(
    write, text, cause, names, more, rows
):
    with pytest.raises(tqasync.SchemaError, match=cause) as refusal:
        len(csv(path := write(text)))
    assert list(csv(path, **advised(refusal.value, *names), **more)) == rows


def test_a_fault_is_named_by_its_line_after_cells_of_several_lines(write):
    start = 'q,n\n"a\r\nb\r",1\n\n' + "c,2\n" * 100
    with pytest.raises(tqasync.SchemaError, match=r"a\.csv:106: cell 3"):
        len(csv(write(start + "d,3,4\n")))
    with pytest.raises(tqasync.SchemaError, match=r"a\.csv:106: a quoted cell"):
        len(csv(write(start + '"d,3\ne,4\n')))


def test_a_file_without_a_header_warns_until_its_columns_are_named(write, caplog):
    path = write("a,1\nb,2\n")
    assert len(csv(path)) == 1
    with pytest.raises(tqasync.SchemaError, match="name every column in `columns=`"):
        len(csv(path, columns=["q"]))
    assert list(csv(path, columns=["q", "n"])) == TWO
    (warning,) = caplog.messages
    assert "a.csv:1: the header has the number 1" in warning
    assert "`columns=`" in warning


@pytest.mark.parametrize(
    ("text", "warning", "values"),
    [
        ("q,n\na,1\nq,n\nb,2\n", "repeats the header", [1, 2]),
        ("q,n\na,1\nb\n", "lacks", [1, None]),
        ("n\n1\n  \n2\n", "has only spaces", [1, 2]),
    ],
)
def test_an_odd_row_warns(write, caplog, text, warning, values):
    assert column(write(text)) == values
    (message,) = caplog.messages
    assert f"a.csv:3: this row {warning}" in message


@pytest.mark.parametrize("header", ["\ufeffq,a", '\ufeff"q","a"', "q ,a ", "\ufeffq,a,"])
def test_the_header_of_an_appended_file_is_no_row(write, caplog, header):
    end = "," * header.endswith(",")
    assert column(write(f"{header}\nx,y{end}\n" * 2), "q") == ["x", "x"]
    (warning,) = caplog.messages
    assert "a.csv:3: this row repeats the header" in warning


def test_a_file_without_a_header_keeps_the_spaces_of_its_cells(write):
    source = csv(write("a\t b\nc\t  d\n"), columns=["prompt", "completion"])
    assert column(source, "completion") == [" b", "  d"]


@pytest.mark.parametrize(
    "lines",
    [
        ['0\t"a', "1\tb", '2\tc"'],
        ['0\t"a', "", "1\tb", '2\tc"'],
        ['0\t"a', "1", "2\tb", '3\tc"'],
        ['0\t"a\t', '1\tb"\t'],
        ['0\t"', '1\t"'],
        ['0\t"a', "1\tb"],
        ['0\t"a', '1\t"b" c'],
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_stray_quotes_never_join_the_rows_of_a_tsv_file(write, lines, end):
    path = write(end.join(["n\tq", *lines, ""]), "a.tsv")
    with pytest.raises(tqasync.SchemaError, match=r"a\.tsv:2: .*quoted cell") as refusal:
        len(csv(path))
    numbers = [int(line[0]) for line in lines if line]
    assert column(csv(path, **advised(refusal.value, "quoted"))) == numbers


def test_a_tsv_cell_may_hold_tabs_and_line_ends(write):
    assert column(write('q\tn\n"def f():\n\treturn"\t0\n', "a.tsv")) == [0]
    path = write('n\tq\n0\t"def f():\n\treturn"\n', "b.tsv")
    with pytest.raises(tqasync.SchemaError, match="`quoted=True`"):
        len(csv(path))
    assert column(csv(path, quoted=True), "q") == ["def f():\n\treturn"]


def test_quotes_that_join_the_rows_of_a_single_tsv_column_warn(write, caplog):
    assert column(path := write('n\n"a\nb"\n', "a.tsv")) == ["a\nb"]
    (warning,) = caplog.messages
    assert column(csv(path, **advised(warning, "quoted"))) == ['"a', 'b"']


def test_a_row_with_a_cell_too_many_is_not_taken_for_the_header(write):
    with pytest.raises(tqasync.SchemaError, match=":4: cell 3") as refusal:
        len(csv(write("q,n\na,1\nb,2\nc,d,3\n")))
    assert "is the header" not in str(refusal.value)


@pytest.mark.parametrize(
    ("cells", "decimal"),
    [(["0,5", "1.5", "2.5"], "."), (["1,200", "3", "4,000"], "."), (["1.200", "0,5", "3"], ",")],
)
def test_no_decimal_mark_is_advised_that_would_misread_a_column(write, caplog, cells, decimal):
    path = write("n;x\n" + "".join(f"{cell};a\n" for cell in cells))
    assert column(csv(path, decimal=decimal)) == cells
    (warning,) = caplog.messages
    assert warning.endswith(f"has {cells[0]!r}, no plain number, so column 'n' is text")


def test_decimal_commas_stay_text_with_a_warning_until_they_are_named(write, caplog):
    path = write("n;x\n0,5;1.234\n2;1\n;1\n")
    assert column(path) == ["0,5", "2", ""]
    (warning,) = caplog.messages
    assert "a.csv:2: this row has '0,5', no plain number, so column 'n' is text" in warning
    source = csv(path, **advised(warning, "decimal"))
    assert (column(source), column(source, "x")) == ([0.5, 2, None], ["1.234", "1", "1"])


@pytest.mark.parametrize("count", [3, 2000])
def test_the_cell_that_makes_text_of_numbers_is_named_unless_it_is_a_code(write, caplog, count):
    assert len(csv(write("n,code\n" + "1,1\n" * count + "n/a,007\n"))) == count + 1
    (warning,) = caplog.messages
    assert f"a.csv:{count + 2}: this row has 'n/a'" in warning


def test_fields_choose_columns(write):
    assert list(csv(write(CLEAN), fields=["n"])) == [{"n": 1}, {"n": 2}]
    with pytest.raises(tqasync.SchemaError, match=r"has 'm'.*among 'q', 'n', 'note'"):
        len(csv(write(CLEAN), fields=["m"]))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";;"},
        {"delimiter": '"'},
        {"columns": ["a", "a"]},
        {"columns": "a"},
        {"skip_rows": -1},
        {"quoted": "no"},
        {"decimal": ";"},
        {"encoding": "base64"},
    ],
)
def test_a_wrong_argument_is_refused_at_once(write, options):
    with pytest.raises(tqasync.ConfigError, match=next(iter(options))):
        csv(write(CLEAN), **options)
