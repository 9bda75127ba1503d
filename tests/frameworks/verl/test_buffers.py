"""Our buffers beside verl's own, on the shim."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transfer_queue as tq
from verl.trainer.ppo.v1 import replay_buffer as theirs

import tqasync
from tests.frameworks.verl.trainer import Trainer, compose, documented_overrides
from tests.integrations.transfer_queue.conftest import start  # noqa: F401
from tqasync.integrations import verl as ours

pytestmark = pytest.mark.usefixtures("started")

STEP = 5


@pytest.fixture
def started(start):  # noqa: F811
    start()


def submit(uid, step=STEP, partition="train"):
    tq.kv_put(uid, partition, tag={"is_prompt": True, "status": "running", "global_steps": step})


def finish(uid, rewards=(0, 1), partition="train"):
    """End a prompt as verl's worker does. It fails if there are no rewards."""
    for session, reward in enumerate(rewards):
        fields = {"rm_scores": torch.tensor([0.0, reward])}
        tq.kv_put(f"{uid}_{session}_0", partition, fields, {"status": "success", "seq_len": 2})
    tq.kv_put(uid, partition, tag={"status": "finished" if rewards else "failure"})


def make(module, name, **arguments):
    defaults = {
        "trainer_mode": "sync" if name == "ReplayBuffer" else "colocate_async",
        "trainer_config": {},
        "max_off_policy_threshold": 3,
        "max_off_policy_strategy": "drop",
        "sampler_kwargs": {},
        "train_batch_size": 2,
        "gen_batch_size": 1,
        "poll_interval": 3600 if module is ours else 0.01,  # so only a wake-up ends our waits
    }
    return getattr(module, f"Woken{name}" if module is ours else name)(**defaults | arguments)


@contextmanager
def ending_prompts_during_waits(buffer, running):
    """End one of the `running` prompts, from another thread, each time that the buffer waits."""
    wait, ending = buffer._wait_for_next_poll, threading.Lock()

    def end(prompt):
        try:
            finish(*prompt)
        finally:
            ending.release()

    def end_one_and_wait(*arguments):
        if not running:
            return wait(*arguments)
        ending.acquire()
        pool.submit(end, running.pop(0))
        result = wait(*arguments)
        with ending:
            return result

    with ThreadPoolExecutor(1) as pool:
        buffer._wait_for_next_poll = end_one_and_wait
        yield


GOOD, FLAT, FAILED = (0, 1), (1, 1), ()
DAPO = {"filter_groups_metric": "reward"}

# Each has the buffer, its arguments, each prompt's step and rewards, and the metric to expect.
SCENARIOS = {
    "sync": ("ReplayBuffer", {}, [(5, GOOD), (4, GOOD), (3, GOOD)], None),
    "sync, a failure stays": ("ReplayBuffer", {}, [(5, FAILED), (4, GOOD)], None),
    "sync, a failure is replaced": (
        "ReplayBuffer",
        {"sync_refill_failed_groups": True},
        [(5, FAILED), (4, GOOD)],
        "rollout_failure/evicted_samples",
    ),
    "sync DAPO": ("ReplayBuffer", DAPO, [(5, FLAT), (4, GOOD)], "discarded_surplus_samples"),
    "async, stale": (
        "ReplayBufferAsync",
        {},
        [(1, GOOD), (2, GOOD), (5, GOOD)],
        "evicted_samples_staleness/mean",
    ),
    "async, waiting for the stale": (
        "ReplayBufferAsync",
        {"max_off_policy_strategy": "wait"},
        [(5, GOOD), (4, GOOD), (1, GOOD)],
        None,
    ),
    "async DAPO and failure": (
        "ReplayBufferAsync",
        DAPO,
        [(5, FLAT), (4, FAILED), (3, GOOD)],
        "filter_groups/evicted_samples",
    ),
}


def play(module, name, arguments, prompts):
    running, refills = [], []

    def add(step, rewards):
        uid = f"p{len(refills)}-{len(running)}"
        submit(uid, step)
        running.append((uid, rewards))

    def refill(count):
        refills.append(count)
        for _ in range(count):
            add(STEP, GOOD)

    for prompt in prompts:
        add(*prompt)
    buffer = make(module, name, refill_fn=refill, **arguments)
    with ending_prompts_during_waits(buffer, running):
        batch, metrics = buffer.sample(STEP, "train", 2)
    left = tq.kv_list()
    tq.get_client().clear_partition("train")
    return metrics, batch.keys, batch.tags, refills, left


@pytest.mark.parametrize(
    ("name", "arguments", "prompts", "metric"), SCENARIOS.values(), ids=SCENARIOS
)
def test_selections_refills_and_metrics_are_verls(name, arguments, prompts, metric):
    expected = play(theirs, name, arguments, prompts)
    assert play(ours, name, arguments, prompts) == expected
    metrics, keys, *_ = expected
    assert keys
    assert any(key.endswith(metric) for key in metrics) if metric else not metrics


def test_validation_is_woken_too():
    buffer = make(ours, "ReplayBuffer")
    submit("v", partition="val")
    with ending_prompts_during_waits(buffer, [("v", GOOD, "val")]):
        assert buffer.sample(STEP, "val", 1)[0].keys == ["v_0_0", "v_1_0"]
    assert buffer.poll_interval == 3600


def test_a_change_that_ends_no_prompt_is_seen_after_the_poll_interval():
    buffer = make(ours, "ReplayBufferAsync", max_off_policy_strategy="wait", poll_interval=0.05)
    submit("stale", step=1)
    submit("fresh")
    finish("fresh")
    assert tq.get_client().wait_for_tag("train", "status", ["finished", "failure"])
    wait = buffer._wait_for_next_poll
    buffer._wait_for_next_poll = lambda *given: tq.kv_clear("stale", "train") or wait(*given)
    assert buffer.sample(STEP, "train", 1)[0].keys == ["fresh_0_0", "fresh_1_0"]


@pytest.mark.filterwarnings("ignore:.*load_extern_type. is deprecated")  # verl calls it
@pytest.mark.parametrize("mode", ["sync", "colocate_async", "separate_async"])
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer.v1.sampler.sync_refill_failed_groups=True"],
        ["algorithm.filter_groups.enable=True", "algorithm.filter_groups.metric=acc"],
    ],
    ids=["default", "refill", "DAPO"],
)
def test_the_custom_sampler_has_every_setting_of_verls_own_buffer(mode, overrides):
    overrides = [f"trainer.v1.trainer_mode={mode}", *overrides]
    default = Trainer(compose(*overrides)).replay_buffer
    trainer = Trainer(compose(*overrides, *documented_overrides()))
    woken = trainer.replay_buffer
    assert type(woken) is getattr(ours, f"Woken{type(default).__name__}")
    assert vars(woken) == vars(default) | {"refill_fn": trainer._add_prompts_to_generate}
    assert trainer.config.trainer.v1.sampler.custom_sampler.path


def test_the_buffer_is_refused_on_the_original(monkeypatch):
    monkeypatch.setattr(tq, "get_client", lambda: None)
    with pytest.raises(tqasync.ConfigError, match="needs the shim"):
        make(ours, "ReplayBuffer")


def test_only_a_trainer_may_call_the_factory():
    with pytest.raises(tqasync.ConfigError, match="for verl's trainer to call"):
        ours.replay_buffer(refill_fn=print)


def test_the_public_names():
    assert ours.__all__ == ["WokenReplayBuffer", "WokenReplayBufferAsync", "replay_buffer"]
