"""The contents of rows, which jobs write and checks compare. It imports nothing of the product."""

from random import Random

import numpy as np
from xxhash import xxh32_intdigest

RANKS = 2
BATCH_SIZE = 2
MAX_STALENESS, PASSES = 1, 2  # of the agentic job


def random_payload(random, size):
    return np.frombuffer(random.randbytes(size), np.uint8).copy()


def fed_payload(number):
    """The payload of a source's row, which is the same whenever it is read."""
    random = Random(number)
    return random_payload(random, random.choice([60, 500, 8000]))


def digest(payload, tags):
    """A checksum of a row's payload, and of the tags that nobody updates."""
    fixed = {name: value for name, value in tags.items() if name != "priority"}
    return xxh32_intdigest(payload.tobytes() + repr(fixed).encode())
