"""Reads and edits serialized protocol buffers without their schema.

XLA hands its programs to a compiler pass in this format, and jaxlib has no classes that edit them.
Fields that are not edited keep their bytes, so the fields of a newer XLA pass through unchanged.
"""

from collections.abc import Iterable, Mapping

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # The bytes in a value of each remaining wire type.

# A number, a string or a serialized message. A list stands for a repeated field.
Value = int | bytes | list[int] | list[bytes]


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number that starts at ``position``, and the position that follows it."""
    number = shift = 0
    while True:
        byte = data[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def serialize(fields: Mapping[int, Value]) -> bytes:
    """Returns the message that has these values, by field number. No value may be negative."""
    parts = []
    for field, values in fields.items():
        items: Iterable[int | bytes] = values if isinstance(values, list) else [values]
        for item in items:
            if isinstance(item, int):
                parts += [_varint(field << 3 | _VARINT), _varint(item)]
            else:
                parts += [_varint(field << 3 | _DELIMITED), _varint(len(item)), item]
    return b"".join(parts)


class Message:
    """The top-level fields of a serialized message."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Each entry has a field's number, and the positions of its tag, its value and its end.
        self._fields: list[tuple[int, int, int, int]] = []
        end = 0
        while (start := end) < len(data):
            tag, value = _read_varint(data, start)
            if tag & 7 == _VARINT:
                _, end = _read_varint(data, value)
            elif tag & 7 == _DELIMITED:
                length, value = _read_varint(data, value)
                end = value + length
            else:
                end = value + _FIXED_SIZES[tag & 7]
            self._fields.append((tag >> 3, start, value, end))

    def strings(self, field: int) -> list[bytes]:
        """Returns the values of a repeated field of strings or messages."""
        return [self.data[value:end] for number, _, value, end in self._fields if number == field]

    def string(self, field: int) -> bytes:
        """Returns the value of a string or message field, which is empty if the field is absent."""
        return b"".join(self.strings(field))

    def numbers(self, field: int) -> list[int]:
        """Returns the values of a repeated field of integers, whether or not they are packed."""
        data, position, numbers = self.string(field), 0, []
        while position < len(data):
            number, position = _read_varint(data, position)
            numbers.append(number)
        return numbers

    def number(self, field: int) -> int:
        """Returns the value of an integer field, which is zero if the field is absent."""
        return (self.numbers(field) or [0])[-1]

    def replace(self, fields: Mapping[int, Value]) -> bytes:
        """Returns the serialized message with new values for these fields."""
        kept = (self.data[start:end] for n, start, _, end in self._fields if n not in fields)
        return b"".join(kept) + serialize(fields)
