"""The data that the cases run on. Each function returns a new, deterministic copy."""

import ast
import inspect
import json
import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Step(NamedTuple):
    """One step of a reinforcement-learning episode."""

    observation: dict[str, Any]
    action: Any
    reward: float
    done: bool


class Pair(NamedTuple):
    """A namedtuple of two fields."""

    first: Any
    second: Any


def make_six_leaves() -> Any:
    """Return a small structure of tuples."""
    return _convert_to_tuples([[[1, 2], 3], 4, [5, 6]])


def _convert_to_tuples(value: Any) -> Any:
    # A literal would be one shared constant, which has better cache locality than real data.
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


def make_rl_step(seed: int = 0) -> Step:
    """Return namedtuples and dicts around small arrays and Python numbers."""
    rng = np.random.default_rng(seed)
    observation = {
        "position": rng.random(3, np.float32),
        "velocity": rng.random(3, np.float32),
        "joints": {"angle": rng.random(12, np.float32), "torque": rng.random(12, np.float32)},
        "direction": seed % 4,
    }
    return Step(observation, rng.random(4), seed / 7, seed % 9 == 0)


def make_flat_record(row: int) -> dict[str, Any]:
    """Return one row of a table of features."""
    return {"features": np.full(16, row, np.float32), "label": row % 10, "weight": row / 3}


def make_parameters() -> dict[str, Any]:
    """Return the 400 arrays of a transformer, in dicts four deep."""

    def make_dense_layer() -> dict[str, Any]:
        return {"kernel": np.zeros((2, 2)), "bias": np.zeros(2)}

    return {
        f"layer_{index}": {
            "attention": {name: make_dense_layer() for name in ("query", "key", "value", "output")},
            "mlp": {"up": make_dense_layer(), "down": make_dense_layer()},
            "norm": {"before": make_dense_layer(), "after": make_dense_layer()},
        }
        for index in range(25)
    }


def make_syntax_tree() -> Any:
    """Return real nested JSON: the syntax tree of the standard library's `json.decoder`."""

    def serialize_node(node: Any) -> Any:
        if not isinstance(node, ast.AST):
            return repr(node)
        fields = {name: value for name, value in ast.iter_fields(node) if value is not None}
        return {"type": type(node).__name__, **fields}

    return json.loads(
        json.dumps(ast.parse(inspect.getsource(json.decoder)), default=serialize_node)
    )


def make_paragraphs() -> list[dict[str, Any]]:
    """Return the paragraphs of Python's own help topics, as tokenized records."""
    from pydoc_data.topics import topics

    vocabulary: dict[str, int] = {}
    records = []
    for label, (topic, text) in enumerate(topics.items()):
        for paragraph in text.split("\n\n"):
            if words := re.findall(r"\w+", paragraph.lower()):
                ids = [vocabulary.setdefault(word, len(vocabulary) + 1) for word in words]
                stats = {"words": len(words), "mean_length": sum(map(len, words)) / len(words)}
                records.append({"topic": topic, "label": label, "input_ids": ids, "stats": stats})
    return records


def make_floats(*shape: int) -> Any:
    """Return an array of float32."""
    return np.random.default_rng(0).random(shape, np.float32)


def make_numbers(draw_number: Callable[[random.Random], Any], count: int) -> list[Any]:
    """Return `count` results of `draw_number`."""
    rng = random.Random(0)
    return [draw_number(rng) for _ in range(count)]
