"""Checks that `sources.gpt` gives every sample of megatron-core's own builder, in the same order.

It takes the recorded cases, and then seeded random ones. `nox -s megatron` runs it.
"""

import argparse
import json
import logging
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list

from tests.sources import gpt_cases as cases
from tqasync.sources import gpt


def build_with_megatron(data_path, seq_length, split, sizes, seed):
    tokenizer = SimpleNamespace(vocab_size=None, eod=-2, unique_identifiers={})
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        blend=get_blend_from_list(data_path),
        split=split,
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()


def compare(folder, items, **arguments):
    """Exit if a part differs. Otherwise return the samples of each part that there is."""
    data_path = cases.data_path(folder, items)
    theirs, ours = (
        [None if part is None else cases.samples(part) for part in parts]
        for parts in (
            build_with_megatron(data_path, **arguments),
            gpt(data_path, **arguments, cache_dir=folder / "indexes"),
        )
    )
    if ours != theirs:
        sys.exit(f"the samples differ for {items} and {arguments}")
    return [rows for rows in theirs if rows is not None]


def random_case(seed):
    draw = random.Random(seed)
    items = [draw.choice("ab") for _ in range(draw.randint(1, 4))]
    sizes = [draw.randint(1, 900), draw.randint(1, 200), draw.randint(1, 100)]
    if draw.random() < 0.6:
        items = [item for name in items for item in (f"{draw.uniform(0.1, 9):.2f}", name)]
    else:
        sizes = [draw.choice([size, None]) for size in sizes]
    split = draw.choice(["80,12,8", "0.7,0.3", "1,1,1", "6,0,1", "100"])
    return items, {"seq_length": draw.randint(2, 24), "split": split, "sizes": sizes, "seed": seed}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", type=int, default=60, help="how many random ones")
    parser.add_argument("--record", action="store_true", help=f"write {cases.RECORDED.name}")
    args = parser.parse_args()
    logging.getLogger("megatron").setLevel(logging.ERROR)  # it warns of each index it cannot save

    with tempfile.TemporaryDirectory() as name:
        folder, summaries, total = Path(name), {}, 0
        cases.write_corpora(folder)
        for case, (items, sizes) in cases.CASES.items():
            parts = compare(folder, items, sizes=sizes, **cases.ARGUMENTS)
            summaries[case] = [cases.summary(rows) for rows in parts]
            total += sum(map(len, parts))
        for items, arguments in map(random_case, range(args.cases)):
            total += sum(map(len, compare(folder, items, **arguments)))

    if args.record:
        lines = [f"{json.dumps(case)}: {json.dumps(parts)}" for case, parts in summaries.items()]
        cases.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    elif summaries != json.loads(cases.RECORDED.read_text()):
        sys.exit(f"megatron-core does not give what {cases.RECORDED} holds")
    print(f"all {total} samples of {len(summaries) + args.cases} cases are equal")


if __name__ == "__main__":
    main()
