"""Blends and splits whose orders 7db0600 recorded in `fixtures/orders-7db0600.json`.

Run under that release, this file prints the fixture.
"""

import json

import numpy as np

from tqasync import Blend, split


def sources():
    """Each source, whether 7db0600 ordered it rightly, and whether its parts shared rows then."""
    a, b, c = ([{"n": 100 * i + n} for n in range(rows)] for i, rows in enumerate([15, 25, 10]))
    repeating = Blend([a, b], [3, 1], 60)
    twice = split(Blend([a, a]), "7,3")
    return {
        "whole": (Blend([a, b]), True, False),
        "whole, reweighted": (Blend([a, b]).reweight([1, 3], at=9), True, False),
        "whole, nested": (Blend([Blend([a, b]), c]), True, False),
        "whole, split": (split(Blend([a, b]), "3,1").train, True, False),
        "full repetitions": (Blend([a, c], [3, 2], 50), True, False),
        "short, valid": (split(Blend([a, b], [1, 1], 20), "3,1").valid, True, False),
        "short, train": (split(Blend([a, b], [1, 1], 20), "3,1").train, False, False),
        "short, reweighted": (Blend([a, b], [1, 1], 16).reweight([1, 3], at=6), False, False),
        "short, nested": (Blend([Blend([a, b], [1, 1], 12), c]), False, False),
        "repeating": (repeating, False, False),
        "repeating, one part": (split(repeating, "1").train, False, False),
        "repeating, train": (split(repeating, "4,1").train, False, True),
        "repeating, valid": (split(repeating, "4,1").valid, False, True),
        "repeating, nested": (split(Blend([repeating, c]), "4,1").valid, False, True),
        "repeating, split again": (split(split(repeating, "4,1").train, "2,1").valid, False, True),
        "twice": (twice.train, False, True),
        "twice, blended": (Blend([twice.train, c]), False, True),
    }


def orders(source):
    """The source's rows in order, and shuffled."""
    return [
        np.asarray(each.read(np.arange(len(each))).columns["n"]).tolist()
        for each in (source, source.shuffled(5))
    ]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {orders(source)}" for name, (source, *_) in sources().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
