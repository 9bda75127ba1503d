import os

import pytest

from tests.examples.conftest import examples, python  # noqa: F401

# huggingface_hub reads the first as it is imported.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}


@pytest.fixture
def example(examples, monkeypatch):  # noqa: F811
    """The example as a module, which spawned processes can import too."""
    monkeypatch.syspath_prepend(examples)
    import trl_grpo

    return trl_grpo
