"""Export to PyTorch: a module that can be read, and its weights in a file of NumPy's."""

from __future__ import annotations

import functools
import importlib.util
import io
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from minicaffe.convert import comparing
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Step
from minicaffe.convert.rewriting import Rewriting
from minicaffe.convert.stock import foreign_fields, is_variant, listed
from minicaffe.convert.to_torch.layers import RULES, UNDERSTOOD
from minicaffe.convert.to_torch.source import Source
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, printable, shape_text
from minicaffe.formats.paths import atomic_write
from minicaffe.layers.quantize import refuse_quantized
from minicaffe.net import Net

_FILE = '''"""{about}"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
{constants}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{setup}

    def forward(self, {arguments}):
{body}


def load(path=None):
    """The trained module, in eval mode. By default its weights are beside this file."""
    net = Net()
    with np.load(path or Path(__file__).with_suffix(".npz")) as arrays:
        net.load_state_dict({{name: torch.from_numpy(arrays[name]) for name in arrays}})
    return net.eval()
'''


def weights_beside(path: Path) -> Path:
    return path.with_suffix(".npz")


def export(net: Net, path: Path, check: bool = True, steps: Preprocessing | None = None) -> float | None:
    """Write a TEST net as a module. Gives the relative error, if `check` is set and PyTorch is installed."""
    net.require_weights()
    rewriting = Rewriting(net.graph, [[blob.data for blob in layer.blobs] for layer in net.layers])
    if not net.inputs or not rewriting.outputs:
        raise CaffeError(
            "the net needs an input and an output to be exported", help="give its deploy prototxt"
        )
    rewriting.prune()
    refuse_quantized((step.spec for step in rewriting.steps), "exported to PyTorch")
    text, arrays = _written(rewriting, steps)
    weights = io.BytesIO()
    np.savez(weights, **arrays)
    error = None
    if (
        check
        and importlib.util.find_spec("torch")
        and not any(node.layer.is_random for node in net.graph.nodes)
    ):
        error = _error(net, text, weights)
    with atomic_write(path) as file:
        file.write(text.encode())
        with atomic_write(weights_beside(path)) as other:
            other.write(weights.getbuffer())
    return error


def _written(rewriting: Rewriting, steps: Preprocessing | None) -> tuple[str, dict[str, Any]]:
    source, refused = Source(rewriting.readers()), dict[str, list[str]]()
    inputs = [top for step in rewriting.steps if step.spec.type == "Input" for top in step.tops]
    arguments = [source.variable(value) for value in inputs]
    for step in rewriting.steps:
        if step.spec.type != "Input" and (fault := _write(source, step)):
            refused.setdefault(fault, []).append(step.spec.name)
    if refused:
        cure = "end the net before them, with minicaffe optimize --outputs"
        raise CaffeError(listed("these layers cannot be exported to PyTorch", refused), help=cure)

    results = [source.variables[value] for value in rewriting.outputs]
    softmax = rewriting.outputs[0].made_by("Softmax")
    about = [
        f"The Caffe net {rewriting.name!a}, exported by minicaffe. `load()` gives it with its weights.",
        "",
    ]
    about += [f"Input {name}: {shape_text(value.shape)}" for name, value in zip(arguments, inputs)]
    about += [f"Output {name}: {shape_text(value.shape)}" for name, value in zip(results, rewriting.outputs)]
    if steps and steps.trained_on != "numbers":
        about += textwrap.wrap(f"Images, with values from 0 to 255, should be: {steps}.", 110)
    if len(results) == 1 and softmax and softmax is rewriting.steps[-1]:
        arguments.append("logits=False")
        scores, last = source.variables[softmax.bottoms[0]], source.body.pop().partition(" = ")[2]
        source.body.append(f"return {scores} if logits else {last}")
        about.append("With `logits=True` the last Softmax is left out, as a loss needs.")
    else:
        source.body.append(f"return {', '.join(results)}")
    constants = ""
    if steps and steps.classes:
        constants = "\n".join(["", "CLASSES = [", *(f"    {name!r}," for name in steps.classes), "]", ""])
    setup, body = (textwrap.indent("\n".join(lines), " " * 8) for lines in (source.setup, source.body))
    docstring = "\n".join(about).replace("\\", "\\\\").replace('"', '\\"') + "\n"
    fields = {"about": docstring, "constants": constants, "setup": setup, "arguments": ", ".join(arguments)}
    return _FILE.format(body=body, **fields), source.weights


def _write(source: Source, step: Step) -> str | None:
    """Add a layer's line, or give what is wrong."""
    spec, expression = step.spec, None
    unknown = [name for name in foreign_fields(spec) if name not in UNDERSTOOD]
    if spec.type in RULES and not unknown and (spec.type == "BatchNorm" or not is_variant(spec)):
        expression = RULES[spec.type](source, step, *(source.variables[value] for value in step.bottoms))
    tops = ", ".join(source.variable(value, step) for value in step.tops)
    if expression is None:
        return printable(spec.type + f" with {', '.join(unknown) or 'such settings'}" * (spec.type in RULES))
    if expression != tops:
        source.body.append(f"{tops} = {expression}")
    return None


def _error(net: Net, text: str, weights: io.BytesIO) -> float:
    torch = importlib.import_module("torch")
    inputs = comparing.sample(net.graph, {name: net.blobs[name].shape for name in net.inputs})
    names: dict[str, Any] = {"__name__": "exported"}
    weights.seek(0)
    try:
        exec(compile(text, "the exported module", "exec"), names)
        with torch.no_grad():
            results = names["load"](weights)(*(torch.tensor(inputs[name]) for name in net.inputs))
    except (RuntimeError, ValueError) as fault:
        cure = "--no-check writes it all the same"
        raise CaffeError(f"PyTorch cannot run the module: {printable(str(fault))}", help=cure) from None
    results = results if isinstance(results, tuple) else (results,)
    found: Arrays = {name: x.detach().float().numpy() for name, x in zip(net.outputs, results)}
    return comparing.compare(
        found, functools.partial(comparing.forward, net, blobs=net.outputs), inputs, "the net's"
    )
