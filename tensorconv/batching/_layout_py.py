"""Measuring the rows of a field that is padded, packed or concatenated."""

import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorconv.adapters import SCALAR_TYPES, NullableArray, Table
from tensorconv.batching._context import BatchContext
from tensorconv.batching._options import CONCAT
from tensorconv.batching._ragged_options import (
    AxisRule,
    Pad,
    get_axes,
    get_axis_rules,
    resolve_axes,
)
from tensorconv.conversion import (
    Chunk,
    Region,
    ValueReader,
    convert_value,
)
from tensorconv.conversion.diagnostics import (
    make_ragged_error,
)
from tensorconv.conversion.dtypes import Shape
from tensorconv.errors import ConversionError, Path, type_name
from tensorconv.nest._diagnostics import make_mutation_error


class _Block(NamedTuple):
    """A rectangular part of one row.

    Attributes:
        path: The index of `source` in the rows.
        source: An array or a sequence, before truncation.
        spans: For each axis of `source` up to the last padded axis, the indices to keep.
        target: Its index in the padded array. Left padding counts from the end.
    """

    path: Shape
    source: Any
    spans: list[range]
    target: tuple[Any, ...]


def get_array_shape(source: Any) -> Shape | None:
    """Return the shape of `source` if it is an array."""
    if type(source) is NullableArray:
        source = source.values
    return source.shape if type(source) is np.ndarray else None


def is_scalar(source: Any) -> bool:
    return get_array_shape(source) == () or not hasattr(source, "__len__")


class PaddedRows:
    """The rows of one padded field, cut into blocks.

    Attributes:
        axes: The padded axes, in the order of `Pad.axis`.
        lengths: For each row, its greatest length on each of `axes`, after truncation.
    """

    def __init__(self, context: BatchContext, index: int, rows: list[Any]) -> None:
        self.context, self.index = context, index
        self.field = context.plan.get_field(index)
        assert self.field.pad is not None
        self.pad: Pad = self.field.pad
        self.request = context.make_request(index)
        self.starts: dict[Shape, list[int]] = {}
        self.suggest_pad = functools.partial(suggest_pad, context, index, rows)
        location = context.get_location(index, self.suggest_pad)
        starts = self.starts
        self.location = location._replace(
            locate=lambda at: location.locate(_untruncate_index(starts, at))
        )
        self.reader = ValueReader(
            self.location, self.field.missing is not ..., 0, context.source_cache
        )
        self.sources = [self._read_source(row, (i,)) for i, row in enumerate(rows)]
        self.blocks: list[_Block] = []
        self.lengths: list[list[int]] = []

    def are_scalars(self) -> bool:
        """Return whether no row has an axis, so that the field is stacked without padding."""
        has_empty_rows = self.field.is_ragged and self.field.allows_null_rows
        if has_empty_rows and all(source is None for source in self.sources):
            return self.context.get_row_shape(self.index) == ()
        if self.field.is_ragged and max(self.field.derived_indices) >= 0:
            return all(map(is_scalar, self.sources))
        # Text among numbers is stacked too, so that the error names the first row of other kind.
        has_text = [isinstance(source, str | bytes) for source in self.sources]
        pairs = zip(has_text, self.sources, strict=True)
        return not all(has_text) and all(is_text or is_scalar(source) for is_text, source in pairs)

    def split_blocks(self) -> bool:
        """Fill `blocks` and `lengths`. Return false if a pad for all fields skips this one."""
        rank = max(max(axis + 1, -axis) for axis in get_axes(self.pad))
        if rank > 1 or min(get_axes(self.pad)) < 0:
            rank = self._find_rank() or rank
        if (axes := resolve_axes(self.pad, rank)) is None:
            if not self.field.is_ragged:
                return False
            reason = f"axis={self.pad.axis} does not fit rows that have {rank} axes"
            raise self.context.make_option_error(self.index, "pad", reason)
        self.axes, self.depth = axes, max(axes) + 1
        self.rules = dict(zip(axes, get_axis_rules(self.pad), strict=True))
        self.fixed_sizes: dict[int, tuple[int, Shape]] = {}
        for row, source in enumerate(self.sources):
            self.row_lengths: dict[int, int] = {}
            if source is None and self.field.allows_null_rows:
                source = ()
            self._split_source(source, (row,), (row,))
            self.lengths.append([self.row_lengths.get(axis, 0) for axis in axes])
        return True

    def _read_source(self, value: Any, path: Shape) -> Any:
        source = self.reader.read_value(value, path)
        if type(source) is Table:
            return convert_value(source, self.request, self.location.descend(path))
        return source

    def _find_rank(self) -> int:
        """Return the rank of a row, or 0 if neither the rows nor a spec show it."""
        rank = len(self.context.get_row_shape(self.index) or ())
        level: list[tuple[Shape, Any]] = [
            ((row,), source) for row, source in enumerate(self.sources)
        ]
        for depth in range(64):
            sequences = {}
            for path, source in level:
                shape = get_array_shape(source)
                if shape is None and type(source) not in SCALAR_TYPES and not is_scalar(source):
                    sequences[id(source)] = path, source
                elif source is not None and shape != (0,):
                    return depth + len(shape or ())
            level = [
                ((*path, i), self._read_source(item, (*path, i)))
                for path, source in sequences.values()
                for i, item in enumerate(source)
            ]
            if not level:
                break
        return rank

    def _split_source(self, source: Any, path: Shape, index: tuple[Any, ...]) -> None:
        axis, shape = len(path) - 1, get_array_shape(source)
        if is_scalar(source) or type(source) in SCALAR_TYPES:
            hint = "; with `missing` it counts as an empty row" * (source is None and not axis)
            name = type_name(source.values if type(source) is NullableArray else source)
            article = "an" if name[0] in "aeiou" else "a"
            raise self.location.make_error(path, f"{article} {name} has no axis to pad{hint}")
        sizes = (len(source),) if shape is None else shape[: self.depth - axis]
        if sizes == (0,) and self.depth > 1 and (not axis or axis in self.rules):
            return
        if shape is not None and len(sizes) < self.depth - axis:
            reason = f"it has shape {shape}, and no axis {self.depth - axis - 1} to pad"
            raise self.location.make_error(path, reason)
        spans = [self._get_span(axis + i, size, path) for i, size in enumerate(sizes)]
        is_left = [self.pad.side == "left" and axis + i in self.rules for i in range(len(spans))]
        if axis + len(spans) < self.depth:
            for position, item in enumerate(_slice_items(source, spans[0])):
                item_path = (*path, spans[0].start + position)
                position -= len(spans[0]) * is_left[0]
                item = self._read_source(item, item_path)
                self._split_source(item, item_path, (*index, position))
            return
        slices = [
            slice(-len(span), None) if left and span else slice(len(span))
            for span, left in zip(spans, is_left, strict=True)
        ]
        if self.pad.truncate == "left":
            self.starts[path] = [span.start for span in spans]
        self.blocks.append(_Block(path, source, spans, (*index, *slices)))

    def _get_span(self, axis: int, size: int, path: Shape) -> range:
        """Return the indices that remain of `size` items on `axis` of the value at `path`."""
        if (rule := self.rules.get(axis)) is None:
            expected, other = self.fixed_sizes.setdefault(axis, (size, path))
            if size != expected:
                reason = (
                    f"ragged: it has {size} items on axis {axis}, but "
                    f"{self.location.format_path(other)} has {expected}"
                )
                raise self.location.make_error(path, reason + self.suggest_pad())
            return range(size)
        length = size if rule.limit is None else min(size, rule.limit)
        if length < size and not self.pad.truncate:
            raise self.location.make_error(path, describe_overflow(self.pad, axis, size, rule))
        previous = self.row_lengths.setdefault(axis, length)
        if previous != length and len(self.axes) < self.depth:
            reason = f"ragged: it has {length} items, but others in its row have {previous}"
            raise self.location.make_error(path, reason + self.suggest_pad())
        self.row_lengths[axis] = max(previous, length)
        return range(size - length, size) if self.pad.truncate == "left" else range(length)

    def find_trailing_shape(self) -> Shape:
        """Return the shape of a row after the last padded axis."""
        blocks = [block for block in self.blocks if all(block.spans)]
        blocks += [
            block
            for block in self.blocks
            if not all(block.spans) and len(get_array_shape(block.source) or ()) > len(block.spans)
        ]
        if not blocks:
            row_shape = self.context.get_row_shape(self.index) or ()
            return tuple([size or 0 for size in row_shape[self.depth :]])
        shape, path = self.reader.find_reference_shape((b.source, b.path) for b in blocks)
        trailing = shape[self.depth + 1 - len(path) :]
        for block in blocks:
            actual = get_array_shape(block.source)
            if actual is not None and actual[len(block.spans) :] != trailing:
                expected = shape if len(path) == len(block.path) else trailing
                raise make_ragged_error(self.location, block.path, actual, expected, path)
        return tuple(trailing)

    def iter_chunks(self, trailing: Shape) -> Iterator[Chunk]:
        """Yield the values of all blocks, with their regions in the padded array."""
        for path, source, spans, index in self.blocks:
            region = Region((index,), (*map(len, spans), *trailing), path)
            slices = tuple([slice(span.start, span.stop) for span in spans])
            if (shape := get_array_shape(source)) is None:
                if spans[0]:
                    yield from self.reader.iter_chunks(_slice_items(source, spans[0]), region)
            elif shape == (0,):
                yield Chunk(region, getattr(source, "values", source))
            elif type(source) is NullableArray:
                masked = np.ma.MaskedArray(source.values[slices], source.null_mask[slices])
                yield from self.reader.iter_chunks(masked, region)
            else:
                yield from self.reader.iter_chunks(source[slices], region)


def _untruncate_index(starts_by_path: dict[Shape, list[int]], index: Path) -> Path:
    """Return the index in the given rows of the element at `index` in the truncated blocks."""
    for count in range(1, len(index)):
        if (starts := starts_by_path.get(index[:count])) is not None:
            inner = [step + start for step, start in zip(index[count:], starts, strict=False)]
            return *index[:count], *inner, *index[count + len(inner) :]
    return index


def _slice_items(sequence: Any, span: range) -> list[Any]:
    items = list(islice(sequence, span.start, span.stop))
    if len(items) != len(span):
        raise make_mutation_error()
    return items


def truncate_rows(rows: list[Any], pad: Pad) -> list[Any]:
    """Return `rows`, which are lists or ndarrays, cut to the limit of `pad` on their first axis."""
    if (limit := get_axis_rules(pad)[0].limit) is None:
        return rows
    if pad.truncate == "left":
        return [row[max(len(row) - limit, 0) :] for row in rows]
    return [row[:limit] for row in rows]


def describe_overflow(pad: Pad, axis: int, size: int, rule: AxisRule) -> str:
    """Return the reason for which `size` items on `axis` exceed the limit of `pad`."""
    name = "max_length" if rule.length is None else "length"
    where = f" on axis {axis}" * (pad.axis != 0)
    reason = f"it has {size} items{where}, and Pad's {name} is {rule.limit}"
    return f"{reason}; set truncate=True to drop the rest"


class JoinedRows:
    """The parts of one field, which are joined along one axis and perhaps padded on others.

    Attributes:
        shapes: The shape of each part that affects the result, by row.
        axes: The padded axes of a part, in the order of `Pad.axis`.
    """

    def __init__(self, context: BatchContext, index: int, parts: list[Any], axis: int) -> None:
        field, self.location = context.plan.get_field(index), context.get_location(index)
        self.reader = ValueReader(self.location, field.missing is not ..., 1, context.source_cache)
        shapes = {row: self.reader.measure_shape(part, (row,)) for row, part in enumerate(parts)}
        # An empty list says nothing about the other axes, and neither does an empty 1-D row.
        self.shapes: dict[int, Shape] = {
            row: shape
            for row, shape in shapes.items()
            if axis or shape != (0,) or not (field.pack or type(parts[row]) is list)
        } or shapes
        first_row, self.shape = next(iter(self.shapes.items()))
        rank = len(self.shape)
        self.axis = axis % max(rank, 1)
        row_axes = resolve_axes(field.pad, rank - 1) if field.pad else None
        self.axes = [each + (each >= self.axis) for each in row_axes or ()]
        if field.pad and field.is_ragged and rank > 1 and row_axes is None:
            reason = f"axis={field.pad.axis} does not fit rows that have {rank - 1} axes"
            raise context.make_option_error(index, "pad", reason)
        for row, shape in self.shapes.items():
            if not -len(shape) <= axis < len(shape):
                reason = f"it has shape {shape}, and no axis {axis} to join along"
                if field.pack is not None and parts[row] is None:
                    reason = "it is None; with `missing` it counts as an empty row"
                raise self.location.make_error((row,), reason)
            differing = [
                each - (each > self.axis)
                for each in range(rank if len(shape) == rank else 0)
                if shape[each] != self.shape[each] and each != self.axis and each not in self.axes
            ]
            if len(shape) != rank or differing:
                other = self.location.format_path((first_row,))
                reason = f"it has shape {shape}, but {other} has {self.shape}"
                if differing and field.pack is not None:
                    reason += f"; axis {differing[0] + 1} differs, which only `pad` allows"
                elif differing:
                    axes = (*(row_axes or ()), *differing)
                    argument = axes[0] if len(axes) == 1 else tuple(sorted(axes))
                    reason += f"; give the field `Pad(axis={argument})` in `pad`"
                raise self.location.make_error((row,), reason)

    def get_longest(self) -> list[int]:
        """Return the greatest size of any part on each padded axis."""
        return [max(shape[axis] for shape in self.shapes.values()) for axis in self.axes]


def measure_rows(context: BatchContext, index: int, rows: list[Any]) -> list[int] | None:
    """Return the greatest row length on each padded axis, or `None` if no row is padded."""
    if context.options.operation == CONCAT:
        layout = JoinedRows(context, index, rows, context.options.axis)
        return layout.get_longest() if layout.axes else None
    padded = PaddedRows(context, index, rows)
    if padded.are_scalars() or not padded.split_blocks():
        return None
    return [max(column) for column in zip(*padded.lengths, strict=True)]


def get_padded_sizes(context: BatchContext, index: int, longest: Sequence[int]) -> list[int]:
    """Return the size of each padded axis, given the greatest row length on it."""
    field = context.plan.get_field(index)
    assert field.pad is not None
    longest = context.group_lengths.get(field.group_index, longest)
    rules = get_axis_rules(field.pad)
    return [rule.get_padded_size(size) for rule, size in zip(rules, longest, strict=True)]


def suggest_pad(context: BatchContext, index: int, rows: list[Any]) -> str:
    """Return the hint for a ragged error: the axes on which `rows` differ, and the `Pad` to use."""
    if context.relocate is not None:
        return ""  # No option names the values inside a list of mappings.
    reader = ValueReader(context.get_location(index), True, 0, context.source_cache)
    sizes: dict[int, set[int]] = {}
    level, last_nested_axis = [(row, value) for row, value in enumerate(rows)], -1
    for axis in range(64):
        children: dict[int, tuple[int, Any]] = {}
        row_sizes: dict[int, int] = {}
        for row, value in level:
            try:
                source = value if type(value) in SCALAR_TYPES else reader.read_value(value, (row,))
            except ConversionError:
                continue
            if (shape := get_array_shape(source)) is None:
                if type(source) in SCALAR_TYPES or is_scalar(source):
                    continue
                shape = (len(source),)
                children.update({id(item): (row, item) for item in source})
            for offset, size in enumerate(shape):
                sizes.setdefault(axis + offset, set()).add(size)
            if shape and row_sizes.setdefault(row, shape[0]) != shape[0]:
                last_nested_axis = axis  # Sizes that differ within a row need all outer axes.
        level = list(children.values())
    axes = [axis for axis in sorted(sizes) if len(sizes[axis]) > 1 or axis <= last_nested_axis]
    if axes == [0] or not axes:
        return "; axis 0 differs: name the field in `pad` to pad it"
    argument = axes[0] if len(axes) == 1 else tuple(axes)
    subject = f"axis {argument} differs" if len(axes) == 1 else f"axes {argument} differ"
    return f"; {subject}: give the field `Pad(axis={argument})` in `pad`"
