"""The executor of `stack`, `concat` and `convert`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

from tensorconv.adapters import get_adapter, get_exporter
from tensorconv.batching import _fields
from tensorconv.batching._columns_py import FieldColumn, split_columns
from tensorconv.batching._context import BatchContext
from tensorconv.batching._convert_py import convert_structure
from tensorconv.batching._gather_py import read_records
from tensorconv.batching._lookup_py import flatten_record, get_options, get_plan
from tensorconv.batching._option_keys import Buffer
from tensorconv.batching._options import CONCAT, CONVERT, OPTION_NAMES, STACK, Options
from tensorconv.batching._outputs_py import Allocate, finish_batch
from tensorconv.batching._records import (
    fill_absent_keys,
    make_spec_record,
    snapshot_records,
)
from tensorconv.conversion import as_copy_mode
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import ArgumentError
from tensorconv.nest._diagnostics import IsLeaf

type Target = str | Callable[[Array], Any]


class StackOptions(TypedDict, total=False):
    """The keyword arguments of `stack`."""

    dtype: Any
    float_dtype: object
    pad: Any
    pack: Any
    keep: Any
    optional: Any
    axis: int
    spec: Any
    missing: Any
    out: Any
    to: Target
    device: Any
    is_leaf: IsLeaf


STACK_KEYWORDS = frozenset([*OPTION_NAMES, "float_dtype", "axis", "to", "device", "is_leaf"])


def convert(
    structure: Any,
    *,
    dtype: Any = None,
    float_dtype: object = None,
    spec: Any = None,
    missing: Any = ...,
    to: Target = "numpy",
    device: Any = None,
    copy: bool | None = None,
    is_leaf: IsLeaf = None,
) -> Any:
    """Convert each field of `structure` to an array, exactly, and keep the containers.

    A list of numbers is one array. `None`, text and other objects are returned unchanged.

    Args:
        structure: Any structure. Dataclasses are containers, registered or not.
        dtype: One dtype, or a partial structure of them.
        float_dtype: The dtype of each float field that `dtype` and `spec` do not name.
        spec: A structure of objects with `shape` and `dtype`. It sets dtypes and checks shapes.
        missing: The fill value for nulls, or a partial structure of them.
        to: `"numpy"`, `"tensor"`, `"torch"`, `"jax"`, `"cupy"`, or a function of an ndarray.
        device: The device of the arrays that `to` names.
        copy: As in `asarray`.
        is_leaf: Returns whether a container is one field.

    >>> tc.convert({"ids": [1, 2], "score": 0.5, "name": "a"}, float_dtype="float32")
    {'ids': array([1, 2]), 'score': array(0.5, dtype=float32), 'name': 'a'}
    """
    values = (dtype, spec, None, missing, None, None, None, None)
    options = get_options(CONVERT, 0, float_dtype, values, [])
    exporter = get_exporter(to, device)
    return convert_structure(options, structure, exporter, as_copy_mode(copy), is_leaf)


@overload
def stack[K](records: Iterable[dict[K, Any]], **options: Unpack[StackOptions]) -> dict[K, Any]: ...
@overload
def stack[R: tuple[Any, ...]](records: Iterable[R], **options: Unpack[StackOptions]) -> R: ...
@overload
def stack(records: Iterable[Any], **options: Unpack[StackOptions]) -> Any: ...
def stack(
    records: Iterable[Any],
    *,
    dtype: Any = None,
    float_dtype: object = None,
    pad: Any = None,
    pack: Any = None,
    keep: Any = None,
    optional: Any = None,
    axis: int = 0,
    spec: Any = None,
    missing: Any = ...,
    out: Any = None,
    to: Target = "numpy",
    device: Any = None,
    is_leaf: IsLeaf = None,
) -> Any:
    """Combine `records` into one record whose arrays have a batch axis.

    The result has the first record's containers and key order. Dtypes come from all rows, and a
    row with other keys or shapes raises. A field of text or other objects becomes a list.

    Args:
        records: Structures that match down to their fields, or a table as in `stack_columns`.
        dtype: One dtype, or a partial structure of them.
        float_dtype: The dtype of each float field that `dtype` and `spec` do not name.
        pad: A fill value or a `Pad`, or a partial structure of them, for ragged fields.
        pack: A partial structure of `Pack` or `True`, for fields whose rows are concatenated.
        keep: The fields that become lists of the rows' own values: a partial structure of
            `True`, or a set of top-level keys.
        optional: The keys that may be absent from some records, in the same form as `keep`.
        axis: The index of the batch axis in each array.
        spec: A structure of objects with the `shape` and `dtype` of one row.
        missing: The fill value for nulls, or a partial structure of them. A field that is `None`
            in every row stays `None`, unless `dtype`, `spec`, `out` or `pad` names it too.
        out: A structure of arrays to write into. They are unchanged if the call raises.
        to: `"numpy"`, `"tensor"`, `"torch"`, `"jax"`, `"cupy"`, or a function of an ndarray.
        device: The device of the arrays that `to` names.
        is_leaf: Returns whether a container is one field.

    >>> tc.stack([{"obs": [1, 2], "name": "a"}, {"obs": [3, 4.5], "name": "b"}])
    {'obs': array([[1. , 2. ],
           [3. , 4.5]]), 'name': ['a', 'b']}
    """
    return _stack_data(
        records,
        get_adapter(type(records)).is_table,
        None,
        dtype=dtype,
        float_dtype=float_dtype,
        pad=pad,
        pack=pack,
        keep=keep,
        optional=optional,
        axis=axis,
        spec=spec,
        missing=missing,
        out=out,
        to=to,
        device=device,
        is_leaf=is_leaf,
    )


def stack_columns(columns: Any, **options: Unpack[StackOptions]) -> Any:
    """Return the batch that `stack` returns for the rows of `columns`, with the same `options`.

    `columns` is an Arrow table or record batch, a Polars or pandas frame, or a mapping of equally
    long columns. A typed column keeps its dtype, a struct column becomes a nested dict, and a text
    column becomes a list. The result is a dict that shares no memory with the columns.

    >>> tc.stack_columns({"ids": [[5, 6], [7]], "name": ["a", "b"]}, pad={"ids": 0})
    {'ids': array([[5, 6],
           [7, 0]]), 'name': ['a', 'b']}
    """
    return _stack_data(columns, True, None, **options)


def stack_into(data: Any, allocate: Allocate | None, /, **keywords: Any) -> Any:
    """Return the batch of records or columns, with its numeric arrays in memory from `allocate`."""
    has_columns = isinstance(data, Mapping) or get_adapter(type(data)).is_table
    return _stack_data(data, has_columns, allocate, **keywords)


def _stack_data(data: Any, has_columns: bool, allocate: Allocate | None, /, **keywords: Any) -> Any:
    buffers: list[Buffer] = []
    options, exporter = parse_keywords(keywords, buffers)
    is_leaf = keywords.get("is_leaf")
    if has_columns:
        data = split_columns(data, options, is_leaf is not None)
    rows = snapshot_records(data, "records", options, is_leaf is not None)
    if not rows:
        return stack_no_records(options, keywords.get("spec"), exporter, buffers)
    if options.optional is not None:
        rows = fill_absent_keys(rows, options.optional, options.keep)
    return _execute_rows(options, rows, is_leaf, exporter, buffers, allocate)


def parse_keywords(keywords: dict[str, Any], buffers: list[Buffer]) -> tuple[Options, Any]:
    """Return the options and the exporter for the keyword arguments of `stack`."""
    for name in keywords.keys() - STACK_KEYWORDS:
        raise TypeError(f"stack() got an unexpected keyword argument {name!r}")
    values = [keywords.get(name) for name in OPTION_NAMES]
    axis, float_dtype = keywords.get("axis", 0), keywords.get("float_dtype")
    options = get_options(STACK, axis, float_dtype, values, buffers)
    return options, get_exporter(keywords.get("to", "numpy"), keywords.get("device"))


def check_options(**keywords: Any) -> None:
    """Raise any error in the keyword arguments of `stack` that does not depend on the records."""
    parse_keywords(keywords, [])


def concat(
    batches: Iterable[Any],
    *,
    axis: int = 0,
    pad: Any = None,
    keep: Any = None,
    to: Target = "numpy",
    device: Any = None,
    is_leaf: IsLeaf = None,
) -> Any:
    """Join `batches` field by field along `axis`, under the rules of `stack`.

    `pad` takes what it takes in `stack`, for batches of different widths. A list of arrays or of
    records is a container of several fields. If its items are rows, name it in `keep`.

    >>> tc.concat([{"x": np.array([1, 2]), "name": ["a", "b"]}, {"x": [0.5], "name": ["c"]}])
    {'x': array([1. , 2. , 0.5]), 'name': ['a', 'b', 'c']}
    """
    rows = snapshot_records(batches, "batches")
    if not rows:
        raise ArgumentError("there are no batches to join", ())
    options = get_options(CONCAT, axis, None, (None, None, None, None, pad, None, keep, None), [])
    return _execute_rows(options, rows, is_leaf, get_exporter(to, device), [], None)


def stack_no_records(options: Options, spec: Any, exporter: Any, buffers: list[Buffer]) -> Any:
    """Return the empty batch that `spec` describes."""
    if spec is None:
        raise ArgumentError("there are no records; pass `spec` to get an empty batch", ())
    leaves, treedef = flatten_record(make_spec_record(spec), options.guide, STACK, None)
    plan = get_plan(options, treedef)
    derived = [None] * len(plan.derived)
    context = BatchContext(options, plan, treedef, None, exporter, buffers, {}, derived)
    return _finish_columns(context, [[] for _ in leaves], None)


def _execute_rows(
    options: Options,
    rows: Sequence[Any],
    is_leaf: IsLeaf,
    exporter: Any,
    buffers: list[Buffer],
    allocate: Allocate | None,
) -> Any:
    treedef, plan, forced_leaves, columns = read_records(options, rows, is_leaf)
    derived = [None] * len(plan.derived)
    context = BatchContext(options, plan, treedef, is_leaf, exporter, buffers, {}, derived)
    context.forced_leaves = forced_leaves
    context.columns = columns.copy() if options.operation == CONCAT else []
    return _finish_columns(context, columns, allocate)


def _finish_columns(context: BatchContext, columns: list[Any], allocate: Allocate | None) -> Any:
    for index, column in enumerate(columns):
        if column and type(shared := column[0]) is FieldColumn:
            column = columns[index] = shared.column if type(shared.column) is list else shared
        if (group_index := context.plan.get_field(index).group_index) >= 0:
            merge_lengths(
                context.group_lengths, group_index, _fields.measure_field(context, index, column)
            )
    for index in range(len(columns)):
        columns[index] = _fields.finish_field(context, index, columns[index])
    if allocate is None and context.exporter is not None:
        allocate = context.exporter.allocate
    return finish_batch(context, columns, True, allocate)


def merge_lengths(
    groups: dict[int, list[int]], group_index: int, lengths: list[int] | None
) -> None:
    """Raise the lengths of one group in `groups` to `lengths`, if those are given."""
    if lengths is not None:
        groups[group_index] = list(map(max, groups.get(group_index, lengths), lengths, strict=True))
