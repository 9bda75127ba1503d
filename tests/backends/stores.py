"""What a backend holds, as seen from outside tqasync."""

import asyncio
import uuid

import redis


class Store:
    def blobs(self):
        """The names under which queues have stored bytes since this store was made."""
        return {name for name in self.names() if "tqasync" in name and "owner" not in name}

    async def holds_only(self, blobs):
        """Deletion comes after the answer that allows it, and nothing announces it."""
        async with asyncio.timeout(30):
            while self.blobs() != set(blobs):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


class Files(Store):
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        self.settings = {"storage": folder}

    def names(self):
        folders = [self._folder, *filter(lambda path: path.is_dir(), self._folder.iterdir())]
        paths = (path for folder in folders for path in folder.iterdir())
        return {str(path.relative_to(self._folder)) for path in paths}

    def blobs(self):
        return {name for name in super().blobs() if "/" in name}

    def read(self, name):
        return (self._folder / name).read_bytes()

    def write(self, name, data):
        (self._folder / name).write_bytes(data)

    def remove(self, name):
        (self._folder / name).unlink()


class Redis(Store):
    def __init__(self, url):
        self._kind = redis.RedisCluster if "cluster" in url else redis.Redis
        self._url = url.replace("+cluster", "")
        self._earlier = set()
        self._earlier = self.names()
        self.settings = {"storage": url}

    def names(self):
        return (
            self._call(lambda client: {key.decode() for key in client.scan_iter()}) - self._earlier
        )

    def read(self, name):
        return self._call(lambda client: client.get(name))

    def write(self, name, data):
        self._call(lambda client: client.set(name, data))

    def remove(self, name):
        self._call(lambda client: client.delete(name))

    def _call(self, work):
        with self._kind.from_url(self._url) as client:
            return work(client)


class Bucket(Store):
    def __init__(self, server):
        self._files = server.files()
        self._root = f"{server.bucket}/{uuid.uuid4().hex}/"
        self.settings = {"storage": f"s3://{self._root}", "storage_options": server.options()}

    def names(self):
        # SeaweedFS has real folders, so `find` answers for an empty one with the folder itself.
        paths = set(self._files.find(self._root)) - {self._root.rstrip("/")}
        return {path.removeprefix(self._root) for path in paths}

    def read(self, name):
        return self._files.cat_file(self._root + name)

    def write(self, name, data):
        self._files.pipe_file(self._root + name, data)

    def remove(self, name):
        self._files.rm_file(self._root + name)
