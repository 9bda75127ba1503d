"""What TorchRL's collector and environments make comes back from a queue exactly."""

from itertools import islice

import pytest
import torch
from tensordict import lazy_stack
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, SerialEnv, StepCounter, TransformedEnv


def make_env(name="CartPole-v1"):
    env = TransformedEnv(GymEnv(name), StepCounter(max_steps=30))
    env.append_transform(InitTracker()).set_seed(0)
    return env


def collect(env, count=1, **options):
    torch.manual_seed(0)
    collector = Collector(env, frames_per_batch=20, total_frames=-1, **options)
    collected = list(islice(collector, count))
    collector.shutdown()
    return collected


def leaves(data):
    return {
        key: (value.dtype, value.shape, value.numpy().tobytes())
        for key, value in data.items(include_nested=True, leaves_only=True)
    }


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
async def test_the_priority_sampler_draws_the_transitions_that_were_collected(tq, name):
    episodes = collect(make_env(name), 4, trajs_per_batch=1, traj_format="cat")
    ids = []
    for episode in episodes:
        ids += (await tq.put("replay", episode, tags=[{"priority": 1}] * len(episode))).ids
    transitions = torch.cat(episodes)
    assert {("next", "reward"), ("collector", "traj_ids")} < leaves(transitions).keys()

    fields = list(transitions.keys())
    batch, meta = await anext(
        tq.stream("replay", task="learn", fields=fields, batch_size=256, sampler="priority")
    )
    expected = transitions[[ids.index(id) for id in meta.ids]]
    assert leaves(batch) == leaves(expected)
    assert batch.batch_size == batch["next"].batch_size == expected.batch_size


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: SerialEnv(2, make_env), {}),
        (make_env, {"trajs_per_batch": 3, "traj_format": "padded"}),
    ],
    ids=["several environments", "padded episodes"],
)
async def test_a_time_axis_is_kept_in_each_row(tq, env, options):
    (collected,) = collect(env(), **options)
    batch = await tq.get(await tq.put("replay", collected))
    assert leaves(batch) == leaves(collected)
    assert batch.batch_size == collected.batch_size[:1]

    batch.auto_batch_size_(2).refine_names(None, "time")
    assert (batch.batch_size, batch.names) == (collected.batch_size, collected.names)
    assert leaves(batch["next"][:, -1]) == leaves(collected["next"][:, -1])


async def test_a_lazy_stack_of_episodes_has_one_ragged_row_for_each(tq):
    env = make_env("Pendulum-v1")
    episodes = [env.rollout(length) for length in (5, 9, 2)]
    batch = await tq.get(await tq.put("replay", lazy_stack(episodes)))
    assert set(batch.keys(include_nested=True, leaves_only=True)) == leaves(episodes[0]).keys()
    for key in leaves(episodes[0]):
        expected = [episode[key] for episode in episodes]
        torch.testing.assert_close(list(batch[key].unbind()), expected, rtol=0, atol=0)
