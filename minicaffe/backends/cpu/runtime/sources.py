"""The source files that a kernel's machine code can depend on: its own, and those that this one imports."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[3]

# Parsing the files would take a tenth of a second. The project has no relative imports.
_IMPORT = re.compile(rb"(?:from|import) minicaffe([\w.]*)(?: import (\([^)]*\)|.*))?")


@functools.cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the modules that it imports anywhere. A package's own file is not among them."""
    text = file.read_bytes()
    stems = []
    for module, names in _IMPORT.findall(text):
        stem = os.path.join(PACKAGE, *filter(None, module.decode().split(".")))
        stems += (
            [os.path.join(stem, name.decode()) for name in re.findall(rb"\w+", names)]
            if os.path.isdir(stem)
            else [stem]
        )
    return hashlib.sha256(text).digest(), [
        Path(f"{stem}.py") for stem in stems if os.path.isfile(f"{stem}.py")
    ]


def sources(module: str) -> list[Path]:
    """The file of the imported `module`, and all that it reaches."""
    found = [Path(str(sys.modules[module].__file__))]
    for file in found:
        found += [other for other in dict.fromkeys(_read(file)[1]) if other not in found]
    return found


@functools.cache
def digest(module: str) -> str:
    return hashlib.sha256(b"".join(_read(file)[0] for file in sources(module))).hexdigest()
