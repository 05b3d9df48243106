"""protobuf's binary encoding, a level at a time.

The library would copy every weight twice and hand them over one Python float at a time. It also cannot
skip the forks' fields, whose numbers collide with ours. Here a field's bytes are a view, in both directions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

Piece = bytes | memoryview  # of single bytes, so that len() is the size


class Damaged(ValueError):
    """The bytes are not what their format calls for."""


class Truncated(Damaged):
    """The bytes end in the middle of something."""


def read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(view[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise Truncated("a number is incomplete") if at + 10 > len(view) else Damaged("a number is too long")


def fields(view: memoryview, outermost: bool = False) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, wire type and bytes. Only an outermost message can be Truncated."""
    at = 0
    try:
        while at < len(view):
            tag, start = read_varint(view, at)
            number, kind = tag >> 3, tag & 7
            if number == 0 or kind not in (VARINT, FIXED64, BYTES, FIXED32):
                raise Damaged("it holds bytes that are not protobuf's")
            if kind == VARINT:
                _, at = read_varint(view, start)
            elif kind == BYTES:
                size, start = read_varint(view, start)
                at = start + size
            else:
                at = start + (8 if kind == FIXED64 else 4)
            if at > len(view):
                raise Truncated(f"it ends at byte {len(view):,}, at least {at - len(view):,} too soon")
            yield number, kind, view[start:at]
    except Truncated:
        if outermost:
            raise
        raise Damaged("a field overruns the message that holds it") from None


def integer(value: memoryview) -> int:
    """A VARINT field's value, as an int64."""
    return (read_varint(value, 0)[0] + (1 << 63)) % (1 << 64) - (1 << 63)


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([0x80 | group for group in groups[:-1]] + groups[-1:])


def nested(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    """A BYTES field made of `pieces`, which are not copied."""
    return [varint(number << 3 | BYTES) + varint(sum(map(len, pieces))), *pieces]
