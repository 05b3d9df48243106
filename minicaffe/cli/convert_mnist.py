"""Store MNIST-style IDX files, gzipped or not, in an LMDB or LevelDB database.

example:
  minicaffe convert-mnist train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz mnist_train_lmdb
"""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.cli._databases import add_backend, write_records
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", type=Path, help="the IDX file of images")
    parser.add_argument("labels", metavar="LABELS", type=Path, help="the IDX file of labels")
    parser.add_argument("database", metavar="DB", type=Path, help="the database to make")
    add_backend(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.data.converters import idx_records
    from minicaffe.data.datasets import open_idx

    dataset = open_idx(args.images, args.labels)
    logger.info("A total of %d items.", len(dataset))
    write_records(args.database, args.backend, idx_records(dataset), len(dataset))
