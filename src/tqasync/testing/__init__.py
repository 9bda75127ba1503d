"""Conformance suites for plugin authors. They need the extra `testing`, and never import torch."""

import pytest

# Must precede the imports: a failing `assert` then shows its values, as in a test module.
pytest.register_assert_rewrite("tqasync.testing.sampler", "tqasync.testing.storage")

from tqasync.testing.backend import Backend, Sites  # noqa: E402
from tqasync.testing.sampler import SamplerSuite, StaticRows  # noqa: E402
from tqasync.testing.storage import StorageSuite  # noqa: E402

__all__ = ["Backend", "SamplerSuite", "Sites", "StaticRows", "StorageSuite"]
