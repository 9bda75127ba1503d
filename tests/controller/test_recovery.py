"""What a new state machine does as it starts, and as it takes over from another."""

import pytest

from tests.controller.driver import Driver
from tests.rl import messages
from tqasync import ConfigError
from tqasync import _wire as wire
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync.samplers.fifo import Fifo


def test_no_controller_starts_while_a_message_has_no_route(monkeypatch):
    class Novel(wire.Message, tag="Novel", frozen=True):
        pass

    monkeypatch.setattr(wire, "ToController", wire.ToController | Novel)
    with pytest.raises(NotImplementedError, match=r"no route: \['Novel'\]"):
        Driver()


def test_a_sampler_that_fails_in_a_recovery_gives_a_config_error_that_names_its_task(monkeypatch):
    class Own(Fifo):
        pass

    driver = Driver(samplers={"own": Own})
    client = driver.connect()
    config = messages.config_for(1, batch_size=2, sampler="own")
    client.join(("train", "update", 0), config)
    client.put("train", [dict.fromkeys(config.fields, 0)])

    monkeypatch.setattr(Own, "add", lambda *_: 1 / 0)
    machine = driver.new_machine()
    machine.recover(Snapshot(), driver.facts)
    [(_, eviction)] = machine.run_until_idle().messages
    error = eviction.failure.error()
    assert type(error) is ConfigError
    assert str(error).startswith("task 'update' has failed: sampler 'own' raised ZeroDivisionError")
