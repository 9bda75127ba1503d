"""A snapshot takes most attributes from their namesakes in the ledger, and must lose none."""

from dataclasses import fields, is_dataclass

import pytest

from tests.rl import messages
from tqasync import _wire as wire
from tqasync._controller.persistence import snapshot
from tqasync._formats.encoding import decode, encode

TASK = ("train", "update", 0)

NOT_BY_NAME = {
    snapshot.Snapshot: {
        "limits", "journaled", "blobs", "usage", "bookkeeping", "being_fed", "retrying",
        "pending_work", "orphan_writers", "reloaded", "facts", "dirty", "keeping_dropped",
    },
    snapshot.SavedPartition: {
        "usage", "bookkeeping", "readers", "table", "coverage", "ids_by_key", "rate_limits",
    },
    snapshot.SavedGroups: {
        "with_prompt", "filtered", "changed", "prompt_sources", "to_review", "awaited_filtered",
    },
    snapshot.SavedTask: {
        "table", "unstarted", "cohorts", "member_records", "rank_holders", "changes", "_counts",
        "warning", "step_bytes", "consenting", "held_prompts",
    },
    snapshot.SavedStep: {"bookkeeping", "bounds"},
    snapshot.SavedMember: {"unacked"},
}  # fmt: skip
"""The live attributes that have no stored namesake: derived, transient, or stored in parts."""


@pytest.fixture
def driver():
    """A controller with groups, a finished step, and a step that a member holds."""
    driver = messages.new_driver()
    client = driver.connect()
    client.declare("train", tasks=("update",))
    messages.put(client, [1] * 5, grouping=wire.FixedGroups(list("aabbc"), 2))
    stream = client.join(TASK, messages.config_for(1, batch_size=1, sampler="group"))
    stream.ask()
    messages.ack(stream, stream.begun[0])
    stream.ask()
    return driver


@pytest.mark.parametrize("kind", NOT_BY_NAME)
def test_every_live_attribute_is_stored_under_its_name_or_known_not_to_be(driver, kind):
    ledger = driver.machine.ledger
    partition = ledger.partitions["train"]
    task = partition.tasks[TASK]
    [step], [member] = task.steps.values(), task.member_records.values()
    objects = ledger, partition, partition.groups, task, step, member
    live = dict(zip(NOT_BY_NAME, objects, strict=True))[kind]
    names = {field.name for field in fields(live)} if is_dataclass(live) else set(vars(live))
    assert names - set(kind.__struct_fields__) == NOT_BY_NAME[kind]


def test_a_recovered_controller_takes_the_same_snapshot(driver):
    saved = encode(driver.machine.snapshot())
    machine = driver.new_machine()
    machine.recover(decode(snapshot.Snapshot, saved), [])
    assert encode(machine.snapshot()) == saved
