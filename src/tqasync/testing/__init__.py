"""Conformance suites for plugin authors. They need the extra `testing`, and never import torch."""

import pytest

# Must precede the imports: a failing `assert` then shows its values, as in a test module.
pytest.register_assert_rewrite("tqasync.testing._sampler", "tqasync.testing._storage")

from tqasync.testing._sampler import SamplerSuite, StaticRows  # noqa: E402
from tqasync.testing._storage import Backend, Sites, StorageSuite  # noqa: E402

__all__ = ["Backend", "SamplerSuite", "Sites", "StaticRows", "StorageSuite"]
