"""examples/torchrl_dqn.py, with TorchRL's own collector and loss."""

import re

import psutil
import pytest
import torch
from torchrl.objectives import DQNLoss, HardUpdate

import tqasync
from tests.frameworks.documented import changed_code

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_return_rises(output_of, examples, seed):
    last = output_of(examples / "torchrl_dqn.py", "--seed", str(seed))[-1]
    before, after = map(int, re.fullmatch(r"mean return: from (\d+) to (\d+)", last).groups())
    assert before < 30
    assert after > 75  # random actions give about 22, and eight seeds ended above 130


@pytest.fixture
def env(example):
    torch.manual_seed(0)
    return example.make_env(seed=0)


@pytest.fixture
def policy(example, env):
    return example.make_policy(env)


@pytest.fixture
def loss(policy):
    loss = DQNLoss(policy, action_space="one-hot")
    loss.make_value_estimator(gamma=0.9)
    HardUpdate(loss, value_network_update_interval=1)  # without one, the loss warns
    return loss


def td_errors(policy, batch):
    """Computes them without TorchRL's loss, for a target network that equals the policy."""
    network, after = policy[0].module, batch["next"]
    future = network(after["observation"]).amax(dim=1) * ~after["terminated"][:, 0]
    values = (network(batch["observation"]) * batch["action"]).sum(dim=1)
    return values - (after["reward"][:, 0] + 0.9 * future.detach())


def test_the_gradient_has_the_importance_weights(example, env, policy, loss):
    episode = env.rollout(100)
    priorities = torch.arange(1.0, len(episode) + 1)
    with tqasync.sync.open() as tq:
        tq.put("replay", episode, tags=[{"priority": each} for each in priorities.tolist()])
        read = {"task": "learn", "fields": example.FIELDS, "batch_size": 64}
        batch, meta = next(tq.stream("replay", sampler="priority", **read))

    errors = td_errors(policy, batch)
    weights = torch.tensor([tags["priority"] for tags in meta.tags]) ** -example.BETA
    parameters = list(policy.parameters())
    expected = torch.autograd.grad((weights * errors**2).sum() / weights.sum(), parameters)

    updated = example.backward(loss, batch, meta)
    torch.testing.assert_close([each.grad for each in parameters], list(expected))
    torch.testing.assert_close(torch.tensor(updated), errors.abs() + 1e-3)


def test_the_learner_replaces_priorities_and_publishes_weights(example, env, policy):
    episodes = torch.cat([env.rollout(100) for _ in range(5)])
    initial = policy[0].module[0].weight.clone()
    with tqasync.sync.open() as tq:
        tq.put("replay", episodes, tags=[{"priority": 1000.0}] * len(episodes))
        tq.seal("replay")
        example.learn(tq, policy, seed=0)
        priorities = {tags["priority"] for tags in tq.find("replay").tags}
        published = tq.get(tq.find("weights"))["state_dict"][0]
    assert max(priorities) < 100
    assert len(priorities) > len(episodes) / 2
    assert not torch.equal(published["module.0.module.0.weight"], initial)


def test_the_documented_change_runs(env, policy, loss):
    episode = env.rollout(100)
    with tqasync.sync.open() as tq:
        exec(changed_code("TorchRL"), {"tq": tq, "episode": episode, "loss": loss, "torch": torch})
        rows = tq.find("replay")
        expected = td_errors(policy, tq.get(rows)).abs() + 1e-3
    torch.testing.assert_close(torch.tensor([tags["priority"] for tags in rows.tags]), expected)


def test_the_learner_says_that_its_collector_was_killed(python, examples):
    learner = python(examples / "torchrl_dqn.py")
    assert learner.stdout.readline().startswith("episode 0: return")
    for child in psutil.Process(learner.pid).children():
        if "--multiprocessing-fork" in child.cmdline():
            child.kill()
    _, errors = learner.communicate()
    assert learner.returncode == 1
    assert "the collector stopped with exit code -9" in errors
