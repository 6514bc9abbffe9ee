"""The ratios as a chart. It needs Matplotlib, which the `plot` extra installs."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from tensorconv.bench.timing import Timing, summarize_jobs

_MET_COLOR, _MISSED_COLOR, _LINE_COLOR = "#2a6f97", "#c8553d", "#333333"


def draw_chart(timings: Sequence[Timing], path: Path, subtitle: str) -> None:
    """Draw each job's mean ratio as a bar, with its cases as dots and its target as a tick."""
    jobs = summarize_jobs(timings)
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(8, 1.5 + 0.27 * len(jobs)), dpi=110, layout="constrained"
    )
    axes = figure.subplots()
    for row, summary in enumerate(jobs):
        ratios = [t.ratio for t in timings if t.case.job == summary.job and t.ratio is not None]
        color = _MET_COLOR if summary.is_met else _MISSED_COLOR
        axes.barh(row, summary.mean - 1, 0.62, left=1, color=color, alpha=0.35)
        axes.plot(ratios, [row] * len(ratios), "o", color=color, markersize=3)
        axes.plot(summary.job.mean, row, "|", color=_LINE_COLOR, markersize=12)
        label = f"{summary.mean:.1f}x" + ("" if summary.is_met else " (missed)")
        axes.annotate(label, (1.01, row), xycoords=axes.get_yaxis_transform(), va="center")
    axes.set_xscale("log")
    ticks = [
        t for t in (0.5, 1, 2, 5, 10, 20, 50, 100) if axes.get_xlim()[0] <= t <= axes.get_xlim()[1]
    ]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(jobs)), [summary.job.name for summary in jobs])
    axes.set_ylim(len(jobs) - 0.4, -0.6)
    axes.axvline(1, color=_LINE_COLOR, linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Bar: geometric mean. Dots: inputs. Tick: target for the mean.\n{subtitle}")
    figure.suptitle("Speedup over the fastest baseline")
    figure.savefig(path)
