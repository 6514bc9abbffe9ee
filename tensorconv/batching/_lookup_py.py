"""Flattening the first record, and the cache that finds its plan."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tensorconv.batching._option_keys import (
    BUFFERS,
    DTYPES,
    FLAGS,
    SPECS,
    VALUES,
    Buffer,
    freeze_option,
)
from tensorconv.batching._options import (
    ALWAYS_LEAF,
    ARRAY_LIST_IS_LEAF,
    SEQUENCE_IS_LEAF,
    SPLIT_LIST,
    Guide,
    Options,
)
from tensorconv.batching._plan import BatchPlan, compile_plan, compile_uniform_plan
from tensorconv.conversion.dtypes import as_float_dtype
from tensorconv.errors import ArgumentError, NestingError, StructureError, describe
from tensorconv.nest import _treedef, _value_kinds
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import (
    CONCATENATING,
    LIST,
    MAX_DEPTH,
    OTHER_AXIS,
    RECORDS,
    STACKING,
    TEMPLATES,
    TRANSIENT,
    UNSTACKING,
    Node,
    NodeHandler,
)
from tensorconv.nest._registry import flatten_one_level, get_content_kinds

MAX_CACHED_OPTIONS = 128
MAX_CACHED_PLANS = 32
"""For each set of options."""

FLATTEN_MODES = tuple(
    RECORDS | TEMPLATES | TRANSIENT | bit for bit in (STACKING, CONCATENATING, 0, UNSTACKING)
)
"""By operation."""

LEAF_KINDS = (DTYPES, SPECS, BUFFERS, VALUES, VALUES, VALUES, FLAGS, FLAGS)
"""By index in `OPTION_NAMES`."""

SPLIT_LIST_HANDLER = NodeHandler(LIST, "list")
"""The handler of a list of numbers that a spec makes a container."""

UNNAMED_KEY = object()
"""Replaces a container key of an uncommon type in a structure key, if no option mentions it."""

INHERITED_GUIDE = Guide(ARRAY_LIST_IS_LEAF, {}, True)
_options_cache: dict[tuple[Any, ...], Options] = {}


def store_bounded(cache: dict[Any, Any], key: Any, value: Any, max_size: int) -> None:
    """Store `value`, after emptying `cache` if it is full. Both steps are atomic."""
    if len(cache) >= max_size:
        cache.clear()
    cache[key] = value


def parse_axis(axis: Any) -> int:
    """Return the argument `axis` as an `int`."""
    if not hasattr(axis, "__index__"):
        raise ArgumentError(f"axis must be an integer, got {describe(axis)}", ())
    return operator.index(axis)


def get_options(
    operation: int, axis: Any, float_dtype: Any, values: Sequence[Any], buffers: list[Buffer]
) -> Options:
    """Return the options whose `values` follow `OPTION_NAMES`, and append `out` to `buffers`."""
    key = (
        *(operation, parse_axis(axis)),
        None if float_dtype is None else as_float_dtype(float_dtype),
        *[freeze_option(*pair, buffers) for pair in zip(values, LEAF_KINDS, strict=True)],
    )
    if (options := _options_cache.get(key)) is None:
        options = Options(key)
        if options.is_cacheable:
            store_bounded(_options_cache, key, options, MAX_CACHED_OPTIONS)
    return options


def get_plan(options: Options, treedef: _treedef.TreeDefBase) -> BatchPlan:
    """Return the plan for `options` and a record of the structure `treedef`."""
    nodes = _treedef.get_nodes(treedef)
    if options.is_uniform and nodes:
        return compile_uniform_plan(options)
    parts: list[Any] = []
    for node in nodes:
        parts += node.leaves_before, node.arity, node.is_mapping
        for key in node.keys:
            is_builtin = type(key) in (str, int)
            parts.append(key if is_builtin else options.named_keys.get(key, UNNAMED_KEY))
    plan: BatchPlan | None = options.plans.get(structure_key := tuple(parts))
    if plan is None:
        plan = compile_plan(options, nodes)
        if plan.is_cacheable:
            store_bounded(options.plans, structure_key, plan, MAX_CACHED_PLANS)
    return plan


def is_array_list(value: Any) -> bool:
    """Return whether `value` is a list that holds only arrays, numbers and nulls."""
    if not isinstance(value, list):
        return False
    kinds = get_content_kinds(value)
    if kinds & (_value_kinds.NODE | _value_kinds.OBJECT):
        return False
    if kinds & _value_kinds.ARRAY:
        check_nesting(value, None)
    return True


def check_nesting(structure: Any, is_leaf: IsLeaf) -> None:
    """Raise `NestingError` if `structure` has a cycle, or exceeds the limit on depth or size."""
    _treedef.flatten_structure(_treedef.TreeDefBase, structure, RECORDS, is_leaf)


def is_padded_leaf(is_leaf: IsLeaf, value: Any) -> bool:
    """Return whether `value` is one field below a container that `pad` or `pack` names."""
    return is_array_list(value) or (is_leaf is not None and bool(is_leaf(value)))


def is_sequence_node(node: Node) -> bool:
    """Return whether the children of `node` could be the items of an array."""
    return not node.is_mapping and node.handler.form in ("sequence", "view")


def flatten_record(
    record: Any, guide: Guide | None, operation: int, is_leaf: IsLeaf, changes_axes: bool = False
) -> tuple[list[Any], _treedef.TreeDefBase]:
    """Return the fields of `record` and its structure, as `guide` and the list rule define them."""
    mode = FLATTEN_MODES[operation] | (OTHER_AXIS if changes_axes else 0)
    if guide is None:
        return _treedef.flatten_structure(_treedef.TreeDefBase, record, mode, is_leaf)
    try:
        leaves, nodes = _flatten_guided(record, guide, mode, is_leaf)
    except NestingError, StructureError:
        check_nesting(record, is_leaf)  # It gives the path from the root.
        raise
    if len(nodes) > MAX_DEPTH:
        check_nesting(record, is_leaf)  # The depth of a subtree excludes the guided levels.
    return leaves, _treedef.build_treedef(_treedef.TreeDefBase, nodes, len(leaves))


def _flatten_guided(
    record: Any, guide: Guide | None, mode: int, is_leaf: IsLeaf
) -> tuple[list[Any], list[Node]]:
    leaves: list[Any] = []
    nodes: list[Node] = []
    counted_leaves = 0
    pending: list[Iterator[tuple[Any, Guide | None]]] = [iter([(record, guide)])]
    while pending:
        if (item := next(pending[-1], None)) is None:
            pending.pop()
            continue
        value, guide = item
        if guide is None or guide is INHERITED_GUIDE:
            predicate = is_leaf if guide is None else functools.partial(is_padded_leaf, is_leaf)
            new_leaves, treedef = _treedef.flatten_structure(
                _treedef.TreeDefBase, value, mode, predicate
            )
            new_nodes = _treedef.get_nodes(treedef)
        elif flattened := _open_container(value, guide, mode, is_leaf):
            new_leaves, new_nodes = [], [flattened[0]]
            default = INHERITED_GUIDE if guide.pads_descendants else None
            guides = [guide.children.get(key, default) for key in flattened[0].keys]
            pending.append(zip(flattened[1], guides, strict=True))
        else:
            new_leaves, new_nodes = [value], []
        if new_nodes:
            new_nodes[0] = new_nodes[0]._replace(leaves_before=len(leaves) - counted_leaves)
            counted_leaves += sum(node.leaves_before for node in new_nodes)
        nodes += new_nodes
        leaves += new_leaves
    return leaves, nodes


def _open_container(
    value: Any, guide: Guide, mode: int, is_leaf: IsLeaf
) -> tuple[Node, list[Any]] | None:
    if guide.rule == ALWAYS_LEAF or (is_leaf is not None and is_leaf(value)):
        return None
    if guide.rule == ARRAY_LIST_IS_LEAF and is_array_list(value):
        return None
    if guide.rule == SEQUENCE_IS_LEAF and type(value) in (list, tuple):
        return None
    flattened = flatten_one_level(value, mode)
    if flattened is None and guide.rule == SPLIT_LIST and type(value) is list:
        items = list(value)
        return Node(SPLIT_LIST_HANDLER, list, len(items), None), items
    if flattened and guide.rule == SEQUENCE_IS_LEAF and is_sequence_node(flattened[0]):
        return None
    return flattened
