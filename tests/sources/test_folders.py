import gzip
import pickle
import re
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import tqasync
from tests.sources.reading import column, numbered, write_jsonl, write_megatron
from tqasync.sources import jsonl
from tqasync.sources._resolve import as_source

NO_DATA = [
    *("_SUCCESS", "_metadata", "_common_metadata", "_committed_1", "a.jsonl.crc", "._a.jsonl"),
    *("README.md", "LICENSE", ".gitattributes", ".cache/a.jsonl", "dataset_info.json"),
]


@pytest.fixture(params=["", "memory://"], ids=["local", "fsspec"])
def folder(request, tmp_path):
    """Gives the path or URL of a folder with these files. A number stands for one such row."""
    root = f"{request.param}{tmp_path}/lr=0.1/set"

    def make(files):
        for name, content in files.items():
            with fsspec.open(f"{root}/{name}", "wb") as file:
                file.write(content if type(content) is bytes else b'{"n": %d}' % content)
        return root

    yield make
    system, path = fsspec.url_to_fs(root)
    system.rm(path, recursive=True)


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_folder_is_its_data_files_in_name_order(folder, ending, caplog):
    files = {"c.jsonl": 2, "b/deep/a.ndjson": 1, "a.jsonl.gz": gzip.compress(b'{"n": 0}')}
    root = folder(files | dict.fromkeys(NO_DATA, b"no data"))
    assert list(as_source(root + ending)) == list(jsonl(root + ending)) == numbered(3)
    assert not caplog.messages


def test_data_under_a_hidden_name_is_passed_over_with_a_warning(folder, caplog):
    root = folder({"a.jsonl": 0, "_temporary/b.jsonl": 1})
    assert column(root) == [0]
    (warning,) = caplog.messages
    assert "_temporary/b.jsonl passed over" in warning
    assert column([root, f"{root}/_temporary/b.jsonl"]) == [0, 1]


@pytest.mark.parametrize("ending", ["/*", "/*/"])
def test_a_wildcard_leads_into_no_hidden_folder_unless_it_is_spelled_out(folder, ending, caplog):
    root = folder({"a/a.jsonl": 0, "_temporary/b.jsonl": 1, ".old/c.jsonl": 2})
    assert column(root + ending) == [0]
    (warning,) = caplog.messages
    assert "_temporary/b.jsonl passed over" in warning
    assert column([f"{root}/_temporary", f"{root}/.old"]) == [1, 2]


@pytest.mark.parametrize("ending", ["/**/", "/**/**/*.jsonl"])
def test_a_file_that_a_glob_reaches_in_several_ways_is_read_once(folder, ending):
    assert column(folder({"a/a.jsonl": 0, "a/b/b.jsonl": 1}) + ending) == [0, 1]


def test_a_glob_that_matches_files_warns_of_the_folders_that_it_leaves_out(folder, caplog):
    root = folder({"a.jsonl": 0, "more/b.jsonl": 1, "_logs/c": 2})
    assert column(f"{root}/*") == [0]
    assert column([f"{root}/*.jsonl", f"{root}/more"]) == [0, 1]
    (warning,) = caplog.messages
    assert "the folders that it matches (more) are passed over" in warning


def test_a_glob_reads_data_whose_name_starts_like_a_marker(folder):
    root = folder({"_committed_1": b"no data", "_committed_a.jsonl": 0, "_started_b.jsonl": 1})
    assert column(f"{root}/*") == [0, 1]


@pytest.mark.parametrize("other", ["b.csv", "b.png", "0"])
def test_a_folder_of_several_formats_is_refused_with_a_glob_that_works(folder, other):
    root = folder({"a.JSONL": 0, "a/a.JSONL": 1, other: b""})
    with pytest.raises(tqasync.ConfigError, match=f"several formats.*{other}") as refusal:
        as_source(root)
    assert column(re.search("glob, such as '(.*)'", str(refusal.value))[1]) == [0, 1]


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": b"n", "b.jsonl": 0, "c.jsonl": 1},
        {"a.jsonl": 0, "b.ndjson": 1, "c.png": b""},
        {"a.jsonl": 0, "b.jsonl.gz": gzip.compress(b'{"n": 1}'), "c.png": b""},
        {"a.jsonl": 0, "b.jsonl": 1, "c.png": b"", "_temporary/a.jsonl": 2},
    ],
)
@pytest.mark.parametrize("name", ["v1", "v[1]"])
def test_the_advised_globs_match_all_files_of_the_main_format_and_no_others(folder, name, files):
    root = folder({f"{name}/{path}": content for path, content in files.items()})
    with pytest.raises(tqasync.ConfigError, match="choose with a glob") as refusal:
        as_source(f"{root}/{name}")
    assert column(re.findall("'(.*?)'", str(refusal.value))) == [0, 1]


def test_no_glob_is_advised_that_would_match_a_note(folder):
    root = folder({"a.txt": b"a", "README.txt": b"b", "c.png": b""})
    with pytest.raises(tqasync.ConfigError, match="pass a list of the files"):
        as_source(root)


def test_the_files_that_hugging_face_caches_are_read_only_by_their_own_name(tmp_path):
    names = ["data", "cache-0123456789abcdef", "cache-0123456789abcdef_00000_of_00002"]
    for n, name in enumerate(names):
        feather.write_feather(pa.table({"n": [n]}), tmp_path / f"{name}.arrow")
    assert column(tmp_path) == column(tmp_path / "*.arrow") == [0]
    assert column(tmp_path / "cache-*.arrow") == [1, 2]


def test_files_without_a_suffix_are_read_once_their_format_is_named(folder):
    root = folder({"part-0": 0, "part-1": 1, "_SUCCESS": b""})
    with pytest.raises(tqasync.ConfigError, match=r"`tqasync\.sources\.jsonl\(path\)`"):
        as_source(root)
    assert column(jsonl(root)) == [0, 1]


def test_a_folder_without_data_is_refused(folder):
    with pytest.raises(tqasync.ConfigError, match="set is a folder with no data files"):
        as_source(folder({"_SUCCESS": b""}))


@pytest.mark.parametrize("ending", ["", "/**/*.jsonl", "/*/*/*", "/year=*", "/**"])
def test_key_value_folders_give_columns(folder, ending):
    root = folder(
        {
            "year=2024/topic=a%2Fb%20c/0.jsonl": 0,
            "year=2025/topic=__HIVE_DEFAULT_PARTITION__/0.jsonl": 1,
            "year=2025/topic=d/0.jsonl": b'{"n": 2, "topic": "own"}',
            "year=2025/topic=d/_SUCCESS": b"",
        }
    )
    assert list(as_source(root + ending)) == [
        {"n": 0, "year": 2024, "topic": "a/b c"},
        {"n": 1, "year": 2025, "topic": None},
        {"n": 2, "year": 2025, "topic": "own"},
    ]
    assert list(jsonl(root + ending, fields=["year"]))[:2] == [{"year": 2024}, {"year": 2025}]


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["k=007", "k=1"], ["007", "1"]),
        (["k=0.5", "k=1"], [0.5, 1.0]),
        (["k=3.1", "k=3.10"], ["3.1", "3.10"]),
        (["k=12e3"], ["12e3"]),
        (["k=1", "other"], [1, None]),
    ],
)
def test_a_folders_column_is_numeric_only_if_every_value_is(folder, names, values):
    root = folder({f"{name}/a.jsonl": 0 for name in names})
    assert repr(column(root, "k", size=1)) == repr(values)


@pytest.mark.parametrize("ending", ["", "/a.jsonl", "/*.jsonl"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_list_gives_the_columns_that_its_folder_gives(folder, count, ending):
    names = ["year=2024/k=a", "year=2024/k=b", "year=2025/k=a"][:count]
    root = folder({f"{name}/a.jsonl": n for n, name in enumerate(names)})
    listed = [f"{root}/{name}{ending}" for name in names]
    assert list(as_source(listed)) == list(jsonl(iter(listed))) == list(as_source(root))


def test_a_list_takes_no_column_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "lr=0.1").mkdir()
    monkeypatch.chdir(tmp_path / "lr=0.1")
    write_jsonl(tmp_path / "lr=0.1/a.jsonl", numbered(1))
    assert list(as_source(["a.jsonl"])) == numbered(1)


@pytest.mark.parametrize("ending", ["/k=1/a.jsonl", "/k=1/*.jsonl", "/k=1", "/**/k=1/*.jsonl"])
def test_a_folder_that_the_path_spells_out_gives_no_column(folder, ending):
    assert list(as_source(folder({"k=1/a.jsonl": 0}) + ending)) == numbered(1)


@pytest.mark.parametrize(
    ("name", "content"), [("a.json", b'[{"text": "a"}]'), ("a.csv", b"text\na"), ("a.txt", b"a")]
)
def test_every_text_format_has_its_folders_columns(folder, name, content):
    assert list(as_source(folder({f"k=1/{name}": content}))) == [{"text": "a", "k": 1}]


@pytest.mark.parametrize("ending", ["", "/", "/*", "/**/*.{}"])
@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrow"])
def test_a_partitioned_folder_is_read_from_s3(s3_server, tmp_path, format, ending, caplog):
    files, root = s3_server.files(), f"{s3_server.bucket}/{uuid.uuid4().hex}/set"
    write = {
        "jsonl": lambda table, path: write_jsonl(path, table.to_pylist()),
        "parquet": pq.write_table,
        "arrow": feather.write_feather,
    }[format]
    for n, name in enumerate(["set/k=a%20b/0", "set/k=a%20b/1", "set/k=c/0", "set2/k=d/0"]):
        write(pa.table({"n": [n]}), tmp_path / "a")
        files.put_file(tmp_path / "a", f"{root.removesuffix('set')}{name}.{format}")
    files.pipe_file(f"{root}/_SUCCESS", b"")
    read = getattr(tqasync.sources, format)
    source = read(
        f"s3://{root}{ending.format(format)}", storage_options=s3_server.options("reader")
    )
    source = pickle.loads(pickle.dumps(source))
    assert (column(source), column(source, "k")) == ([0, 1, 2], ["a b", "a b", "c"])
    assert not caplog.messages


def test_a_saved_dataset_is_read_from_s3(s3_server):
    import datasets

    url, options = f"s3://{s3_server.bucket}/{uuid.uuid4().hex}", s3_server.options()
    datasets.Dataset.from_list(numbered(4)).save_to_disk(url, num_shards=2, storage_options=options)
    assert column(tqasync.sources.arrow(url, storage_options=options)) == [0, 1, 2, 3]
    with pytest.raises(tqasync.ConfigError, match="missing: No such file"):
        tqasync.sources.arrow(f"{url}/missing", storage_options=options)


def test_a_folder_of_megatrons_files_has_its_columns(tmp_path):
    for n, language in enumerate(["de", "en"]):
        (tmp_path / f"language={language}").mkdir()
        write_megatron(tmp_path / f"language={language}/a", [[[n]]])
    listed = tqasync.sources.megatron([tmp_path / "language=de/a", tmp_path / "language=en/a"])
    for source in (tmp_path, tqasync.sources.megatron(tmp_path), tmp_path / "*/*.bin", listed):
        assert (column(source, "tokens"), column(source, "language")) == ([[0], [1]], ["de", "en"])


def test_a_folder_that_a_link_also_leads_to_is_read_once(tmp_path):
    (tmp_path / "k=1").mkdir()
    write_jsonl(tmp_path / "k=1/a.jsonl", numbered(1))
    (tmp_path / "current").symlink_to("k=1")
    (tmp_path / "k=1/up").symlink_to("..")
    assert list(as_source(tmp_path)) == [{"n": 0, "k": 1}]


def test_links_are_followed_and_a_broken_one_is_refused(tmp_path):
    for name in ("set", "elsewhere"):
        (tmp_path / name).mkdir()
    write_jsonl(tmp_path / "elsewhere/a.jsonl", numbered(1))
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    assert column(tmp_path / "set") == [0]
    (tmp_path / "set/b.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(tqasync.ConfigError, match=r"cannot read .*b\.jsonl"):
        column(tmp_path / "set")
