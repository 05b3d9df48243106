"""Turning Python functions into kernels, compiled once and kept on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.extending import register_jitable

from minicaffe.log import HEADLINE, logger

# Kernels allocate nothing, so they need no reference counting, and they never divide by zero.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _cache_folder() -> str:
    """Named for the sources, because Numba overlooks changes to functions in other files."""
    here = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for source in sorted([*here.rglob("*.py"), here.parent / "rules.py"]):
        digest.update(source.read_bytes())
    home = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "minicaffe", digest.hexdigest()[:16])


CACHE_FOLDER = _cache_folder()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, to run without the GIL."""
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    hosts_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        with contextlib.suppress(RuntimeError):  # nowhere to write: compile in every process
            compiled.enable_caching()
    finally:
        numba.config.CACHE_DIR = hosts_folder
    return compiled


def subroutine(function: Callable[..., Any], **options: Any) -> Any:
    """Let kernels call `function`."""
    return register_jitable(**_OPTIONS, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine that is written into each caller, as one that takes or gives vectors had better be."""
    return subroutine(function, forceinline=True)


@functools.cache
def _announce() -> None:
    logger.info(
        "Compiling kernels for this processor. Later runs will find them in %s", CACHE_FOLDER, extra=HEADLINE
    )


class _Announcer(event.Listener):
    def on_start(self, event: Any) -> None:
        if event.data["dispatcher"].py_func.__module__.startswith("minicaffe."):
            _announce()

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
