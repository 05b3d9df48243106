"""Store a list of images and their boxes in a database, for SSD's AnnotatedData layer.

Each line of LIST is the path of an image under ROOT, a space, and the path of its annotation. Images that
cannot be read are left out and listed, and the exit status is then 1.

example:
  minicaffe convert-annoset --anno-type detection --label-map-file map.prototxt --encoded VOC/ train.txt db
"""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.cli._databases import add_backend, report_failures, storage_options, write_records
from minicaffe.errors import CaffeError
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the listed paths start from")
    parser.add_argument("listing", metavar="LIST", type=Path, help="the list of images and annotations")
    parser.add_argument("database", metavar="DB", type=Path, help="the database to make")
    add_backend(parser)
    parser.add_argument(
        "--anno-type", default="detection", choices=["detection"], help="for classes, use convert-imageset"
    )
    parser.add_argument(
        "--label-type",
        default="xml",
        choices=["xml", "json", "txt"],
        help="of the annotations (default: xml)",
    )
    parser.add_argument(
        "--label-map-file", default="", metavar="FILE", help="the numbers of the classes' names"
    )
    parser.add_argument("--check-label", action="store_true", help="fail if the map has a name twice")
    parser.add_argument("--gray", action="store_true", help="store one channel in place of three")
    parser.add_argument("--shuffle", action="store_true", help="mix the order, in the same way each time")
    for flag, meaning in (
        ("--min-dim", "enlarge images whose shorter side is below this"),
        ("--max-dim", "shrink images whose longer side is above this"),
        ("--resize-height", "or else resize to this height"),
        ("--resize-width", "and this width"),
    ):
        parser.add_argument(flag, type=int, default=0, metavar="N", help=meaning)
    parser.add_argument("--check-size", action="store_true", help="fail unless all have one size")
    parser.add_argument("--encoded", action="store_true", help="store image files in place of pixels")
    parser.add_argument("--encode-type", default="", metavar="TYPE", help="png, jpg, ...; implies --encoded")


def run(args: argparse.Namespace) -> int:
    from minicaffe.data.annotated_sets import AnnotatedSet
    from minicaffe.data.box_files import read_label_map
    from minicaffe.data.listing import Listing

    size, suffix = storage_options(args)
    if args.label_type != "txt" and not args.label_map_file:
        cure = "minicaffe create-label-map makes one"
        raise CaffeError(f"{args.label_type} annotations need --label-map-file", help=cure)
    labels = read_label_map(Path(args.label_map_file), args.check_label) if args.label_map_file else {}
    listing = Listing(args.listing, args.root, Path(), "the paths of an image and of its annotation", 2)
    logger.info("A total of %d images.", len(listing))
    records = AnnotatedSet(
        listing,
        args.label_type,
        labels,
        channels=1 if args.gray else 3,
        size=size,
        sides=(args.min_dim, args.max_dim),
        shuffle=args.shuffle,
        check_size=args.check_size,
        encoded=args.encoded or bool(suffix),
        suffix=suffix,
    )
    write_records(args.database, args.backend, records, len(listing))
    return report_failures(records.failures, len(listing))
