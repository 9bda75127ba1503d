"""A pytest plugin whose fixtures start real servers on loopback.

A server that cannot be had fails the test, and never skips it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import pytest

from tests.servers.chromium import run_chromium
from tests.servers.ray import RayCluster, run_ray_cluster
from tests.servers.redis import RedisServer, run_cluster
from tests.servers.s3 import S3Server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Marks the tests that name a server. One that uses `getfixturevalue` marks itself."""
    servers = {"redis_url", "redis_cluster_url", "redis_tls_server", "s3_server", "start_redis"}
    for item in items:
        if (servers | {"browser"}).intersection(getattr(item, "fixturenames", ())):
            item.add_marker("server")
        if "ray_cluster" in getattr(item, "fixturenames", ()):
            item.add_marker("server")
            # With `--dist loadgroup`, one worker takes them all, and starts the only cluster.
            item.add_marker(pytest.mark.xdist_group("ray"))
        elif not (item.get_closest_marker("server") or item.get_closest_marker("example")):
            # One worker takes a module's quick tests, which spares the other its fixtures.
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def redis_cluster_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with run_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield f"redis+cluster://127.0.0.1:{nodes[0].port}"


@pytest.fixture(scope="session")
def redis_tls_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[RedisServer]:
    with RedisServer(tmp_path_factory.mktemp("tls"), tls=True) as server:
        yield server


@pytest.fixture
def start_redis(tmp_path: Path) -> Iterator[Callable[..., RedisServer]]:
    """Starts servers that a test may configure, freeze or kill."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            RedisServer(tmp_path, *flags, **options)
        )


@pytest.fixture(scope="session")
def started_s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def start_s3_early(request: pytest.FixtureRequest) -> None:
    """Starts S3 first: it is idle for 15 seconds, which may as well pass during other tests."""
    if any("s3_server" in getattr(item, "fixturenames", ()) for item in request.session.items):
        with suppress(pytest.fail.Exception):  # the tests that need it fail with this
            request.getfixturevalue("started_s3")


@pytest.fixture(scope="session")
def s3_server(started_s3: S3Server) -> S3Server:
    started_s3.make_ready()
    return started_s3


@pytest.fixture(scope="session")
def s3_url(s3_server: S3Server) -> str:
    return f"s3://{s3_server.bucket}/queues"


@pytest.fixture
def s3_options(s3_server: S3Server) -> dict[str, str]:
    return s3_server.options()


@pytest.fixture
async def browser():
    """Chromium, which can reach nothing but loopback."""
    async with run_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="session")
def ray_cluster() -> Iterator[RayCluster]:
    """Two nodes, the second with four logical GPUs, for drivers that run as programs."""
    with run_ray_cluster(gpus=4) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def ray(ray_cluster: RayCluster) -> Iterator[ModuleType]:
    """The `ray` module, with this process as a driver of that cluster."""
    with ray_cluster.joined() as module:
        yield module
