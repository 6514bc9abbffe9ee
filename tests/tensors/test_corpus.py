"""Each corpus program gives its plain results bit for bit, and replays unless it may fall back."""

import numpy as np
import pytest
from tensors.replays import describe_bits

import tensorconv as tc
from tensorconv.bench.corpus import PROGRAMS

CALL_COUNT = 6


def assert_matches_plain_call(program, decorated, size, call_count=CALL_COUNT):
    for seed in range(call_count):
        expected, actual = (program.make_arguments(np.random.default_rng(seed), size) for _ in "ab")
        results = program.function(*expected), decorated(*actual)
        tc.nest.assert_same_structure(*results)
        assert describe_bits([results[1], actual]) == describe_bits([results[0], expected])


@pytest.mark.parametrize("name", [name for name, p in PROGRAMS.items() if not p.fallback_reason])
def test_function_on_corpus_program_replays(name):
    program = PROGRAMS[name]
    decorated = tc.function(program.function, to="numpy", strict=True)
    assert_matches_plain_call(program, decorated, program.small_size)
    # A float that varies costs a second trace.
    assert decorated.cache_info().hits >= CALL_COUNT - 2


@pytest.mark.parametrize("name", [name for name, p in PROGRAMS.items() if p.large_size])
def test_function_on_larger_input_replays(name):
    program = PROGRAMS[name]
    decorated = tc.function(program.function, to="numpy", strict=True)
    assert_matches_plain_call(program, decorated, program.large_size // 5, call_count=5)


@pytest.mark.parametrize("name", [name for name, p in PROGRAMS.items() if p.fallback_reason])
def test_function_on_value_dependent_program_falls_back(name):
    program = PROGRAMS[name]
    with pytest.warns(tc.FallbackWarning, match=program.fallback_reason):
        assert_matches_plain_call(
            program, tc.function(program.function, to="numpy"), program.small_size
        )
