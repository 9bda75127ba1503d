"""The memory from which the default capacity is taken, under each layout of cgroups."""

import pytest

from tqasync._host_memory import available_memory

UNLIMITED = "9223372036854771712"  # as cgroup v1 shows it
V2 = "30 24 0:26 {root} {mounts} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "40 36 0:36 {root} {mounts}/memory rw,relatime - cgroup cgroup rw,memory"
CPU = "41 36 0:37 / {mounts}/cpu rw - cgroup cgroup rw,cpu,cpuacct"

LAYOUTS = {
    "a Slurm step, whose job has the limit": (
        "0::/slurm/job_7/step_0/task_0",
        [V2],
        "/",
        {
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/step_0/memory.max": "3000",
            "slurm/job_7/memory.max": "2000",
            "slurm/job_8/memory.max": "1000",
        },
    ),
    "a systemd slice that throttles": (
        "0::/user.slice/run-a:b.scope",
        [V2],
        "/",
        {"user.slice/memory.high": "2000", "user.slice/run-a:b.scope/memory.max": "3000"},
    ),
    "a container with a cgroup namespace": ("0::/", [V2], "/", {"memory.max": "2000"}),
    "a container that mounts its own part": (
        "4:memory:/docker/abc/inner",
        [V1],
        "/docker/abc",
        {"memory/memory.limit_in_bytes": "3000", "memory/inner/memory.limit_in_bytes": "2000"},
    ),
    "a container whose pod has the limit": (
        "4:memory:/pod/abc",
        [V1],
        "/pod/abc",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": "cache 5\nhierarchical_memory_limit 2000\ntotal_rss 9",
        },
    ),
    "v1 beside other controllers": (
        "4:memory:/job/step\n2:cpu,cpuacct:/other\n1:name=systemd:/other\n0::/other",
        [CPU, V1],
        "/",
        {
            "memory/job/step/memory.limit_in_bytes": UNLIMITED,
            "memory/job/memory.limit_in_bytes": "2000",
            "memory/other/memory.limit_in_bytes": "1000",
        },
    ),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lowest_limit_of_a_process_and_its_ancestors_counts(tmp_path, layout):
    cgroups, mounts, root, limits = LAYOUTS[layout]
    write(tmp_path / "control groups", limits)
    mountinfo = "\n".join(mounts).format(root=root, mounts=f"{tmp_path}/control\\040groups")
    proc = {"self/cgroup": cgroups, "self/mountinfo": mountinfo, "meminfo": "MemAvailable:  8 kB"}
    write(tmp_path, proc)
    assert available_memory(tmp_path) == 2000


@pytest.mark.parametrize("character", ["\r", "\f", "\u2028"])
def test_a_name_may_hold_what_python_takes_for_a_line_break(tmp_path, character):
    mount = V2.format(root="/", mounts=tmp_path / f"cgroup{character}s")
    write(tmp_path, {"self/cgroup": f"0::/a{character}job", "self/mountinfo": mount})
    write(tmp_path, {f"cgroup{character}s/a{character}job/memory.max": "2000"})
    assert available_memory(tmp_path) == 2000


def test_without_cgroups_the_hosts_free_memory_counts(tmp_path):
    assert available_memory(tmp_path) > 1 << 20
    write(tmp_path, {"meminfo": "MemTotal:  90 kB\nMemAvailable:  8 kB"})
    assert available_memory(tmp_path) == 8192
