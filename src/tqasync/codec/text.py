"""A string's UTF-8, without a copy where CPython already holds it that way."""

import ctypes

import numpy as np

_WORTH_A_VIEW = 16 << 10

# Part of CPython's stable ABI. For an ASCII string it points at the string's own bytes.
_address_of_utf8 = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
)


class _Borrowed:
    """Lends NumPy a string's bytes, read-only. The array keeps this, and so the string, alive."""

    __slots__ = ("_text",)  # each object that outlives a row brings a full collection nearer

    def __init__(self, text: str) -> None:
        self._text = text

    @property
    def __array_interface__(self) -> dict[str, object]:
        address = _address_of_utf8(self._text, None)
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (len(self._text),),
            "data": (address, True),
        }


def utf8_of(text: str) -> memoryview:
    """A put holds all its values at once, and copying them into fresh pages would dominate it."""
    if len(text) >= _WORTH_A_VIEW and text.isascii():
        return np.asarray(_Borrowed(text)).data
    return memoryview(text.encode("utf-8", "surrogatepass"))
