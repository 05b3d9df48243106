"""Feeds mutated files to every reader. Anything but a result or a CaffeError, in good time, is a finding.

    python tests/helpers/fuzz.py 100000 [--seed N] [--only TARGET...]

Findings are kept in fuzz-findings/. Once mended, each should become a test of its reader.
"""

import argparse
import faulthandler
import gzip
import io
import logging
import random
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from minicaffe.convert.mxnet import import_mxnet
from minicaffe.data import datums, tables
from minicaffe.errors import CaffeError
from minicaffe.formats import blobs, mxnet, prototxt, state, weights
from minicaffe.formats.outline import is_repeated
from minicaffe.log import logger
from minicaffe.proto import caffe_pb2 as pb

TESTS = Path(__file__).parents[1]
SECONDS, MEMORY = 2, 3 << 30  # the caps: for one input, and for the process

NETS = [
    """name: "n" input: "a" input_shape { dim: [1, 3] } # comment
    layer { name: "c" type: 'Convolution' bottom: "a" top: "c" param < lr_mult: 1e-3f >
      convolution_param: { kernel_size: [3, 0x3]; bias_term: false, engine: CAFFE } include { phase: TEST } }
    layer { type: "Batch" "Norm" param { } param { name: "\\303\\251" } param { } }""",
    """input: "a" input_dim: 1 input_dim: 1 input_dim: 2 input_dim: 2
    layers { name: "d" type: DATA top: "b" data_param { scale: 0.5 crop_size: 3 } transform_param { } }
    layers { type: INNER_PRODUCT blobs_lr: 1 param: "w"
      blobs { num: 1 channels: 1 height: 1 width: 1 data: 2 } }
    layers { type: CROP bottom: "a" bottom: "b" }""",
    """layers { layer { name: "p" type: "padding" pad: 2 } bottom: "a" top: "p" }
    layers { layer { name: "c" type: "conv" kernelsize: 5 weight_filler { std: 1 } weight_decay: 0 }
      bottom: "p" }
    layers { layer { type: "window_data" det_fg_fraction: 0.5 meanfile: "m" batchsize: 2 } }""",
]
WORDS = [
    *b"""{ } < > [ ] ( ) : , ; " ' # \\ - . 0 -1 -2 -3 -4 1e99 nan 4294967296 999999999 None True""".split()
]
WORDS += [
    b"\n",
    b"\0",
    b"\xff\xff\xff\xff\x0f",
    b"\xff\xff\xff\x7f",
    b"\xff" * 9,
    "\u201c".encode(),
    b"\xb2\xe3",
]


def mutated(content, others, rng):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.randrange(len(content) + 1)
        span = slice(at, at + rng.choice((0, 1, 1, 2, 4, 8, 64)))
        other = rng.choice(others)
        match rng.randrange(8):
            case 0:
                del content[rng.choice((span, span, slice(at, None)))]
            case 1:
                content[span] = rng.choice(WORDS)
            case 2:
                content[span] = other[(start := rng.randrange(len(other))) : start + rng.randrange(80)]
            case 3 | 4:  # in place, so that lengths still agree
                content[at : at + 1] = bytes([rng.choice((0, 1, 2, 127, 128, 255, rng.randrange(256)))])
            case _:  # one word or number for another of its kind, which mostly still parses
                pattern = rng.choice((rb"[A-Za-z_]\w+", rb"-?\d+"))
                if found := re.compile(pattern).search(content, at):
                    start, stop = found.span()
                    content[start:stop] = rng.choice(re.findall(pattern, other) * 3 + WORDS[14:25])
    return bytes(content)


def locate_all(document, message, path=()):
    assert document.locate(*path).line >= 1
    for field, value in message.ListFields():
        for steps, item in [((i,), v) for i, v in enumerate(value)] if is_repeated(field) else [((), value)]:
            assert document.locate(*path, field.name, *steps).column >= 1
            if field.message_type:
                locate_all(document, item, (*path, field.name, *steps))


def read_prototxt(path):
    document = prototxt.read(path)
    locate_all(document, document.message)


def read_idx(path):
    table = tables.idx_table(path)
    table.take(np.arange(min(tables.equal_rows([table]), 2)))


@cache
def targets():
    """For each target, its reader and the valid files to start from."""
    from PIL import Image

    def dumped(dump, *arguments):
        dump(file := io.BytesIO(), *arguments)
        return file.getvalue()

    array = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    layers = [weights.SavedLayer(pb.LayerParameter(name="fc"), [array, array.astype(float)], [array, array])]
    resumable = state.State(
        5, "w", 1, [array], state.Progress("SGD", 7, [state.NetProgress([1], {0: [array]})])
    )
    old = [text_format.Parse(text, pb.NetParameter()).SerializeToString() for text in NETS]
    solvers = [f"solver_type: ADAM stepvalue: [1, 2] net_param {{ {text} }}" for text in NETS]
    half = bytes.fromhex("3a030a0102 5002 6204003c0040")
    pixels = array.astype(np.uint8)
    pictures = [dumped(Image.fromarray(pixels[0]).save, kind) for kind in ("png", "jpeg")]
    records = [datums.from_array(array, 1), datums.from_array(pixels, 2)]
    records += [pb.Datum(data=picture, encoded=True) for picture in pictures]
    idx = bytes.fromhex("00000803 00000001 00000002 00000003") + pixels.tobytes()
    with np.load(TESTS / "convert/mxnet/operators.npz") as cases:
        symbols = [b" ".join(cases[key].tobytes().split()) for key in cases if key.endswith("symbol")]
        params = [cases[f"{name}/params"].tobytes() for name in ("up_sampling", "activation")]
    return {
        "prototxt": (read_prototxt, [text.encode() for text in NETS + solvers]),
        "weights": (weights.read_weights, [dumped(weights.dump_weights, "n", layers, False), *old]),
        "upgrade": (weights.upgraded_weights, old),
        "state": (state.read_state, [dumped(state.dump_state, resumable, False, 1)]),
        "blob": (blobs.read_blob, [half, *(b"".join(blobs.encode(array, legacy=flag)) for flag in (0, 1))]),
        "hdf5_weights": (weights.read_weights, [dumped(weights.dump_weights, "n", layers, True)]),
        "hdf5_state": (state.read_state, [dumped(state.dump_state, resumable, True, 1)]),
        "symbol": (lambda path: import_mxnet(path, None, [("", (2, 4, 6, 5))], "n"), symbols),
        "params": (mxnet.read_params, params),
        "datum": (
            lambda path: datums.unpack([path.read_bytes()] * 2),
            [r.SerializeToString() for r in records],
        ),
        "idx": (read_idx, [idx, gzip.compress(idx, mtime=0)]),
    }


def attempt(target, path):
    """Whether the file was accepted. Raises what a user should never see."""
    start = time.process_time()
    try:
        targets()[target][0](path)
        return True
    except CaffeError as error:
        assert error.render().replace("\n", "").isprintable(), "the message could drive a terminal"
        return False
    finally:
        assert time.process_time() - start < SECONDS, "too slow"


def inputs(target, count, seed):
    rng, valid = random.Random(f"{target} {seed}"), targets()[target][1]
    return (mutated(rng.choice(valid), valid, rng) for _ in range(count))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, help="inputs in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=list(targets()), default=list(targets()))
    args = parser.parse_args()
    import resource  # which Windows lacks, and the tests that use this file do not need

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    logger.setLevel(logging.ERROR)
    faulthandler.enable()
    places, kept = set(), Path("fuzz-findings")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        print(f"After a crash or a hang, the input is {path}")
        for target in args.only:
            outcomes = Counter()
            for index, content in enumerate(inputs(target, -(-args.count // len(args.only)), args.seed)):
                path.write_bytes(content)
                faulthandler.dump_traceback_later(30 * SECONDS, exit=True)
                try:
                    outcomes["read" if attempt(target, path) else "refused"] += 1
                except Exception as error:
                    outcomes["findings"] += 1
                    if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in places:
                        places.add(place)
                        kept.mkdir(exist_ok=True)
                        (kept / f"{target}-{args.seed}-{index}").write_bytes(content)
                        print(f"{target}-{args.seed}-{index}: {error!r:.200} at {place}")
            print(target, dict(outcomes), flush=True)
    return bool(places)


if __name__ == "__main__":
    sys.exit(main())
