"""The tables of calls that parametrize the safety tests.

An entry's name starts with that of the public function. An entry reads each argument in only one
call, and returns a value that `results.normalize_result` represents completely.
"""

import collections

import attrs
import numpy as np

import tensorconv as tc
from tensorconv import nest, tree

Point = collections.namedtuple("Point", "x y")


@attrs.define
class Pair:
    left: object
    right: object


class Box(collections.UserList):
    """A registered container."""


nest.register_node(Box, lambda box: (box.data, None), lambda _, items: Box(items))


def return_last(*arguments):
    """Return the last argument. It is the default for `f`."""
    return arguments[-1]


def make_constant(f, result=False):
    """Return a function that calls `f` and returns `result`: by default, an `is_leaf`."""
    return lambda *arguments: (f(*arguments), result)[1]


def _describe_treedef(treedef):
    return treedef.num_leaves, treedef.paths, repr(treedef)


def _unflatten_leaves(leaves, treedef):
    return treedef.unflatten(leaves)


def _unravel_vector(vector, unravel):
    return unravel(vector)


_traced = tc.function(lambda structure: structure, maxsize=1)
_specialized = tc.specialize(lambda structure: lambda structure: None, maxsize=1)
# These tests retrace and fall back on purpose.
_traced._issued_warnings = _specialized._issued_warnings = {tc.RetracingWarning, tc.FallbackWarning}
CACHED = _traced, _specialized
_checked = tc.api({"x": "T"}, {"T": "type"})(lambda x: x)

TRAVERSALS = {
    "nest.flatten": lambda a, b, f: nest.flatten(a),
    "nest.flatten is_leaf": lambda a, b, f: nest.flatten(a, is_leaf=make_constant(f)),
    "nest.pack_sequence_as": lambda a, b, f: nest.pack_sequence_as(a, nest.flatten(b)),
    "nest.map_structure": lambda a, b, f: nest.map_structure(f, a),
    "nest.map_structure of two": lambda a, b, f: nest.map_structure(f, a, b),
    "nest.map_structure is_leaf": lambda a, b, f: nest.map_structure(
        f, a, b, is_leaf=make_constant(f)
    ),
    "nest.assert_same_structure": lambda a, b, f: nest.assert_same_structure(a, b),
    "nest.assert_shallow_structure": lambda a, b, f: nest.assert_shallow_structure(a, b),
    "nest.broadcast_prefix": lambda a, b, f: nest.broadcast_prefix(a, b),
    "nest.flatten none_is_leaf": lambda a, b, f: nest.flatten(a, none_is_leaf=False),
    "nest.flatten_to_dict": lambda a, b, f: nest.flatten_to_dict(a),
    "nest.ravel_structure": lambda a, b, f: _unravel_vector(*nest.ravel_structure(a)),
    "nest.reduce_structure": lambda a, b, f: nest.reduce_structure(f, a, 0),
    "nest.transpose_structure": lambda a, b, f: nest.transpose_structure(nest.treedef(b), None, a),
    "nest.unflatten_from_dict": lambda a, b, f: nest.unflatten_from_dict(
        nest.flatten_to_dict(b), like=a
    ),
    "nest.flatten_dict_items": lambda a, b, f: nest.flatten_dict_items(
        {(*range(count_leaves(b)),): a}
    ),
    "nest.flatten_up_to": lambda a, b, f: nest.flatten_up_to(a, b),
    "nest.flatten_with_joined_string_paths": (
        lambda a, b, f: nest.flatten_with_joined_string_paths(a)
    ),
    "nest.flatten_with_treedef": lambda a, b, f: _unflatten_leaves(*nest.flatten_with_treedef(a)),
    "nest.flatten_with_tuple_paths": lambda a, b, f: nest.flatten_with_tuple_paths(a),
    "nest.flatten_with_tuple_paths_up_to": (
        lambda a, b, f: nest.flatten_with_tuple_paths_up_to(a, b)
    ),
    "nest.get_traverse_shallow_structure": (
        lambda a, b, f: nest.get_traverse_shallow_structure(make_constant(f, True), a)
    ),
    "nest.list_to_tuple": lambda a, b, f: nest.list_to_tuple(a),
    "nest.map_structure_up_to": lambda a, b, f: nest.map_structure_up_to(a, f, b),
    "nest.map_structure_with_paths": lambda a, b, f: nest.map_structure_with_paths(f, a, b),
    "nest.map_structure_with_tuple_paths": (
        lambda a, b, f: nest.map_structure_with_tuple_paths(f, a)
    ),
    "nest.map_structure_with_tuple_paths_up_to": (
        lambda a, b, f: nest.map_structure_with_tuple_paths_up_to(a, f, b)
    ),
    "nest.treedef": lambda a, b, f: _describe_treedef(nest.treedef(a)),
    "nest.treedef ==": lambda a, b, f: len({nest.treedef(a), nest.treedef(b)}),
    "nest.treedef flatten_up_to": lambda a, b, f: nest.treedef(a).flatten_up_to(b),
    "nest.yield_flat_paths": lambda a, b, f: list(nest.yield_flat_paths(a)),
    "tree.assert_same_structure": lambda a, b, f: tree.assert_same_structure(a, b, False),
    "tree.flatten_up_to": lambda a, b, f: tree.flatten_up_to(a, b),
    "tree.flatten_with_path_up_to": lambda a, b, f: tree.flatten_with_path_up_to(a, b),
    "tree.map_structure_up_to": lambda a, b, f: tree.map_structure_up_to(a, f, b),
    "tree.map_structure_with_path": lambda a, b, f: tree.map_structure_with_path(f, a, b),
    "tree.map_structure_with_path_up_to": (
        lambda a, b, f: tree.map_structure_with_path_up_to(a, f, b)
    ),
    "tree.traverse": lambda a, b, f: tree.traverse(make_constant(f, None), a),
    "tree.traverse_with_path": lambda a, b, f: tree.traverse_with_path(
        make_constant(f, None), a, False
    ),
    "convert": lambda a, b, f: tc.convert(a),
    "convert with options": lambda a, b, f: tc.convert(
        a, dtype="f4", to=f, is_leaf=make_constant(f)
    ),
    "stack": lambda a, b, f: tc.stack([a, b]),
    "stack with options": lambda a, b, f: tc.stack(
        [a, b], dtype="f4", to=f, is_leaf=make_constant(f)
    ),
    "stack pad": lambda a, b, f: tc.stack([a, b], pad=0),
    "unstack": lambda a, b, f: tc.unstack(a),
    "unstack copy": lambda a, b, f: tc.unstack(a, copy=True),
    "concat": lambda a, b, f: tc.concat([a, b]),
    "promote": lambda a, b, f: nest.map_structure(np.asarray, tc.promote(a)),
    "specialize": lambda a, b, f: _specialized(a),
    "function": lambda a, b, f: nest.map_structure(np.asarray, _traced(a)),
}
"""Each traverses all of the structure `a`. `b` has the same structure, and their leaves
are arrays of shape (2,). `f` is the user's function, which returns its last argument."""

SHALLOW_CALLS = {
    "nest.is_nested": lambda a, b, f: nest.is_nested(a),
    "nest.is_namedtuple": lambda a, b, f: nest.is_namedtuple(a),
    "nest.same_namedtuples": lambda a, b, f: nest.same_namedtuples(Point(a, b), Point(b, a)),
    "tree.is_nested": lambda a, b, f: tree.is_nested(a),
}
"""Like `TRAVERSALS`, but these inspect only the root."""

CONVERSIONS = {
    "asarray": lambda value: tc.asarray(value),
    "asarray dtype": lambda value: tc.asarray(value, "float32"),
    "asarray preferred_dtype": lambda value: tc.asarray(value, preferred_dtype="int8", copy=True),
    "asarray missing": lambda value: tc.asarray(value, missing=0),
    "convert": lambda value: tc.convert({"x": value}, dtype={"x": "float64"})["x"],
    "stack": lambda value: tc.stack([{"x": value}], dtype={"x": "float64"})["x"],
    "stack pad": lambda value: tc.stack([{"x": value}], pad={"x": 0})["x"],
    "concat": lambda value: tc.concat([{"x": value}])["x"],
    "convert_to_tensor": lambda value: tc.convert_to_tensor(value).numpy(),
    "convert_n_to_tensor": lambda value: tc.convert_n_to_tensor([value], "f4")[0].numpy(),
    "Variable": lambda value: tc.Variable(value).numpy(),
    "api": lambda value: _checked(value),
}
"""Each converts a nested list of numbers to one array. It may prepend axes of length 1."""

BATCHES = {
    "stack": lambda records: tc.stack(records),
    "stack dtype": lambda records: tc.stack(records, dtype="float32"),
    "stack is_leaf": lambda records: tc.stack(records, is_leaf=lambda value: False),
    "stack missing": lambda records: tc.stack(records, missing={"x": 0}),
    "stack pad": lambda records: tc.stack(records, pad=0),
    "stack mask": lambda records: tc.stack(records, pad={"x": tc.Pad(mask="mask")}),
    "concat": lambda records: tc.concat(records),
}
"""Each takes a list of dicts, whose field `x` is a list or an array of numbers."""


def count_leaves(structure):
    return len(nest.flatten(structure))


def make_leaf(number=1):
    return np.array([number, number + 0.5])
