"""Small changes to bytes, and to decoded values such that they mostly keep their types."""

import math

import numpy as np
from msgspec import msgpack

NUMBERS = [0, 1, 2, 3, 7, -1, -2, 255, 2**16, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
NUMBERS += [-(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-300, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", "x", "\0", "\x1f", "x\x1fy", "x\x1f", "../..", "*", "é" * 300, "' OR 1; --"]
# Headers that promise more than follows, an unused type, and deep nesting.
FRAGMENTS = [b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\xc1"]
FRAGMENTS += [b"\x91" * 5000, b"\x81\xa1a" * 2000, b"\xd7\xff" + b"\xff" * 8, b"\x81\x80"]


def of_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randint(0, len(data))
        span = slice(at, at + rng.choice([1, 2, 4, 8, 16]))
        match rng.randrange(8):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[span] = rng.randbytes(len(data[span]))
            case 3:
                data[span] = rng.choice([b"\0", b"\xff"]) * len(data[span])
            case 4:
                del data[span]
            case 5:
                del data[at:]
            case 6:
                data[at:at] = data[span]
            case _:
                data[at : at + rng.randint(0, 1)] = rng.choice(FRAGMENTS)
    return bytes(data)


def of_value(rng, value, words=()):
    """Change one part of a tree of plain values. `words` are strings that mean something."""
    if isinstance(value, list) and value and rng.random() < 0.85:
        at = rng.randrange(len(value))
        return [*value[:at], of_value(rng, value[at], words), *value[at + 1 :]]
    if isinstance(value, dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value))
        if rng.random() < 0.3:
            return {_text(rng, words) if each == key else each: value[each] for each in value}
        return value | {key: of_value(rng, value[key], words)}
    if value is None or rng.random() < 0.05:
        return _anything(rng, words)
    match value:
        case bool():
            return not value
        case int():
            near = min(max(value + rng.choice([-1, 1]), -(2**63)), 2**64 - 1)
            return rng.choice([near, rng.choice(NUMBERS)])
        case float():
            return rng.choice(FLOATS)
        case str():
            return _text(rng, words)
        case bytes():
            return rng.choice([of_bytes(rng, value), value * 2, value[:8] * (len(value) // 8)])
        case list():
            return rng.choice([value * 2, value[1:], [], [*value, _anything(rng, words)]])
        case dict():
            return rng.choice([{}, value | {_text(rng, words): _anything(rng, words)}])
        case np.ndarray():
            return _array(rng, value)
        case msgpack.Ext():
            return msgpack.Ext(
                rng.choice([value.code, rng.randrange(16)]), _inner(rng, value.data, words)
            )
    return value


def of_encoded(rng, data, words=()):
    """Change MessagePack: mostly its values, and sometimes its bytes."""
    if rng.random() < 0.2:
        return of_bytes(rng, data)
    value = msgpack.decode(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        value = of_value(rng, value, words)
    return msgpack.encode(value)


def _array(rng, array):
    if array.size and rng.random() < 0.7:
        array, other = array.copy(), int(rng.choice(array.ravel()))
        number = rng.choice([other, other + 1, *NUMBERS]) % 2**64
        array.flat[rng.randrange(array.size)] = np.uint64(number).astype(array.dtype)
        return array
    rows = np.atleast_1d(array)
    dtype = rng.choice([bool, np.uint8, np.int64, float])
    return rng.choice([rows[1:], rows[::-1], rows[None], np.repeat(rows, 2, 0), rows.astype(dtype)])


def _inner(rng, data, words):
    try:
        return of_encoded(rng, bytes(data), words)
    except (ValueError, RecursionError):
        return of_bytes(rng, data)


def _text(rng, words):
    return rng.choice(words if words and rng.random() < 0.6 else TEXTS)


def _anything(rng, words):
    number, text = rng.choice(NUMBERS), _text(rng, words)
    plain = [None, True, number, number, rng.choice(FLOATS), text, rng.randbytes(8), b""]
    return rng.choice([*plain, [], [number], [text], {}, {text: number}])
