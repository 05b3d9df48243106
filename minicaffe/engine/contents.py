"""What a copy of a net takes from it: its weights, its inputs and its place in its data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minicaffe.engine.engine import Engine, Position
from minicaffe.engine.parameters import Parameters
from minicaffe.errors import CaffeError


class Contents(NamedTuple):
    params: list[
        list[np.ndarray | tuple[int, int]]
    ]  # one that is tied to an earlier goes as that one's place
    inputs: dict[int, np.ndarray]
    position: Position


def contents_of(engine: Engine) -> Contents:
    graph, state, position = engine.graph, engine.state, engine.position
    for node in graph.nodes:
        if node.layer.script is not None or node.type == "MemoryData":
            message = f"a Net with a {node.type} layer cannot be copied or pickled"
            cure = "save the weights, and build another Net from the prototxt and that file"
            raise graph.blame(node, CaffeError(message, help=cure))
    state.relink()
    params = [
        [blob.copy_data() if owner == (node, part) else owner for part, (blob, owner) in enumerate(zip(*own))]
        for node, own in enumerate(zip(state.params, state.owners))
    ]
    inputs = {index: state.blobs[index].copy_data() for index in map(graph.blob_names.index, graph.inputs)}
    carried = {node: list(map(np.array, arrays)) for node, arrays in position.carried.items()}
    return Contents(params, inputs, position._replace(carried=carried))


def put_contents(contents: Contents, engine: Engine, parameters: Parameters) -> None:
    for blobs, arrays in zip(parameters.blobs, contents.params):
        for part, values in enumerate(arrays):
            if isinstance(values, np.ndarray):
                blobs[part].reshape(*values.shape)
                blobs[part].write(values)
            elif (owner := parameters.blobs[values[0]][values[1]]).data_slot is not blobs[part].data_slot:
                blobs[part] = owner
    for index, values in contents.inputs.items():
        engine.state.blobs[index].reshape(*values.shape)
        engine.state.blobs[index].write(values)
    engine.position = contents.position
