"""Back ends: where the arithmetic runs, and on how many threads."""

from __future__ import annotations

import contextlib
import os

from minicaffe.backends.devices import (
    current,
    describe_devices,
    host,
    join_ranks,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
)
from minicaffe.errors import CaffeError


def _default_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container may see every core but be allowed only a few cores' time, which idle workers would use up.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, -(-quota // period))
    return cores


_threads = _default_threads()


def thread_count() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """Compute on `count` threads. Results do not depend on it."""
    global _threads
    if count < 1:
        raise CaffeError(f"the number of threads must be at least 1, got {count}")
    _threads = count
