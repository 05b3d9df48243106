"""Store a list of images in an LMDB or LevelDB database.

Each line of LIST is a path under ROOT, a space, and a class number. Images that cannot be
read are left out and listed, and the exit status is then 1.

example:
  minicaffe convert-imageset --shuffle --resize-height 256 --resize-width 256 photos/ train.txt train_lmdb
"""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.cli._databases import add_backend, report_failures, storage_options, write_records
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the listed paths start from")
    parser.add_argument("listing", metavar="LIST", type=Path, help="the list of images")
    parser.add_argument("database", metavar="DB", type=Path, help="the database to make")
    add_backend(parser)
    parser.add_argument("--gray", action="store_true", help="store one channel in place of three")
    parser.add_argument("--shuffle", action="store_true", help="mix the order, in the same way each time")
    parser.add_argument("--resize-height", type=int, default=0, metavar="N", help="resize to this height")
    parser.add_argument("--resize-width", type=int, default=0, metavar="N", help="and this width")
    parser.add_argument("--check-size", action="store_true", help="fail unless all have one size")
    parser.add_argument("--encoded", action="store_true", help="store image files in place of pixels")
    parser.add_argument("--encode-type", default="", metavar="TYPE", help="png, jpg, ...; implies --encoded")


def run(args: argparse.Namespace) -> int:
    from minicaffe.data.converters import ImageSet
    from minicaffe.data.lists import ImageList

    size, suffix = storage_options(args)
    listing = ImageList(args.listing, args.root)
    logger.info("A total of %d images.", len(listing))
    images = ImageSet(
        listing,
        channels=1 if args.gray else 3,
        size=size,
        shuffle=args.shuffle,
        check_size=args.check_size,
        encoded=args.encoded or bool(suffix),
        suffix=suffix,
    )
    write_records(args.database, args.backend, images, len(listing))
    return report_failures(images.failures, len(listing))
