"""A net from `nets.py`, in PyTorch, and the ways to train it on a GPU."""

import contextlib
import functools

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


class NotYet(Exception):
    """Ends a first call once it has compiled. Kernels are tuned when they first run, which must be alone."""


class Trainer:
    """SGD on one batch, with cuDNN's autotuning and the fused optimizer."""

    def __init__(self, description, x, device, precision, channels_last):
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        self.is_gpu, self.may_run = device == "cuda", False
        name = torch.cuda.get_device_name() if self.is_gpu else device
        self.description = f"PyTorch {torch.__version__} on {name}"
        model, x = Model(description).to(device), torch.from_numpy(x).to(device)
        if channels_last:
            model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
        self.optimizer = torch.optim.SGD(
            model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True
        )
        labels = torch.arange(len(x), device=device) % 10

        def loss():
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                return nn.functional.cross_entropy(model(x), labels)

        self.loss = loss

    def ways(self, modes):
        """Compile now, and give pairs of a name and a function that takes so many steps and waits."""
        losses = {"eager": self.loss} | {mode: self._compiled(mode) for mode in modes}

        def pairs():
            self.may_run = True
            for name, loss in losses.items():
                yield name, functools.partial(self._repeat, functools.partial(self._step, loss))
            if self.is_gpu and "default" in losses:
                yield "graph", functools.partial(self._repeat, self._captured(losses["default"]).replay)

        return pairs()

    def _compiled(self, mode):
        from torch import _inductor
        from torch._functorch import config

        def inductor(graph, inputs):  # what `torch.compile(mode=mode)` does, behind a gate
            run = _inductor.compile(graph, inputs, _inductor.list_mode_options(mode))

            def gated(*args):
                if not self.may_run:
                    raise NotYet
                return run(*args)

            return gated

        config.force_non_lazy_backward_lowering = True
        loss = torch.compile(self.loss, backend=inductor, fullgraph=True)
        with contextlib.suppress(NotYet):
            loss()
        return loss

    def _step(self, loss):
        self.optimizer.zero_grad()
        loss().backward()
        self.optimizer.step()

    def _captured(self, loss):
        """Both passes and the update as one CUDA graph, which leaves no Python in a step."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            self._repeat(lambda: self._step(loss), 3)
        with torch.cuda.graph(graph, stream=stream):
            self._step(loss)
        return graph

    def _repeat(self, step, count):
        for _ in range(count):
            step()
        if self.is_gpu:
            torch.cuda.synchronize()
