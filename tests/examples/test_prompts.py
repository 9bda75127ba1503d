import pytest

CLEAN = '{"question": "één"}\n{"question": "a\u2028b", "answer": 2}\n'.encode()


@pytest.fixture
def read(load, tmp_path):
    def read(content):
        path = tmp_path / "p.jsonl"
        if content is not None:
            path.write_bytes(content)
        return load("prompts.py")["read_prompts"](path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(b"\xef\xbb\xbf" + CLEAN, id="bom"),
        pytest.param(CLEAN.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(b"\n" + CLEAN.replace(b"\n", b"\n \t\n"), id="blank lines"),
        pytest.param(CLEAN.rstrip(), id="no final newline"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == ["één", "a\u2028b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"question": "cut', "not JSON"),
        (b'{"text": "a"}', "'question' holds None, which is not text"),
        (b'{"question": null}', "'question' holds None, which is not text"),
        (b'["question"]', "expected an object"),
        (b'{"question": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_file_and_number(read, line, message):
    with pytest.raises(ValueError, match=rf"p\.jsonl:4: {message}"):
        read(CLEAN + b"\r\n" + line)


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"\n", "no prompts")])
def test_a_missing_or_empty_file_is_named(read, content, message):
    with pytest.raises(ValueError, match=rf"p\.jsonl: .*{message}"):
        read(content)
