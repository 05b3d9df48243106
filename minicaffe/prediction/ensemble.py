"""Dropout as the ensemble that it is: many TEST passes, each with masks of its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minicaffe.errors import CaffeError
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import NetParameter

Blobs = dict[str, np.ndarray]


def keep_sampling(net: NetParameter) -> None:
    """Make the Dropout layers draw masks in TEST. All others, BatchNorm among them, stay as they are."""
    for layer in net.layer:
        if layer.type == "Dropout":
            layer.dropout_param.sample_weights_test = True


class Ensemble:
    def __init__(self, net: Net, passes: int) -> None:
        nodes = net.graph.nodes
        cuts = [index for index, node in enumerate(nodes) if node.type == "Dropout"]
        if not cuts:
            cure = "deploy files often leave them out: copy them in from the training net"
            raise CaffeError("the net has no Dropout layer to sample", help=cure)
        self.net, self.passes, self.cut, self.last = net, passes, cuts[0], len(nodes) - 1
        before, after = (
            {top for node in part for top in node.tops} for part in (nodes[: cuts[0]], nodes[cuts[0] :])
        )
        self.overwritten = sorted(before & after)  # by layers that work in place

    def run(self, wanted: Sequence[str]) -> tuple[Blobs, Blobs]:
        """The mean and the standard deviation of those blobs, for the input that the net holds."""
        blobs = self.net.blobs
        self.net.forward_range(0, self.cut - 1)
        start = {name: blobs[name].copy_data() for name in self.overwritten}
        means: Blobs = {}
        squares: Blobs = {}
        for count in range(1, self.passes + 1):
            for name, values in start.items():
                blobs[name].write(values)
            self.net.forward_range(self.cut, self.last)
            for name in wanted:  # Welford's sums, which lose nothing to cancellation
                value = blobs[name].peek().astype(np.float64)
                step = value - means.get(name, 0)
                means[name] = means.get(name, 0) + step / count
                squares[name] = squares.get(name, 0) + step * (value - means[name])
        spreads = {name: np.sqrt(total / self.passes).astype(np.float32) for name, total in squares.items()}
        return {name: mean.astype(np.float32) for name, mean in means.items()}, spreads
