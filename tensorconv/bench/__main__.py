"""The command line."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from tensorconv import nest
from tensorconv.bench import __doc__ as description
from tensorconv.bench import chart, report
from tensorconv.bench.cases import discover_cases
from tensorconv.bench.structure_cases import generate_structure_cases
from tensorconv.bench.timing import ResultMismatchError, measure_case


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the cases that the arguments select, and print the results."""
    parser = argparse.ArgumentParser("python -m tensorconv.bench", description=description)
    parser.add_argument(
        "-k", metavar="TEXT", action="append", help="run the cases whose title has TEXT"
    )
    parser.add_argument("--json", action="store_true", help="print JSON and not tables")
    parser.add_argument("--rounds", type=int, default=5, help="take the best of this many (5)")
    parser.add_argument(
        "--input", metavar="FILE", type=Path, help="a JSON file of your own to time"
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, nargs="?", const="ratios.png", help="draw the ratios"
    )
    options = parser.parse_args(arguments)
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs Matplotlib, which the extra `plot` installs")
    if options.input:
        try:
            text = json.dumps(json.loads(options.input.read_bytes()))
        except (OSError, ValueError) as error:
            parser.error(f"{options.input}: {error}")
        cases = list(
            generate_structure_cases(options.input.name, lambda: _replace_nulls(json.loads(text)))
        )
    else:
        cases = discover_cases()
    cases = [c for c in cases if any(text.lower() in c.title.lower() for text in options.k or [""])]
    if not cases:
        parser.error(f"no case matches {options.k}")
    print(
        report.format_heading(),
        end="\n\n",
        file=sys.stderr if options.json else sys.stdout,
        flush=True,
    )
    timings = []
    for index, case in enumerate(cases):
        _show_progress(index, len(cases), case.title)
        try:
            if timing := measure_case(case, options.rounds):
                timings.append(timing)
        except ResultMismatchError as error:
            sys.exit(f"\n{error}")
    print("\r\x1b[K" if sys.stderr.isatty() else "\n", end="", file=sys.stderr, flush=True)
    print(
        json.dumps(report.build_json(timings), indent=1)
        if options.json
        else report.format_text(timings)
    )
    if options.plot:
        chart.draw_chart(timings, options.plot, report.format_heading().splitlines()[-1])


def _replace_nulls(data: object) -> object:
    # JAX and optree treat None as an empty container, and would give other results.
    return nest.map_structure(lambda leaf: "null" if leaf is None else leaf, data)


def _show_progress(index: int, total: int, title: str) -> None:
    text = f"\r\x1b[K[{index + 1}/{total}] {title}" if sys.stderr.isatty() else "."
    print(text, end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
