"""Several processes that train one net, through `jax.distributed`."""

from __future__ import annotations

import atexit
import ipaddress
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from minicaffe.backends.jax import runtime
from minicaffe.errors import CaffeError, quoted
from minicaffe.log import logger

PATIENCE = 60  # seconds without a heartbeat, after which a rank counts as lost


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _may_choose_gpus() -> bool:
    """Where a launcher puts several ranks on a host and shows each all its GPUs, JAX deals them one each."""
    variables = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        is_alone = variables["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    else:
        is_alone = variables.get("SLURM_STEP_NUM_NODES") == variables.get("SLURM_STEP_NUM_TASKS")
    return is_alone or len(variables.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1


def join(
    coordinator: str | None,
    rank: int | None,
    count: int | None,
    gpus: Sequence[int] | None,
    launcher: str | None,
) -> tuple[int, int]:
    """Wait for the other processes, and give this one's rank and their number.

    What is not given comes from `launcher`'s variables. JAX is never left to guess the launcher, since it
    would ask cloud metadata services.
    """
    bind = None
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise CaffeError(f"the coordinator must be HOST:PORT, got {quoted(coordinator)}")
        bind = coordinator if _is_loopback(host) else None  # JAX would listen on every interface
    runtime.configure()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    logger.info("Waiting for the other ranks.", extra={"headline": True})
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            rank,
            local_device_ids=list(gpus or ()) if not launcher or _may_choose_gpus() else None,
            cluster_detection_method=launcher or "deactivate",
            heartbeat_timeout_seconds=PATIENCE,
            coordinator_bind_address=bind,
        )
    except KeyError as error:  # as under Open MPI 5
        message = f"{launcher} did not set {error}"
        raise CaffeError(message, help="give --coordinator HOST:PORT, where HOST runs rank 0") from None
    except (RuntimeError, ValueError) as error:
        cure = "join before any other use of the GPU, and check that every rank can reach the coordinator"
        raise CaffeError(f"could not join the other ranks: {error}", help=cure) from None
    atexit.register(lambda: leave(1) if hasattr(sys, "last_value") else None)  # after an uncaught exception
    if jax.process_index():
        logger.setLevel(logging.ERROR)
    return jax.process_index(), jax.process_count()


def leave(status: int) -> None:
    """End a rank that has failed. On the usual way out JAX waits for the others, while they wait for it."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def from_first(arrays: Any) -> Any:
    """Rank 0's `arrays`, on every rank."""
    with runtime.explained():
        return multihost_utils.broadcast_one_to_all(arrays)


def number_from_first(number: int) -> int:
    return int(from_first(np.array([number], np.uint64).view(np.uint32)).view(np.uint64)[0])


def require_same(number: int, what: str, cure: str) -> None:
    """Raise on every rank, unless all have the same `number`."""
    with runtime.explained():
        numbers = multihost_utils.process_allgather(np.int32(number)).tolist()
    if len(set(numbers)) > 1:
        raise CaffeError(f"the ranks differ in {what}: {', '.join(map(str, numbers))}", help=cure)
