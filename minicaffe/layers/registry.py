"""Layer classes by their prototxt type, and the choice among the forks' meanings of one type."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats import forks, plugins
from minicaffe.layers.base import Layer
from minicaffe.proto.caffe_pb2 import LayerParameter

LayerClass = TypeVar("LayerClass", bound=type[Layer])
Test = Callable[[LayerParameter], object]


class Variant(NamedTuple):
    """What some forks mean by a type."""

    cls: type[Layer]
    forks: Sequence[str]
    possible: Test  # whether a layer with these settings could have been written for them
    certain: Test  # whether its settings also rule out the type's usual class


_classes: dict[str, type[Layer]] = {}
_variants: dict[str, tuple[Variant, ...]] = {}
_fork: str | None = None


def _identity(cls: type) -> tuple[str, str]:
    """The same class may come again, as when a notebook cell is rerun."""
    return cls.__module__, cls.__qualname__


def register(name: str) -> Callable[[LayerClass], LayerClass]:
    """Class decorator: build layers with `type: name` from this class."""

    def add(cls: LayerClass) -> LayerClass:
        known = _classes.get(name, cls)
        if _identity(known) != _identity(cls):
            cure = "minicaffe.variant gives a type another meaning for one fork"
            raise CaffeError(
                f"layer type {quoted(name)} is already registered, by {known.__module__}", help=cure
            )
        if cls.schema:
            plugins.declare(name, cls.schema)
        _classes[name] = cls
        return cls

    return add


def variant(
    name: str, *forks: str, possible: Test = lambda _: True, certain: Test = lambda _: False
) -> Callable[[LayerClass], LayerClass]:
    """Class decorator: this is what `type: name` means in `forks`, each given as OWNER/NAME."""

    def add(cls: LayerClass) -> LayerClass:
        if cls.schema:
            plugins.declare(f"{name} of {forks[0]}", cls.schema)
        others = (each for each in _variants.get(name, ()) if _identity(each.cls) != _identity(cls))
        _variants[name] = (*others, Variant(cls, forks, possible, certain))
        return cls

    return add


def set_fork(name: str | None) -> None:
    """Build later nets as the fork OWNER/NAME would, where a layer's settings leave its meaning open."""
    global _fork
    if name is not None:
        name = name.removeprefix("https://").removeprefix("github.com/").removesuffix(".git")
        known = {fork.lower(): fork for each in _variants.values() for one in each for fork in one.forks}
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            cure = did_you_mean(name, known.values()) or "for example, NVlabs/PWC-Net"
            raise CaffeError(f"a fork is named as OWNER/NAME, got {quoted(name)}", help=cure)
        name = known.get(name.lower(), name)
    _fork = name


def chosen_fork() -> str | None:
    return _fork


def variants_of(name: str) -> tuple[Variant, ...]:
    return _variants.get(name, ())


def class_for(spec: LayerParameter, fork: str | None = None) -> tuple[type[Layer], CaffeError | None]:
    """The layer's class, and a fault if that is only the first of several that it could be."""
    usual = layer_class(spec.type)
    options = [each for each in variants_of(spec.type) if each.possible(spec)]
    if chosen := [each for each in options if (fork or "").lower() in map(str.lower, each.forks)]:
        return chosen[-1].cls, None
    if certain := [each for each in options if each.certain(spec)]:
        options = certain
    elif spec.type in _classes or not options:
        return usual, None
    if len(options) == 1:
        return options[0].cls, None
    names = ", ".join(each.forks[0] for each in options)
    message = f"{spec.type} means different things in different forks, and its settings do not say which"
    cure = f'choose one of {names} with --fork OWNER/NAME, or minicaffe.set_fork("OWNER/NAME")'
    return options[0].cls, CaffeError(message, help=cure, field=("type",))


def layer_class(name: str) -> type[Layer]:
    """The type's usual class, or else that of its first variant."""
    if name not in _classes and name not in _variants:
        plugins.load_installed()
    if (cls := known_class(name)) is not Layer:
        return cls
    if not name:
        raise CaffeError("the layer has no type", field=("type",))
    cure = forks.cure_for(name, layer_type_list())
    raise forks.Unknown(f"unknown layer type {quoted(name)}", help=cure, field=("type",))


def known_class(name: str) -> type[Layer]:
    """For describing a net that may not be valid: an unknown type has the defaults of `Layer`."""
    return _classes.get(name) or (_variants[name][0].cls if name in _variants else Layer)


def described_class(spec: LayerParameter) -> type[Layer]:
    """Likewise, with the variant that the settings point to."""
    return class_for(spec, _fork)[0] if spec.type in _variants else known_class(spec.type)


def layer_type_list() -> list[str]:
    """The names of all layer types, sorted, with the forks' and those that plug-ins added."""
    return sorted({*_classes, *_variants})
