"""Making a trained net compute in eight bits."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from minicaffe import log
from minicaffe.convert.draft import Converted
from minicaffe.errors import CaffeError
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.formats.weights import SavedLayer
from minicaffe.net import Net
from minicaffe.prediction.inputs import Input
from minicaffe.prediction.model import find
from minicaffe.proto.caffe_pb2 import TEST
from minicaffe.quantization import samples as sampling
from minicaffe.quantization.nets import TOLERANCE, Quantized, check, quantize_all, quantize_net
from minicaffe.quantization.report import Report, compare
from minicaffe.training import preparation
from minicaffe.training.folder import RunFolder
from minicaffe.training.nets import anchored
from minicaffe.training.terminal import say

__all__ = ["Quantized", "Report", "Result", "quantize", "quantize_all", "quantize_net"]

_FEW = 16  # samples


class Result(NamedTuple):
    model: Converted  # `save(NAME)` writes its two files, and `load()` gives a Net
    report: Report


def quantize(
    model: PathLike,
    weights: PathLike | None = None,
    data: Input | Sequence[Input] | None = None,
    *,
    samples: int = 256,
    test_samples: int = 2000,
    tolerance: float = TOLERANCE,
    keep: Collection[str] = (),
    pretrained: bool = False,
    **preprocessing: Any,
) -> Result:
    """Quantize a training run's folder, or a net with its `weights`, and compare the result with it.

    `data` is whatever `predict` or `test` takes; a run, or a net with data layers, needs none. It is
    calibrated on `samples` items of that, and compared on up to `test_samples` others. `tolerance` and `keep`
    are those of `quantize_net`, and `preprocessing` that of `Predictor`.
    """
    if samples < 1 or test_samples < 1:
        raise CaffeError("samples and test_samples must be above 0")
    flags = {name: value for name, value in preprocessing.items() if value is not None}
    document, weights, recorded = find(model, weights, flags=flags, pretrained=pretrained)
    with log.only(logging.WARNING):
        net = Net(document, TEST, weights=weights)
    check(net, tolerance, keep)
    known, declared = recorded or preparation.CAFFE, tuple(net.blobs[net.inputs[0]].shape)[1:]
    if flags and data is None:
        raise CaffeError("the flags for preprocessing apply only to data that is given", help="add --data")
    steps = preparation.with_flags(known, declared, **flags)
    if data is None:
        pools = sampling.own(_training_nets(Path(model)), net)
    else:
        with log.only(logging.ERROR):  # `with_flags` has given the same warnings
            pools = sampling.given(data, net, known, steps, flags)
    if steps.trained_on != "numbers" and len(declared) == 3:
        say(f"Images are {steps}.")
        if not (recorded or flags):
            say(preparation.ASSUMED)

    items, others = pools.split(samples, test_samples)
    batches = list(sampling.batches(items, net))
    count = len(items)
    del items  # the batches are copies
    say(f"Calibrating on {count:,} items.")
    if count < _FEW:
        log.logger.warning("So few samples may not show the range of each blob; a few hundred are better.")
    result = quantize_net(net, [batch.inputs for batch in batches], tolerance, keep)
    report = Report(result.layers, result.kept, result.share, count, is_held_out=others is not None)
    with log.only(logging.WARNING):
        compare(net, result, batches if others is None else sampling.batches(others, net), report)
    layers = [SavedLayer(record, []) for record in preparation.as_records(steps, declared)]
    definition = anchored(Document(result.model.net, document.path))  # it may be saved in another folder
    return Result(Converted(definition, layers + (result.model.weights or []), result.model.outputs), report)


def _training_nets(model: Path) -> list[Document]:
    """The nets whose data layers may feed the model."""
    if not (run := RunFolder(model)).is_run:
        return [prototxt.read_net(model)] if model.is_file() else []
    solver = prototxt.read_solver(run.file("solver.prototxt"))
    tests = [solver.child("test_net_param", 0)] if solver.message.test_net_param else []
    return [prototxt.read_net(run.file("net.prototxt")), *tests]
