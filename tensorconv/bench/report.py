"""Formatting the results as Markdown tables and as JSON."""

import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorconv
from tensorconv.bench.timing import Timing, summarize_jobs

_UNITS = ("ms", 1e3), ("us", 1e6), ("ns", 1e9)


def format_heading() -> str:
    """Return two lines that name the core and the platform."""
    return (
        f"tensorconv {tensorconv.__version__}, {tensorconv.CORE} core ({tensorconv.CORE_REASON})\n"
        f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()}"
    )


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit in which it is at least 1."""
    unit, scale = next((unit, scale) for unit, scale in _UNITS if seconds * scale >= 1)
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 3 else 1}f}x"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        [first.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]
        for first, *cells in rows
    ]
    lines.insert(1, ["-" * first_width, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_text(timings: Sequence[Timing]) -> str:
    """Return a table of the cases, and a table of the jobs."""
    cases = [["Case", "tensorconv", "Baseline", "Its time", "Ratio"]]
    for timing in timings:
        comparison = ["-"] * 3
        if (label := timing.reference) is not None and (ratio := timing.ratio) is not None:
            comparison = [label, format_duration(timing.baselines[label]), _format_ratio(ratio)]
        cases.append([timing.case.title, format_duration(timing.seconds), *comparison])
    jobs = [["Job", "Mean", "Worst", "Target", "Result"]]
    for summary in summarize_jobs(timings):
        job, result = summary.job, "met" if summary.is_met else "MISSED"
        ratios = map(_format_ratio, (summary.mean, summary.worst))
        target = [f"{job.mean:g}x / {job.worst:g}x", result] if job.mean else ["-", "-"]
        jobs.append([job.name, *ratios, *target])
    return "\n\n".join(_format_table(table) for table in (cases, jobs) if len(table) > 1)


def build_json(timings: Sequence[Timing]) -> dict[str, Any]:
    """Return the results with the time of every baseline, in seconds."""
    return {
        "core": tensorconv.CORE,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "cases": [
            {"job": t.case.job.name, "case": t.case.name, "seconds": t.seconds}
            | {"baselines": t.baselines, "ratio": t.ratio}
            for t in timings
        ],
        "jobs": [
            {"job": s.job.name, "mean": s.mean, "worst": s.worst}
            | {"target_mean": s.job.mean, "target_worst": s.job.worst, "met": s.is_met}
            for s in summarize_jobs(timings)
        ],
    }
