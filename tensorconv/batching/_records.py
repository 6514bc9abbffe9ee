"""Matching records to the first one, and the errors for those that do not match."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tensorconv.adapters import (
    AdapterError,
    is_table_type,
    read_column,
)
from tensorconv.batching._columns_py import get_column_rows, split_records
from tensorconv.batching._containers import get_children, is_mapping, rebuild_container
from tensorconv.batching._lookup_py import (
    SPLIT_LIST_HANDLER,
    check_nesting,
    flatten_record,
    is_sequence_node,
)
from tensorconv.batching._option_keys import is_spec
from tensorconv.batching._options import STACK, Options, build_guide
from tensorconv.errors import (
    ArgumentError,
    Path,
    StructureError,
    StructureTypeError,
    TensorconvError,
    describe,
    format_path,
    make_error,
    type_name,
)
from tensorconv.nest import _treedef
from tensorconv.nest._attributes import are_equal
from tensorconv.nest._comparison import (
    KEYS,
    METADATA,
    NESTING,
    Mismatch,
    find_missing_keys,
    get_children_by_key,
    is_same_node_type,
)
from tensorconv.nest._diagnostics import IsLeaf, make_mutation_error
from tensorconv.nest._handlers import RECORDS, TEMPLATES, Node
from tensorconv.nest._registry import flatten_one_level

FIRST_RECORD = "\0"
"""Marks where a reason names the value in the first record."""

type ForcedLeaves = dict[Path, Mismatch]
"""The containers of the first record that another record lacks, with the first mismatch of each.

Each is one field in every row. If its values are not data, the mismatch is raised.
"""

_SKIPPED = object()
_CYCLE_CHECK_DEPTH = 16


def snapshot_records(
    records: Any, root: str, options: Options | None = None, has_is_leaf: bool = False
) -> tuple[Any, ...]:
    """Return the items of `records`, which may be any iterable of records, as a tuple.

    Given the `options` of `stack`, an Arrow array gives the records of `split_records`.
    """
    if type(records) in (list, tuple, deque):
        return tuple(records)
    if is_table_type(records.__class__):
        raise ArgumentError(
            f"{root} must be a sequence, got a {type_name(records)}, which iterates over its "
            "columns; use stack_columns for its rows, or asarray for one 2-D array",
            (),
        )
    if hasattr(type(records), "__arrow_c_array__") or hasattr(type(records), "__arrow_c_stream__"):
        with contextlib.suppress(AdapterError):  # The error for one row has a path.
            if (column := read_column(records)) is not None:
                if options is None:
                    return tuple(get_column_rows(column))
                return tuple(split_records(column, options, has_is_leaf))
    if isinstance(records, Mapping | str | bytes | set | frozenset) or not (
        hasattr(records, "__iter__") or hasattr(records, "__getitem__")
    ):
        is_columns = isinstance(records, Mapping) and root == "records"
        hint = "; pass a mapping of columns to stack_columns" * is_columns
        raise ArgumentError(f"{root} must be a sequence, got a {type_name(records)}{hint}", ())
    return tuple(records)


def make_spec_record(spec: Any) -> Any:
    """Return a record with the containers of `spec`, and `None` in each field."""
    children = None if is_spec(spec) else get_children(spec)
    if children is None:
        return None
    children = {key: make_spec_record(child) for key, child in children.items()}
    if hasattr(type(spec), "sample"):  # A composite Gymnasium space can hold only spaces.
        return children if is_mapping(spec) else tuple(children.values())
    return rebuild_container(spec, children, ())


def fill_absent_keys(values: Sequence[Any], optional: Any, keep: Any, path: Path = ()) -> Any:
    """Return `values`, one for each record, with `None` for each optional key that one lacks.

    `optional` and `keep` are the entries of those options at `path`.
    """
    first = next((value for value in values if value is not None), None)
    has_keys = is_mapping(first)
    if keep is True or (optional is True and not has_keys):
        return values
    if len(path) == _CYCLE_CHECK_DEPTH:
        check_nesting(first, None)
    rows: list[Any] = [value if type(value) is dict else get_children(value) for value in values]
    if optional is True and path:
        rows = [{} if value is None else row for value, row in zip(values, rows, strict=True)]
    if None in rows:
        return values
    union: dict[Any, Any] = {}
    for row in rows:
        union |= row
    options = dict.fromkeys(union, True) if optional is True else optional
    absent = {key: None for key in union if has_keys and options.get(key) is True}
    filled = [row if len(row) == len(union) else row | absent | row for row in rows]
    for key, example in union.items():
        if options.get(key) is None or type(example) in (int, float, str, bool):
            continue
        column = [row.get(key) for row in filled]
        child_keep = keep.get(key) if keep else None
        replaced = fill_absent_keys(column, options[key], child_keep, (*path, key))
        if replaced is not column:
            pairs = zip(filled, replaced, strict=True)
            filled = [row | {key: child} if key in row else row for row, child in pairs]
    return [
        new
        if type(value) is dict or (value is None and type(first) is dict)
        else value
        if new is old and value is not None
        else rebuild_container(first if value is None else value, new, path)
        for value, old, new in zip(values, rows, filled, strict=True)
    ]


def match_children(node: Node, value: Any) -> list[Any] | Mismatch:
    """Return the children of `value` in the order of `node`, a container of the first record."""
    if node.handler is SPLIT_LIST_HANDLER and type(value) is list:
        flattened: tuple[Node, list[Any]] | None = node._replace(arity=len(value)), list(value)
    else:
        flattened = flatten_one_level(value, RECORDS | TEMPLATES)
    if flattened is None or not is_same_node_type(node, flattened[0]):
        is_container = flattened is not None or isinstance(value, list)
        reason = f"it is a {type_name(value)}, but {FIRST_RECORD} is a {node.cls.__name__}"
        return Mismatch(NESTING, StructureTypeError if is_container else StructureError, reason)
    other, children = flattened
    if node.handler.has_keys:
        matched = get_children_by_key(node.keys, other, children)
        if matched is None or node.arity != other.arity:
            return Mismatch(KEYS, StructureError, _describe_key_difference(node, other))
        children = matched
    elif node.arity != other.arity:
        reason = f"it has {other.arity} items, but {FIRST_RECORD} has {node.arity}"
        return Mismatch(NESTING, StructureError, reason)
    expected, actual = _get_static_values(node), _get_static_values(other)
    for name in expected | actual:
        if not (name in expected and name in actual and are_equal(expected[name], actual[name])):
            here, there = (describe(d[name]) if name in d else "absent" for d in (actual, expected))
            reason = f"{name} is {here}, but {there} in {FIRST_RECORD}; only fields may differ"
            return Mismatch(METADATA, StructureError, reason)
    return children


def _describe_key_difference(node: Node, other: Node) -> str:
    if missing := find_missing_keys(node, other):
        return f"key {describe(missing[0])} is missing ({FIRST_RECORD} has it)"
    return f"key {describe(find_missing_keys(other, node)[0])} is extra ({FIRST_RECORD} lacks it)"


def _get_static_values(node: Node) -> dict[str, Any]:
    """Return what `node` holds besides its children, by the name that an error gives it."""
    attributes = node.handler.get_attributes(node.template)
    values = {f"attribute {name!r}": value for name, value in attributes.items()}
    if node.handler.static_fields:
        names = [f"static field {name!r}" for name in node.handler.static_fields]
        values.update(zip(names, node.metadata, strict=True))
    elif not node.handler.has_keys and node.metadata is not None:
        values["its metadata"] = node.metadata
    return values


def make_row_error(
    cls: type[TensorconvError], root: str, row: int, path: Path, reason: str
) -> TensorconvError:
    """Return the error for the value at `path` in the record at index `row`."""
    reason = reason.replace(FIRST_RECORD, format_path((0, *path), root))
    return make_error(cls, root, (row, *path), reason)


def find_forced_leaves(
    options: Options,
    treedef: _treedef.TreeDefBase,
    records: Sequence[Any],
    is_leaf: IsLeaf,
    allows_any: bool,
) -> tuple[_treedef.TreeDefBase, ForcedLeaves]:
    """Return the structure that all `records` match, and the containers that became its leaves.

    `treedef` is that of the first record. Only sequences can become leaves, unless `allows_any`.

    Raises:
        StructureError: A record differs in its keys or attributes.
    """
    root = "records" if options.operation == STACK else "batches"
    forced_leaves: ForcedLeaves = {}
    for row, record in enumerate(records):
        if type(_treedef.flatten_up_to(treedef, record, RECORDS, match_children)) is list:
            continue
        for node, path, mismatch in _find_mismatches(_treedef.get_nodes(treedef), record):
            if row == 0 and mismatch.cause != METADATA:
                raise make_mutation_error()
            if mismatch.cause != NESTING or not (allows_any or is_sequence_node(node)):
                hint = "; name the key in `optional` to allow that" * (mismatch.cause == KEYS)
                reason = mismatch.reason + hint * (options.operation == STACK)
                raise make_row_error(mismatch.error, root, row, path, reason)
            mismatch.row = row
            forced_leaves[path] = mismatch
        guide = build_guide(options, _build_path_tree(forced_leaves))
        _, treedef = flatten_record(records[0], guide, options.operation, is_leaf)
    return treedef, forced_leaves


def _find_mismatches(nodes: Sequence[Node], record: Any) -> list[tuple[Node, Path, Mismatch]]:
    """Return the outermost containers of `nodes` that `record` does not match."""
    mismatches = []
    pending: list[tuple[Path, Any]] = [((), record)]
    for node in nodes:
        del pending[len(pending) - node.leaves_before :]
        path, value = pending.pop()
        children = None if value is _SKIPPED else match_children(node, value)
        if type(children) is list:
            pairs = zip(node.keys, children, strict=True)
            pending += reversed([((*path, key), child) for key, child in pairs])
        else:
            mismatches += [(node, path, children)] if isinstance(children, Mismatch) else []
            pending += [(path, _SKIPPED)] * node.arity
    return mismatches


def _build_path_tree(paths: ForcedLeaves) -> Any:
    """Return a partial structure that is `True` at each of `paths`."""
    top: dict[Any, Any] = {}
    for path in sorted(paths, key=len, reverse=True):  # An ancestor replaces its descendants.
        *ancestors, last = (None, *path)
        tree = top
        for step in ancestors:
            tree = tree.setdefault(step, {})
        tree[last] = True
    return top.get(None)
