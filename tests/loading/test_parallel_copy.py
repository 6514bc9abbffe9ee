"""Large copies, which the compiled core splits over threads."""

import os

import numpy as np
import pytest
from results import run_python

import tensorconv as tc

PROGRAM = """
import multiprocessing, time
import numpy as np
import tensorconv as tc

def report_threads():
    rows = [np.ones(1 << 20, np.uint8)] * 16
    start = time.process_time() - time.thread_time()
    for _ in range(50):
        tc.stack(rows)
    print(time.process_time() - time.thread_time() - start > 0.001, flush=True)

report_threads()
worker = multiprocessing.get_context("fork").Process(target=report_threads)
worker.start()
worker.join()
"""


@pytest.mark.parametrize(("row_count", "row_size"), [(2, 4_000_001), (13, 1 << 19), (400, 20_011)])
def test_stack_large_rows_equal_numpy(row_count, row_size):
    rows = list(np.random.default_rng(0).integers(0, 256, (row_count, row_size), np.uint8))
    assert np.array_equal(tc.stack(rows), np.stack(rows))
    assert np.array_equal(tc.concat(rows), np.concatenate(rows))


@pytest.mark.skipif(
    tc.CORE != "compiled" or os.process_cpu_count() < 2, reason="no threads are ever started"
)
@pytest.mark.parametrize(("limit", "expected"), [("", "True\nFalse"), ("1", "False\nFalse")])
def test_stack_large_rows_use_threads_only_outside_workers(limit, expected):
    environment = os.environ | {"OMP_NUM_THREADS": limit, "OPENBLAS_NUM_THREADS": "1"}
    assert run_python(PROGRAM, env=environment) == expected
