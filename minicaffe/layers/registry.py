"""Layer classes by their prototxt type."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.layers.base import Layer

LayerClass = TypeVar("LayerClass", bound=type[Layer])

_classes: dict[str, type[Layer]] = {}


def register(name: str) -> Callable[[LayerClass], LayerClass]:
    """Class decorator: build layers with `type: name` from this class."""

    def add(cls: LayerClass) -> LayerClass:
        known = _classes.get(name, cls)
        # The same class may come again, as when a notebook cell is rerun.
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise CaffeError(f"layer type {quoted(name)} is already registered, by {known.__module__}")
        _classes[name] = cls
        return cls

    return add


def layer_class(name: str) -> type[Layer]:
    if name not in _classes:
        cure = did_you_mean(name, _classes) or "minicaffe.layer_type_list() gives the known types"
        message = f"unknown layer type {quoted(name)}" if name else "the layer has no type"
        raise CaffeError(message, help=cure, field=("type",))
    return _classes[name]


def layer_type_list() -> list[str]:
    return sorted(_classes)
