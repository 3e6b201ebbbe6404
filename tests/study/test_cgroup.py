"""Memory limits are read from mock /proc and /sys/fs/cgroup trees."""

import math

import pytest

from convlab import ConvlabError
from convlab.study.cgroup import read_cgroup_available_bytes
from convlab.study.memory import compute_worker_limit, read_available_bytes
from tests.study.helpers import build_plan

V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


def format_v1_mounts(mount_root):
    return (
        f"37 36 0:33 {mount_root} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
        f"40 36 0:36 {mount_root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    )


def write_tree(root, membership, mounts, cgroup_files):
    files = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    files |= {f"sys/fs/cgroup/{name}": f"{content}\n" for name, content in cgroup_files.items()}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.mark.parametrize(
    ("limit", "usage", "expected"), [(4000, 1500, 2700), (4000, 5000, 0), ("max", 1500, math.inf)]
)
def test_v2_container_subtracts_usage_except_inactive_cache(tmp_path, limit, usage, expected):
    statistics = "anon 1000\nactive_file 300\ninactive_file 200"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}
    write_tree(tmp_path, "0::/\n", V2_MOUNT, files)
    assert read_cgroup_available_bytes(tmp_path) == expected


def test_v2_slurm_task_is_limited_by_tightest_ancestor(tmp_path):
    files = {
        "slurm/job_7/memory.max": 8000,
        "slurm/job_7/memory.current": 7000,
        "slurm/job_7/step_0/memory.max": 4000,
        "slurm/job_7/step_0/memory.current": 500,
        "slurm/job_7/step_0/task_0/memory.max": "max",
        "slurm/job_8/memory.max": 10,
    }
    write_tree(tmp_path, "0::/slurm/job_7/step_0/task_0\n", V2_MOUNT, files)
    assert read_cgroup_available_bytes(tmp_path) == 1000


@pytest.mark.parametrize(
    ("mount_root", "job"), [("/", "memory/slurm/job"), ("/slurm", "memory/job")]
)
def test_v1_limit_is_found_relative_to_mount_root(tmp_path, mount_root, job):
    files = {
        f"{job}/memory.limit_in_bytes": 6000,
        f"{job}/memory.usage_in_bytes": 2500,
        f"{job}/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        f"{job}/step/memory.limit_in_bytes": V1_UNLIMITED,
        f"{job}/step/memory.usage_in_bytes": 100,
    }
    membership = "4:memory:/slurm/job/step\n1:cpu,cpuacct:/\n0::/\n"
    write_tree(tmp_path, membership, format_v1_mounts(mount_root), files)
    assert read_cgroup_available_bytes(tmp_path) == 4000


def test_v1_container_is_limited_by_unmounted_ancestor(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.usage_in_bytes": 100,
        "memory/memory.stat": "hierarchical_memory_limit 3000",
    }
    write_tree(tmp_path, "4:memory:/pod/abc\n", format_v1_mounts("/pod/abc"), files)
    assert read_cgroup_available_bytes(tmp_path) == 2900


def test_system_without_cgroups_has_no_limit(tmp_path):
    assert read_cgroup_available_bytes(tmp_path) == math.inf


def test_cgroup_limit_rejects_study_that_exceeds_it(monkeypatch):
    monkeypatch.setattr("convlab.study.memory.read_cgroup_available_bytes", lambda: 1e8)
    plan = build_plan({"sizes": [10**8], "arithmetics": ["stable", "sequential"]})
    with pytest.raises(ConvlabError, match=r"0\.1 GB is available"):
        compute_worker_limit(plan, read_available_bytes())
    assert compute_worker_limit(plan, 4e9) == 2
