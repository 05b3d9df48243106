"""The source files that a kernel's machine code can depend on: its own, and those that this one imports."""

from __future__ import annotations

import functools
import hashlib
import re
import sys
from pathlib import Path

BACKENDS = Path(__file__).parents[2]

# Parsing the files would take a tenth of a second. The project has no relative imports.
_IMPORT = re.compile(rb"(?:from|import) minicaffe\.backends([\w.]*)(?: import (\([^)]*\)|.*))?")


@functools.cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the modules with code for kernels that it imports anywhere."""
    text = file.read_bytes()
    candidates = []
    for module, names in _IMPORT.findall(text):
        path = BACKENDS.joinpath(*module.decode().split("."))
        candidates += [path, *(path / name.decode() for name in re.findall(rb"\w+", names))]
    inside = [path for path in candidates if path == BACKENDS / "rules" or BACKENDS / "cpu" in path.parents]
    files = [path.with_suffix(".py") for path in inside]
    return hashlib.sha256(text).digest(), [file for file in files if file.is_file()]


def sources(module: str) -> list[Path]:
    """The file of the imported `module`, and all that it reaches."""
    found = [Path(str(sys.modules[module].__file__))]
    for file in found:
        found += [other for other in dict.fromkeys(_read(file)[1]) if other not in found]
    return found


@functools.cache
def digest(module: str) -> str:
    return hashlib.sha256(b"".join(_read(file)[0] for file in sources(module))).hexdigest()
