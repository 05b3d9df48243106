"""Modules that add layer types, and the messages that they add to the schema.

A net is always held in the classes of `caffe_pb2`, where a plug-in's fields travel as unknown ones. They are
seen through `extended`, whose classes have both.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.proto import caffe_pb2

GROUP = "minicaffe.plugins"  # of entry points

_Field = descriptor_pb2.FieldDescriptorProto
_FIRST_NUMBER, _NUMBERS = 1 << 20, 1 << 28  # far above the schema's own
_STATEMENT = re.compile(
    r"""\s*(?: (?P<opens>message|enum) \s+ (?P<block>\w+) \s* \{
      | (?P<label>optional|required|repeated) \s+ (?P<type>[\w.]+) \s+ (?P<name>\w+) \s*=\s* (?P<number>\d+)
        \s* (?:\[ \s* (?:default \s*=\s* (?P<default>"[^"]*"|'[^']*'|[^\]\s]+) | packed \s*=\s* \w+) \s* \])?
        \s* ;
      | (?P<constant>\w+) \s*=\s* (?P<value>-?\d+) \s* ;
      | (?P<closes>\}) | ; )""",
    re.VERBOSE,
)

_schemas: dict[str, str] = {}  # by the name of the layer type that each came with


def load(name: str) -> None:
    """Import a plug-in: a Python file, or a module in the working directory or on the path."""
    folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    if (searched := os.path.abspath(folder)) not in sys.path:
        sys.path.append(searched)
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        cure = "give a Python file, or the name of a module that can be imported"
        raise CaffeError(f"there is no plug-in {quoted(name)}", help=cure) from None
    if name.endswith(".py") and os.path.abspath(found.__file__ or "") != os.path.abspath(name):
        message = (
            f"the plug-in {quoted(name)} has the name of another module, {printable(str(found.__file__))}"
        )
        raise CaffeError(message, help="rename the file")


@functools.cache
def load_installed() -> None:
    """Import the packages that announce themselves. Searching is slow, so it waits for something unknown."""
    from importlib import metadata

    for entry in metadata.entry_points(group=GROUP):
        entry.load()


def declare(owner: str, schema: str) -> None:
    """Add messages, and fields of existing ones, given as they stand in a fork's caffe.proto."""
    try:
        _pool((*({**_schemas, owner: schema}).values(),))
    except (TypeError, ValueError) as error:
        raise CaffeError(f"the schema of {quoted(owner)} is wrong: {printable(str(error))}") from None
    _schemas[owner] = schema


def extended(kind: Any) -> Any:
    """The class of a message of `caffe_pb2`, with what plug-ins have added."""
    if not _schemas:
        return kind
    found = _pool(tuple(_schemas.values())).FindMessageTypeByName(kind.DESCRIPTOR.full_name)
    return message_factory.GetMessageClass(found)


def converted(message: Any, kind: Any) -> Any:
    return message if type(message) is kind else kind.FromString(message.SerializePartialToString())


@functools.lru_cache(maxsize=4)
def _pool(schemas: tuple[str, ...]) -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto.FromString(caffe_pb2.DESCRIPTOR.serialized_pb)
    built_in = {message.name for message in file.message_type}
    for schema in dict.fromkeys(schemas):
        _add(file, schema, built_in)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def _add(file: Any, schema: str, built_in: set[str]) -> None:
    """A field outside any message is one of LayerParameter. A message that exists gains the fields."""
    messages = {message.name: message for message in file.message_type}
    text, at = re.sub(r"""("[^"\n]*"|'[^'\n]*')|//.*""", r"\1", schema).rstrip(), 0
    scopes: list[Any] = []
    while at < len(text):
        statement = _STATEMENT.match(text, at)
        if not statement or (statement["closes"] and not scopes):
            raise ValueError(f"cannot read {quoted(text[at:].strip().splitlines()[0])}")
        at, scope = statement.end(), scopes[-1] if scopes else None
        if (scope is not None and hasattr(scope, "value")) != bool(statement["constant"]) and (
            statement["label"] or statement["opens"] or statement["constant"]
        ):
            raise ValueError(f"{quoted(statement[0].strip())} is out of place")
        if statement["opens"] == "enum":
            scopes.append((scope or file).enum_type.add(name=statement["block"]))
        elif statement["opens"] and scope is None and statement["block"] in messages:
            scopes.append(messages[statement["block"]])
        elif statement["opens"]:
            scopes.append((scope.nested_type if scope else file.message_type).add(name=statement["block"]))
        elif statement["constant"]:
            scopes[-1].value.add(name=statement["constant"], number=int(statement["value"]))
        elif statement["label"]:
            owner = scope or messages["LayerParameter"]
            _add_field(owner, statement, renumbered=owner.name in built_in)
        elif statement["closes"]:
            scopes.pop()
    if scopes:
        raise ValueError(f'the "{{" of {scopes[-1].name} is never closed')


def _add_field(owner: Any, statement: re.Match[str], renumbered: bool) -> None:
    name, kind = statement["name"], statement["type"]
    if renumbered and any(field.name == name for field in owner.field):
        return  # a fork's whole message may be pasted
    # The forks' numbers collide. One made from the name is the same whichever plug-ins are loaded.
    number = _FIRST_NUMBER + zlib.crc32(name.encode()) % _NUMBERS if renumbered else int(statement["number"])
    label = "LABEL_REPEATED" if statement["label"] == "repeated" else "LABEL_OPTIONAL"
    field = owner.field.add(name=name, number=number, label=label)
    if kind.islower() and f"TYPE_{kind.upper()}" in dict(_Field.Type.items()):
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    if statement["default"]:
        field.default_value = statement["default"].strip("\"'")
