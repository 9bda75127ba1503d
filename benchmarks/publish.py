"""Print the tables of docs/benchmarks.md from `benchmarks.run --json`, and draw its chart."""

import argparse
from pathlib import Path

from benchmarks import tables
from benchmarks.chart import chart
from benchmarks.results import compare, load
from benchmarks.systems.tqasync import BETWEEN_HOSTS, TqasyncOnLink

# Other storage is only in the table.
CHARTED = ("tqasync", BETWEEN_HOSTS, TqasyncOnLink.name, "tqasync copy=False")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("json", type=Path, metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to draw the chart")
    options = parser.parse_args()
    try:
        results, about = load(options.json)
        machine, versions, runs = about["machine"], about["versions"], len(results[0].runs)
        where = f"{machine['cores']} cores ({machine['processor']})"
        caption = f"Medians of {runs} interleaved runs on {where}."
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        parser.error(f"cannot read {options.json} as the output of benchmarks.run: {error!r}")

    if options.chart:
        comparisons = [pair for pair in compare(results) if pair.ours.system in CHARTED]
        if not comparisons:
            parser.error(f"--chart: in {options.json}, tqasync ran beside no peer")
        options.chart.write_text(chart(comparisons, caption), "utf-8")
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    print(f"{caption}\nVersions: {software}.\n")
    print(tables.headline(results), tables.published(results), sep="\n", end="")


if __name__ == "__main__":
    main()
