import pytest

from tests.backends import stores

PERSISTENT = [
    "files",
    *(pytest.param(name, marks=pytest.mark.server) for name in ("redis", "redis cluster", "s3")),
]


@pytest.fixture(params=PERSISTENT)
def store(request, tmp_path):
    """Each backend whose contents a test can see, and damage, from outside."""
    server = request.getfixturevalue
    match request.param:
        case "files":
            return stores.Files(tmp_path / "store")
        case "redis":
            return stores.Redis(server("redis_url"))
        case "redis cluster":
            return stores.Redis(server("redis_cluster_url"))
        case "s3":
            return stores.Bucket(server("s3_server"))


@pytest.fixture(params=["shared memory", "http", *PERSISTENT])
def storage(request, tmp_path):
    """The settings of a queue on each backend."""
    server = request.getfixturevalue
    match request.param:
        case "shared memory" | "http":
            return {"shared_memory": request.param == "shared memory"}
        case "files":
            return {"storage": tmp_path}
        case "redis":
            return {"storage": server("redis_url")}
        case "redis cluster":
            return {"storage": server("redis_cluster_url")}
        case "s3":
            return stores.Bucket(server("s3_server")).settings
