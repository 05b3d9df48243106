"""A net's outputs over the batches of a test."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from minicaffe.errors import CaffeError, quoted
from minicaffe.layers.forks.detection_evaluate import DetectionEvaluate, average_precisions
from minicaffe.log import logger
from minicaffe.net import Net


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
