"""A container's limits, read from mock cgroup trees."""

import os

import pytest
import sketch

from minicaffe import CaffeError
from minicaffe.backends import limits

GIB = 1 << 30
V1 = "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a\n0::/"
V1_MOUNTS = [("memory", "cgroup", "rw,memory"), ("cpu", "cgroup", "rw,cpu,cpuacct")]
V2_MOUNTS = [("all", "cgroup2", "rw")]


def v1_files(group, memory, quota):
    return {
        f"memory/{group}/memory.limit_in_bytes": memory,
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100_000,
    }


V2_NESTED = {
    "all/job/memory.max": 2 * GIB,
    "all/job/cpu.max": "300000 100000",
    "all/job/step/memory.max": "max",
    "all/job/step/cpu.max": "max 100000",
}
CASES = {  # memberships, the mounts' root, mounts, files, GiB, cores
    "v2": ("0::/", "/", V2_MOUNTS, {"all/memory.max": GIB, "all/cpu.max": "150000 100000"}, 1, 2),
    "v2_limit_on_a_parent": ("0::/job/step", "/", V2_MOUNTS, V2_NESTED, 2, 3),
    "v1_from_the_host": (V1, "/", V1_MOUNTS, v1_files("docker/a", GIB, 50_000), 1, 1),
    "v1_in_docker": (V1, "/docker/a", V1_MOUNTS, v1_files(".", 3 * GIB, 400_000), 3, 4),
    "v1_unlimited": (V1, "/", V1_MOUNTS, v1_files("docker/a", 1 << 62, -1), 64, 16),
    "no_cgroups": ("", "/", [], {}, 64, 16),
}


@pytest.mark.parametrize("memberships, root, mounts, files, gib, cores", CASES.values(), ids=list(CASES))
def test_the_tightest_limit_holds(tmp_path, monkeypatch, memberships, root, mounts, files, gib, cores):
    lines = [f"30 20 0:3 {root} {tmp_path / at} rw shared:9 - {kind} x {how}" for at, kind, how in mounts]
    for name, text in {**files, "cgroup": memberships, "mountinfo": "\n".join(lines)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(limits, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get, raising=False)
    assert (limits.memory.__wrapped__(), limits.cores()) == (gib * GIB, cores)


def test_a_net_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: GIB)
    with pytest.raises(CaffeError, match="at least 2.0 GiB, and this machine or container has 1.0 GiB"):
        sketch.net(f"in Input > x input_param {{ shape {{ dim: {GIB // 2} }} }}")
