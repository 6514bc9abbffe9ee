"""The definition of a benchmark case, and the discovery of all cases."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    """A kind of call, with the ratios that it must reach.

    Attributes:
        mean: The target for the geometric mean of the ratios of its cases.
        worst: The target for the lowest of them.
        core: The core that the targets apply to, if not the one in use.
        select_reference: Selects the time to compare with, from those of the baselines.
    """

    name: str
    mean: float = 1.0
    worst: float = 1.0
    core: str = ""
    select_reference: Callable[[Iterable[float]], float] = min


class Case(NamedTuple):
    """One input for one job.

    Each candidate is a Python expression, after optional setup statements that end with "; ". It
    sees the inputs, `tc`, and the libraries under the names in `candidates.LIBRARIES`.

    Attributes:
        make_inputs: Returns the variables. It is called only if the case is run.
        expression: The call of tensorconv.
        baselines: The calls to compare with, by label. One whose library is absent is skipped.
        normalize: Converts any candidate's result to the form in which results are compared.
    """

    job: Job
    name: str
    make_inputs: Callable[[], dict[str, Any]]
    expression: str
    baselines: dict[str, str]
    normalize: Callable[[Any], Any] | None = None

    @property
    def title(self) -> str:
        return f"{self.job.name}: {self.name}"


def define_inputs(**factories: Callable[[], Any]) -> Callable[[], dict[str, Any]]:
    """Return the `make_inputs` of a case, given a factory for each variable."""
    return lambda: {name: factory() for name, factory in factories.items()}


def make_map_baselines(function: str, structures: str) -> dict[str, str]:
    """Return the baselines that map the expression `function` over `structures`."""
    return {
        "JAX": f"jax.tree_util.tree_map({function}, {structures})",
        "optree": f"optree.tree_map({function}, {structures})",
    }


def discover_cases() -> list[Case]:
    """Return the cases of every module here whose name ends in `_cases` or `_goals`."""
    return [
        case
        for module in pkgutil.iter_modules([str(Path(__file__).parent)])
        if module.name.endswith(("_cases", "_goals"))
        for case in importlib.import_module(f"{__package__}.{module.name}").generate_cases()
    ]
