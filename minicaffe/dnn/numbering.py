"""A net's layers as OpenCV names and numbers them."""

from __future__ import annotations

import itertools

import minicaffe.net
from minicaffe.dnn.custom import Custom
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.graph import Node

INPUTS = "_input"  # the name of layer 0


class Numbering:
    """Ids count from 1, and leave out Input layers and the Splits that the file does not have."""

    def __init__(self, net: minicaffe.net.Net) -> None:
        self.net = net
        self.nodes: dict[str, Node] = {}
        for node in net.graph.nodes:
            if node.type != "Input" and not (node.type == "Split" and node.name.endswith("_split")):
                numbered = (f"{node.name}_{n}" if n else node.name for n in itertools.count())
                self.nodes[next(name for name in numbered if name not in self.nodes)] = node
        self.names = (INPUTS, *self.nodes)  # by id
        self.writers = {top: node for node in net.graph.nodes for top in node.tops}  # the last of each blob

    def name(self, layer: int | str) -> str:
        if isinstance(layer, str) and layer in self.names:
            return layer
        if not isinstance(layer, str) and 0 <= int(layer) < len(self.names):
            return self.names[int(layer)]
        raise CaffeError(f"the net has no layer {quoted(layer)}", help=did_you_mean(str(layer), self.nodes))

    def outputs(self, name: str) -> tuple[Node, list[str]]:
        """The layer after which a layer's or a blob's name has its value, and the blobs that hold it."""
        if node := self.nodes.get(name):
            return node, node.tops or node.bottoms  # in OpenCV, Silence passes its bottom on
        if name not in self.writers:
            raise CaffeError(f"no layer gives an output {quoted(name)}", help=did_you_mean(name, self.nodes))
        return self.writers[name], [name]


def type_of(node: Node) -> str:
    return node.layer.instance.type if isinstance(node.layer, Custom) else node.type
