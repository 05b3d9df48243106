"""Command lines, as this system's shell reads them."""

from __future__ import annotations

import glob
import re
import shlex
import sys
from collections.abc import Iterable

WINDOWS = sys.platform == "win32"


def join(words: Iterable[str]) -> str:
    """A line that the user can paste. cmd.exe knows only double quotes, which PowerShell takes too."""
    return " ".join(map(_double_quoted, words)) if WINDOWS else shlex.join(words)


def _double_quoted(word: str) -> str:
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    return '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'  # a last backslash would escape the quote


def expand_wildcards(words: Iterable[str]) -> list[str]:
    """Windows' shells leave `*` and `?` to the program. A pattern that matches nothing stays as it is."""
    return [name for word in words for name in _matches(word) or [word]] if WINDOWS else list(words)


def _matches(word: str) -> list[str]:
    # Brackets are ordinary in Windows' file names, which cannot hold the other two.
    return sorted(glob.glob(word.replace("[", "[[]"))) if "*" in word or "?" in word else []
