"""What the commands that read and write databases share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.log import logger

T = TypeVar("T")

BACKENDS = ("lmdb", "leveldb")


def add_backend(parser: argparse.ArgumentParser, help: str = "the kind of database (default: lmdb)") -> None:
    parser.add_argument("--backend", type=str.lower, choices=BACKENDS, default="lmdb", help=help)


def with_progress(items: Iterable[T], total: int, what: object) -> Iterable[T]:
    """`items`, under a progress bar if there is a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    return track(items, escape(printable(str(what))), total, console=Console(stderr=True), transient=True)


def write_records(path: Path, backend: str, records: Iterable[tuple[str, Any]], total: int) -> None:
    from minicaffe.data.writer import new_database

    count = 0
    with new_database(path, backend) as put:
        for key, datum in with_progress(records, total, path):
            put(key, datum)
            count += 1
    logger.info("Processed %d files.", count)
    logger.info("Wrote %s", path)


def storage_options(args: argparse.Namespace) -> tuple[tuple[int, int] | None, str]:
    """The size to store images at, and the suffix of the format to encode them in."""
    from minicaffe.data.images import FORMATS

    size = args.resize_height, args.resize_width
    if min(size) <= 0 < max(size):
        raise CaffeError("give both --resize-height and --resize-width, or neither")
    suffix = args.encode_type and "." + args.encode_type.lower().lstrip(".")
    if suffix and suffix not in FORMATS:
        raise CaffeError(f"cannot encode images as {quoted(args.encode_type)}", help="use png or jpg")
    return size if min(size) > 0 else None, suffix


def report_failures(failures: Sequence[CaffeError], total: int) -> int:
    """Gives the exit status."""
    for failure in failures:
        logger.error("%s: %s", failure.position, failure.message)
    if failures:
        logger.error("%d of the %d images could not be read, and are left out.", len(failures), total)
    return 1 if failures else 0
