"""Run a trained net on images, folders of them, or .npy arrays.

The folder of a training run knows its weights, preprocessing and class names. For other
weights, images go in as Caffe's data layers give them (BGR, 0 to 255) unless flags say otherwise.

example:
  minicaffe predict resnet18 --pretrained photo.jpg
  minicaffe predict runs/lenet shoe.png --mc-dropout 50
  minicaffe predict deploy.prototxt net.caffemodel photos/ --size 256 --crop 227 --mean 104,117,123
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

import minicaffe
from minicaffe.cli import _nets, _preprocessing
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError
from minicaffe.log import logger
from minicaffe.training import terminal

if TYPE_CHECKING:
    from minicaffe.prediction import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FOLDER | NET WEIGHTS) INPUT... [options]"
    parser.add_argument("model", metavar="FOLDER | NET", type=Path, help="a training run's folder, or a net")
    parser.add_argument("rest", metavar="[WEIGHTS] INPUT", nargs="+", help="images, folders and .npy files")
    parser.add_argument(
        "--mc-dropout", type=positive, default=0, metavar="N", help="mean and spread over N masks"
    )
    parser.add_argument("--seed", type=int, help="of those masks")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="inputs in each pass")
    _preprocessing.add_pretrained_flag(parser)
    _nets.add_gpu_flags(parser)

    _preprocessing.add_flags(parser)

    shown = parser.add_argument_group("output")
    shown.add_argument("--labels", metavar="FILE", help="class names, one on each line")
    shown.add_argument("--top", type=positive, default=5, metavar="K", help="classes to show (default: 5)")
    shown.add_argument("--threshold", type=float, default=0.5, help="least score of a box (default: 0.5)")
    shown.add_argument("--json", action="store_true", help="print JSON in place of a table")
    shown.add_argument("-o", "--out", "--output", type=Path, metavar="FILE.npz", help="save the output blobs")
    shown.add_argument("--blobs", type=comma_list, default=[], metavar="A,B", help="and these blobs too")
    shown.add_argument("--draw", type=Path, metavar="DIR", help="save the pictures here, with their boxes")


def run(args: argparse.Namespace) -> int:
    with terminal.headlines_only():
        return _predict(args)


def _predict(args: argparse.Namespace) -> int:
    from minicaffe.prediction import Predictor, report
    from minicaffe.prediction.results import join
    from minicaffe.training.preparation import ASSUMED

    weights, inputs = None, args.rest
    are_weights = not {".caffemodel", ".safetensors"}.isdisjoint(Path(inputs[0]).suffixes)
    if are_weights or not (args.model.is_dir() or args.pretrained):
        weights, *inputs = inputs
    if not inputs:
        raise CaffeError("give a training run's folder, or a net and its weights, and then the inputs")
    if args.gpu or args.precision:
        _nets.hardware(args).select()
    if args.seed is not None:
        minicaffe.set_random_seed(args.seed)
    names = "pretrained", "mc_dropout", "batch_size", "blobs", "labels"
    options = {name: getattr(args, name) for name in names} | _preprocessing.given(args)
    predictor = Predictor(args.model, weights, **options)
    if args.draw and not predictor.detections:
        raise CaffeError("--draw needs a detector, which ends in SSD's or YOLO's DetectionOutput layer")
    canvas = report.Canvas(args.draw) if args.draw else None
    if predictor.steps.trained_on != "numbers":
        terminal.say(f"Images are {predictor.steps}.")
    if predictor.is_assumed:
        terminal.say(ASSUMED)

    failures: list[CaffeError] = []
    parts: list[Prediction] = []
    records: list[object] = []
    for part in predictor.stream(inputs, failures.append):
        guesses = part.boxes(args.threshold) if part.detections else part.top(args.top)
        if args.json:
            records += report.records(part, guesses)
        else:
            print(*report.table(part, guesses), sep="\n", flush=True)
        if canvas:
            canvas.draw(part.names, guesses)
        if args.out:
            parts.append(part)
    if args.json:
        print(json.dumps(records, indent=2))
    if parts:
        report.save(join(parts), args.out)
        terminal.say(f"Wrote {args.out}")
    for failure in failures:
        logger.error("Left out: %s", failure.message)
    return 1 if failures else 0
