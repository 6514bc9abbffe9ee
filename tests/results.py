"""Exact, comparable forms of results and errors."""

import dataclasses
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import pytest


def normalize_result(value):
    """Return builtin data that records the types, key order, dtypes and float bits of `value`."""
    name = type(value).__name__
    if isinstance(value, memoryview):
        return name, normalize_result(np.asarray(value))
    if isinstance(value, np.ndarray | np.generic):
        return name, str(value.dtype), value.dtype.char, value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        entries = [(key, normalize_result(item)) for key, item in value.items()]
        return name, getattr(value, "default_factory", None), entries
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return name, getattr(value, "maxlen", None), list(map(normalize_result, value))
    if attrs.has(type(value)):
        return name, normalize_result(attrs.asdict(value, recurse=False))
    if dataclasses.is_dataclass(value):
        return name, normalize_result(vars(value))
    return name, repr(value)


def capture_result(function, *args, **kwargs):
    """Return the normalized result of a call, or the class, message and path of its error."""
    try:
        return "returned", normalize_result(function(*args, **kwargs))
    except Exception as error:
        if not hasattr(error, "path"):
            raise
        return "raised", type(error).__name__, str(error), error.path


def assert_same(actual, expected):
    assert normalize_result(actual) == normalize_result(expected)


def assert_matches_peer(function, peer_function, *args, **kwargs):
    """Assert that `function` gives the result of `peer_function`, or raises its builtin error."""
    try:
        expected = normalize_result(peer_function(*args, **kwargs))
    except (TypeError, ValueError, KeyError) as error:
        with pytest.raises(type(error)):
            function(*args, **kwargs)
    else:
        assert normalize_result(function(*args, **kwargs)) == expected


def format_arguments(*arguments):
    return repr(arguments)


def run_python(source, *, timeout=120, **options):
    """Run `source` in a new interpreter, assert that it exits with 0, and return its stdout."""
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", textwrap.dedent(source)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout.strip()
