"""A net from `nets.py`, in PyTorch."""

import torch
from torch import nn


class Sum(nn.Module):
    def forward(self, a, b):
        return a + b


class Concat(nn.Module):
    def forward(self, *parts):
        return torch.cat(parts, 1)


def _module(layer, x):
    kind = layer["type"]
    if kind == "Convolution":
        geometry = layer["outputs"], layer["kernel"], layer["stride"], layer["pad"]
        return nn.Conv2d(x.shape[1], *geometry, groups=layer["group"], bias=layer["bias"])
    if kind == "Pooling":
        pool = nn.MaxPool2d if layer["method"] == "MAX" else nn.AvgPool2d
        return pool(layer["kernel"], layer["stride"], layer["pad"], ceil_mode=True)
    return {
        "InnerProduct": lambda: nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), layer["outputs"])),
        "BatchNorm": lambda: nn.BatchNorm2d(x.shape[1]),
        "GlobalPooling": lambda: nn.AdaptiveAvgPool2d(1),
        "LRN": lambda: nn.LocalResponseNorm(5),
        "ReLU": lambda: nn.ReLU(inplace=True),
        "Dropout": nn.Dropout,
        "Eltwise": Sum,
        "Concat": Concat,
    }[kind]()


class Model(nn.Module):
    """Gives the class scores. `description` is what `Draft.to_json` wrote, parsed."""

    def __init__(self, description):
        super().__init__()
        layers, self.steps = description["layers"], nn.ModuleList()
        last_reader = {name: index for index, layer in enumerate(layers) for name in layer["bottoms"]}
        self.wiring = [
            (
                layer["bottoms"],
                layer["top"],
                [name for name in layer["bottoms"] if last_reader[name] == index],
            )
            for index, layer in enumerate(layers)
        ]
        values = {"data": torch.zeros(1, *description["shape"][1:])}
        with torch.no_grad():
            for layer in layers:
                inputs = [values[name] for name in layer["bottoms"]]
                self.steps.append(_module(layer, inputs[0]).eval())
                values[layer["top"]] = self.steps[-1](*inputs)
        self.train()

    def forward(self, x):
        values = {"data": x}
        for step, (bottoms, top, done) in zip(self.steps, self.wiring):
            x = step(*[values[name] for name in bottoms])
            for name in done:  # so that memory is freed as in a hand-written model
                del values[name]
            values[top] = x
        return x
