"""Two small corpora, and the arguments for which megatron-core's samples are recorded."""

import zlib
from pathlib import Path

import numpy as np

from tests.sources.reading import write_megatron

RECORDED = Path(__file__).parent / "fixtures" / "gpt-megatron-core.json"

# Of "a" the train part has 113 samples in an epoch, and of "b" 137.
CASES = {
    "one epoch": (["a"], [None, None, None]),
    "a short last epoch": (["a"], [200, 14, 0]),
    "a long last epoch": (["a"], [330, 48, 19]),
    "weights": (["30", "a", "70", "b"], [101, 7, 3]),
    "weights, past one epoch": (["30", "a", "70", "b"], [700, 90, 41]),
    "one weight": (["2", "b"], [170, 30, 5]),
    "no weights": (["a", "b"], [None, None, None]),
    "no weights, with sizes": (["a", "b"], [100, 1000, 5]),
}
ARGUMENTS = {"seq_length": 8, "split": "80,12,8", "seed": 7}


def write_corpora(folder):
    """Write "a" and "b". No two tokens are equal, and some sequences are empty or long."""
    for name, count, first, dtype in [("a", 75, 0, "u2"), ("b", 123, 70_000, "i4")]:
        lengths = [(n * n + count) % 29 for n in range(count)]
        tokens = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        documents = [tokens[n : n + 2] for n in range(0, count, 2)]
        write_megatron(folder / name, documents, dtype)


def data_path(folder, items):
    return [str(folder / item) if item.isalpha() else item for item in items]


def samples(part):
    """Each row's tokens and labels."""
    rows = (part[t] for t in range(len(part)))
    return [(row["tokens"].tolist(), row["labels"].tolist()) for row in rows]


def summary(rows):
    """What is recorded of a part's samples: their number, the first, and a checksum of all."""
    return [len(rows), rows[0][0], zlib.crc32(repr(rows).encode())]
