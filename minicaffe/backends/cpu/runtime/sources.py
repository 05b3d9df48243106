"""The source files that a kernel's machine code can depend on: its own, and those that this one imports."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys

PACKAGE = os.path.normpath(os.path.join(__file__, *[os.pardir] * 4))

# Every start reads these files. Parsing them would take a tenth of a second, and pathlib half of that.
# The project has no relative imports.
_IMPORT = re.compile(rb" minicaffe([\w.]*)(?: import (\([^)]*\)|.*))?")


@functools.cache
def _files(module: bytes, names: bytes) -> list[str]:
    """What importing `names` from `module` reads, apart from a package's own file."""
    stem = PACKAGE + module.decode().replace(".", os.sep)
    if os.path.isfile(f"{stem}.py"):
        return [f"{stem}.py"]
    files = (os.path.join(stem, f"{name.decode()}.py") for name in re.findall(rb"\w+", names))
    return list(filter(os.path.isfile, files))


@functools.cache
def _read(file: str) -> tuple[bytes, list[str]]:
    """A file's digest, and the modules that it imports anywhere."""
    with open(file, "rb") as source:
        text = source.read()
    return hashlib.sha256(text).digest(), [other for line in _IMPORT.findall(text) for other in _files(*line)]


def sources(module: str) -> list[str]:
    """The file of the imported `module`, and all that it reaches."""
    found = [os.path.normpath(str(sys.modules[module].__file__))]
    seen = set(found)
    for file in found:
        for other in _read(file)[1]:
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


@functools.cache
def digest(module: str) -> str:
    return hashlib.sha256(b"".join(_read(file)[0] for file in sources(module))).hexdigest()
