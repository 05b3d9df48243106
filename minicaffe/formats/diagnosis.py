"""Says why protobuf refused a prototxt, in the user's terms and with the cure."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf import message_factory, text_format

from minicaffe.errors import CaffeError, FieldPath, did_you_mean, printable, quoted
from minicaffe.formats import forks
from minicaffe.formats.outline import (
    REPEATED_IN_FORKS,
    STRING,
    Entry,
    Outline,
    Stranger,
    Token,
    Unexpected,
    is_repeated,
    tokens,
)
from minicaffe.proto import caffe_pb2 as pb

_NET, _SOLVER = pb.NetParameter.DESCRIPTOR, pb.SolverParameter.DESCRIPTOR
_LAYER, _V1_LAYER = pb.LayerParameter.DESCRIPTOR, pb.V1LayerParameter.DESCRIPTOR
_UPGRADE = "`minicaffe upgrade` rewrites a file that is wholly in the old syntax"

_UNCLOSED = 'a "}" may be missing before it'
_SEPARATOR, _LIST_END = re.compile(r"(?:\s*[,;])?"), re.compile(r"(?:\s|#.*+)*+\]")
_PLACEHOLDER = re.compile(r"\$(?:\{\w+\}|\(\w+\)|\w+)\$?")
MOST_FAULTS = 10_000

Fault = tuple[Token, str, str | None]  # where, what, and the cure


class Diagnosis(NamedTuple):
    faults: list[CaffeError]  # any that are Unknown, and then perhaps one that ended the reading
    readable: str  # the text without what is unknown, and with the forks' lists in fields that can hold them


def diagnose(outline: Outline) -> Diagnosis:
    seen: dict[FieldPath, Entry] = {}
    faults: list[CaffeError] = []
    edits: list[tuple[int, int, str]] = []
    lists: dict[FieldPath, list[Entry]] = {}

    def note(fault: Fault, path: FieldPath, kind: type[CaffeError] = CaffeError) -> None:
        token, message, cure = fault
        position, layer = outline.position(token.start, token.end), _layer_name(outline, path, seen)
        faults.append(kind(message, help=cure, position=position, layer=layer))

    try:
        for entry in outline.entries():
            if isinstance(entry, Stranger):
                fault = _unknown_field(entry, seen)
                # After a missing brace, every later field seems unknown.
                if (fault[2] == _UNCLOSED and not outline.is_balanced) or len(faults) == MOST_FAULTS:
                    note(fault, entry.path)
                    break
                note(fault, entry.path, forks.Unknown)
                edits.append((entry.name.start, entry.end, ""))
            elif _is_unknown_old_type(entry):
                cure = forks.cure_for(entry.value.text, _V1_LAYER.enum_values_by_name)
                note(
                    (entry.value, f"unknown layer type {_shown(entry.value)}", cure),
                    entry.path,
                    forks.Unknown,
                )
                edits.append((entry.name.start, entry.value.end, ""))
            elif bad := _bad_entry(entry, seen, outline):
                note(bad, entry.path)
                break
            else:
                seen[entry.path] = entry
                if entry.field.full_name in REPEATED_IN_FORKS:
                    lists.setdefault(entry.path, []).append(entry)
    except Unexpected as stop:
        note(_bad_token(stop, seen, outline), stop.path)
    edits += (edit for entries in lists.values() for edit in _as_list(entries, outline.text))
    pieces, at = list[str](), 0
    for start, end, replacement in sorted(edits):
        pieces += outline.text[at:start], replacement
        at = _SEPARATOR.match(outline.text, end).end()  # type: ignore[union-attr]
    return Diagnosis(faults, " ".join([*pieces, outline.text[at:]]))


def _as_list(entries: list[Entry], text: str) -> Iterator[tuple[int, int, str]]:
    """Edits that put the values of a field that forks repeat into one that BVLC's schema lets repeat."""
    values = ", ".join(entry.value.text for entry in entries)
    form = (
        REPEATED_IN_FORKS[entries[0].field.full_name] if len(entries) > 1 else f"{entries[0].name.text}: %s"
    )
    ends = {entry.name.start: entry.value.end for entry in entries}
    for index, (start, end) in enumerate(ends.items()):
        closed = _LIST_END.match(text, end)
        yield start, closed.end() if closed else end, "" if index else form % values


def _is_unknown_old_type(entry: Entry) -> bool:
    text = entry.value.text
    is_type = entry.field.full_name == "caffe.V1LayerParameter.type"
    return is_type and text.isidentifier() and text not in _V1_LAYER.enum_values_by_name


def _layer_name(outline: Outline, path: FieldPath, seen: dict[FieldPath, Entry]) -> str | None:
    """Found from tokens alone, since the name may come after the fault."""
    for length in range(len(path), 0, -1):
        layer = seen.get(path[:length])
        if layer and layer.name.text in ("layer", "layers"):
            depth, recent = 0, ("", "")
            for text, _ in tokens(outline.text[layer.value.start :]):
                depth += (text in "{<") - (text in "}>")
                if depth == 1 and recent == ("name", ":") and re.fullmatch(STRING, text):
                    return text[1:-1]
                if depth == 0:
                    break
                recent = recent[1], text
    return None


def _stray(token: Token, outline: Outline) -> Fault | None:
    """A character that cannot begin any token."""
    if placeholder := _PLACEHOLDER.match(outline.text, token.start):
        cure = "the file is a template: put a value here, or run the script that came with it"
        return Token(placeholder[0], token.start), f"{quoted(placeholder[0])} is a placeholder", cure
    if token.text in ('"', "'"):
        return token, "the string is not closed on this line", f"end it with {token.text}"
    if token.text == "/":
        return token, 'unexpected "/"', 'comments begin with "#", and paths need quotes'
    if len(token.text) != 1 or token.text.isascii():
        return None
    if "\udc80" <= token.text <= "\udcff":
        return token, "a byte that is not UTF-8 stands outside a comment", "save the file as UTF-8"
    name = unicodedata.name(token.text, "unnamed").lower()
    plain = unicodedata.normalize("NFKC", token.text)
    cure = f"replace it with {quoted(plain)}" if plain.isascii() else 'delete it, or put "#" before a comment'
    if "quotation" in name:
        name, cure = "curly quote", 'replace curly quotes with straight ones (")'
    elif token.text.isspace():
        name, cure = name.replace("no-break", "non-breaking"), "replace it with an ordinary space"
    return (
        token,
        f"unexpected {name} (U+{ord(token.text):04X})",
        f"{cure}; web pages and editors put these in",
    )


def _shown(token: Token) -> str:
    text = token.text if len(token.text) <= 60 else token.text[:60] + "..."
    return "the end of the file" if not text else printable(text) if text[0] in "\"'" else quoted(text)


def _bad_token(stop: Unexpected, seen: dict[FieldPath, Entry], outline: Outline) -> Fault:
    token, parent = stop.token, seen.get(stop.path)
    if stray := _stray(token, outline):
        return stray
    if stop.wanted == "a field name":
        if parent and not token.text:
            return parent.value, f'this "{parent.value.text}" is never closed', "the file may be cut short"
        if not parent and token.text in "}>":
            return token, f'this "{token.text}" closes nothing', "remove it, or an earlier one"
    return token, f"expected {stop.wanted}, found {_shown(token)}", None


def _unknown_field(field: Stranger, seen: dict[FieldPath, Entry]) -> Fault:
    parent = seen.get(field.path)
    owner = parent.name.text if parent else "a net" if field.owner.name == _NET.name else "a solver"
    return field.name, f"{owner} has no field {_shown(field.name)}", _field_cure(field, seen)


def _field_cure(field: Stranger, seen: dict[FieldPath, Entry]) -> str:
    name, owner, path = field.name.text, field.owner, field.path
    if (cure := forks.cure_for(name, owner.fields_by_name, owner.name)).startswith("the fork"):
        return cure
    if not path and name in (_SOLVER if owner.name == _NET.name else _NET).fields_by_name:
        return "that is a solver's field" if owner.name == _NET.name else "that is a net's field"
    if owner.name == _LAYER.name and name in ("blobs_lr", "weight_decay", "blob_share_mode"):
        return f"that is old syntax for param {{ lr_mult: ... decay_mult: ... }}; {_UPGRADE}"
    if owner.name == _V1_LAYER.name and name in _LAYER.fields_by_name:
        return f'"layers" is the old syntax, which lacks it: use "layer" throughout; {_UPGRADE}'
    if any(name in seen[at].field.containing_type.fields_by_name for at in _ancestors(path, seen)):
        return _UNCLOSED
    homes = [f.name for f in owner.fields if f.message_type and name in f.message_type.fields_by_name]
    if homes and path:
        return f"it belongs inside {' or '.join(homes[:4])}"
    return cure


def _ancestors(path: FieldPath, seen: dict[FieldPath, Entry]) -> list[FieldPath]:
    return [path[:length] for length in range(1, len(path) + 1) if path[:length] in seen]


def _bad_entry(entry: Entry, seen: dict[FieldPath, Entry], outline: Outline) -> Fault | None:
    path, field, name, value = entry
    if path in seen and field.full_name not in REPEATED_IN_FORKS:
        line = outline.position(seen[path].name.start, 0).line
        return name, f'"{name.text}" is given twice', f"remove this one, or the one on line {line}"
    if field.message_type:
        if field.containing_type.name == _LAYER.name and name.text == "param" and value.text.startswith('"'):
            return value, "param takes a message", f"write param {{ name: {_shown(value)} }}"
        return None
    if stray := _stray(value, outline):
        return stray
    with suppress(text_format.ParseError, ValueError):
        if value.text != "[":
            holder = message_factory.GetMessageClass(field.containing_type)()
            text_format.Parse(f"{name.text}: {value.text}", holder)
            return None
    wanted, cure = _wanted(field, value.text)
    return value, f"{name.text} takes {wanted}, found {_shown(value)}", cure


def _wanted(field: Any, text: str) -> tuple[str, str | None]:
    """What the field accepts, and the cure for having written `text`."""
    is_string = text.startswith(('"', "'"))
    bare = text.strip("\"'")
    if text == "[" and not is_repeated(field):
        return "one value", None
    if field.name == "type" and field.containing_type.name == _V1_LAYER.name and is_string:
        return 'a bare word in the old "layers" syntax', 'write "layer" in place of "layers"'
    if (
        field.name == "type"
        and field.containing_type.name == _LAYER.name
        and text in _V1_LAYER.enum_values_by_name
    ):
        return "a quoted name", f'a bare type is the old syntax of "layers"; {_UPGRADE}'
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        if not is_string:
            return "a quoted string", f"write {quoted(text)}" if text[:1].isalnum() else None
        if "\\" in text:
            return "a string with valid escapes", 'write paths with "/", or double each backslash'
        return "UTF-8 text", "save the file as UTF-8"
    cure = "remove the quotes" if is_string else None
    if field.enum_type:
        names = [value.name for value in field.enum_type.values]
        wanted = f"one of {', '.join(names)}" if len(names) < 10 else "a known layer type"
        return wanted, cure if bare in names else did_you_mean(bare, names)
    if field.type == field.TYPE_BOOL:
        return "true or false", cure
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return "a number", cure
    ranges = {field.TYPE_UINT32: " from 0 to 4294967295", field.TYPE_INT32: " of at most 32 bits"}
    return "a whole number" + ranges.get(field.type, " of at most 64 bits"), cure
