"""Measuring a case, and summarizing a job."""

import contextlib
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import tensorconv
from tensorconv.bench.candidates import Candidate, are_results_equal
from tensorconv.bench.cases import Case, Job
from tensorconv.bench.cores import load_cores

_ROUND_SECONDS = 0.002
"""How long one candidate runs in one round."""


class ResultMismatchError(Exception):
    """Two candidates gave different results, so their times cannot be compared."""


class Timing(NamedTuple):
    """The lowest seconds per call of tensorconv and of each baseline."""

    case: Case
    seconds: float
    baselines: dict[str, float]

    @property
    def reference(self) -> str | None:
        """The label of the baseline that the ratio refers to."""
        labels = {seconds: label for label, seconds in self.baselines.items()}
        return labels[self.case.job.select_reference(labels)] if labels else None

    @property
    def ratio(self) -> float | None:
        """The time of the reference baseline divided by that of tensorconv."""
        return None if self.reference is None else self.baselines[self.reference] / self.seconds


class Summary(NamedTuple):
    """The geometric mean and the minimum of the ratios of one job."""

    job: Job
    mean: float
    worst: float

    @property
    def is_met(self) -> bool:
        return self.mean >= self.job.mean and self.worst >= self.job.worst


def measure_case(case: Case, round_count: int) -> Timing | None:
    """Time the candidates in interleaved rounds. Return `None` if the input's library is absent."""
    tc = load_cores()[case.job.core] if case.job.core else tensorconv
    try:
        variables = case.make_inputs()
        subject = Candidate(case.expression, variables, tc)
        expected = subject.evaluate_once()
    except ModuleNotFoundError:
        return None
    baselines = {}
    for label, source in case.baselines.items():
        with contextlib.suppress(ModuleNotFoundError):
            baselines[label] = Candidate(source, variables, tc)
    for label, baseline in baselines.items():
        if not are_results_equal(expected, baseline.evaluate_once(), case.normalize):
            raise ResultMismatchError(f"{case.title}: {label} gives another result")
    best = {candidate: candidate.timer.timeit(1) for candidate in (subject, *baselines.values())}
    for round_index in range(round_count):
        reference = case.job.select_reference([best[c] for c in baselines.values()] or [0.0])
        for candidate, seconds in best.items():
            # More rounds cannot make a slow baseline that is far behind the reference.
            is_far_behind = seconds > max(5 * _ROUND_SECONDS, 2 * reference)
            if round_index == 0 or candidate is subject or not is_far_behind:
                call_count = max(1, int(_ROUND_SECONDS / max(seconds, 1e-8)))
                best[candidate] = min(seconds, candidate.timer.timeit(call_count) / call_count)
    return Timing(case, best[subject], {label: best[c] for label, c in baselines.items()})


def summarize_jobs(timings: Iterable[Timing]) -> list[Summary]:
    """Summarize each job that had a baseline."""
    ratios_by_job: dict[Job, list[float]] = {}
    for timing in timings:
        if timing.ratio is not None:
            ratios_by_job.setdefault(timing.case.job, []).append(timing.ratio)
    return [
        Summary(job, statistics.geometric_mean(ratios), min(ratios))
        for job, ratios in ratios_by_job.items()
    ]
