"""Sizes, and the settings that come from arguments and the environment."""

import pytest

import tqasync
from tqasync import ConfigError
from tqasync._host_memory import available_memory
from tqasync._settings import Settings
from tqasync._sizes import parse_size


def test_sizes_are_bytes_or_powers_of_1024():
    sizes = {4096: 4096, 1e9: 10**9, "10b": 10, "64MB": 64 << 20, " 1 kb ": 1024}
    sizes |= {"1.5g": 3 << 29, "2GiB": 2 << 30, ".5T": 1 << 39}
    assert {given: parse_size(given) for given in sizes} == sizes


@pytest.mark.parametrize("size", [0, -1, "", "MB", "1 cow", "-1MB", "1e99", True, float("inf")])
def test_anything_else_is_no_size(size):
    with pytest.raises(ConfigError, match="is not a size: give bytes, or a string such as"):
        parse_size(size)


async def test_an_argument_comes_before_a_variable_and_that_before_the_default(monkeypatch):
    async def capacity(**settings):
        async with tqasync.open(**settings) as tq:
            return (await tq.status()).capacity

    assert 1 << 20 < available_memory() < 1 << 50
    monkeypatch.setattr("tqasync._settings.available_memory", lambda: 4000)
    assert await capacity() == 1000
    monkeypatch.setenv("TQASYNC_CAPACITY", "2KB")
    assert await capacity() == 2048
    assert await capacity(capacity=3000) == 3000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capacty": 1}, "there is no setting 'capacty'; the settings are .*capacity"),
        ({"capacity": "much"}, r"capacity \(or TQASYNC_CAPACITY\): 'much' is not a size"),
        ({"port": 70000}, r"port \(or TQASYNC_PORT\).*65535"),
        ({"grace": -1}, "grace"),
        ({"warn_after": 0}, "warn_after"),
        ({"storage": 5}, "storage"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        tqasync.open(**settings)


@pytest.mark.parametrize("name", ["SHARED_MEMORY", "STORAGE_OPTIONS"])
def test_a_wrong_variable_is_named_and_its_value_is_not_shown(monkeypatch, name):
    monkeypatch.setenv(f"TQASYNC_{name}", "hunter2")
    with pytest.raises(ConfigError, match=name.lower()) as raised:
        tqasync.open()
    assert "hunter2" not in str(raised.value)


def test_settings_show_no_secret():
    settings = Settings.load(
        token="hunter2",
        address="tq://hunter2@127.0.0.1:1",
        storage="redis://:hunter2@127.0.0.1",
        storage_options={"secret": "hunter2"},
    )
    assert "hunter2" not in f"{settings} {settings!r}"


def test_a_relative_path_means_the_same_to_every_process(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for storage in ("blobs", "file://blobs", tmp_path / "blobs"):
        assert Settings.load(storage=storage).storage == f"file://{tmp_path}/blobs"
