"""`python -m tests.servers` installs the servers ahead of time, outside any test's timeout."""

import pytest

from tests.servers.programs import CHROMIUM, REDIS, SEAWEEDFS, locate

try:
    print(locate(REDIS), locate(SEAWEEDFS), locate(CHROMIUM), sep="\n")
except pytest.fail.Exception as missing:
    raise SystemExit(missing.msg) from None
