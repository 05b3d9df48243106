"""Store random pairs of MNIST-style images, for a siamese net.

Each record has two channels, one for each image, and the label 1 if they are of one class.

example:
  minicaffe convert-mnist-siamese train-images-idx3-ubyte train-labels-idx1-ubyte pairs_leveldb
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
    add_backend(parser, "the kind of database (default: leveldb)")
    parser.set_defaults(backend="leveldb")


def run(args: argparse.Namespace) -> None:
    from minicaffe.data.converters import idx_pair_records
    from minicaffe.data.datasets import open_idx

    dataset = open_idx(args.images, args.labels)
    logger.info("A total of %d items.", len(dataset))
    write_records(args.database, args.backend, idx_pair_records(dataset), len(dataset))
