"""The walk over an ONNX graph. Every shape is known as it goes, so all shape arithmetic is constant."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from minicaffe.backends.ops import Shape
from minicaffe.convert.builder import FROZEN
from minicaffe.convert.draft import Converted, Draft, Step, Value

# Importing these registers their operators.
from minicaffe.convert.from_onnx import arithmetic, layers, quantized, reductions, tensors  # noqa: F401
from minicaffe.convert.from_onnx.call import OPERATORS, Call, Operand, Scope, Tensor
from minicaffe.convert.stock import listed
from minicaffe.errors import CaffeError, printable, quoted

_OWN_DOMAINS = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # what they give is no constant
_QUANTIZED = re.compile("[Qq]uantize|QLinear|QGemm|Integer|NBits")  # in the names of operators


class Walk:
    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, Shape], follow_batch: bool) -> None:
        opset = next((entry.version for entry in model.opset_import if entry.domain in _OWN_DOMAINS), 1)
        self.scope, self.graph = Scope(model, opset), model.graph
        self.draft = Draft({*shapes, *(output.name for output in model.graph.output)})
        self.refusals: dict[str, list[str]] = {}  # the nodes that each one is for
        for name, shape in shapes.items():
            call = Call(self.scope, onnx.NodeProto(op_type="Input"))
            value = call.layer("Input", input_param={"shape": [{"dim": shape}]})
            value.batched = follow_batch
            self.draft.adopt(call.steps, name, [value])
            self.scope.operands[name] = Tensor.of(value)

    def convert(self, name: str) -> Converted:
        self._visit(self.graph)
        names, heads = [output.name for output in self.graph.output], []
        for output in names if not self.refusals else ():
            call = Call(self.scope, onnx.NodeProto(op_type="Output", input=[output]))
            heads.append(call.input())
            if call.steps:
                self.draft.adopt(call.steps, output, heads[-1:], invented=True)
        inputs = {step.tops[0].name for step in self.draft.steps if step.spec.type == "Input"}
        steps, outputs = self.draft.finish(heads, [f"{x}_out" if x in inputs else x for x in names])
        for step in steps:
            if step.spec.type == "Erf":
                self._refuse("Erf, outside a GELU", step.spec.name)
        if self.refusals:
            cure = "end the model before them with --outputs, and do their work outside the net"
            if any(map(_QUANTIZED.search, self.refusals)):
                cure = (
                    "quantize the model statically, in the QDQ format with one 8-bit scale for each blob; "
                    "or import it in floats, and use minicaffe quantize"
                )
            raise CaffeError(listed("these operators have no Caffe form", self.refusals), help=cure)
        return Converted.of(printable(name), steps, outputs)

    def _visit(self, graph: onnx.GraphProto) -> None:
        scope, nodes = self.scope, _needed(graph)
        scope.operands |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        scope.readers.update(name for node in nodes for name in _reads(node))
        scope.readers.update(output.name for output in graph.output)
        scope.dequantizers.update(x for n in nodes if n.op_type == "DequantizeLinear" for x in n.input[:1])
        for node in nodes:
            scope.makers |= dict.fromkeys(node.output, node.op_type)
            if missing := [name for name in node.input if name and name not in scope.operands]:
                if not self.refusals:
                    raise CaffeError(f"the model is damaged: nothing makes {quoted(missing[0])}")
                if not _is_known(node) and node.op_type not in ("ConstantOfShape", "Range", "Where", "Equal"):
                    self._refuse(_title(node), _name(node))
                continue
            call = Call(scope, node)
            results = self._results(call)
            wanted = [name for name in node.output[len(results) :] if name and scope.readers[name]]
            if results and wanted:
                self._refuse(f"{_title(node)} with more than one output", _name(node))
            scope.operands |= zip(node.output, results)
        if not self.refusals and (lost := [x.name for x in graph.output if x.name not in scope.operands]):
            raise CaffeError(f"the model has nothing named {quoted(lost[0])}")

    def _results(self, call: Call) -> list[Operand]:
        node, constants = call.node, [x for x in call.operands if not isinstance(x, Tensor)]
        if len(constants) == len(call.operands) and not node.op_type.startswith(_RANDOM):
            if node.op_type == "If":
                branch = call.get("then_branch" if call.constant(0).item() else "else_branch")
                self._visit(branch)
                return [self.scope.operands[x.name] for x in branch.output if x.name in self.scope.operands]
            if node.op_type == "Constant" and (value := call.get("value", None)) is not None:
                return [value]
            if not any(attribute.HasField("g") for attribute in node.attribute):
                return [
                    *(
                        [call.constant(0)]
                        if node.op_type == "Identity"
                        else self.scope.evaluate(node, constants)
                    )
                ]
        if not _is_known(node):
            self._refuse(_title(node), _name(node))
            return self._stand_ins(call)
        try:
            made = OPERATORS[node.op_type](call)
        except CaffeError as error:
            self._refuse(error.message.removesuffix(" has no Caffe form"), _name(node))
            return self._stand_ins(call)
        except (ValueError, ArithmeticError, IndexError) as fault:
            message = f"{_title(node)} cannot take its inputs: {printable(str(fault))}"
            raise CaffeError(message, layer=_name(node), help="check --shape") from None
        listed: list[Operand | Value] = made if isinstance(made, list) else [made]
        results = [Tensor.of(x) if isinstance(x, Value) else x for x in listed]
        if call.steps:
            tops = [x.value for x in results if isinstance(x, Tensor)]
            main = next(filter(_is_trained, call.steps), call.steps[-1])
            self.draft.adopt(call.steps, _name(node), tops, main, invented=_name(node) not in node.output)
        return results

    def _refuse(self, what: str, node: str) -> None:
        self.refusals.setdefault(printable(what), []).append(node)

    def _stand_ins(self, call: Call) -> list[Operand]:
        """Values of the right shapes, so that the walk can go on and find the other faults."""
        zeros = [np.zeros(x.shape, np.float32) if isinstance(x, Tensor) else x for x in call.operands]
        try:
            found = self.scope.evaluate(call.node, zeros)
        except CaffeError:
            return []
        sized = all(isinstance(x, np.ndarray) and x.size for x in found)
        return [Tensor.of(Value(x.shape, batched=True)) for x in found] if sized else []


def _is_known(node: onnx.NodeProto) -> bool:
    return node.domain in _OWN_DOMAINS and node.op_type in OPERATORS


def _title(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}"


def _is_trained(step: Step) -> bool:
    frozen = step.spec.param and step.spec.param[0].lr_mult == FROZEN["lr_mult"]
    return bool(step.arrays) and not frozen


def _name(node: onnx.NodeProto) -> str:
    """That of the module whose weights it has, or else its own, without the exporters' decoration."""
    if len(node.input) > 1 and node.input[1].endswith(".weight"):
        return printable(node.input[1].removesuffix(".weight"))
    name = (node.name or node.output[0]).partition(";")[0].strip("/").removeprefix("node_")
    # minicaffe's own are LAYER/Operator#number.
    return printable(re.sub(r"(/(Conv\w*|Gemm|BatchNormalization|PRelu))?#\d+$", "", name))


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    live, nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if not live.isdisjoint(node.output):
            live.update(filter(None, _reads(node)))
            nodes.append(node)
    return nodes[::-1]
