"""Which back end runs, on which devices, and at what precision. JAX is imported when a GPU is asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import operator
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from minicaffe import ranks
from minicaffe.errors import CaffeError, quoted
from minicaffe.log import logger

if TYPE_CHECKING:
    import numpy as np

    from minicaffe.backends.ops import Ops

PRECISIONS = ("float32", "tf32", "bfloat16")
INSTALL = 'with an NVIDIA GPU: pip install "minicaffe[cuda12]", or "minicaffe[cuda13]" from driver 580 on'


@dataclasses.dataclass
class Choice:
    gpu: bool = False
    numbers: tuple[int, ...] = (0,)  # of this process's devices
    precision: str = "float32"
    rank: int = 0  # this process, among the `hosts` that train together
    hosts: int = 1

    @property
    def replicas(self) -> int:
        """How many devices train together."""
        return len(self.numbers) * self.hosts if self.gpu else 1

    @property
    def first_replica(self) -> int:
        return len(self.numbers) * self.rank


choice = Choice()


def available() -> list[Any]:
    if not importlib.util.find_spec("jax"):
        return []
    from minicaffe.backends.jax import runtime

    return runtime.local_devices()


@functools.cache
def host(dtype: np.dtype[Any]) -> Ops:
    """The CPU back end."""
    from minicaffe.backends.cpu.ops import CpuOps  # Numba is slow to import

    return CpuOps(dtype)


@functools.cache
def _accelerator(number: int, precision: str, replica: int) -> Ops:
    from minicaffe.backends.jax.ops import JaxOps

    return JaxOps(available()[number], precision, replica)


def current(dtype: np.dtype[Any], place: int = 0) -> Ops:
    """The back end that passes run on. `place` counts among this process's chosen devices."""
    if not choice.gpu:
        return host(dtype)
    if dtype != "float32":
        raise CaffeError(f"GPU mode cannot compute in {dtype}", help="call set_mode_cpu() for this net")
    return _accelerator(choice.numbers[place], choice.precision, choice.first_replica + place)


def set_mode_cpu() -> None:
    """Compute on the CPU, which is the default."""
    if choice.hosts > 1:
        raise CaffeError("a process that has joined other ranks must stay in GPU mode")
    choice.gpu = False


def set_mode_gpu() -> None:
    """Compute on the GPU, in every thread. If there is none, say so once and stay on the CPU."""
    if not available():
        _say_there_is_none()
        return
    _check(choice.numbers)
    choice.gpu = True


@functools.cache
def _say_there_is_none() -> None:
    logger.warning("No GPU is available, so this runs on the CPU. To use one %s", INSTALL)


def set_device(device: int | Iterable[int]) -> None:
    """Choose the GPU that GPU mode uses. Solvers that are made after several are chosen train on them all."""
    numbers = tuple(map(operator.index, device if isinstance(device, Iterable) else [device]))
    _check(numbers)
    choice.numbers = numbers


def _check(numbers: tuple[int, ...]) -> None:
    if not numbers or len(set(numbers)) < len(numbers):
        raise CaffeError(f"name at least one GPU, and each only once; got {list(numbers)}")
    count = len(available())
    for number in numbers:
        if count and not 0 <= number < count:
            present = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
            raise CaffeError(f"there is no GPU {number}: this machine has {present}", help="see device_query")


def set_precision(precision: str) -> None:
    """How GPU mode multiplies: "float32", which is the default, "tf32" or "bfloat16"."""
    if precision not in PRECISIONS:
        raise CaffeError(f"there is no precision {quoted(precision)}", help=f"use {', '.join(PRECISIONS)}")
    choice.precision = precision


@contextlib.contextmanager
def as_replica(place: int) -> Iterator[None]:
    """Have data layers take the share of one of this process's devices, if several train together."""
    before = ranks.solver_rank(), ranks.solver_count()
    now = before if choice.replicas == 1 else (choice.first_replica + place, choice.replicas)
    try:
        ranks.place_solver(*now)
        yield
    finally:
        ranks.place_solver(*before)


def agreed(number: int) -> int:
    """Rank 0's `number`."""
    if choice.hosts == 1:
        return number
    from minicaffe.backends.jax import hosts

    return hosts.number_from_first(number)


def launcher() -> str | None:
    """JAX's name for what started this process, if it is one of several. A batch script's own is not."""
    counts = {"ompi": "OMPI_COMM_WORLD_SIZE", "slurm": "SLURM_STEP_NUM_TASKS"}
    return next((name for name, count in counts.items() if os.environ.get(count, "1") != "1"), None)


def join_ranks(coordinator: str | None = None, rank: int | None = None, count: int | None = None) -> None:
    """Train with other processes, in GPU mode. Under `srun` or `mpirun`, the arguments may be left out."""
    given = None not in (coordinator, rank, count)
    if not (given or launcher()):
        message = "several ranks need a coordinator, a rank and a count of ranks"
        raise CaffeError(message, help="give --coordinator, --rank and --ranks, or start with srun or mpirun")
    if rank is not None and count is not None and not 0 <= rank < count:
        raise CaffeError(f"with {count} ranks, the rank must be from 0 to {count - 1}, got {rank}")
    if not importlib.util.find_spec("jax"):
        raise CaffeError("several ranks need GPUs, but none is available", help=INSTALL)
    from minicaffe.backends.jax import hosts

    choice.rank, choice.hosts = hosts.join(coordinator, rank, count, None if given else launcher())
    if not available():
        raise CaffeError("several ranks need GPUs, but none is available", help=INSTALL)
    set_mode_gpu()


def listed(flag: str) -> list[int]:
    """The devices that a `--gpu` flag names."""
    parts = flag.split(",")
    if flag != "all" and not all(part.strip().isdecimal() for part in parts):
        raise CaffeError(f'--gpu must be a number, a list such as 0,1, or "all"; got {quoted(flag)}')
    if not available():
        raise CaffeError("--gpu was given, but no GPU is available", help=INSTALL)
    return list(range(len(available())) if flag == "all" else map(int, parts))


def select_for_command(
    gpu: str | None,
    solver_wants_gpu: bool,
    precision: str | None = None,
    trains: bool = False,
    device_id: int = 0,
) -> None:
    """Act on `--gpu`, or else on the solver's `solver_mode` and `device_id`. Only training uses several."""
    choice.gpu = choice.hosts > 1
    if gpu or solver_wants_gpu:
        set_device(listed(gpu)[: None if trains else 1] if gpu else device_id)
        set_mode_gpu()
    if not choice.gpu:
        if precision not in (None, "float32"):
            logger.warning("--precision %s has no effect on the CPU, which computes in float32.", precision)
        logger.info("Use CPU.")
        return
    devices = [available()[number] for number in choice.numbers]
    logger.info("Using GPUs %s" if trains else "Use GPU with device ID %s", str(list(choice.numbers))[1:-1])
    for number, device in zip(choice.numbers, devices):
        logger.info("GPU %d: %s", number, device.device_kind)
    set_precision(precision or ("tf32" if trains and devices[0].platform == "gpu" else "float32"))
    advice = "" if precision or choice.precision == "float32" else " (for more, give --precision float32)"
    logger.info("Precision: %s%s", choice.precision, advice)


def describe_devices() -> list[dict[str, str]]:
    if not (devices := available()):
        return []
    from minicaffe.backends.jax.runtime import describe

    return [{"Device id": str(number), **describe(device)} for number, device in enumerate(devices)]
