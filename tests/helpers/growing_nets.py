"""A net that grows at random by a subclass's recipes, its prototxt, and values to feed it."""

import math
from dataclasses import dataclass, field

import numpy as np
from oracle.record import PASSES

from minicaffe.errors import CaffeError
from minicaffe.formats.prototxt import parse_net
from minicaffe.graph import Graph
from minicaffe.proto.caffe_pb2 import TEST, TRAIN

LARGEST_BLOB = 40_000
NO_GRADIENT = ("Accuracy", "ArgMax", "Threshold")
NOT_FORCED = (*NO_GRADIENT, "BatchReindex", "Embed", "Filter", "InfogainLoss")  # Caffe aborts


@dataclass
class Layer:
    type: str
    bottoms: list
    tops: list
    settings: str = ""


@dataclass
class GrowingNet:
    """Grows a layer at a time. A recipe is a method named for a layer type, which adds one on a blob."""

    random: object  # a random.Random
    layers: list = field(default_factory=list)
    shapes: dict = field(default_factory=dict)
    classes: dict = field(default_factory=dict)  # for each input: how many whole values it takes, or None
    flowing: list = field(default_factory=list)  # blobs that a further layer may read
    refused: list = field(default_factory=list)  # (net, why) for the attempts that were not valid

    def __post_init__(self):
        pick = self.pick
        self.phase, self.forced = pick(TRAIN, TEST), pick(True, False)
        spatial = [self.between(3, pick(8, 20)) for _ in range(pick(2, 2, 2, 2, 2, 0, 1, 3))]
        self.flowing.append(self.learned((self.between(1, 4), pick(1, 2, 3, 4, 6, 8, 17, 32), *spatial)))
        recipes = [name for name in dir(self) if name[0].isupper()] + ["Convolution", "Pooling"] * 3
        for _ in range(self.between(1, 9)):
            self.attempt(pick(*recipes), pick(*self.flowing[-1:] * 3, *self.flowing))
        if not self.forced:  # something must be a loss
            for name in [name for name in self.unread() if name in self.flowing] or self.flowing[-1:]:
                self.add("Power", [name], f"loss_weight: {pick(1, 0.5, -2)}")

    # Using the net

    def text(self, in_place=False):
        """The prototxt. `in_place` renames the top of each layer that can overwrite its bottom."""
        lines, names = [f"force_backward: {str(self.forced).lower()}"], self.names(in_place)
        for layer in self.layers:
            wiring = [f'bottom: "{names[b]}"' for b in layer.bottoms] + [
                f'top: "{names[t]}"' for t in layer.tops
            ]
            head = f'name: "{layer.type}_{len(lines)}" type: "{layer.type}"'
            lines.append(f"layer {{ {head} {' '.join(wiring)} {layer.settings} }}")
        return "\n".join(lines) + "\n"

    def names(self, in_place):
        names, reads = {}, [name for layer in self.layers for name in layer.bottoms]
        weighted = [top for layer in self.layers for top in layer.tops if "loss_weight" in layer.settings]
        for layer in self.layers:
            names.update(zip(layer.tops, layer.tops))
            if in_place and layer.bottoms and layer.tops and not layer.type.endswith("Loss"):
                x, y = layer.bottoms[0], layer.tops[0]
                if (
                    reads.count(x) == 1
                    and x not in (*self.classes, *weighted)
                    and self.shapes[x] == self.shapes[y]
                ):
                    names[y] = names[x]
        return names

    def unread(self):
        reads = {name for layer in self.layers for name in layer.bottoms}
        return [top for layer in self.layers for top in layer.tops if top not in reads]

    def values(self, rng):
        """Weights, inputs and top diffs for `oracle.record`, which keep the activations near 1."""
        values = {}
        for node in Graph(parse_net(self.text()), self.phase).nodes:
            for index, param in enumerate(node.params):
                drawn = rng.normal(size=param.shape) / math.sqrt(math.prod(param.shape[1:]))
                values[f"param/{node.name}/{index}"] = abs(drawn) + 0.5 if node.type == "BatchNorm" else drawn
        for n in range(PASSES):
            for name, classes in self.classes.items():
                shape = self.shapes[name]
                values[f"{n}/data/{name}"] = (
                    rng.integers(classes, size=shape) if classes else rng.normal(size=shape)
                )
            for name in self.unread():
                if name not in self.classes:
                    values[f"{n}/diff/{name}"] = rng.normal(size=self.shapes[name])
        return {key: np.asarray(value, np.float32) for key, value in values.items()}

    # Growing it

    def pick(self, *options):
        return self.random.choice(options)

    def between(self, least, most):
        return self.random.randint(least, max(least, most))

    def some(self, group, **options):
        """The message `group`, in which each field is left out or takes one of its options."""
        fields = [
            f"{name}: {self.pick(*values)}" for name, values in options.items() if self.pick(True, False)
        ]
        return " ".join(fields) if group is None else f"{group} {{ {' '.join(fields)} }}"

    def axis(self, x, least=0):
        """An axis of `x`, and one of the two ways to write it."""
        axis = self.between(least, len(self.shapes[x]) - 1)
        return axis, self.pick(axis, axis, axis - len(self.shapes[x]))

    def attempt(self, kind, x):
        if self.forced and kind in NOT_FORCED:
            return
        layers, flowing, classes = list(self.layers), list(self.flowing), dict(self.classes)
        try:
            tops = getattr(self, kind)(x) or []
            if all(0 < math.prod(self.shapes[top]) <= LARGEST_BLOB for top in tops):
                self.flowing += [top for top in tops if self.shapes[top]]
                return
        except CaffeError as error:
            self.refused.append((self.text(), error.message))
        except IndexError:  # too few axes for this recipe
            pass
        self.layers, self.flowing, self.classes = layers, flowing, classes

    def add(self, kind, bottoms, settings="", tops=1):
        makers = [layer.type for layer in self.layers if set(layer.tops) & set(bottoms)]
        if kind == "Flatten" and makers[0] in ("Concat", "LSTM", "Reshape", "RNN", "Slice"):
            bottoms = self.add("Power", bottoms)  # Caffe loses the gradient between two that share memory
        names = [f"b{len(self.layers) + 1}_{index}" for index in range(tops)]
        self.layers.append(Layer(kind, bottoms, names, settings))
        self.shapes = dict(Graph(parse_net(self.text()), self.phase).shapes)
        return names

    def fed(self, shape, classes=None):
        [name] = self.add("Input", [], f"input_param {{ shape {{ dim: {list(shape)} }} }}")
        self.classes[name] = classes
        return name

    def learned(self, shape):
        """A new input that gets a gradient."""
        name = self.fed(shape)
        return (
            name
            if self.forced
            else self.add("Bias", [name], "propagate_down: true bias_param { axis: 0 }")[0]
        )

    def like(self, shape, besides=None):
        known = [name for name in self.flowing if self.shapes[name] == tuple(shape) and name != besides]
        return self.pick(*known) if known and self.pick(True, True, False) else self.learned(shape)
