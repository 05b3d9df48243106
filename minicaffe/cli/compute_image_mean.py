"""Average the images of a database, for mean_file or mean_value.

example:
  minicaffe compute-image-mean train_lmdb mean.binaryproto
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from minicaffe.cli._databases import add_backend, with_progress
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("database", metavar="DB", type=Path, help="an LMDB or LevelDB database")
    parser.add_argument("output", metavar="OUT", type=Path, nargs="?", help="where to write the mean image")
    add_backend(parser, "not needed: the database's files tell its kind")


def run(args: argparse.Namespace) -> None:
    from minicaffe.data.converters import mean_image
    from minicaffe.data.databases import open_database
    from minicaffe.formats.blobs import write_blob

    database = open_database(args.database)
    chunks = -(-len(database) // database.chunk_length) if sys.stderr.isatty() else 0  # counting takes a pass
    mean, count = mean_image(with_progress(database.chunks(), chunks, args.database))
    logger.info("Processed %d files.", count)
    if args.output:
        logger.info("Write to %s", args.output)
        write_blob(args.output, mean[None], legacy=True)
    logger.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        logger.info("mean_value channel [%d]: %g", channel, plane.mean(dtype=float))
