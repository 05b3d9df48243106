"""A net's outputs over the batches of a test."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from minicaffe.errors import CaffeError, quoted
from minicaffe.layers.forks.detection_evaluate import DetectionEvaluate, average_precisions
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import SolverParameter


class Scores:
    """Each output's mean. For a DetectionEvaluate layer's it is the mean average precision instead."""

    def __init__(self, net: Net, ap_version: str = "Integral") -> None:
        self.net, self.ap_version, self.batches = net, ap_version, 0
        judged = (node.tops[0] for node in net.graph.nodes if isinstance(node.layer, DetectionEvaluate))
        self.detections: dict[str, list[np.ndarray]] = {name: [] for name in judged if name in net.outputs}
        self._sums: dict[str, np.ndarray] = {}

    def add(self, outputs: Mapping[str, np.ndarray]) -> None:
        self.batches += 1
        for name, values in outputs.items():
            if name in self.detections:
                self.detections[name].append(np.array(values))
            elif name in self._sums and self._sums[name].shape != values.shape:
                message = f"output {quoted(name)} changes shape between test batches, so it has no mean"
                raise CaffeError(message, help="read it with a Silence layer")
            else:
                self._sums[name] = self._sums.get(name, 0) + values.astype(np.float64)

    def average_precisions(self) -> dict[str, dict[int, float]]:
        """By output, and then by class."""
        return {
            name: average_precisions(tops, self.ap_version) for name, tops in self.detections.items() if tops
        }

    def means(self, logs_classes: bool = False) -> dict[str, np.ndarray]:
        found = {name: np.asarray(total / self.batches) for name, total in self._sums.items()}
        for name, by_class in self.average_precisions().items():
            for label, value in by_class.items() if logs_classes else ():
                logger.info("class%d: %g", label, value)
            found[name] = np.asarray(sum(by_class.values()) / max(len(by_class), 1))
        return {name: found[name] for name in self.net.outputs if name in found}


def run_test(
    net: Net, settings: SolverParameter, index: int, must_stop: Callable[[], bool]
) -> dict[str, np.ndarray] | None:
    """Run and log a solver's test of that number. Gives the scores, unless it had to stop."""
    count, loss, totals = settings.test_iter[index], 0.0, Scores(net, settings.ap_version)
    for _ in range(count):
        if must_stop():
            return None
        loss += net.forward_range(0, len(net.layers) - 1)
        totals.add({name: net.blobs[name].peek() for name in net.outputs})
    scores = totals.means(settings.show_per_class_result)
    if settings.test_compute_loss:
        logger.info("Test loss: %g", loss / max(count, 1))
    log_outputs("Test", net, scores)
    return scores


def log_outputs(kind: str, net: Net, outputs: Mapping[str, np.ndarray]) -> None:
    values = ((name, value) for name, array in outputs.items() for value in array.ravel().tolist())
    for number, (name, value) in enumerate(values):
        weight = net.blob_loss_weights[name]
        tail = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
        logger.info("    %s net output #%d: %s = %g%s", kind, number, name, value, tail)
