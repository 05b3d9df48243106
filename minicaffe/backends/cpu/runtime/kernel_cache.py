"""Compiled kernels on disk. Whatever is wrong with a file or a folder costs a recompile, and nothing more.

Numba's own cache trusts its files, and overlooks changes to the functions that a kernel calls. Here a file
starts with a checksum, and its name stands for the sources, the compiler, the processor and the arguments.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize

from minicaffe.backends.cpu.runtime import sources
from minicaffe.log import HEADLINE, logger
from minicaffe.version import VERSION

CHECKSUM = hashlib.sha256().digest_size


@functools.cache
def folders() -> list[Path]:
    """The user's cache, and then the package's own, for those who have no home that they can write in."""
    here = Path(__file__).parents[1]
    home = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = [] if home.startswith("~") else [Path(home, "minicaffe").absolute()]
    return [place / VERSION for place in (*places, here / "__pycache__")]


@functools.cache
def _announce() -> None:
    text = "Compiling kernels for this processor. Later runs will find them in %s"
    logger.info(text, folders()[0], extra=HEADLINE)


class KernelCache(caching.NullCache):
    """What a Numba dispatcher asks before it compiles `function`, and tells afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module, self.name = function.__module__, function.__qualname__
        self.sources = sources.digest(self.module)  # now, as the files may change while the process runs

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in folders():
            with contextlib.suppress(OSError):
                content = (folder / name).read_bytes()
                if content[:CHECKSUM] == _checksum(name, content[CHECKSUM:]):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(content[CHECKSUM:]))
        _announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        name, payload = self._file_name(signature, result.codegen), serialize.dumps(result._reduce())
        for folder in folders():
            partial = folder / f".{os.urandom(8).hex()}.part"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(_checksum(name, payload) + payload)
                partial.replace(folder / name)
                return
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()

    def _file_name(self, signature: Any, codegen: Any) -> str:
        tools = (
            sys.version,
            numba.__version__,
            llvmlite.__version__,
            numba.config.OPT,
            numba.config.BOUNDSCHECK,
        )
        key = repr(
            (self.module, self.sources, signature, codegen.magic_tuple(), tools)
        )  # which has the processor's features
        return f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
