"""Makes `import transfer_queue` give tqasync's shim, unless `TQASYNC_SHIM` is 0.

This file is installed as `tqasync_shim/__init__.py`, with the shim in the folder beside it, so no
file is shared with the original. `tqasync_shim.pth` runs `install` as each Python process starts,
so this module imports only what the interpreter has loaded by then.
"""

import os
import sys

_PACKAGE = "transfer_queue"
_VARIABLE = "TQASYNC_SHIM"
_RAY_HOOK = "RAY_RUNTIME_ENV_HOOK"


class ShimFinder:
    """An import finder that looks for `transfer_queue` in this package's folder."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in (_PACKAGE, "ray"):
            return None
        if choice := os.environ.get(_VARIABLE):
            _set_ray_hook()
        if name == "ray":
            return None

        from importlib.machinery import PathFinder

        if choice in (None, "", "1"):
            return PathFinder.find_spec(name, [os.path.dirname(__file__)])
        if choice != "0":
            # Not an ImportError, which frameworks take to mean that TransferQueue is absent.
            raise ValueError(f"{_VARIABLE} is {choice!r}: use 1 for the shim, 0 for the original")
        if (original := PathFinder.find_spec(name)) and original.origin is None:
            raise RuntimeError(
                f"{_VARIABLE}=0 asks for the original TransferQueue, which lacks files that went "
                "with an earlier shim. Run `pip install --force-reinstall --no-deps TransferQueue`"
            )
        return None


def install():
    """Put the finder ahead of the others. Python may read a `.pth` file twice."""
    if ShimFinder not in sys.meta_path:
        sys.meta_path.insert(0, ShimFinder)


def add_choice_to_runtime_env(runtime_env):
    """Return a Ray job's runtime environment with the driver's `TQASYNC_SHIM` in it.

    `ray.init` calls this, since a running cluster's workers inherit only their node's variables.
    """
    if not (choice := os.environ.get(_VARIABLE)):
        return runtime_env
    given = dict(runtime_env or {})
    return given | {"env_vars": {_VARIABLE: choice, **(given.get("env_vars") or {})}}


def _set_ray_hook():
    """Have `ray.init` pass the choice on to workers, or warn if another hook is in the way."""
    hook = f"{__name__}.{add_choice_to_runtime_env.__name__}"
    if (current := os.environ.setdefault(_RAY_HOOK, hook)) != hook:
        import warnings

        warnings.warn(
            f"{_RAY_HOOK} is {current}, so Ray's workers get {_VARIABLE} only if it is among the "
            "`env_vars` of the job's `runtime_env`",
            RuntimeWarning,
            stacklevel=1,
        )
