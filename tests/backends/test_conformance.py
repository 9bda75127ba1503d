"""Every built-in backend passes the suite that plugins must pass."""

import pytest

from tests.backends.memory_sites import open_hosted
from tests.backends.mounted import open_mounted
from tqasync import protocols
from tqasync.backends.fsspec import open_fsspec
from tqasync.backends.redis import open_redis
from tqasync.testing import Backend, StorageSuite


class TestMemory(StorageSuite):
    @pytest.fixture(params=[0, 2], ids="{} units".format)
    def backend(self, request, tmp_path, shared_memory):
        options = {"folder": tmp_path, "shared_memory": shared_memory, "units": request.param}
        return Backend(open_hosted, "memory://", options)

    async def test_it_has_the_abilities_whose_tests_would_otherwise_be_skipped(self, sites):
        storage = await sites.open()
        abilities = "Checks GetNow LocalUnits PutNow PutUndo UnitRefresh Views"
        for ability in abilities.split():
            assert isinstance(storage, getattr(protocols, f"Supports{ability}"))


class TestRedis(StorageSuite):
    @pytest.fixture
    def backend(self, redis_url):
        return Backend(open_redis, redis_url)


class TestRedisCluster(StorageSuite):
    @pytest.fixture
    def backend(self, redis_cluster_url):
        return Backend(open_redis, redis_cluster_url)


class TestRedisOverTls(StorageSuite):
    @pytest.fixture
    def backend(self, redis_tls_server):
        options = {"ssl_ca_certs": redis_tls_server.certificate}
        return Backend(open_redis, redis_tls_server.url, options)


class TestLocalFiles(StorageSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return Backend(open_fsspec, f"file://{tmp_path}/a folder [with] 100%?")


class TestS3(StorageSuite):
    @pytest.fixture
    def backend(self, s3_url, s3_options):
        return Backend(open_fsspec, s3_url, s3_options)


class TestAnotherProtocol(StorageSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return Backend(open_mounted, f"mounted://{tmp_path}")
