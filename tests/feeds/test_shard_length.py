"""`len` of a shard and of its loader, and the libraries that ask for it."""

import itertools
import pickle
from copy import copy

import pytest
import torch

import tqasync
from tests.feeds.pieces import numbers
from tqasync import DataConfig, ExecutionOptions, StreamingDataLoader


@pytest.fixture
def manage():
    with tqasync.sync.open() as tq:

        def build(source, ranks=1, split="all", **options):
            config = DataConfig(split, ExecutionOptions(**{"batch_size": 4} | options))
            return tqasync.sync.DatasetManager(tq, {"d": source}, config, ranks)

        yield build


@pytest.mark.parametrize(("rows", "ranks"), [(0, 1), (16, 2), (17, 2), (21, 2), (11, 3)])
def test_the_length_is_the_number_of_batches_that_each_rank_gets(manage, rows, ranks):
    choices = [{}, {"micro_batch_size": 2, "sampler": "shuffle"}, {"max_steps": 2}]
    choices.append({"mini_batches": 3, "passes": 2})
    with manage(numbers(rows), ranks) as manager:
        for arguments, tail in itertools.product(choices, ("keep", "pad", "drop")):
            for rank in range(ranks):
                shard = manager.get_dataset_shard("d", rank, tail=tail, **arguments)
                assert len(shard) == len(list(shard)), (arguments, tail)


def test_a_shard_of_all_fields_does_not_wait_for_a_misspelt_one_as_a_tag(manage):
    with manage(numbers(4)) as manager, pytest.raises(tqasync.ConfigError, match="'m' is no field"):
        next(iter(manager.get_dataset_shard("d", 0, balance="m")))


def test_a_copy_knows_its_length_without_a_queue(manage):
    with manage(numbers(9), 2, split=[]) as manager:
        pickled = pickle.dumps(manager.get_dataset_shard("d", 1))
    assert len(StreamingDataLoader(pickle.loads(pickled))) == 3


@pytest.mark.parametrize(
    ("source", "options", "arguments", "why"),
    [
        (lambda: iter(numbers(8)), {}, {}, "cannot be counted before it is read"),
        (lambda: numbers(8), {"transform": copy}, {}, r"ExecutionOptions\(keeps_row_count=True\)"),
        (lambda: numbers(8), {}, {"ack_lag": 1}, "ack_lag expects a trainer to read ahead"),
        (lambda: numbers(8), {}, {"max_wait": 60}, "depends on timing"),
        (lambda: [{"n": [1]}] * 8, {}, {"balance": "n", "max_tokens": 9}, "the rows' lengths"),
    ],
)
def test_an_unknown_length_says_why_and_stops_nothing(manage, source, options, arguments, why):
    with manage(source(), **options) as manager:
        shard = manager.get_dataset_shard("d", 0, **arguments)
        with StreamingDataLoader(shard) as loader:
            for batches in (shard, loader):
                assert batches
                with pytest.raises(TypeError, match=why):
                    len(batches)
            assert len(list(loader)) == 2


def test_other_samplers_and_plain_streams_have_no_length(manage):
    with manage([]) as manager:
        assert StreamingDataLoader(manager.get_dataset_shard("d", 0))
        with pytest.raises(TypeError, match="sampler 'priority' decides"):
            len(manager.get_dataset_shard("d", 0, sampler="priority"))
    with tqasync.sync.open() as tq:
        dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["n"], batch_size=1)
    assert StreamingDataLoader(dataset)
    with pytest.raises(TypeError, match="only a shard of a DatasetManager has one"):
        len(StreamingDataLoader(dataset))


@pytest.mark.parametrize("wrong", [lambda columns: {"n": columns["n"][1:]}, lambda columns: {}])
def test_a_transform_is_held_to_keeping_its_row_count(manage, wrong):
    with manage(numbers(9), transform=copy, keeps_row_count=True) as manager:
        shard = manager.get_dataset_shard("d", 0)
        assert len(shard) == len(list(shard)) == 3
    with (
        manage(numbers(8), transform=wrong, keeps_row_count=True) as manager,
        pytest.raises(tqasync.ProducerFailed, match=r"made [03] rows of 4.*keeps_row_count"),
    ):
        list(manager.get_dataset_shard("d", 0))


def test_torch_tqdm_and_accelerate_get_every_batch(manage):
    from accelerate import Accelerator
    from tqdm import tqdm

    with manage(numbers(9)) as manager:
        shard = manager.get_dataset_shard("d", 0)
        plain = torch.utils.data.DataLoader(shard, batch_size=None, collate_fn=tuple)
        with StreamingDataLoader(shard) as loader:
            prepared = Accelerator(cpu=True).prepare(loader)
            for batches in (plain, tqdm(loader, disable=True), prepared):
                assert len(batches) == 3
                assert [n for batch, _ in batches for n in batch["n"].tolist()] == list(range(9))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # Lightning's advice
@pytest.mark.parametrize("ack_lag", [0, 1])
def test_lightning_resumes_a_shards_loader_from_every_checkpoint(manage, tmp_path, ack_lag):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Rows(lightning.LightningDataModule):
        def __init__(self, shard):
            super().__init__()
            self.loader = StreamingDataLoader(shard)

        def train_dataloader(self):
            return self.loader

        def state_dict(self):
            return self.loader.state_dict()

        def load_state_dict(self, state_dict):
            self.loader.load_state_dict(state_dict)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.steps = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, item, index):
            self.steps.append((self.current_epoch, item[0]["n"].tolist()))
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint=None, callbacks=()):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with manage(numbers(10), shuffle=True) as manager:
            model, rows = Model(), Rows(manager.get_dataset_shard("d", 0, ack_lag=ack_lag))
            with rows.loader:
                trainer.fit(model, rows, ckpt_path=checkpoint, weights_only=True)
        return model.steps

    each_step = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    steps = fit(callbacks=[each_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    assert [epoch for epoch, _ in steps] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for name, done in [("step=3", 3), ("step=4", 4), ("step=5", 5), ("epoch=1", 6)]:
        assert fit(tmp_path / f"{name}.ckpt") == steps[done:], name
