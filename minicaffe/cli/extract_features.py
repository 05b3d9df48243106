"""Run a net on its own data layer, and store blobs in databases.

Each blob gets a new database, with one record of floats for each item.

example:
  minicaffe extract-features net.caffemodel val.prototxt fc7,pool5 fc7_lmdb,pool5_lmdb 10 lmdb
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path

import minicaffe
from minicaffe.backends.devices import Hardware
from minicaffe.cli._databases import BACKENDS, with_progress
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="the trained weights")
    parser.add_argument("model", metavar="NET", help="a net with a data layer, which runs in TEST")
    parser.add_argument("blobs", metavar="BLOB[,...]", type=comma_list, help="the blobs to store")
    parser.add_argument("databases", metavar="DB[,...]", type=comma_list, help="a database for each")
    parser.add_argument("batches", metavar="BATCHES", type=positive, help="how many batches to run")
    parser.add_argument("backend", type=str.lower, choices=BACKENDS, help="the kind of database")
    parser.add_argument(
        "mode", type=str.upper, choices=("CPU", "GPU"), nargs="?", default="CPU", help="where to run"
    )
    parser.add_argument("device", metavar="DEVICE", type=int, nargs="?", default=0, help="the GPU's number")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from minicaffe.data.datums import from_array
    from minicaffe.data.writer import new_database

    if not len(args.blobs) == len(args.databases) == len(set(args.databases)):
        raise CaffeError("give one database for each blob, all different")
    if args.mode == "GPU":
        Hardware(gpu=str(args.device)).select()
    net = minicaffe.Net(args.model, minicaffe.TEST, weights=args.weights)
    net.require_weights()
    if net.inputs:
        cure = "give it a data layer, or use: minicaffe predict NET WEIGHTS IMAGES --blobs BLOB -o FILE.npz"
        raise CaffeError(f"nothing feeds the net's input {quoted(net.inputs[0])}", help=cure)
    for name in args.blobs:
        if name not in net.blobs:
            raise CaffeError(f"the net has no blob {quoted(name)}", help=did_you_mean(name, net.blobs))
    counts = [0] * len(args.blobs)
    with ExitStack() as stack:
        puts = [stack.enter_context(new_database(Path(path), args.backend)) for path in args.databases]
        for _ in with_progress(range(args.batches), args.batches, "Extracting features"):
            net.forward()
            for index, (name, put) in enumerate(zip(args.blobs, puts)):
                for item in np.atleast_1d(net.blobs[name].data):
                    put(f"{counts[index]:010d}", from_array(item.reshape(*(*item.shape, 1, 1)[:2], -1)))
                    counts[index] += 1
    for name, count in zip(args.blobs, counts):
        logger.info("Extracted features of %d query images for feature blob %s", count, name)
