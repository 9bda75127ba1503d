"""Keeps the large buffers of an object out of its MessagePack, which would copy them several times.

Such a value is stored as a header, its attachments, and then its MessagePack, which has the offset
and size of each. The whole is still valid MessagePack: an extension that holds an array of the
attachments' bytes and the value. A release that lacks the extension can thus say so.
"""

from struct import Struct

from tqasync.errors import SchemaError

MIN_ATTACHMENT_BYTES = 16 << 10
MAX_VALUE_BYTES = 2**32  # since a cell holds a size in 32 bits

TOO_LARGE = "holds 4 GiB or more in one object: give its arrays fields of their own"

_ALIGNMENT = 64  # from the value's start, so that tensors can use their attachment in place
_ZEROS = memoryview(bytes(_ALIGNMENT))

_HEADER = Struct(">2sI3sI")
_EXTENSION = b"\xff\xc9"  # no text, but an extension with a 32-bit size
_PAIR = b"\x0f\x92\xc6"  # of code 15: an array of two, which starts with bytes of a 32-bit size
_EXTENSION_START = 7


class Attachments:
    """Collects the attachments of one value while it is encoded."""

    __slots__ = ("_end", "pieces")

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self._end = _HEADER.size

    def add(self, data: memoryview) -> tuple[int, int]:
        """Attach some bytes without a copy, and return their offset in the value and their size."""
        if padding := -self._end % _ALIGNMENT:
            self.pieces.append(_ZEROS[:padding])
        self.pieces.append(data)
        offset = self._end + padding
        self._end = offset + len(data)
        return offset, len(data)

    def around(self, packed: memoryview) -> list[memoryview]:
        """The pieces of the whole value, given its MessagePack."""
        if (size := self._end + len(packed)) >= MAX_VALUE_BYTES:
            raise SchemaError(TOO_LARGE)
        header = _HEADER.pack(_EXTENSION, size - _EXTENSION_START, _PAIR, self._end - _HEADER.size)
        return [memoryview(header), *self.pieces, packed]


def end_of_attachments(data: memoryview) -> int:
    """The offset at which a stored value's attachments end, or 0 if it has none."""
    if len(data) < MIN_ATTACHMENT_BYTES:
        return 0
    extension, _, pair, size = _HEADER.unpack_from(data)
    return _HEADER.size + size if (extension, pair) == (_EXTENSION, _PAIR) else 0


def attachment_at(attached: memoryview, offset: int, size: int) -> memoryview:
    """One attachment, from a value's bytes up to `end_of_attachments`."""
    if offset % _ALIGNMENT or not 0 < offset < offset + size <= len(attached):
        raise ValueError(f"there is no attachment of {size} bytes at {offset}")
    return attached[offset : offset + size]
