"""Starting JAX, and saying what its failures mean."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax

from minicaffe.errors import CaffeError


@functools.cache
def configure() -> None:
    """Defaults that yield to the user's own settings. JAX reads them when it first looks for devices."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")  # now only a ceiling
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "minicaffe", "xla"))
    # It would say that there may be a GPU, which we say better.
    logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "Falling back to cpu" not in record.msg)


def local_devices() -> list[Any]:
    """This process's accelerators. The CPU counts as one only if JAX_PLATFORMS names it."""
    configure()
    named = os.environ.get("JAX_PLATFORMS")
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # the second, when a named platform has no plug-in
        cure = f"JAX_PLATFORMS is {named}" if named else "check the driver with nvidia-smi"
        raise CaffeError(f"JAX could not start. {error}".strip(), help=cure) from None
    return [device for device in devices if named or device.platform != "cpu"]


def describe(device: Any) -> dict[str, str]:
    facts = {"Name": device.device_kind, "Platform": device.platform}
    if capability := getattr(device, "compute_capability", None):
        facts["Major revision number"], _, facts["Minor revision number"] = str(capability).partition(".")
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        facts["Usable global memory"] = str(limit)
    return facts


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error).partition("\n")[0]
        if text.startswith("RESOURCE_EXHAUSTED"):
            cure = "use a smaller batch, with iter_size to keep the effective one, or --precision bfloat16"
            raise CaffeError(f"the device is out of memory: {text}", help=cure) from None
        if jax.process_count() > 1 and any(word in text.lower() for word in ("gloo", "nccl", "coordinat")):
            cure = "see the other ranks' output; then start them all again, from the last snapshot"
            raise CaffeError(f"another rank was lost: {text}", help=cure) from None
        raise
