"""The layer on an embedded queue, so that most of its tests need no Ray cluster."""

from contextlib import AsyncExitStack, ExitStack

import pytest
from omegaconf import OmegaConf

import tqasync
from tqasync._async.portal import LoopThread
from tqasync._settings import Settings
from tqasync.integrations import transfer_queue
from tqasync.integrations.transfer_queue import _lifecycle as lifecycle
from tqasync.integrations.transfer_queue._index_service import serve_index
from tqasync.integrations.transfer_queue.store import SAMPLERS


@pytest.fixture
def start(monkeypatch):
    """Stands in for `init`, and likewise returns the config."""
    with ExitStack() as stack:

        def start(sampler=None, *, polling=True, row_limit=None, reservation=1):
            queue = stack.enter_context(tqasync.sync.open(capacity="256MB", samplers=SAMPLERS))
            server = serve_index(
                queue.address,
                Settings.load(),
                sampler or transfer_queue.SequentialSampler(),
                polling=polling,
                row_limit=row_limit,
                reservation=reservation,
            )
            thread, serving = LoopThread("index-service"), AsyncExitStack()
            stack.callback(thread.stop)
            info = thread.call(serving.enter_async_context(server))
            stack.callback(lambda: thread.call(serving.aclose()))
            client = transfer_queue.TransferQueueClient("test", info)
            stack.callback(client.close)
            monkeypatch.setattr(lifecycle._process, "client", client)
            config = {"controller": {"zmq_info": info}}
            return OmegaConf.create(config, flags={"allow_objects": True})

        yield start


@pytest.fixture
def layer(start):
    """The package, started in polling mode."""
    start()
    return transfer_queue
