"""How many cores and how much memory this process may use: the machine's, or its container's if less."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def cores() -> int:
    """A container may see every core but be allowed only a few cores' time."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


@functools.cache
def memory() -> int | None:
    """In bytes, or None if the system does not say."""
    sizes = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        sizes += _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
    return min((size for size in sizes if size > 0), default=None)


def _numbers(group: Path, *names: str) -> list[int]:
    """What these files hold; nothing if one is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (group / name).read_bytes().split()]
    except (OSError, ValueError):
        return []


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of their parents, whose limits bind it too."""
    try:
        memberships, mounts = (
            os.fsdecode((PROCESS / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        fields = line.split(" ")
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # In a container the mount may start at the group itself, under a name from outside.
            steps = paths[kind].relative_to(root).parts if paths[kind].is_relative_to(root) else ()
            yield from (Path(point, *steps[:depth]) for depth in range(len(steps) + 1))
