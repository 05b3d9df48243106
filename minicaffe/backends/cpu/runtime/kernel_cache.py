"""Compiled kernels on disk. Whatever is wrong with a file or a folder costs a recompile, and nothing more.

A file starts with a checksum. Its name stands for the sources, the compiler, the processor and the arguments.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from minicaffe.backends.cpu.runtime import machine_code
from minicaffe.backends.cpu.runtime.machine_code import ObjectCode
from minicaffe.version import VERSION

CHECKSUM = hashlib.sha256().digest_size


@functools.cache
def folders() -> list[Path]:
    """The user's cache, and then the package's own, for those who have no home that they can write in."""
    home = (
        os.environ.get("NUMBA_CACHE_DIR")
        or os.environ.get("XDG_CACHE_HOME")
        or os.path.expanduser("~/.cache")
    )
    places = [] if home.startswith("~") else [Path(home, "minicaffe").absolute()]
    return [place / VERSION for place in (*places, Path(__file__).parents[1] / "__pycache__")]


def writable_folder() -> Path | None:
    """Where `write` will put its files."""
    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (probe := folder / f".{os.urandom(8).hex()}.part").touch()
            probe.unlink()
            return folder
    return None


@functools.cache
def _tools() -> tuple[object, ...]:
    numba: Any = importlib.util.find_spec("numba")
    version = Path(numba.origin).with_name("_version.py")  # read, since importing it would import Numba
    return (
        sys.version,
        binding.get_process_triple(),
        llvmlite.__version__,
        version.read_bytes() if version.is_file() else None,
        os.environ.get("NUMBA_BOUNDSCHECK"),
    )


def symbol_for(name: str, key: object) -> str:
    """The name of a kernel's file and wrapper. The `repr` of `key` stands for its sources and arguments."""
    text = repr((key, machine_code.processor(), _tools()))
    name = name.strip("<>")  # a lambda's brackets, which Windows allows in no file's name
    return f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def read(symbol: str) -> ObjectCode | None:
    for folder in folders():
        with contextlib.suppress(OSError):
            content = (folder / f"{symbol}.kernel").read_bytes()
            if content[:CHECKSUM] == _checksum(symbol, content[CHECKSUM:]):
                imports, _, code = content[CHECKSUM:].partition(b"\n")
                return ObjectCode(symbol, imports.decode().split(), code)
    return None


def write(code: ObjectCode) -> None:
    payload = " ".join(code.imports).encode() + b"\n" + code.content
    for folder in folders():
        partial = folder / f".{os.urandom(8).hex()}.part"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(code.symbol, payload) + payload)
            partial.replace(folder / f"{code.symbol}.kernel")
            return
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()


def _checksum(symbol: str, payload: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + payload).digest()
