"""Store CIFAR-10's binary version in a training and a test database.

They are named cifar10_train_KIND and cifar10_test_KIND. As in Caffe, their channels are in RGB order.

example:
  minicaffe convert-cifar cifar-10-batches-bin . lmdb
"""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.cli._databases import BACKENDS, write_records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN_DIR", type=Path, help="has data_batch_1.bin and the others")
    parser.add_argument("target", metavar="OUT_DIR", type=Path, help="where the databases go")
    parser.add_argument(
        "backend", type=str.lower, choices=BACKENDS, nargs="?", default="lmdb", help="their kind"
    )


def run(args: argparse.Namespace) -> None:
    from minicaffe.data.converters import CIFAR_FILES, cifar_records, cifar_rows
    from minicaffe.data.writer import refuse_existing

    splits = {
        args.target / f"cifar10_{name}_{args.backend}": cifar_rows(args.source, name) for name in CIFAR_FILES
    }
    for path in splits:
        refuse_existing(path)
    for path, rows in splits.items():
        write_records(path, args.backend, cifar_records(rows), len(rows))
