"""Pins the public names and signatures: changing anything here breaks users' code."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import tqasync

ERRORS = {
    "SchemaError": ValueError,
    "ConfigError": ValueError,
    "NotFound": KeyError,
    "Sealed": RuntimeError,
    "Full": MemoryError,
    "Timeout": TimeoutError,
    "LeaseLost": RuntimeError,
    "DataLost": OSError,
    "ProducerFailed": RuntimeError,
    "Unauthorized": PermissionError,
    "Disconnected": ConnectionError,
}

CONNECT = (
    "token=None, allow_pickle=None, connect_timeout=None, reconnect_timeout=None, "
    "storage_options=None, shared_memory=None, warn_after=None"
)
OPEN = (
    f"(storage=None, *, samplers=None, {CONNECT}, capacity=None, spill=None, spill_capacity=None, "
    "host=None, port=None, advertise_host=None, grace=None, state_dir=None, fsync=None, "
    "restore=None, public_metrics=None, tls_cert=None, tls_key=None, max_message_size=None, "
    "max_rows=None, max_name_length=None, max_tag_size=None, max_tag_depth=None, max_ranks=None, "
    "max_prefetch=None, max_fields=None, max_partitions=None, max_connections=None, "
    "max_requests=None, max_backlog=None, **settings)"
)
RENDEZVOUS = OPEN.replace("samplers=None,", "samplers=None, timeout=1800.0,")
SHARED = (
    f"{CONNECT}, micro_batch_size=None, sampler='fifo', sampler_options=None, tail='keep', "
    "ack='auto', ack_lag=0, max_steps=None, max_wait=None, timeout=None, pad=None, device=None, "
    "pin_memory=False, max_unacked=None, max_deliveries=None, balance=None, max_tokens=None, "
    "totals=None, progress=False, copy=True, mini_batches=1, passes=1, align=1, record=None"
)
DATASET = f"task, fields, batch_size, {SHARED}, rank=None, epoch=0, prefetch=2, lease_timeout=None"
SHARD = (
    f"(name, rank, *, {SHARED}, task=None, fields=None, batch_size=None, epoch=None, "
    "prefetch=None, **stream_arguments)"
)
WRITER_PUT = (
    "(data=None, *, keys=None, tags=None, groups=None, group_size=None, version=None, shared=None)"
)
SIGNATURES = {
    "open": OPEN,
    "replay": "(url, *, rank=None, storage_options=None, allow_pickle=None)",
    "pack": "(batch, *, align=1, pad=0)",
    "sync.open": OPEN,
    "rendezvous": RENDEZVOUS,
    "sync.rendezvous": RENDEZVOUS,
    "connect": f"(address=None, *, {CONNECT}, **settings)",
    "sync.connect": f"(address=None, *, {CONNECT}, **settings)",
    "stream": f"(*where, {DATASET}, address=None, partition=None, **arguments)",
    "Rank": "(dp_rank, dp_size, replica=0, replicas=1)",
    "Rank.from_env": "(model_parallel=1, *, pipeline_parallel=1)",
    "Rank.from_mesh": "(mesh, dp_dim='dp')",
    "StreamingDataset": f"(address, partition, *, transform=None, {DATASET}, **arguments)",
    "Blend": "(sources, weights=None, size=None, *, cache_dir=None)",
    "Blend.from_list": "(items, size=None, *, cache_dir=None)",
    "Blend.reweight": "(weights, *, at)",
    "split": "(source, shares)",
    "is_shared_path": "(path)",
    "sources.arrow": "(path, *, fields=None, cache_dir=None, storage_options=None)",
    "sources.jsonl": "(path, *, fields=None, encoding=None, cache_dir=None, storage_options=None)",
    "sources.json": (
        "(path, *, fields=None, key=None, encoding=None, cache_dir=None, storage_options=None)"
    ),
    "sources.csv": (
        "(path, *, fields=None, delimiter=None, columns=None, skip_rows=0, quoted=None, "
        "decimal='.', encoding=None, cache_dir=None, storage_options=None)"
    ),
    "sources.text": "(path, *, fields=None, encoding=None, cache_dir=None, storage_options=None)",
    "sources.parquet": "(path, *, fields=None, cache_dir=None, storage_options=None)",
    "sources.gpt": (
        "(data_path, seq_length, *, split, sizes=None, seed=1234, cache_dir=None, "
        "storage_options=None)"
    ),
    "sources.megatron": "(prefix, seq_length=None, *, cache_dir=None, storage_options=None)",
    "Queue.declare": (
        "(partition, *, tasks=None, ragged=None, dtypes=None, producers=None, capacity=None, "
        "max_staleness=None, groups_per_version=None, on_stale=None, paced_by=None, "
        "keep_dropped=None, timeout=None)"
    ),
    "Queue.put": (
        "(partition, data=None, *, keys=None, tags=None, consumes=None, timeout=None, "
        "groups=None, group_size=None, version=None, shared=None)"
    ),
    "Queue.writer": "(partition, *, buffer_size='16MB', timeout=None)",
    "Writer.put": WRITER_PUT,
    "sync.Writer.put": WRITER_PUT,
    "Writer.flush": "()",
    "sync.Writer.flush": "()",
    "Queue.group": (
        "(partition, key, *, consumes=None, timeout=None, deadline=None, shared=None, reserve=None)"
    ),
    "Group.put": "(data=None, *, keys=None, tags=None, version=None, shared=None, timeout=None)",
    "Queue.drop_group": "(partition, key, *, timeout=None)",
    "Queue.set_version": "(partition, version, *, timeout=None)",
    "Queue.wait_version": "(partition, version, *, timeout=None)",
    "Queue.update": "(meta, data=None, *, tags=None, timeout=None)",
    "Queue.stream": (
        "(partition, *, task, fields, batch_size, micro_batch_size=None, rank=None, epoch=0, "
        "sampler='fifo', sampler_options=None, tail='keep', ack='auto', ack_lag=0, prefetch=2, "
        "max_steps=None, max_wait=None, timeout=None, pad=None, device=None, pin_memory=False, "
        "max_unacked=None, max_deliveries=None, balance=None, max_tokens=None, totals=None, "
        "progress=False, copy=True, lease_timeout=None, mini_batches=1, passes=1, align=1, "
        "record=None)"
    ),
    "Feed.reweight": "(weights)",
    "Queue.feed": (
        "(partition, source, *, tasks=None, batch_size=64, transform=None, "
        "workers=Collocated(concurrency=1), epochs=1, shuffle=False, seed=0, ordered=True, "
        "key=None, timeout=None, max_restarts=3, ahead=None, dtypes=None, ragged=None)"
    ),
    "Collocated": "(concurrency=1)",
    "Processes": (
        "(num_workers, *, concurrency=None, devices=None, buffer_size=None, start_method=None)"
    ),
    "Remote": "(num_workers, *, concurrency=None, devices=None, buffer_size=None, nodes=None)",
    "DatasetManager": (
        "(tq, datasets, config=None, world_size=1, *, worker_node_ids=None, key=None)"
    ),
    "DatasetManager.get_dataset_shard": SHARD,
    "sync.DatasetManager.get_dataset_shard": SHARD,
    "DataConfig": "(datasets_to_split='all', execution_options=None, enable_shard_locality=True)",
    "ExecutionOptions": (
        "(workers=Collocated(concurrency=1), transform=None, batch_size=64, shuffle=False, "
        "prefetch=2, *, seed=0, timeout=None, max_restarts=3, dtypes=None, ragged=None, "
        "ordered=True, keeps_row_count=False, max_cpus=None, max_gpus=None)"
    ),
    "Shard.iter_batches": (
        "(*, prefetch_batches=1, batch_size=256, batch_format='default', drop_last=False, "
        "local_shuffle_buffer_size=None, local_shuffle_seed=None)"
    ),
    "Shard.iter_torch_batches": (
        "(*, prefetch_batches=1, batch_size=256, dtypes=None, device='auto', collate_fn=None, "
        "drop_last=False, local_shuffle_buffer_size=None, local_shuffle_seed=None, "
        "pin_memory=False)"
    ),
    "Shard.iter_rows": "()",
    "Queue.ack": "(meta, *, timeout=None)",
    "Queue.release": "(meta, *, error=None, timeout=None)",
    "Queue.find": "(partition, *, keys=None, where=None, fields=None, lost=False, dropped=False, "
    "limit=None, timeout=None)",
    "Queue.get": "(meta, fields=None, *, pad=None, timeout=None)",
    "Queue.seal": "(partition, *, producer=None, error=None, force=False, timeout=None)",
    "Queue.clear": "(target, /, *, timeout=None)",
    "Queue.delete": "(partition, *, timeout=None)",
    "Queue.status": "(*, timeout=None)",
    "Queue.checkpoint": "(url, *, storage_options=None, timeout=None)",
    "Queue.restore": "(url, *, replace=False, storage_options=None, timeout=None)",
    "Queue.aclose": "()",
}


MODULES = {
    "protocols": (
        "Ids Locality PlaceOrder Read Request Rows Sampler SamplerFactory Selection Site Span "
        "Storage StorageFactory SupportsCheckTags SupportsChecks SupportsExplainWait "
        "SupportsFeedWindow SupportsGetNow SupportsLocalUnits SupportsLocality SupportsNeedsTags "
        "SupportsPutNow SupportsPutUndo SupportsRateLimit SupportsRewind SupportsSharedBlobs "
        "SupportsShed SupportsStateDict SupportsUnitRefresh SupportsViews SupportsWholeGroups View"
    ),
    "sources": "IndexedSource Split arrow csv gpt json jsonl megatron parquet text",
    "status": (
        "FieldStatus Finding History PartitionStatus RankStatus Status TaskStatus Totals UnitStatus"
    ),
    "sync": "DatasetManager Feed Group Queue Stream Writer connect open rendezvous",
    "testing": "Backend SamplerSuite Sites StaticRows StorageSuite",
}

# Users configure logging by these names, so they do not follow the modules that use them.
LOGGERS = """
    backends.memory.viewer backends.redis client.connection client.reading.consumer
    client.reading.device client.storage client.writer codec.inputs codec.objects controller.core
    controller.dealing.sampling
    controller.keeping.recorder controller.monitor.monitor controller.sweeper feeds.hand feeds.pool
    integrations.ray.actors integrations.transfer_queue.columns integrations.transfer_queue.counter
    integrations.transfer_queue.dataset integrations.transfer_queue.indexed
    integrations.transfer_queue.keyed integrations.transformers plugins server.control
    server.lender server.listener server.registry sources.cache sources.files sources.tables
"""
PACKAGE = Path(tqasync.__file__).parent


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def test_the_package_exports_exactly_these_names():
    names = {"open", "connect", "stream", "sync", "Queue", "Stream", "BatchMeta", "Rank", "Status"}
    names |= {"StreamingDataset", "StreamingDataLoader", "Storage", "Sampler", "Error", *ERRORS}
    names |= {"Group", "Writer", "pack", "rendezvous", "replay"}
    names |= {"Feed", "Collocated", "Processes", "Remote"}
    names |= {"DatasetManager", "DataConfig", "ExecutionOptions", "Shard"}
    names |= {"Blend", "split", "is_shared_path", "sources"}
    names |= {"QueueContext", "DatasetConfig", "Placement", "Data", "Tags", "FieldKey"}
    names |= {"OpenSettings", "ConnectSettings"}
    names |= {"StreamArguments", "DatasetArguments", "ShardArguments"}
    assert set(tqasync.__all__) == public(tqasync) == names
    assert all(getattr(tqasync, name).__doc__ for name in names)
    with pytest.raises(AttributeError, match="no attribute 'Client'"):
        _ = tqasync.Client


def test_a_type_checker_is_shown_the_same_names_from_the_same_modules():
    nodes = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    shown = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert shown.keys() == set(tqasync.__all__)
    for name, module in shown.items():
        assert getattr(import_module(module), name) is getattr(tqasync, name)


@pytest.mark.parametrize(("name", "names"), MODULES.items())
def test_a_module_exports_exactly_these_names(name, names):
    module = import_module(f"tqasync.{name}")
    assert set(module.__all__) == set(names.split()) <= public(module)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert tqasync.__version__ == project["version"]


def test_the_loggers_have_exactly_these_names():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for argument in re.findall(r"getLogger\((.*?)\)", path.read_text(), re.DOTALL):
            found.add(module if argument == "__name__" else ast.literal_eval(argument.strip()))
    assert found == {f"tqasync.{name}" for name in LOGGERS.split()}


def test_a_queue_and_a_meta_have_exactly_these_members():
    methods = {name.removeprefix("Queue.") for name in SIGNATURES if name.startswith("Queue.")}
    assert public(tqasync.Queue) == {"address", "page_url", *methods}
    assert public(tqasync.Writer) == public(tqasync.sync.Writer) == {"put", "flush"}
    assert public(tqasync.BatchMeta) == {
        *("partition", "ids", "keys", "tags", "fields", "padding"),
        *("groups", "group_ids", "versions", "probabilities", "totals", "drops"),
        *("step", "micro_step", "last_in_step", "mini_step", "last_in_mini_step"),
    }


def test_a_dataset_and_a_shard_have_exactly_these_members():
    of_dataset = {"arguments", "set_epoch"}
    assert public(tqasync.StreamingDataset) == of_dataset
    assert public(tqasync.Shard) == of_dataset | {
        *("in_source_order", "state_dict", "load_state_dict"),
        *("iter_batches", "iter_torch_batches", "iter_rows"),
    }


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_pinned(name):
    parameters = inspect.signature(attrgetter(name)(tqasync)).parameters.values()
    bare = [param.replace(annotation=param.empty) for param in parameters if param.name != "self"]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


@pytest.mark.parametrize(("name", "builtin"), ERRORS.items())
def test_an_error_is_also_the_builtin_that_fits_and_crosses_processes(name, builtin):
    kind = getattr(tqasync, name)
    assert issubclass(kind, tqasync.Error)
    assert issubclass(kind, builtin)
    copy = pickle.loads(pickle.dumps(kind("it's wrong", ids=[1], keys=["k"])))
    assert (type(copy), str(copy), copy.ids, copy.keys) == (kind, "it's wrong", (1,), ("k",))


def test_the_controller_the_server_and_the_command_never_import_torch():
    program = """
import importlib, pkgutil, sys, tqasync
tqasync.Rank, tqasync.BatchMeta, tqasync.Status, tqasync.Storage, tqasync.Sampler
for name in ("_controller", "_server", "cli", "samplers", "backends.memory"):
    package = importlib.import_module(f"tqasync.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(*sorted({"torch", "tensordict", "tqasync._server.service"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output.split() == ["tqasync._server.service"]
