"""Back ends: where the arithmetic runs, and on how many threads."""

from __future__ import annotations

import os

from minicaffe.backends import limits
from minicaffe.backends.devices import (
    current,
    describe_devices,
    host,
    join_ranks,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_plain_execution,
    set_precision,
    set_winograd,
)
from minicaffe.errors import CaffeError


def _default_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    return limits.cores()


_threads = _default_threads()


def thread_count() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """Compute on `count` threads. Results do not depend on it."""
    global _threads
    if count < 1:
        raise CaffeError(f"the number of threads must be at least 1, got {count}")
    _threads = count
