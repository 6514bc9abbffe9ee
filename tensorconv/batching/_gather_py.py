"""Matching each record to the first, and collecting the values of each field."""

from collections.abc import Sequence
from typing import Any

from tensorconv.batching._lookup_py import flatten_record, get_plan
from tensorconv.batching._options import Options
from tensorconv.batching._plan import BatchPlan
from tensorconv.batching._records import (
    ForcedLeaves,
    find_forced_leaves,
    match_children,
)
from tensorconv.errors import ArgumentError, TensorconvError
from tensorconv.nest import _treedef
from tensorconv.nest._diagnostics import IsLeaf, make_mutation_error
from tensorconv.nest._handlers import RECORDS


def read_records(
    options: Options, rows: Sequence[Any], is_leaf: IsLeaf
) -> tuple[_treedef.TreeDefBase, BatchPlan, ForcedLeaves, list[Any]]:
    """Return the structure and the plan of `rows`, and for each field its rows' values."""
    forced_leaves: ForcedLeaves = {}
    _, treedef = flatten_record(
        rows[0], options.guide, options.operation, is_leaf, options.axis != 0
    )
    plan: BatchPlan | None = None
    try:
        plan = get_plan(options, treedef)
    except ArgumentError as error:
        treedef, forced_leaves = resolve_structure(options, treedef, rows, is_leaf, error)
    columns = read_columns(treedef, rows)
    if columns is None and not forced_leaves:
        treedef, forced_leaves = resolve_structure(options, treedef, rows, is_leaf, None)
        columns = read_columns(treedef, rows)
    if columns is None:
        raise make_mutation_error()
    if plan is None or forced_leaves:
        plan = get_plan(options, treedef)
    return treedef, plan, forced_leaves, columns


def resolve_structure(
    options: Options,
    treedef: _treedef.TreeDefBase,
    rows: Sequence[Any],
    is_leaf: IsLeaf,
    option_error: ArgumentError | None,
) -> tuple[_treedef.TreeDefBase, ForcedLeaves]:
    """Return the structure that all `rows` match, in place of `treedef`, the first one's.

    Either a later row does not match it, or the options do not, which raised `option_error`.
    """
    try:
        treedef, forced_leaves = find_forced_leaves(
            options, treedef, rows, is_leaf, option_error is None
        )
        if option_error is not None:
            get_plan(options, treedef)
    except TensorconvError:
        if option_error is None:
            raise
        forced_leaves = {}
    if not forced_leaves:
        try:
            raise option_error or make_mutation_error()
        finally:
            option_error = None  # The traceback refers to this frame.
    return treedef, forced_leaves


def read_columns(treedef: _treedef.TreeDefBase, rows: Sequence[Any]) -> list[Any] | None:
    """Return the values of each field in all `rows`, or `None` if one does not match."""
    columns: list[list[Any]] = [[] for _ in range(treedef.num_leaves)]
    for row in rows:
        values = _treedef.flatten_up_to(treedef, row, RECORDS, match_children)
        if type(values) is not list:
            return None
        for column, value in zip(columns, values, strict=True):
            column.append(value)
    return columns
