"""How a quantized net differs from its original."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from minicaffe import backends
from minicaffe.convert import comparing
from minicaffe.errors import printable
from minicaffe.graph import Node
from minicaffe.layers.base import Context, Run
from minicaffe.layers.forks.detection_evaluate import DetectionEvaluate, average_precisions
from minicaffe.net import Net
from minicaffe.prediction.model import class_scores
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter
from minicaffe.quantization.nets import Quantized
from minicaffe.quantization.samples import Item
from minicaffe.quantization.selection import Drift
from minicaffe.training.detection import AP_VERSION


@dataclass
class Report:
    layers: list[str]  # those in int8
    kept: dict[str, float]  # those that suffered too much, each with the error that it caused alone
    share: float  # of the multiply-adds that are in int8
    calibrated_on: int  # items
    tested_on: int = 0
    is_held_out: bool = True  # whether those are others
    errors: dict[str, float] = field(default_factory=dict)  # relative, of each output or of its scores
    agreement: float | None = None  # the share of items whose best class is the same
    measure: str = "accuracy"  # or a detector's "mAP"
    accuracy_before: float | None = None
    accuracy_after: float | None = None

    def lines(self) -> list[str]:
        count = len(self.layers)
        lines = [f"{count} layer{'s' * (count != 1)} in int8, with {self.share:.1%} of the multiply-adds."]
        if self.kept:
            width = max(map(len, self.kept))
            lines.append("These stay in float32. Each by itself would move the outputs by:")
            lines += [f"  {printable(name):<{width}}  {error:.3f}" for name, error in self.kept.items()]
        which = f"{self.tested_on:,} others" if self.is_held_out else "the same"
        lines.append(
            f"Calibrated on {self.calibrated_on:,} items, and compared with the original on {which}:"
        )
        lines += [f"  relative error of {printable(name)}: {x:.3f}" for name, x in self.errors.items()]
        if self.agreement is not None:
            lines.append(f"  the same best class: {self.agreement:.2%}")
        if self.accuracy_before is not None and self.accuracy_after is not None:
            points = 100 * (self.accuracy_after - self.accuracy_before)
            both = f"{self.accuracy_before:.4f} in float32, {self.accuracy_after:.4f} in int8"
            lines.append(f"  {self.measure}: {both} ({points:+.2f} points)")
        return lines


def compare(net: Net, result: Quantized, batches: Iterable[Item], report: Report) -> None:
    """Run the original and the result on `batches`, and fill in the `report`."""
    quantized, scores = result.model.load(), class_scores(net)
    drifts = {name: Drift() for name in result.judged if name in net.blobs and name in quantized.blobs}
    scores = scores if scores in quantized.blobs else None
    classes = net.blobs[scores].shape[1] if scores else 0
    detector = next((node for node in net.graph.nodes if node.type == "DetectionOutput"), None)
    blobs, guesses, labels, marks = [*drifts, *net.outputs], [], [], []
    blobs = [name for name in blobs if name in quantized.blobs]
    for batch in batches:
        wanted, found = (comparing.forward(each, batch.inputs, blobs) for each in (net, quantized))
        for name, drift in drifts.items():
            if found[name].shape == wanted[name].shape:
                drift.add(found[name], wanted[name])
        report.tested_on += batch.length
        # On a larger image, a convolutional classifier gives a map of scores.
        if scores and wanted[scores].size == len(batch.inputs[net.inputs[0]]) * classes:
            guesses.append(
                [x[scores].reshape(-1, classes)[: batch.length].argmax(1) for x in (wanted, found)]
            )
            labels += [] if batch.labels is None else [batch.labels]
        if detector and batch.boxes is not None and detector.tops[0] in blobs:
            marks.append([_marked(detector, x[detector.tops[0]], batch.boxes) for x in (wanted, found)])
    report.errors = {name: drift.error for name, drift in drifts.items()}
    if marks:
        report.measure = "mAP"
        report.accuracy_before, report.accuracy_after = map(_mean_precision, zip(*marks))
    if guesses:
        before, after = np.concatenate(guesses, axis=1)
        report.agreement = float(np.mean(before == after))
        if labels and np.isin(truth := np.concatenate(labels), np.arange(classes)).all():
            report.accuracy_before, report.accuracy_after = (
                float(np.mean(x == truth)) for x in (before, after)
            )


def _marked(detector: Node, detections: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """What a DetectionEvaluate layer makes of them."""
    spec, own = LayerParameter(), detector.spec.detection_output_param
    settings = spec.detection_evaluate_param
    settings.num_classes, settings.evaluate_difficult_gt = own.num_classes, False
    settings.background_label_id = (
        own.background_label_id if own.background_label_id >= 0 else own.num_classes
    )
    run = Run(backends.host(np.dtype(np.float32)), None, 0)
    return DetectionEvaluate(spec, Context(TEST)).forward(run, detections, boxes)[0].reshape(-1, 5)


def _mean_precision(marks: Sequence[np.ndarray]) -> float | None:
    """Over the classes that have a true box, as `minicaffe test` has it."""
    rows = np.concatenate(marks)
    present = np.unique(rows[(rows[:, 0] == -1) & (rows[:, 2] > 0), 1]).astype(int).tolist()
    precisions = average_precisions(marks, AP_VERSION)
    return fmean(precisions[label] for label in present) if present else None
