"""Back ends: where the arithmetic runs, and on how many threads."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from minicaffe.errors import CaffeError
from minicaffe.log import logger

if TYPE_CHECKING:
    import numpy as np

    from minicaffe.backends.ops import Ops


def _default_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_threads = _default_threads()


def thread_count() -> int:
    return _threads


def set_num_threads(count: int) -> None:
    """Compute on `count` threads. Results do not depend on it."""
    global _threads
    if count < 1:
        raise CaffeError(f"the number of threads must be at least 1, got {count}")
    _threads = count


@functools.cache
def host(dtype: np.dtype[Any]) -> Ops:
    """The CPU back end."""
    from minicaffe.backends.cpu.ops import CpuOps  # Numba is slow to import

    return CpuOps(dtype)


def current(dtype: np.dtype[Any]) -> Ops:
    """The back end that passes run on."""
    return host(dtype)


def set_mode_cpu() -> None:
    """Compute on the CPU, which is the default."""


@functools.cache
def set_mode_gpu() -> None:
    logger.warning("No GPU is available, so this runs on the CPU.")


def set_device(device: int) -> None:
    """Choose the GPU that GPU mode uses."""


def select_for_command(gpu: str | None, solver_wants_gpu: bool) -> None:
    if gpu:
        raise CaffeError("--gpu was given, but no GPU is available")
    if solver_wants_gpu:
        set_mode_gpu()
    logger.info("Use CPU.")


def describe_devices() -> list[dict[str, str]]:
    return []
