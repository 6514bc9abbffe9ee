"""The cases for `api` calls with shape specs, against jaxtyping with beartype."""

import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorconv.bench.cases import Case, Job

_SHAPED_API = Job("api call with shapes", 10, 5)


def _apply_dense(x: Any, weights: Any, bias: Any = None) -> Any:
    return x @ weights if bias is None else x @ weights + bias


def _get_heights(points: Any) -> Any:
    return points[..., 2]


def _subtract_arrays(x: Any, y: Any) -> Any:
    return x - y


def _crop_images(images: Any, masks: Any) -> Any:
    return images[:, 16:-16, 16:-16], masks[:, 16:-16, 16:-16]


def _add_terms(terms: Any) -> Any:
    return terms[0] + terms[1] + terms[2]


def _annotate_function(function: Any, specs: dict[str, str]) -> Callable[..., Any]:
    """Return a copy of `function` whose jaxtyping annotations mean the same as `specs`."""
    float32 = importlib.import_module("jaxtyping").Float32
    annotated = types.FunctionType(function.__code__, globals(), argdefs=function.__defaults__)
    for name, spec in specs.items():
        annotation = float32[np.ndarray, spec.partition("[")[2].rstrip("]?").replace(",", "")]
        if spec.startswith("N *"):
            annotation = types.GenericAlias(list, annotation)
        annotated.__annotations__[name] = annotation | None if spec.endswith("?") else annotation
    return annotated


def _make_case(
    name: str, function: Any, specs: dict[str, str], call: str, *shapes: tuple[int, ...]
) -> Case:
    """Return a case whose `call` is an expression in `f` and one array per shape: `a`, `b`, `c`."""

    def make_inputs() -> dict[str, Any]:
        generator = np.random.default_rng(0)
        arrays = [generator.random(shape, np.float32) for shape in shapes]
        attrs = {"N": "int"} if any(spec.startswith("N *") for spec in specs.values()) else {}
        variables = {"kernel": function, "specs": specs, "attrs": attrs}
        return variables | dict(zip("abc", arrays, strict=False), annotate=_annotate_function)

    setup = "f = jaxtyping.jaxtyped(typechecker=beartype.beartype)(annotate(kernel, specs))"
    expression = f"f = tc.api(specs, attrs)(kernel); {call}"
    return Case(_SHAPED_API, name, make_inputs, expression, {"jaxtyping": f"{setup}; {call}"})


def generate_cases() -> Iterator[Case]:
    """Yield the cases. Each kernel takes microseconds at most, so the checks are measurable."""
    dense = {"x": "float32[n, k]", "weights": "float32[k, m]", "bias": "float32[m]?"}
    shapes = (4, 16), (16, 8), (8,)
    yield _make_case("a dense layer", _apply_dense, dense, "f(a, b, bias=c)", *shapes)
    yield _make_case("an omitted bias", _apply_dense, dense, "f(a, b)", *shapes)
    points = {"points": "float32[..., 3]"}
    yield _make_case("100,000 points", _get_heights, points, "f(a)", (100_000, 3))
    pair = dict.fromkeys("xy", "float32[*batch, d]")
    yield _make_case("shared batch axes", _subtract_arrays, pair, "f(a, b)", *[(2, 8, 16)] * 2)
    images = {"images": "float32[b, h, w, 3]", "masks": "float32[b, h, w]"}
    image_shapes = (8, 224, 224, 3), (8, 224, 224)
    yield _make_case("images and masks", _crop_images, images, "f(a, b)", *image_shapes)
    terms = {"terms": "N * float32[n]"}
    yield _make_case("a list input", _add_terms, terms, "f([a, b, c])", *[(64,)] * 3)
