"""Which back end runs, on which devices, and at what precision. JAX is imported when a GPU is asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from minicaffe import ranks
from minicaffe.errors import CaffeError, quoted
from minicaffe.log import logger

if TYPE_CHECKING:
    import numpy as np

    from minicaffe.backends.ops import Ops

PRECISIONS = ("float32", "tf32", "bfloat16")
INSTALL = 'an NVIDIA GPU needs: pip install "minicaffe[cuda12]", or "minicaffe[cuda13]" from driver 580 on'
# The variables in which launchers give a process its rank and the count of ranks.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH, Intel MPI, Microsoft MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("RANK", "WORLD_SIZE"),  # torchrun
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", ""),  # these two give no count
    ("PALS_RANKID", ""),
)


@dataclasses.dataclass
class Choice:
    gpu: bool = False
    numbers: tuple[int, ...] = (0,)  # of this process's devices
    precision: str = "float32"
    winograd: bool = True
    is_plain: bool = False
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
    logger.warning("No GPU is available, so this runs on the CPU (%s).", INSTALL)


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
    """How nets multiply: "float32", which is the default, "bfloat16", or on a GPU "tf32".

    Weights, their history, statistics and losses stay in float32.
    """
    if precision not in PRECISIONS:
        raise CaffeError(f"there is no precision {quoted(precision)}", help=f"use {', '.join(PRECISIONS)}")
    choice.precision = precision


@functools.cache
def cpu_can_use_bfloat16() -> bool:
    """If not, it says so, once."""
    from minicaffe.backends.cpu.runtime.emitter import HAS_BFLOAT16

    if not HAS_BFLOAT16:
        logger.warning("This processor has no instructions for bfloat16, so it computes in float32.")
    return HAS_BFLOAT16


def set_plain_execution(enabled: bool) -> None:
    """Whether passes run op by op as they were traced, with every blob kept. It is for finding faults."""
    choice.is_plain = bool(enabled)


def set_winograd(enabled: bool) -> None:
    """Whether the CPU may convolve by Winograd's algorithm, which is faster but rounds more than Caffe."""
    choice.winograd = bool(enabled)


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


def launched_place() -> tuple[int | None, int | None] | None:
    """This process's rank and the count of ranks, as far as any launcher tells them. None if it is alone."""
    for names in _LAUNCHERS:
        rank, count = (
            int(text) if (text := os.environ.get(name, "")).isdecimal() else None for name in names
        )
        if (count or 0) > 1 or (rank and not names[1]):
            return rank, count
    return None


def join_ranks(
    coordinator: str | None = None,
    rank: int | None = None,
    count: int | None = None,
    gpus: Sequence[int] | None = None,
) -> None:
    """Train with other processes, on `gpus` or else all of this one's. `srun` and `mpirun` tell the rest."""
    if coordinator and not launcher() and (place := launched_place()):
        rank, count = (place[0] if rank is None else rank), count or place[1]
    given = None not in (coordinator, rank, count)
    if not (given or launcher()):
        message = "several ranks need a coordinator, a rank and a count of ranks"
        raise CaffeError(message, help="give --coordinator, --rank and --ranks, or start with srun or mpirun")
    if rank is not None and count is not None and not 0 <= rank < count:
        raise CaffeError(f"with {count} ranks, the rank must be from 0 to {count - 1}, got {rank}")
    if importlib.util.find_spec("jax"):
        from minicaffe.backends.jax import hosts

        choice.rank, choice.hosts = hosts.join(coordinator, rank, count, gpus, None if given else launcher())
    if not available():
        raise CaffeError("several ranks need GPUs, but none is available", help=INSTALL)
    set_device(range(len(gpus or available())))  # the others are now hidden
    set_mode_gpu()


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a command's flags ask for."""

    gpu: str | None = None
    precision: str | None = None
    coordinator: str | None = None
    rank: int | None = None
    ranks: int | None = None

    def flags(self) -> list[str]:
        given = ((name, value) for name, value in vars(self).items() if value not in (None, ""))
        return [word for name, value in given for word in (f"--{name}", str(value))]

    def numbers(self) -> list[int] | None:
        """The devices that `gpu` names, unless it names all or none."""
        if not self.gpu or self.gpu == "all":
            return None
        if not all(part.strip().isdecimal() for part in self.gpu.split(",")):
            message = f'--gpu must be a number, a list such as 0,1, or "all"; got {quoted(self.gpu)}'
            raise CaffeError(message)
        return list(map(int, self.gpu.split(",")))

    def select(self, trains: bool = False, solver_gpu: int | None = None, precision: str = "float32") -> None:
        """Act on the flags, or else on the GPU that a solver asks for.

        Only training uses several devices. `precision` is the default for a real GPU.
        """
        numbers, wants_gpu = self.numbers(), bool(self.gpu) or solver_gpu is not None
        named = (self.coordinator, self.rank, self.ranks) != (None, None, None)
        set_mode_cpu()
        if trains and self.ranks != 1 and (named or (wants_gpu and launcher())):
            join_ranks(self.coordinator, self.rank, self.ranks, numbers)
        elif trains and self.ranks != 1 and launched_place():
            message = "a launcher has started this process as one of several, and each would train alone"
            together = "--coordinator HOST:PORT" if wants_gpu or not launcher() else "--gpu"
            cure = f"to train together on GPUs, give {together}; for independent runs, give --ranks 1"
            raise CaffeError(message, help=cure)
        elif self.gpu:
            if not available():
                raise CaffeError("--gpu was given, but no GPU is available", help=INSTALL)
            set_device((numbers or range(len(available())))[: None if trains else 1])
            set_mode_gpu()
        elif solver_gpu is not None:
            set_device(solver_gpu)
            set_mode_gpu()
        if not choice.gpu:
            set_precision(self.precision or "float32")
            logger.info("Use CPU.")
            if self.precision == "tf32":
                logger.warning("Only GPUs have tf32, so this computes in float32.")
            elif self.precision == "bfloat16" and cpu_can_use_bfloat16():
                logger.info("Computing in bfloat16.", extra={"headline": True})
            return
        device, listing = available()[choice.numbers[0]], ", ".join(map(str, choice.numbers))
        logger.info("Using GPUs %s" if trains else "Use GPU with device ID %s", listing)
        set_precision(self.precision or (precision if device.platform == "gpu" else "float32"))
        several = f"{choice.replicas} x " if choice.replicas > 1 else ""
        notes = ", each with a batch of its own" if several else ""
        if choice.precision != "float32" and not self.precision:
            notes += " (--precision float32 is slower and more exact)"
        line = f"Computing in {choice.precision} on {several}{device.device_kind}{notes}."
        logger.info("%s", line, extra={"headline": True})


def describe_devices() -> list[dict[str, str]]:
    if not (devices := available()):
        return []
    from minicaffe.backends.jax.runtime import describe

    return [{"Device id": str(number), **describe(device)} for number, device in enumerate(devices)]
