"""Nested structures, under the names that `tf.nest` uses."""

from typing import TYPE_CHECKING

from tensorconv import _backend

if TYPE_CHECKING or not _backend.COMPILED:
    from tensorconv.nest import _classify_py as _classify
    from tensorconv.nest import _namedtuples_py as _namedtuples
    from tensorconv.nest import _nest_py as _nest
    from tensorconv.nest import _treedef_py as _treedef
else:
    from tensorconv.nest import _classify_c as _classify  # noqa: F401
    from tensorconv.nest import _namedtuples_c as _namedtuples
    from tensorconv.nest import _nest_c as _nest
    from tensorconv.nest import _treedef_c as _treedef  # noqa: F401

from tensorconv.nest._paths import (
    flatten_to_dict,
    flatten_with_joined_string_paths,
    flatten_with_tuple_paths_up_to,
    map_structure_with_paths,
    map_structure_with_tuple_paths,
    map_structure_with_tuple_paths_up_to,
    unflatten_from_dict,
    yield_flat_paths,
)
from tensorconv.nest._ravel import ravel_structure
from tensorconv.nest._registration import register_dataclass, register_node
from tensorconv.nest._reshaping import (
    broadcast_prefix,
    flatten_dict_items,
    get_traverse_shallow_structure,
    list_to_tuple,
    reduce_structure,
    transpose_structure,
)
from tensorconv.nest._shallow import assert_shallow_structure, flatten_up_to, map_structure_up_to
from tensorconv.nest._treedefs import TreeDef, flatten_with_treedef, treedef

is_namedtuple = _namedtuples.is_namedtuple
same_namedtuples = _namedtuples.same_namedtuples
is_nested = is_sequence = _nest.is_nested
flatten = _nest.flatten
flatten_with_tuple_paths = _nest.flatten_with_tuple_paths
pack_sequence_as = _nest.pack_sequence_as
map_structure = _nest.map_structure
assert_same_structure = _nest.assert_same_structure

__all__ = [
    "TreeDef",
    "assert_same_structure",
    "assert_shallow_structure",
    "broadcast_prefix",
    "flatten",
    "flatten_dict_items",
    "flatten_to_dict",
    "flatten_up_to",
    "flatten_with_joined_string_paths",
    "flatten_with_treedef",
    "flatten_with_tuple_paths",
    "flatten_with_tuple_paths_up_to",
    "get_traverse_shallow_structure",
    "is_namedtuple",
    "is_nested",
    "is_sequence",
    "list_to_tuple",
    "map_structure",
    "map_structure_up_to",
    "map_structure_with_paths",
    "map_structure_with_tuple_paths",
    "map_structure_with_tuple_paths_up_to",
    "pack_sequence_as",
    "ravel_structure",
    "reduce_structure",
    "register_dataclass",
    "register_node",
    "same_namedtuples",
    "transpose_structure",
    "treedef",
    "unflatten_from_dict",
    "yield_flat_paths",
]

_backend.set_public_module(globals(), __name__)
