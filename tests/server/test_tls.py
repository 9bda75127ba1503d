"""With a certificate all traffic is encrypted, and the address is still all that a client needs."""

import asyncio
import logging
import os
import socket
import sys
from dataclasses import replace

import pytest
import trustme
import uvloop

import tqasync
from tests.server.raw import raw_client
from tqasync import ConfigError, Disconnected, Unauthorized
from tqasync._net.address import Address
from tqasync._server.listener import bind
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def certify(authority, tmp_path):
    def settings_for(name):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        issued = authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return {"tls_cert": cert, "tls_key": key}

    return settings_for


@pytest.fixture
async def tq(certify):
    async with tqasync.open(capacity="1MB", shared_memory=False, **certify("127.0.0.1")) as queue:
        yield queue


async def test_rows_pass_through_the_controller_and_a_unit_with_its_own_certificate(tq, certify):
    address = Address.parse(tq.address)
    assert tq.address == f"tqs://{address.token}@{address.endpoint}/{address.fingerprint}"
    await tq.put("p", {"x": [1]})
    settings = Settings.load(capacity="1MB", shared_memory=False, **certify("unit"))
    async with run_unit(address, settings) as attachment, tqasync.connect(tq.address) as client:
        assert attachment.unit.fingerprint not in (None, address.fingerprint)
        await client.put("p", {"x": [2]})
        assert (await tq.get(await tq.find("p")))["x"].tolist() == [1, 2]
    with pytest.raises(tqasync.DataLost):  # the second row was in the unit
        await tq.get(await tq.find("p"))


def test_an_application_that_has_installed_uvloop_is_served(certify, monkeypatch):
    async def main():
        assert isinstance(asyncio.get_running_loop(), uvloop.Loop)
        async with tqasync.open(capacity="1MB", **certify("127.0.0.1")) as tq:
            stream = tq.stream("p", task="t", fields=["x"], batch_size=2, timeout=0.01)
            with pytest.raises(tqasync.Timeout):
                await anext(stream)
            await asyncio.gather(*(tq.put("p", {"x": [n]}) for n in range(2)))
            return (await anext(stream))[0]["x"].tolist()

    monkeypatch.setattr(asyncio, "new_event_loop", uvloop.new_event_loop)
    assert uvloop.run(main()) == [0, 1]


@pytest.mark.parametrize("fingerprint", ["0" * 64, None])
async def test_a_certificate_that_nobody_vouches_for_is_refused(tq, fingerprint):
    address = replace(Address.parse(tq.address), fingerprint=fingerprint)
    with pytest.raises(Unauthorized, match="not one to trust, so the token was not sent"):
        await tqasync.connect(address.reveal())
    with pytest.raises(Unauthorized, match="not one to trust"):
        async with run_unit(address, Settings.load(capacity="1MB")):
            pass


async def test_without_a_fingerprint_an_authority_vouches(tq, authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    address = replace(Address.parse(tq.address), fingerprint=None).reveal()
    variables = {"SSL_CERT_FILE": str(tmp_path / "authority.pem"), "TQASYNC_ADDRESS": address}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tqasync", "status", "--json", env=os.environ | variables, stdout=-1
    )
    assert b'"capacity": 1048576' in (await process.communicate())[0]


async def test_nothing_is_served_in_the_clear_and_no_unit_may_be(tq):
    address = Address.parse(tq.address)
    with pytest.raises(Disconnected, match="no controller answers"):
        await tqasync.connect(replace(address, tls=False, fingerprint=None).reveal())
    with pytest.raises(ConfigError, match="uses TLS, so its units must"):
        async with run_unit(address, Settings.load(capacity="1MB")):
            pass


async def test_files_that_are_no_certificate_and_its_key_are_named(certify, tmp_path):
    one, other = certify("one"), certify("other")
    for settings in ({"tls_cert": tmp_path / "none"}, one | {"tls_key": other["tls_key"]}):
        with pytest.raises(ConfigError, match=r"cannot use tls_cert=.*as PEM files"):
            await tqasync.open(**settings)
    with pytest.raises(ConfigError, match="set tls_cert too"):
        await tqasync.open(tls_key=one["tls_key"])


@pytest.mark.parametrize(
    ("host", "tls", "warns"),
    [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("localhost", False, False)],
)
def test_listening_beyond_loopback_in_the_clear_warns(host, tls, warns, certify, caplog):
    with caplog.at_level(logging.WARNING):
        sock, _ = bind(Settings.load(host=host, **certify("any") if tls else {}), "token")
        sock.close()
    assert ("without TLS" in caplog.text) == warns


async def test_a_connection_that_shows_no_token_is_closed_and_others_stay(monkeypatch):
    async with tqasync.open(capacity="1MB") as tq:
        address = Address.parse(tq.address)
        monkeypatch.setattr("tqasync._server.listener._AUTH_TIMEOUT", 0.01)
        with socket.create_connection((address.host, address.port)) as stranger:
            assert stranger.recv(1) == b""
        assert len(await tq.put("p", {"x": [1]})) == 1


async def test_no_name_becomes_a_path(tmp_path):
    name = "../../*'; --"
    async with tqasync.open(tmp_path / "a" / "b") as tq:
        meta = await tq.put(name, {name: [1]}, keys=[name], tags=[{name: name}])
        assert (await tq.get(meta))[name].tolist() == [1]
        assert [path for path in tmp_path.rglob("*") if "--" in str(path)] == []
        async with raw_client(tq.address, session_id="*") as raw:
            assert "letters and digits" in raw.greeting.failure.message
