"""Settings that keep a local Ray from contacting any other host."""

import os
import sys
from pathlib import Path


def offline_environment(home: Path) -> dict[str, str]:
    """The variables for a process that is to have the empty folder `home` as its home.

    Left alone, Ray finds its own address by connecting towards a public one, and asks cloud
    metadata services who hosts it, even with usage statistics off.
    """
    # Only the presence of this file stops the metadata queries.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this makes Ray take the loopback address on every platform.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def keep_ray_offline(home: Path) -> None:
    """Apply `offline_environment` to this process and its children."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads these settings on import: call keep_ray_offline() first")
    os.environ.update(offline_environment(home))
