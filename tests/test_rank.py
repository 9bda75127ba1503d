import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from tqasync import ConfigError, Rank


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 2), "dp_rank 2 is out of range: with dp_size=2 it is 0 to 1"),
        ((0, 2, 1), "replica 1 is out of range: with replicas=1"),
        ((-1, 2), "dp_rank must be an integer of at least 0"),
        ((0, 0), "dp_size must be an integer of at least 1"),
        (("0", 2), "dp_rank must be an integer.*not '0'"),
        ((0, 2.0), "dp_size must be an integer"),
    ],
)
def test_a_rank_out_of_range_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Rank(*arguments)


def test_an_open_size_admits_any_index():
    rank = Rank(7, None, replica=5, replicas=None)
    assert (rank.dp_rank, rank.dp_size, rank.replica, rank.replicas) == (7, None, 5, None)


def test_from_env_makes_replicas_of_neighbouring_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert Rank.from_env() == Rank(5, 6)
    assert Rank.from_env(model_parallel=2) == Rank(2, 3, replica=1, replicas=2)
    with pytest.raises(ConfigError, match="model_parallel=4 does not divide WORLD_SIZE=6"):
        Rank.from_env(4)
    monkeypatch.delenv("RANK")
    with pytest.raises(ConfigError, match="start the program with torchrun"):
        Rank.from_env()


def test_from_env_gives_every_stage_of_a_pipeline_the_same_rows(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "12")
    ranks = []
    for number in range(12):
        monkeypatch.setenv("RANK", str(number))
        ranks.append(Rank.from_env(model_parallel=2, pipeline_parallel=2))
    assert [rank.dp_rank for rank in ranks] == [0, 0, 1, 1, 2, 2] * 2
    assert [rank.replica for rank in ranks] == [0, 1] * 3 + [2, 3] * 3
    assert {(rank.dp_size, rank.replicas) for rank in ranks} == {(3, 4)}
    with pytest.raises(ConfigError, match="=2 times pipeline_parallel=4 does not divide"):
        Rank.from_env(2, pipeline_parallel=4)
    monkeypatch.setenv("RANK", "12")
    with pytest.raises(ConfigError, match="RANK=12 is out of range for WORLD_SIZE=12"):
        Rank.from_env()


@pytest.fixture
def rank_9_of_12():
    """Torch's own stand-in for a process group, which opens no socket."""
    dist.init_process_group("fake", rank=9, world_size=12, store=FakeStore())
    yield
    dist.destroy_process_group()


def test_from_mesh_repeats_rows_along_every_other_dimension(rank_9_of_12):
    mesh = init_device_mesh("cpu", (2, 3, 2), mesh_dim_names=("pp", "dp", "tp"))
    assert Rank.from_mesh(mesh) == Rank(1, 3, replica=3, replicas=4)
    assert Rank.from_mesh(mesh, dp_dim="pp") == Rank(1, 2, replica=3, replicas=6)
    assert Rank.from_mesh(mesh, dp_dim=("pp", "dp")) == Rank(4, 6, replica=1, replicas=2)
    assert Rank.from_mesh(mesh["dp"]) == Rank(1, 3)
    with pytest.raises(ConfigError, match="not 'data': pass dp_dim="):
        Rank.from_mesh(mesh, dp_dim="data")
    with pytest.raises(ConfigError, match="not part of the mesh"):
        Rank.from_mesh(DeviceMesh("cpu", [0, 1], mesh_dim_names=("dp",)))
