"""A location or an option that cannot work is named at once, and shows no secret."""

import asyncio
import logging
from pathlib import Path

import pytest

import tqasync
from tests.backends import stores
from tests.backends.rows import rows
from tests.servers.process import free_ports
from tqasync._settings import Settings
from tqasync.backends.fsspec._local import LocalStorage


@pytest.mark.parametrize("secret", ["hunter2", "hunter2/hunter2", "hunter2@hunter2"])
async def test_a_password_in_the_users_place_is_masked(secret):
    [port] = free_ports(1)
    with pytest.raises(tqasync.Error, match=rf"redis://\*\*\*@127.0.0.1:{port}") as raised:
        await tqasync.open(f"redis://{secret}@127.0.0.1:{port}", storage_options={"patience": 0.05})
    assert "hunter2" not in str(raised.value)


async def test_an_option_that_cannot_be_sent_is_named(tmp_path):
    with pytest.raises(tqasync.ConfigError, match="'credential_provider' cannot be sent"):
        await tqasync.open(tmp_path, storage_options={"credential_provider": object()})


def test_paths_among_the_options_become_strings():
    settings = Settings.load(storage_options={"a": Path("/a"), "b": {"c": Path("/c")}})
    assert settings.storage_options == {"a": "/a", "b": {"c": "/c"}}


@pytest.mark.parametrize("location", ["redis:/:hunter2@h", "hunter2:6379", Path("s3://hunter2/x")])
def test_a_mistyped_url_is_not_taken_for_a_folder(location):
    with pytest.raises(tqasync.ConfigError, match="this is no URL") as raised:
        tqasync.open(location)
    assert "hunter2" not in str(raised.value)


async def test_storage_that_is_slow_to_open_is_warned_of(tmp_path, monkeypatch, caplog):
    start, opening = LocalStorage.start, []

    async def start_once_warned(self):
        opening.append(warned := asyncio.Event())
        await warned.wait()
        await start(self)

    def release(record):
        if opening:
            opening.pop().set()
        return True

    monkeypatch.setattr(LocalStorage, "start", start_once_warned)
    monkeypatch.setattr(logging.getLogger("tqasync.plugins"), "filters", [release])
    async with tqasync.open(tmp_path, warn_after=0.05):
        assert caplog.text.count("for the file:// storage to open") == 2


async def test_empty_segments_in_an_s3_path_leave_nothing_behind(s3_server):
    store = stores.Bucket(s3_server)
    settings = store.settings | {"storage": store.settings["storage"] + "/a//b"}
    async with tqasync.open(**settings) as tq:
        await tq.put("p", rows([0]))
        assert store.blobs()
    assert not store.blobs()


async def test_a_malformed_s3_token_is_a_config_error(s3_url, s3_options):
    with pytest.raises(tqasync.ConfigError, match="'token'") as raised:
        await tqasync.open(s3_url, storage_options=s3_options | {"token": "hunter2\n"})
    assert "hunter2" not in str(raised.value)


async def test_closing_asks_a_frozen_s3_server_for_no_listing(s3_server, s3_url, caplog):
    options = s3_server.options() | {"patience": 2}
    async with tqasync.open(s3_url, storage_options=options) as tq:
        with s3_server.process.frozen():
            await tq.aclose()
    assert "blobs could not be removed" in caplog.text
    assert "(TimeoutError)" in caplog.text  # `patience` ran out, and not botocore's minute
