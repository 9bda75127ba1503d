"""The distribution in shim/."""

import importlib
import sys
from importlib import metadata, resources
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tqasync.integrations import transfer_queue as layer
from tqasync.integrations.transfer_queue._config import default_config

SHIM = Path(__file__).parents[3] / "shim"

PATHS = {
    "client": "AsyncTransferQueueClient TransferQueueClient",
    "controller": "TransferQueueController",
    "dataloader": "StreamingDataLoader StreamingDataset",
    "dataloader.streaming_dataloader": "StreamingDataLoader",
    "dataloader.streaming_dataset": "StreamingDataset chunk_batch_fn default_fetch_batch_fn",
    "interface": "init kv_put",
    "metadata": "BatchMeta KVBatchMeta",
    "sampler": "BaseSampler SequentialSampler",
    "sampler.base": "BaseSampler",
    "sampler.grpo_group_n_sampler": "GRPOGroupNSampler",
    "sampler.rank_aware_sampler": "RankAwareSampler",
    "sampler.seqlen_balanced_sampler": "SeqlenBalancedSampler",
    "sampler.sequential_sampler": "SequentialSampler",
    "storage.simple_storage": "SimpleStorageUnit StorageKeyNotFoundError",
    "utils.logging_utils": "get_logger",
}


@pytest.fixture
def load(monkeypatch):
    """Imports the shim, as if this version of the original were installed, or none."""

    def load(original=None):
        def version(name):
            if original is None:
                raise metadata.PackageNotFoundError(name)
            return original

        monkeypatch.setattr(metadata, "version", version)
        return importlib.import_module("transfer_queue")

    monkeypatch.syspath_prepend(SHIM)
    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "transfer_queue"]:
        del sys.modules[name]


def test_the_shim_offers_the_layer_under_the_paths_that_frameworks_import(load):
    shim = load()
    assert shim.__version__ == "0.1.11"
    assert len(shim.__all__) == 29
    assert all(getattr(shim, name) is getattr(layer, name) for name in shim.__all__)
    for path, names in PATHS.items():
        module = importlib.import_module(f"transfer_queue.{path}")
        assert all(hasattr(module, name) for name in names.split())


def test_the_packaged_config_is_the_default(load):
    assert OmegaConf.load(resources.files(load()) / "config.yaml") == default_config()


def test_the_shim_warns_if_the_original_is_installed_too(load):
    with pytest.warns(RuntimeWarning, match="TransferQueue 0.1.11 is installed beside"):
        load("0.1.11")
