"""Fuzzes the compiled core against the pure one, guided by the coverage of the Python code.

It needs atheris and the `test` dependencies, and takes libFuzzer's arguments:

    python tests/fuzz/structures.py -max_total_time=600 -max_len=256 -len_control=0 CORPUS_DIRECTORY
    python tests/fuzz/structures.py crash-0123abcd
"""

import collections
import math
import pickle
import sys
import types
from pathlib import Path

import atheris
import numpy as np
import wrapt

sys.path.insert(0, str(Path(__file__).parent.parent))

from results import capture_result
from strategies import DTYPES, Items, Other, Pair, Point, Sample, Table

with atheris.instrument_imports(include=["tensorconv"]):
    from tensorconv.bench.cores import load_cores

    COMPILED, PURE = load_cores()["compiled"], load_cores()["pure"]


class Box(collections.UserList):
    """A registered container."""


class Proxy(wrapt.ObjectProxy):
    def __deepcopy__(self, memo):
        return self


class Index:
    def __index__(self):
        return 3

    def __repr__(self):
        return "Index()"


for core in COMPILED, PURE:
    core.nest.register_node(Box, lambda box: (box.data, len(box) % 2), lambda _, items: Box(items))

POWERS = [7, 8, 11, 15, 16, 24, 30, 31, 32, 51, 53, 60, 63, 64, 128]
FLOATS = [0.0, -0.0, 0.1, 0.5, 2.0, 1e-60, 1e40, 65519.99, 65520.0, 6e-8, math.inf, math.nan]
IRREGULAR_LEAVES = [
    None,
    "a",
    "é\0",
    "\ud800",
    b"b\0",
    1 + 0j,
    1 + 2j,
    range(2),
    np.ma.masked,
    Index(),
]
KEYS = [*"abcdefghij", "", "é", 0, 1, -3, 2**40, 0.5, None, (1, "a"), frozenset("a"), frozenset()]
SEQUENCES = [list, list, list, tuple, Items, Box, collections.deque, Proxy]
PAIRS = [Point, Other, Pair, Sample]
MAPPINGS = [
    dict,
    dict,
    dict,
    Table,
    collections.OrderedDict,
    collections.UserDict,
    types.MappingProxyType,
    Proxy,
    lambda entries: collections.defaultdict(list, entries),
    lambda entries: _delete_key(None, {None: 0, **entries}),
    lambda entries: _delete_key("gone", {"gone": 0, **entries}),
]
VIEWS = [
    lambda array: array,
    lambda array: array,
    lambda array: array.T,
    lambda array: np.flip(array),
    lambda array: array.astype(array.dtype.newbyteorder()),
    lambda array: np.ma.array(array, mask=array == 1),
    lambda array: array.astype(object),
]


def _delete_key(key, entries):
    del entries[key]
    return entries


class InputGenerator:
    """Makes values from bytes. Once they run out, each choice is the first."""

    def __init__(self, data):
        self.data, self.offset = data, 0

    def draw_int(self, limit):
        self.offset += 1
        return self.data[self.offset - 1] % limit if self.offset <= len(self.data) else 0

    def draw_choice(self, choices):
        return choices[self.draw_int(len(choices))]

    def draw_number(self):
        kind = self.draw_int(6)
        if kind < 3:
            return self.draw_choice([self.draw_int(256), True, False, -1, self.draw_choice(FLOATS)])
        edge = self.draw_choice([1, -1]) * 2 ** self.draw_choice(POWERS) + self.draw_int(3) - 1
        return edge if kind == 3 else float(edge) if kind == 4 else self.draw_numpy_scalar(edge)

    def draw_numpy_scalar(self, edge):
        with np.errstate(all="ignore"):
            return np.float64(self.draw_choice([1, edge, *FLOATS])).astype(self.draw_choice(DTYPES))

    def draw_array(self):
        # The longer ones reach the vector loops, and the copies that are made without the GIL.
        shape = self.draw_choice([(2,), (), (0,), (1,), (3,), (2, 2), (2, 0), (17,), (2100,)])
        last = self.draw_numpy_scalar(self.draw_choice([2**24 + 1, 300, -1]))
        array = np.ones(shape, last.dtype)
        array.flat[-1:] = last
        return self.draw_choice(VIEWS)(array)

    def draw_value(self, depth=0):
        kind = self.draw_int(9 if depth < 4 else 3)
        if kind < 3:
            return (self.draw_number, lambda: self.draw_choice(IRREGULAR_LEAVES), self.draw_array)[
                kind
            ]()
        if kind == 3:
            return [self.draw_number()] * self.draw_choice([1, 2, 3, 20, 300]) + [
                self.draw_number()
            ]
        if kind == 4:
            return self.draw_choice(PAIRS)(self.draw_value(depth + 1), self.draw_value(depth + 1))
        if kind == 5:
            return self.draw_similar_values(depth + 1)
        if kind == 6:
            return self.draw_choice(SEQUENCES)(
                [self.draw_value(depth + 1) for _ in range(self.draw_int(4))]
            )
        count = self.draw_choice([1, 2, 0, 3, 11])
        entries = {
            self.draw_choice(KEYS): self.draw_value(depth + 1 + count // 4) for _ in range(count)
        }
        return self.draw_choice(MAPPINGS)(entries)

    def draw_similar_values(self, depth=0, count=None):
        """Return values that are made from the same bytes, but for at most one each."""
        start = self.offset
        values = [self.draw_value(depth)]
        model = self.data[start : self.offset] or b"\0"
        for _ in range(self.draw_int(3) if count is None else count - 1):
            varied = bytearray(model)
            varied[self.draw_int(len(model))] ^= self.draw_int(256)
            values.append(InputGenerator(bytes(varied)).draw_value(depth))
        return values

    def draw_option(self, choices):
        option = self.draw_choice(choices)
        return {self.draw_choice(KEYS): option} if self.draw_int(4) == 3 else option


def generate_traversal_calls(source):
    value = source.draw_value()
    is_leaf = source.draw_choice([None, lambda x: type(x) is tuple, lambda x: type(x) is dict])
    yield lambda tc: tc.nest.flatten_with_tuple_paths(value, is_leaf=is_leaf)
    yield lambda tc: tc.nest.map_structure(type, value, is_leaf=is_leaf)
    yield lambda tc: tc.nest.pack_sequence_as(value, tc.nest.flatten(value)[::-1])
    yield lambda tc: tc.nest.list_to_tuple(value)
    yield lambda tc: tc.tree.traverse(lambda x: None, value)
    yield lambda tc: repr(tc.nest.treedef(value))
    yield lambda tc: round_trip_treedef(tc, value)


def round_trip_treedef(tc, value):
    leaves, treedef = tc.nest.flatten_with_treedef(value)
    loaded = pickle.loads(pickle.dumps(treedef))
    assert (loaded, hash(loaded)) == (treedef, hash(treedef))
    return loaded.unflatten(leaves)


def generate_comparison_calls(source):
    pair, checks = source.draw_similar_values(count=2), not source.draw_int(2)
    yield lambda tc: tc.nest.assert_same_structure(*pair, checks)
    yield lambda tc: tc.nest.map_structure(lambda a, b: type(b), *pair, check_types=checks)
    yield lambda tc: tc.nest.flatten_up_to(*pair, checks)
    yield lambda tc: tc.tree.map_structure_up_to(pair[0], type, pair[1])
    yield lambda tc: tc.nest.treedef(pair[0]) == tc.nest.treedef(pair[1])
    yield lambda tc: len(set(map(tc.nest.treedef, pair)))
    yield lambda tc: tc.nest.treedef(pair[0]).flatten_up_to(pair[1])


def generate_conversion_calls(source):
    value, dtype = source.draw_value(), source.draw_choice([None, None, None, str, *DTYPES])
    options = {
        "copy": source.draw_choice([None, True, False]),
        "missing": source.draw_choice([..., 0, 0.5]),
    }
    float_dtype, dtype_option = (
        source.draw_choice([None, "float32", "float16"]),
        source.draw_option([None, *DTYPES]),
    )
    yield lambda tc: tc.asarray(value, dtype, **options)
    yield lambda tc: tc.asarray(value, preferred_dtype=dtype)
    yield lambda tc: tc.convert(value, float_dtype=float_dtype)
    yield lambda tc: tc.convert(value, dtype=dtype_option, **options)


def generate_batching_calls(source):
    rows, axis, copy = (
        source.draw_similar_values(),
        source.draw_choice([0, 0, 1, -1]),
        bool(source.draw_int(2)),
    )
    options = {
        "dtype": source.draw_option([None] * 14 + DTYPES),
        "float_dtype": source.draw_choice([None, "float32", "float16"]),
        "missing": source.draw_choice([..., 0]),
    }
    length, value = source.draw_choice([None, 0, 2, 4]), source.draw_choice([0, -1, 0.5, 300])
    settings = {
        "side": source.draw_choice(["right", "left"]),
        "length": length,
        "multiple_of": source.draw_choice([1, 2]),
        "truncate": length is not None and bool(source.draw_int(2)),
        "mask": source.draw_choice([None, "mask", "a"]),
    }
    key = source.draw_choice(KEYS)
    yield lambda tc: tc.stack(rows, **options)
    yield lambda tc: tc.stack(rows, pad=tc.Pad(value, **settings), **options)
    yield lambda tc: tc.stack(rows, pad={key: tc.Pad(value, **settings)})
    yield lambda tc: tc.unstack(tc.stack(rows), copy=copy)
    yield lambda tc: tc.unstack(rows[0], copy=copy)
    yield lambda tc: tc.concat(rows, axis=axis)


TARGETS = [
    generate_traversal_calls,
    generate_comparison_calls,
    generate_conversion_calls,
    generate_batching_calls,
]
"""Each draws its input from a source, and yields calls that take a core."""


def compare_cores(data):
    source = InputGenerator(data)
    for call in source.draw_choice(TARGETS)(source):
        # `capture_result` propagates an error that is not tensorconv's, which is a finding too.
        compiled, pure = capture_result(call, COMPILED), capture_result(call, PURE)
        if compiled != pure:
            line = call.__code__.co_firstlineno
            raise AssertionError(f"line {line}:\n{compiled!s:.1500}\n{pure!s:.1500}")


if __name__ == "__main__":
    atheris.Setup(sys.argv, compare_cores)
    atheris.Fuzz()
