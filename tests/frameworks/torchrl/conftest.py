import warnings

import pytest

from tests.examples.conftest import examples, output_of, python  # noqa: F401

with warnings.catch_warnings(action="ignore"):  # TorchRL warns of its own deprecated classes
    import torchrl.collectors  # noqa: F401


@pytest.fixture
def example(examples, monkeypatch):  # noqa: F811
    """The example as a module, which spawned processes can import too."""
    monkeypatch.syspath_prepend(examples)
    import torchrl_dqn

    return torchrl_dqn
