"""`nox` runs every check in one virtual environment, and then `lowest` in a copy of that.

nox -- lint types          only these checks
nox -- tests -k capacity   what follows the checks' names goes to pytest
nox -R                     reuse the environment as it is
nox -s lowest              the tests that need no server, at every lower bound
nox -s python313           the same tests on Python 3.13, from conda-forge
nox -s benchmarks          compare with TransferQueue, Redis Streams and Ray
nox -s compat              play the same calls on TransferQueue and on the shim
nox -s frameworks          run inside verl and others, each in an environment of its own
nox -s megatron            compare `sources.gpt` with megatron-core's own builder
nox -s gpu                 the tests that need a CUDA device
nox -s outages             silent hosts and outages, with the default timeouts
nox -s fuzz                ten minutes for each target
nox -s chaos               3,000 faults; after `--` go --seed, --faults, --scenarios and --planted
"""

import os
import shutil
from itertools import takewhile
from pathlib import Path

import nox

nox.options.sessions = ["check"]
# Unlike uv, pip heeds a machine's own choice of torch build, such as one for CPUs.
nox.options.default_venv_backend = "virtualenv"

PINS = "tests/requirements.txt"
LOWEST_PINS = "tests/requirements-lowest.txt"
EXTRAS = ("parquet", "ray", "s3", "testing")
CHECKS = ("lint", "types", "imports", "tests", "examples")


def install(session: nox.Session, *requirements: str) -> None:
    # Torch goes first, or a package that needs it would choose its newest release.
    session.install("torch==2.13.0")
    session.install(*requirements)


@nox.session
def check(session: nox.Session) -> None:
    """Run ruff, mypy, import-linter, the tests and the examples, and by default `lowest`."""
    named = list(takewhile(CHECKS.__contains__, session.posargs))
    chosen, for_pytest = named or CHECKS, session.posargs[len(named) :]
    install(session, "-r", PINS, "-e", f".[{','.join(EXTRAS)}]", "ray[data,train]")

    if "lint" in chosen:
        session.run("ruff", "check")
        session.run("ruff", "format", "--check")
    if "types" in chosen:
        session.run(
            "mypy", "--strict", "src", "tests/typing/program.py", "tests/typing/mistakes.py"
        )
    if "imports" in chosen:
        session.run("lint-imports")
    if "tests" in chosen or "examples" in chosen:
        if "examples" not in chosen:
            for_pytest = ["-m", "not example", *for_pytest]
        elif "tests" not in chosen:
            for_pytest = ["-m", "example", *for_pytest]
        # Hundreds of children import the source, and PYTHONDONTWRITEBYTECODE may be set.
        session.run("python", "-m", "compileall", "-q", "src", "benchmarks")
        session.run("python", "-m", "tests.servers")
        # One process takes all the tests that need Ray, and starts the only cluster.
        session.run("pytest", "--numprocesses=2", "--dist=loadgroup", *for_pytest)
    if not session.posargs:
        session.notify("lowest")


def lower_bounds() -> dict[str, str]:
    """The lower bound of each dependency of the package and of its `EXTRAS`."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *(each for extra in EXTRAS for each in extras[extra])]
    if unbounded := [each for each in declared if ">=" not in each]:
        raise ValueError(f"pyproject.toml gives no lower bound for {unbounded}")
    return dict(each.split(">=") for each in declared)


def run_tests_without_servers(session: nox.Session) -> None:
    session.run(
        *("python", "-m", "pytest", "--numprocesses=2", "--dist=loadgroup"),
        *("-m", "not server and not example", *session.posargs),
        env={"PYTHONDONTWRITEBYTECODE": None},  # so what is imported is compiled, and only once
    )


def link_packages_of_check(session: nox.Session) -> None:
    """Fill a new environment with hard links to the packages of `check`, if that has run.

    This saves installing and compiling them again. pip replaces a file and never writes into one,
    so what it installs here later leaves the other environment as it is.
    """
    environment = Path(session.virtualenv.location)
    (packages,) = environment.glob("lib/*/site-packages")
    installed = environment.with_name("check") / packages.relative_to(environment)
    if (installed / "torch").exists() and not (packages / "torch").exists():
        shutil.rmtree(packages)
        shutil.copytree(installed, packages, copy_function=os.link)


@nox.session
def lowest(session: nox.Session) -> None:
    """Run the tests that need no server at every lower bound. Arguments go to pytest."""
    link_packages_of_check(session)
    install(session, "-r", PINS)
    oldest = [f"{name}=={bound}" for name, bound in lower_bounds().items() if name != "torch"]
    session.install("--no-compile", "-r", LOWEST_PINS, *oldest, "-e", ".")
    run_tests_without_servers(session)


@nox.session(python="3.13", venv_backend="micromamba")
def python313(session: nox.Session) -> None:
    """Run the tests that need no server on Python 3.13. Arguments go to pytest."""
    # PyPI's torch brings gigabytes of CUDA, so pip is told to keep this build for CPUs.
    torch = "2.14.1"
    session.conda_install(f"pytorch={torch}=cpu*", channel="conda-forge")
    lines = Path(PINS).read_text().splitlines()
    pins = [line for line in lines if line and not line.startswith(("#", "torch=="))]
    session.install("--no-compile", f"torch=={torch}", *pins, "-e", ".")
    run_tests_without_servers(session)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Measure tqasync beside its peers. Arguments go to `python -m benchmarks.run`."""
    install(session, "-c", PINS, "-e", ".", "psutil", "pytest", "transferqueue==0.1.11")
    session.run("python", "-m", "benchmarks.run", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the tests that need a CUDA device. Arguments go to pytest."""
    install(session, "-r", PINS, "-e", ".[testing]")
    session.run("pytest", "tests/gpu", *session.posargs)


@nox.session
def outages(session: nox.Session) -> None:
    """Lose a host and ride out outages with the default timeouts. Arguments go to pytest."""
    install(session, "-r", PINS, "-e", ".[testing]")
    session.run("pytest", "tests/server/real_time.py", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the decoders under a memory cap. Arguments go to `python -m tests.fuzz`."""
    install(session, "-c", PINS, "-e", ".")
    session.run("python", "-m", "tests.fuzz", *session.posargs)


@nox.session
def chaos(session: nox.Session) -> None:
    """Kill, pause and cut off the parts of some jobs. Arguments go to `python -m tests.chaos`."""
    install(session, "-c", PINS, "-e", ".", "psutil", "pytest")
    session.run("python", "-m", "tests.chaos", *session.posargs)


@nox.session
def compat(session: nox.Session) -> None:
    """Compare the shim with TransferQueue. After `--` go --seeds, --no-programs and --record."""
    packages = {"original": "transferqueue==0.1.11", "shim": "./shim"}
    install(session, "-c", PINS, "-e", ".[ray]", "pytest", packages["original"])
    # They share their dependencies, and neither sees the other.
    session.run("python", "-m", "pip", "uninstall", "--yes", "transferqueue", silent=True)
    folders = [f"{session.create_tmp()}/{name}" for name in packages]
    for folder, package in zip(folders, packages.values(), strict=True):
        session.install("--no-deps", "--upgrade", "--target", folder, package)
    folders[-1] += "/tqasync_shim"  # Python reads no `.pth` file in such a folder
    comparison = "tests.integrations.transfer_queue.compat"
    session.run("python", "-m", comparison, *folders, *session.posargs)


# verl's trainer also imports these three of its extra `verl-core`, whose others need a GPU stack.
VERL = ["verl==0.9.1", "transferqueue==0.1.11", "cachetools", "fastapi", "uvicorn", "hatchling"]
SWITCH = [".[ray]", "./shim"]
TRL = ["trl==1.21.0", "transformers==5.27.1", "accelerate==1.16.0", "datasets==5.2.0"]

# Each environment's tests in tests/frameworks, and what it installs, one `pip install` at a time.
FRAMEWORKS = {
    "verl": ("verl", [VERL, SWITCH]),
    "verl-after-shim": ("verl", [SWITCH, VERL, [".[verl]"]]),
    "transformers": ("transformers", [[*TRL, ".[transformers]"]]),
    "transformers-lowest": (
        "transformers/test_trainer.py",  # TRL needs newer releases
        [["transformers==4.56.0", "accelerate==1.10.0", ".[examples,transformers]"]],
    ),
    "trl": ("trl", [[*TRL, "."]]),
    "torchrl": ("torchrl", [["torchrl==0.15.0", "tensordict==0.15.7", "gymnasium==1.4.0", "."]]),
}


@nox.session
@nox.parametrize("environment", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def frameworks(session: nox.Session, environment: str) -> None:
    """Run tqasync inside a framework's real packages. Arguments go to pytest."""
    folder, installs = FRAMEWORKS[environment]
    tools = ["hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
    install(session, "-c", PINS, *tools)
    for requirements in installs:
        session.install("torch==2.13.0", *requirements)
    session.run("python", "-m", "pytest", f"tests/frameworks/{folder}", *session.posargs)


@nox.session
def megatron(session: nox.Session) -> None:
    """Compare `sources.gpt` with megatron-core's builder. After `--` go --cases and --record."""
    install(session, "-c", PINS, "-e", ".", "megatron-core==0.16.1")
    session.run("python", "-m", "tests.sources.compare_with_megatron", *session.posargs)
