"""Write a net in Python: `n.fc6 = L.InnerProduct(n.pool5, num_output=4096)`, then `str(n.to_proto())`."""

from __future__ import annotations

import functools
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from typing import Any

from google.protobuf.message import Message

from minicaffe.errors import did_you_mean, quoted
from minicaffe.proto import caffe_pb2


@functools.cache
def param_name_dict() -> dict[str, str]:
    """For each layer type with a message of its own, that field's name less `_param`."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a message; a list, or a lone value, extends a repeated field."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise _no_field(name, proto.DESCRIPTOR.name, fields)
    field = getattr(proto, name)
    if isinstance(field, MutableSequence):
        for item in val if isinstance(val, list | tuple) else [val]:
            if isinstance(item, Mapping):
                _fill(field.add(), item)  # type: ignore[attr-defined]
            else:
                field.append(item)
    elif isinstance(val, Mapping) and isinstance(field, Message):
        _fill(field, val)
    elif isinstance(val, Message):
        field.MergeFrom(val)
    else:
        setattr(proto, name, os.fspath(val) if isinstance(val, os.PathLike) else val)


def _fill(message: Message, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


def _no_field(name: str, owner: str, known: Iterable[str]) -> AttributeError:
    cure = did_you_mean(name, known)
    return AttributeError(f"{owner} has no field {quoted(name)}" + (f": {cure}" if cure else ""))


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> caffe_pb2.NetParameter:
        """The net of all the layers that this top depends on."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: dict[str, Any]) -> None:
        self.type_name = type_name
        self.inputs = tuple(inputs)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.params = dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def _configure(self, layer: caffe_pb2.LayerParameter) -> None:
        """Put each keyword in the type's own message if it fits there, and otherwise on the layer."""
        prefix = param_name_dict().get(self.type_name)
        own = getattr(layer, f"{prefix}_param") if prefix else None
        own_fields = own.DESCRIPTOR.fields_by_name if own is not None else {}
        layer_fields = layer.DESCRIPTOR.fields_by_name
        for name, value in self.params.items():
            if name in own_fields and not (name.endswith("param") and name in layer_fields):
                assign_proto(own, name, value)  # type: ignore[arg-type]
            elif name in layer_fields:
                assign_proto(layer, name, value)
            else:
                raise _no_field(
                    name, f"{self.type_name} layer {quoted(layer.name)}", [*own_fields, *layer_fields]
                )


class _Writer:
    """Emits each layer once, after the layers that it reads."""

    def __init__(self, names: Mapping[Top | Function, str]) -> None:
        self.net = caffe_pb2.NetParameter()
        self.names = dict(names)
        self.unnamed: Counter[str] = Counter()
        self.blobs: dict[Function, list[str]] = {}  # of each layer written

    def write(self, ends: Iterable[Top | Function]) -> caffe_pb2.NetParameter:
        # A stack rather than recursion: ResNet-1001 is deeper than Python's call limit.
        stack = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
        while stack:
            waiting = [top.fn for top in stack[-1].inputs if top.fn not in self.blobs]
            if waiting:
                stack.append(waiting[0])
            elif (fn := stack.pop()) not in self.blobs:
                self._emit(fn)
        return self.net

    def _emit(self, fn: Function) -> None:
        bottoms = [self.blobs[top.fn][top.n] for top in fn.inputs]
        self.blobs[fn] = bottoms if fn.in_place else [self._name(top, fn) for top in fn.tops]
        name = self._name(fn.tops[0] if fn.tops else fn, fn)
        fn._configure(self.net.layer.add(name=name, type=fn.type_name, bottom=bottoms, top=self.blobs[fn]))

    def _name(self, thing: Top | Function, fn: Function) -> str:
        if thing not in self.names:
            self.unnamed[fn.type_name] += 1
            self.names[thing] = f"{fn.type_name}{self.unnamed[fn.type_name]}"
        return self.names[thing]


def to_proto(*tops: Top | Function) -> caffe_pb2.NetParameter:
    """The net of all the layers that `tops` depend on, named by their types."""
    return _Writer({}).write(tops)


class NetSpec:
    """Names tops, as attributes or as items, and writes the net that they make."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        super().__setattr__("tops", OrderedDict())

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "tops":  # asked for by `copy` and the like
            raise AttributeError(name)
        if name in self.tops:
            return self.tops[name]
        if name in ("keys", "vals", "update"):  # SSD's methods, unless a top has the name
            return getattr(self, f"_{name}")
        raise _UnknownTop(name)

    def _keys(self) -> list[str]:
        return list(self.tops)

    def _vals(self) -> list[Any]:
        return list(self.tops.values())

    def _update(self, name: str, params: Mapping[str, Any]) -> None:
        """Change settings of the layer that makes a top."""
        top = self.tops[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    __setitem__ = __setattr__
    __delattr__ = __delitem__

    def to_proto(self) -> caffe_pb2.NetParameter:
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise TypeError(f"{quoted(name)} is not a Top (type is {type(top)})")
        return _Writer({top: name for name, top in self.tops.items()}).write(self.tops.values())


class _UnknownTop(KeyError, AttributeError):
    """A KeyError, as in Caffe, that `hasattr` also understands."""


class Layers:
    """`layers.AnyType(*bottoms, **settings)` gives one top, a tuple of `ntop`, or for none the layer."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)

        def build(*bottoms: Top, **settings: Any) -> Any:
            fn = Function(type_name, bottoms, settings)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return build


class Parameters:
    """`params.Pooling.MAX` is `caffe_pb2.PoolingParameter.MAX`, and so on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()
