"""List the name, height and width of each image, for SSD's name_size_file.

LIST is as for convert-annoset.

example:
  minicaffe get-image-size VOC/ test.txt test_name_size.txt
"""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.errors import quoted
from minicaffe.formats.paths import atomic_write
from minicaffe.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the listed paths start from")
    parser.add_argument("listing", metavar="LIST", type=Path, help="the list of images and annotations")
    parser.add_argument("out", metavar="OUT", type=Path, help="the file to write")
    parser.add_argument(
        "--name-id-file", default="", metavar="FILE", help="names, each with a number to write instead"
    )


def run(args: argparse.Namespace) -> None:
    from minicaffe.data import decoding, images
    from minicaffe.data.listing import Listing
    from minicaffe.data.prefetch import parallel_map

    listing = Listing(args.listing, args.root, Path(), "the paths of an image and of its annotation", 2)
    ids = (
        dict(Listing(Path(args.name_id_file), "", Path(), "a name and a number", 2).rows)
        if args.name_id_file
        else None
    )

    def line(index: int) -> str:
        path = listing.file(index)
        if ids is not None and path.stem not in ids:
            raise listing.error(index, f"{quoted(path.stem)} is not in {quoted(args.name_id_file)}")
        with images.naming(path):
            height, width = decoding.upright_size(path.read_bytes())
        return f"{ids[path.stem] if ids else path.stem} {height} {width}\n"

    text = "".join(parallel_map(line, range(len(listing))))
    with atomic_write(args.out) as file:
        file.write(text.encode(errors="surrogateescape"))
    logger.info("Processed %d files.", len(listing))
