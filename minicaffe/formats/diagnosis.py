"""Says why protobuf refused a prototxt, in the user's terms and with the cure."""

from __future__ import annotations

import re
import unicodedata
from contextlib import suppress
from typing import Any

from google.protobuf import message_factory, text_format

from minicaffe.errors import CaffeError, FieldPath, did_you_mean, printable, quoted
from minicaffe.formats.outline import STRING, Entry, Outline, Token, Unexpected, is_repeated, tokens
from minicaffe.proto import caffe_pb2 as pb

_NET, _SOLVER = pb.NetParameter.DESCRIPTOR, pb.SolverParameter.DESCRIPTOR
_LAYER, _V1_LAYER = pb.LayerParameter.DESCRIPTOR, pb.V1LayerParameter.DESCRIPTOR
_UPGRADE = "`minicaffe upgrade` rewrites a file that is wholly in the old syntax"

Fault = tuple[Token, str, str | None]  # where, what, and the cure


def diagnose(outline: Outline) -> CaffeError | None:
    """The first fault in the text, if there is one."""
    seen: dict[FieldPath, Entry] = {}
    try:
        for entry in outline.entries():
            if fault := _bad_entry(entry, seen, outline):
                return _error(outline, fault, entry.path, seen)
            seen[entry.path] = entry
    except Unexpected as stop:
        return _error(outline, _bad_token(stop, seen), stop.path, seen)
    return None


def _error(outline: Outline, fault: Fault, path: FieldPath, seen: dict[FieldPath, Entry]) -> CaffeError:
    token, message, cure = fault
    position = outline.position(token.start, token.end)
    return CaffeError(message, help=cure, position=position, layer=_layer_name(outline, path, seen))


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


def _stray(token: Token) -> Fault | None:
    """A character that cannot begin any token."""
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


def _bad_token(stop: Unexpected, seen: dict[FieldPath, Entry]) -> Fault:
    token, parent = stop.token, seen.get(stop.path)
    if stray := _stray(token):
        return stray
    if stop.wanted == "a field name":
        if parent and not token.text:
            return parent.value, f'this "{parent.value.text}" is never closed', "the file may be cut short"
        if not parent and token.text in "}>":
            return token, f'this "{token.text}" closes nothing', "remove it, or an earlier one"
        if token.text.isidentifier():
            owner = parent.name.text if parent else "a net" if stop.owner == _NET else "a solver"
            return token, f"{owner} has no field {_shown(token)}", _field_cure(stop, seen)
    return token, f"expected {stop.wanted}, found {_shown(token)}", None


def _field_cure(stop: Unexpected, seen: dict[FieldPath, Entry]) -> str:
    name, owner, path = stop.token.text, stop.owner, stop.path
    if not path and name in (_SOLVER if owner == _NET else _NET).fields_by_name:
        return "that is a solver's field" if owner == _NET else "that is a net's field"
    if owner == _LAYER and name in ("blobs_lr", "weight_decay", "blob_share_mode"):
        return f"that is old syntax for param {{ lr_mult: ... decay_mult: ... }}; {_UPGRADE}"
    if owner == _V1_LAYER and name in _LAYER.fields_by_name:
        return f'"layers" is the old syntax, which lacks it: use "layer" throughout; {_UPGRADE}'
    if any(name in seen[at].field.containing_type.fields_by_name for at in _ancestors(path, seen)):
        return 'a "}" may be missing before it'
    homes = [f.name for f in owner.fields if f.message_type and name in f.message_type.fields_by_name]
    if homes and path:
        return f"it belongs inside {' or '.join(homes[:4])}"
    unknown = "it may be from a fork of Caffe; unknown fields are never skipped, since they change results"
    return did_you_mean(name, owner.fields_by_name) or unknown


def _ancestors(path: FieldPath, seen: dict[FieldPath, Entry]) -> list[FieldPath]:
    return [path[:length] for length in range(1, len(path) + 1) if path[:length] in seen]


def _bad_entry(entry: Entry, seen: dict[FieldPath, Entry], outline: Outline) -> Fault | None:
    path, field, name, value = entry
    if path in seen:
        line = outline.position(seen[path].name.start, 0).line
        return name, f'"{name.text}" is given twice', f"remove this one, or the one on line {line}"
    if field.message_type:
        if field.containing_type == _LAYER and name.text == "param" and value.text.startswith('"'):
            return value, "param takes a message", f"write param {{ name: {_shown(value)} }}"
        return None
    if stray := _stray(value):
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
    if field.name == "type" and field.containing_type == _V1_LAYER and is_string:
        return 'a bare word in the old "layers" syntax', 'write "layer" in place of "layers"'
    if field.name == "type" and field.containing_type == _LAYER and text in _V1_LAYER.enum_values_by_name:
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
