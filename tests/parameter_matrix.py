"""A matrix of calls and options on which the two cores are compared, for any one value."""

import collections
import itertools
import math
import random

import ml_dtypes
import numpy as np
from both_cores import load_cores
from results import capture_result

from tensorconv import nest

BFLOAT16, FLOAT8 = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn))
DTYPES = [
    *[None, "?", "i1", "l", "u8", "e", "<f4", "double", "g", "F", BFLOAT16, ml_dtypes.bfloat16],
    *[FLOAT8, "float8_e5m2", "T", str, "U2", "S2", object, "M8[s]", "M8[ms]", "m8[D]"],
]
FILL_VALUES = [..., 0, -1, 300, 0.1, math.nan, 2**53 + 1, 2**70, 1 + 0j, np.float32(2), "", b"-"]
Pair = collections.namedtuple("Pair", "x y")


def generate_calls(value):
    """Yield the name of a function, its argument and its options."""
    for dtype, missing in itertools.product(DTYPES, FILL_VALUES[:6]):
        yield "asarray", value, {"dtype": dtype, "missing": missing}
    for dtype in DTYPES:
        yield "asarray", value, {"preferred_dtype": dtype}
        yield "asarray", [value, value], {"dtype": dtype}
        yield "convert", Pair(value, {"z": 1}), {"dtype": {"x": dtype, "y": "f4"}}
        yield "stack", [(value, 1), (value, 2)], {"dtype": (dtype, None)}
    for float_dtype, missing in itertools.product([None, "f2", "f8", BFLOAT16], FILL_VALUES):
        options = {"float_dtype": float_dtype, "missing": missing}
        yield "convert", {"x": value}, options
        yield "stack", [{"x": None}, {"x": value}], options | {"missing": {"x": missing}}
        yield "stack", [value, value], options
    for copy in True, False:
        yield "asarray", value, {"copy": copy}
        yield "convert", [value], {"copy": copy}
        yield "unstack", {"x": value, "y": None}, {"copy": copy}
    for other in value, [], [0.5], np.ones((0, 2), "f4"), np.ones(1, "u1"), None, ["a"]:
        for step in 1, -1:
            yield "concat", [{"x": value}, {"x": other}][::step], {}
            yield "stack", [{"x": value}, {"x": other}][::step], {"pad": 0, "missing": -1}
            yield "stack", [value, other][::step], {"is_leaf": lambda node: True}
    yield "concat", [value, value], {"axis": -1}
    if type(value) is np.ndarray:
        yield "convert", [value, "a"], {"dtype": [value.dtype, str]}


def find_core_mismatches(value, sample_size=None, seed=0):
    """Return the calls for which the cores differ in a result, its memory, or an error.

    With `sample_size`, only that many calls are made, which `seed` selects.
    """
    calls = list(generate_calls(value))
    if sample_size is not None:
        calls = random.Random(seed).sample(calls, sample_size)

    def run_call(core, name, argument, options):
        def call():
            result = getattr(load_cores()[core], name)(argument, **options)
            arrays = [leaf for leaf in nest.flatten(result) if isinstance(leaf, np.ndarray)]
            return result, [(a.flags.writeable, a.flags.c_contiguous, a is value) for a in arrays]

        return capture_result(call)

    return [
        (call, compiled, pure)
        for call in calls
        if (compiled := run_call("compiled", *call)) != (pure := run_call("pure", *call))
    ]
