"""Records a function, and compares its replays with plain calls bit for bit."""

import warnings

import numpy as np

import tensorconv as tc
from tensorconv.tensors.recorder import Recorder, copy_inputs
from tensorconv.tensors.traced_array import TracedArray

RUN_COUNT = 4
"""The compiled core makes the calls as they are, then plans, and then runs the plan twice."""


def describe_bits(value):
    """Return the type, dtype, shape and bytes of each leaf. All NaNs have the same bytes."""
    descriptions = []
    for leaf in tc.nest.flatten(value):
        array = np.array(leaf, order="C")
        if array.dtype.kind in "fc":
            parts = array.reshape(-1).view(array.real.dtype)
            parts[np.isnan(parts)] = np.nan
        descriptions.append((type(leaf), array.dtype, array.shape, array.tobytes()))
    return descriptions


def record(function, inputs):
    """Return the recorder, the program, and a function that replays it for the result's leaves."""
    recorder = Recorder()
    proxies = [recorder.add_input(value, "x") for value in copy_inputs(inputs)]
    with recorder.as_default(), warnings.catch_warnings(action="ignore"):
        leaves = tc.nest.flatten(function(*proxies))
    program = recorder.compile([leaf for leaf in leaves if isinstance(leaf, TracedArray)])

    def replay(*values):
        outputs = iter(program.run(list(values)))
        return [next(outputs) if isinstance(leaf, TracedArray) else leaf for leaf in leaves]

    return recorder, program, replay


def capture_call(function, inputs):
    """Return the result or the error class of a call on copies, and the copies afterwards."""
    copies = copy_inputs(inputs)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = describe_bits(function(*copies))
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        result = type(error)
    return result, describe_bits(copies)


def assert_replays(function, make_inputs, run_count=RUN_COUNT):
    """Assert that replays equal plain calls on `make_inputs(run)`. Return the program."""
    _, program, replay = record(function, make_inputs(0))
    for run in range(1, run_count + 1):
        inputs = make_inputs(run)
        assert capture_call(replay, inputs) == capture_call(function, inputs), run
    return program
