"""A string's UTF-8, without a copy where CPython already holds it that way."""

import ctypes

_WORTH_A_VIEW = 16 << 10

# Part of CPython's stable ABI. For an ASCII string it points at the string's own bytes.
_address_of_utf8 = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
)


class _Borrowed(ctypes.Array[ctypes.c_ubyte]):
    """A string's bytes and whatever follows them. A view keeps this, and so the string, alive."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46  # ctypes would make a class for each length

    __slots__ = ("text",)  # each object that outlives a row brings a full collection nearer
    text: str


def utf8_of(text: str) -> memoryview:
    """A put holds all its values at once, and copying them into fresh pages would dominate it."""
    if len(text) >= _WORTH_A_VIEW and text.isascii():
        borrowed = _Borrowed.from_address(_address_of_utf8(text, None))
        borrowed.text = text
        return memoryview(borrowed).cast("B")[: len(text)].toreadonly()
    return memoryview(text.encode("utf-8", "surrogatepass"))
