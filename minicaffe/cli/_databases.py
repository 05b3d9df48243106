"""What the commands that read and write databases share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from minicaffe.errors import printable
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import Datum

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


def write_records(path: Path, backend: str, records: Iterable[tuple[str, Datum]], total: int) -> None:
    from minicaffe.data.writer import new_database

    count = 0
    with new_database(path, backend) as put:
        for key, datum in with_progress(records, total, path):
            put(key, datum)
            count += 1
    logger.info("Processed %d files.", count)
    logger.info("Wrote %s", path)
