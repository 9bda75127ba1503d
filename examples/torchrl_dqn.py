"""Train TorchRL's DQN on CartPole, with tqasync as its prioritised replay buffer.

    a collector process --episodes--> replay --draws by priority--> the learner
             ^                           ^--------- TD errors ----------|
             '------------------------ weights -------------------------'

docs/frameworks.md#torchrl walks through this file.
"""

import argparse
import multiprocessing
import signal
import sys
import threading
from statistics import fmean

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymEnv, RewardSum, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import tqasync

FIELDS = ["observation", "action", "next"]  # a parent's name selects all that is nested in it
REPLAY = {"alpha": 0.6, "min_size": 500, "max_size": 50_000, "samples_per_insert": 32}
BATCH_SIZE = 128
BETA = 0.4  # how far the importance weights undo the sampler's bias
PUBLISH_EVERY = 20  # steps


def make_env(seed: int) -> EnvBase:
    env = TransformedEnv(GymEnv("CartPole-v1"), RewardSum())
    env.set_seed(seed)
    return env


def make_policy(env: EnvBase) -> QValueActor:
    sizes = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    network = MLP(*sizes, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    return QValueActor(network, spec=env.action_spec)


def collect(address: str, frames: int, seed: int) -> None:
    """Run the collector, which puts each episode with one row for each transition."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the learner, which stops this
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = make_env(seed)
    policy = make_policy(env)
    exploration = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=frames // 3)
    collector = Collector(
        env,
        TensorDictSequential(policy, exploration),
        frames_per_batch=50,
        total_frames=-1,
        trajs_per_batch=1,
        traj_format="cat",
        auto_register_policy_transforms=False,
    )
    with tqasync.sync.connect(address) as tq:
        for number, episode in enumerate(collector):
            latest = tq.get(tq.find("weights"))
            # The highest priority so far makes it likely that a new row is drawn soon.
            tags = [{"priority": latest["max_priority"].item()}] * len(episode)
            tq.put("replay", episode, tags=tags)  # waits while the learner is behind
            policy.load_state_dict(latest["state_dict"][0])
            exploration.step(len(episode))
            if number % 20 == 0:
                total = episode["next", "episode_reward"][-1].item()
                print(f"episode {number}: return {total:.0f}", flush=True)
            if (frames := frames - len(episode)) <= 0:
                break
    collector.shutdown()


def publish(tq: "tqasync.sync.Queue", policy: QValueActor, max_priority: float) -> None:
    row = {"state_dict": [dict(policy.state_dict())], "max_priority": [max_priority]}
    tq.put("weights", row, keys=["latest"])


def seal_at_exit(tq: "tqasync.sync.Queue", collector: multiprocessing.Process) -> None:
    """End the learner's stream once the collector has stopped, with an error if that failed."""
    collector.join()
    error = f"the collector stopped with exit code {collector.exitcode}"
    tq.seal("replay", error=error if collector.exitcode else None)


def backward(loss: DQNLoss, batch: TensorDict, meta: tqasync.BatchMeta) -> list[float]:
    """Accumulate the gradient of the importance-weighted loss, and return the new priorities."""
    weights = torch.tensor(meta.probabilities) ** -BETA
    batch["priority_weight"] = weights / weights.max()  # `DQNLoss` applies this key
    loss(batch)["loss"].backward()
    return (batch["td_error"].sqrt() + 1e-3).flatten().tolist()  # TorchRL's is the squared error


def learn(tq: "tqasync.sync.Queue", policy: QValueActor, seed: int) -> None:
    """Train the policy until the collector has ended."""
    loss = DQNLoss(policy, double_dqn=True, action_space="one-hot")
    loss.make_value_estimator(gamma=0.99)
    target = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    max_priority = 1.0
    with tq.stream(
        "replay",
        task="learn",
        fields=FIELDS,
        batch_size=BATCH_SIZE,
        sampler="priority",
        sampler_options=REPLAY | {"seed": seed},
    ) as stream:
        for batch, meta in stream:
            priorities = backward(loss, batch, meta)
            optimizer.step()
            optimizer.zero_grad()
            target.step()
            tq.update(meta, tags=[{"priority": priority} for priority in priorities])
            max_priority = max(max_priority, *priorities)
            if meta.step % PUBLISH_EVERY == 0:
                publish(tq, policy, max_priority)


@torch.no_grad()
def mean_return(policy: QValueActor) -> float:
    """Play five episodes without exploration, from fixed starting states, and average them."""
    env = make_env(seed=1000)
    return fmean(env.rollout(500, policy)["next", "reward"].sum().item() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=8000, metavar="N", help="default: 8000")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    args = parser.parse_args()
    if args.frames < REPLAY["min_size"] or args.seed < 0:
        parser.error(f"--frames must be at least {REPLAY['min_size']}, and --seed at least 0")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    policy = make_policy(make_env(args.seed))
    before = mean_return(policy)
    with tqasync.sync.open() as tq:
        tq.declare("replay", tasks=["learn"])
        publish(tq, policy, max_priority=1.0)
        collector = multiprocessing.get_context("spawn").Process(
            target=collect, args=(tq.address, args.frames, args.seed)
        )
        collector.start()
        watcher = threading.Thread(target=seal_at_exit, args=(tq, collector))
        watcher.start()
        try:
            learn(tq, policy, args.seed)
        except tqasync.ProducerFailed as error:
            sys.exit(f"torchrl_dqn: {error}")
        finally:
            collector.kill()
            watcher.join()
    print(f"mean return: from {before:.0f} to {mean_return(policy):.0f}")


if __name__ == "__main__":
    main()
