"""What runs programs: a tape of kernel calls on the CPU, and `jax.jit` on a GPU."""

from __future__ import annotations

from minicaffe.backends.devices import cpu_can_use_bfloat16
from minicaffe.backends.ops import Ops
from minicaffe.executors.base import Executor


def executor_for(ops: Ops, is_plain: bool, precision: str = "float32") -> Executor:
    """A new one. Each kind is imported here, since Numba and JAX are slow to load."""
    if ops.compiles:
        from minicaffe.executors.jax import JaxExecutor

        return JaxExecutor(ops, is_plain)
    from minicaffe.executors.cpu import CpuExecutor

    return CpuExecutor(ops, is_plain, precision == "bfloat16" and cpu_can_use_bfloat16())
