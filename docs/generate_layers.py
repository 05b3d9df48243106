"""Write layers.md from the registry and the schema: `python docs/generate_layers.py`."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from minicaffe.formats.forks import LACKING
from minicaffe.layers.base import MANY, Layer, Source
from minicaffe.layers.registry import layer_class, layer_type_list, variants_of

PAGE = Path(__file__).with_name("layers.md")
SCHEMA = Path(__file__).parents[1] / "proto" / "caffe.proto"

INTRODUCTION = """\
<!-- Written by docs/generate_layers.py from the layers' docstrings and proto/caffe.proto. Edit those. -->
# Layers

Every layer type of BVLC Caffe, and those of its best-known forks. Shapes are N x C x H x W. A bottom is an
input of a layer, a top is an output, and a blob is one of its parameters. An `axis` may be negative, to count
from the end. `engine` fields are accepted and change nothing. A layer marked *host* runs on the CPU even when
the net is on a GPU. Where forks differ on a type, [Forks](forks.md) says which meaning is taken.
"""

_FIELD = re.compile(
    r"^ +(optional|repeated|required) (\S+) (\w+) = \d+(?: \[default = (.*?)\])?.*?;(?: +// (.*))?$",
    re.MULTILINE,
)


def messages() -> dict[str, str]:
    """The text of each message. The descriptors would do, but for the comments."""
    return dict(
        re.findall(r"^message (\w+) \{$(.*?)^\}", SCHEMA.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    )


def field_rows(name: str, schema: dict[str, str]) -> Iterator[str]:
    yield "| Field | Type | Default | Note |\n|---|---|---|---|"
    for label, kind, field, default, note in _FIELD.findall(schema[name]):
        owner, _, enum = kind.rpartition(".")
        if values := re.search(rf"enum {enum} \{{(.*?)\}}", schema[owner or name], re.DOTALL):
            kind = ", ".join(re.findall(r"(\w+) = \d+", values[1]))
        elif kind in schema:
            kind = f"[{kind}](#{kind.lower()})"
        if field != "engine":
            yield f"| `{field}` | {'repeated ' * (label == 'repeated')}{kind} | {default} | {note} |"


def groups_read_by(cls: type[Layer], groups: dict[str, str]) -> list[str]:
    """The `*_param` fields that the class's code names, other than to refuse them."""
    bases = cls.__mro__[: cls.__mro__.index(Layer)]
    # A fork's layer that names a message of its own reads that in place of its parent's.
    is_forks = ".forks." in cls.__module__ and re.search(r"\w_param\b", inspect.getsource(cls))
    source = "".join(map(inspect.getsource, bases[:1] if is_forks and not issubclass(cls, Source) else bases))
    source = re.sub(r"(HasField|error)\(\s*\"transform_param\"|transform_param\.ListFields", "", source)
    return [name for name in dict.fromkeys(re.findall(r"(?<!\w)\w+_param\b", source)) if name in groups]


def counted(span: tuple[int, int], noun: str) -> str:
    least, most = span
    number = (
        f"{least} or more" if most == MANY else f"{least} to {most}" if least < most else str(least or "no")
    )
    return f"{number} {noun}{'s' * (most != 1)}"


def linked_messages(lines: list[str], schema: dict[str, str], layers: set[str]) -> dict[str, list[str]]:
    """The rows of each message that `lines` link to, or that those rows do."""
    tables: dict[str, list[str]] = {}
    while names := set(re.findall(r"\[(\w+)\]\(#", "\n".join(lines))) - layers - tables.keys():
        tables |= {name: list(field_rows(name, schema)) for name in names}
        lines = [row for name in names for row in tables[name]]
    return tables


def catalogue() -> str:
    schema = messages()
    groups = {field: kind for _, kind, field, *_ in _FIELD.findall(schema["LayerParameter"])}
    classes = {name: layer_class(name) for name in sorted(layer_type_list(), key=str.lower)}
    classes = {name: cls for name, cls in classes.items() if cls.__module__.startswith("minicaffe.")}
    # Of types that differ only in case, such as LSTM and Lstm, the second needs an anchor of its own.
    twins = {b for a, b in itertools.pairwise(classes) if a.lower() == b.lower()}
    links = (f"[{name}](#{name.lower()}{'-fork' * (name in twins)})" for name in classes)
    parts = [INTRODUCTION, ", ".join(links) + "\n"]
    meanings = {
        name: {cls: ()} | {each.cls: each.forks for each in variants_of(name)}
        for name, cls in classes.items()
    }
    readers: dict[str, set[type[Layer]]] = {}
    for cls in (cls for each in meanings.values() for cls in each):
        for group in groups_read_by(cls, groups):
            readers.setdefault(group, set()).add(cls)

    for name, each in meanings.items():
        parts += [f'<a id="{name.lower()}-fork"></a>\n'] * (name in twins)
        parts.append(f"## {name}\n")
        for cls, forks in each.items():
            facts = [
                counted(cls.bottom_count, "bottom"),
                counted(cls.top_count, "top"),
                *["host"] * cls.on_host,
            ]
            parts += [f"**In {', '.join(forks)}:**\n"] * bool(forks)
            parts += [f"*{', '.join(facts).capitalize()}.*\n", f"{inspect.getdoc(cls)}\n"]
            for group in groups_read_by(cls, groups):
                if len(readers[group]) > 1:
                    parts.append(f"`{group}`: see [{groups[group]}](#{groups[group].lower()}).\n")
                else:
                    parts += [f"`{group}`:\n", *field_rows(groups[group], schema), ""]

    parts.append("## Shared messages\n")
    for name, rows in sorted(linked_messages(parts, schema, set(classes)).items()):
        parts += [f"### {name}\n", *rows, ""]

    parts.append("## Types and fields that are lacking\n\nA [plug-in](extending.md#plug-ins) can add them.\n")
    parts.append("| Fork | Lacking |\n|---|---|")
    parts += [f"| {fork} | {', '.join(names.split())} |" for fork, names in LACKING.items()]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(catalogue(), "utf-8")
