"""`Collator` in the calling process."""

import copy
import pickle
import sys

import numpy as np
import pytest
from loading.workers import OPTIONS, assert_batch_equal, make_records
from results import run_python

import tensorconv as tc


def test_collator_records_equal_stack():
    assert_batch_equal(tc.Collator(**OPTIONS)(make_records(2)), 2)


def test_collator_columns_equal_stack():
    records = make_records(2)
    columns = {key: [record[key] for record in records] for key in records[0]}
    assert_batch_equal(tc.Collator(**OPTIONS)(columns), 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_collator_clone_keeps_options(clone):
    collator = clone(tc.Collator(**OPTIONS))
    assert repr(collator) == f"Collator(pad={OPTIONS['pad']!r})"
    assert_batch_equal(collator(make_records(1)), 1)


def test_collator_pickle_names_public_module():
    assert b"tensorconv.loading" not in pickle.dumps(tc.Collator(**OPTIONS))


@pytest.mark.parametrize(
    "options",
    [
        {"to": "tensorflow"},
        {"float_dtype": "int8"},
        {"dtype": "no such dtype"},
        {"device": "cuda"},
        {"out": {"x": np.zeros(2)}},
    ],
    ids=str,
)
def test_collator_invalid_option_raises_at_once(options):
    with pytest.raises(tc.ArgumentError):
        tc.Collator(**options)


def test_collator_unknown_option_raises_at_once():
    with pytest.raises(TypeError, match="padding"):
        tc.Collator(padding=0)


def test_collator_outside_worker_imports_no_transport():
    program = """
import sys, tensorconv as tc
tc.Collator()([{"x": 1}])
print(sorted({"mmap", "multiprocessing", "tempfile", "torch"} & set(sys.modules)))
"""
    assert run_python(program) == "[]"


@pytest.mark.parametrize("options", [{"to": "cupy"}, {"to": "tensor", "device": "cuda"}], ids=str)
@pytest.mark.parametrize("function", [tc.stack, tc.convert, tc.concat])
def test_device_option_without_cupy_raises_device_error(function, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(tc.DeviceError, match="needs CuPy, which is missing"):
        function([np.zeros(2)], **options)
