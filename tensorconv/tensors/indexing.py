"""The shape of `x[index]`, as far as the shapes of `x` and of the index determine it."""

import operator
from typing import Any

import numpy as np

from tensorconv.errors import IndexingError, ShapeError, describe
from tensorconv.tensors.base import Operand
from tensorconv.tensors.shapes import Dims

Sizes = tuple[int | None, ...]


def get_dims(value: Any) -> Dims:
    """Return the shape of a tensor, an array or a number."""
    if type(value) is np.ndarray:
        return tuple(value.shape)
    return value._dims if isinstance(value, Operand) else tuple(np.shape(value))


def broadcast_dims(*shapes: Dims) -> Dims:
    """Return the shape that `shapes` broadcast to."""
    if None in shapes:
        return None
    known_shapes: list[Any] = list(shapes)
    sizes = []
    for axis in range(-max(map(len, known_shapes), default=0), 0):
        axis_sizes = {shape[axis] for shape in known_shapes if len(shape) >= -axis} - {1}
        if len(axis_sizes - {None}) > 1:
            raise ShapeError(
                f"the shapes {' and '.join(map(str, known_shapes))} do not broadcast", ()
            )
        sizes.append(next(iter(axis_sizes - {None}), None if axis_sizes else 1))
    return tuple(sizes)


def _is_array(component: Any) -> bool:
    return isinstance(component, bool) or hasattr(component, "dtype")


def is_mask(component: Any) -> bool:
    """Return whether a component of an index is a boolean mask."""
    return isinstance(component, bool) or getattr(component, "dtype", None) == np.bool_


def is_advanced(component: Any) -> bool:
    """Return whether a component of an index triggers advanced indexing, which copies."""
    return _is_array(component) and (is_mask(component) or get_dims(component) != ())


def _count_indexed_axes(component: Any) -> int:
    if component is None or component is ...:
        return 0
    return len(get_dims(component) or ()) if is_mask(component) else 1


def infer_indexed_dims(dims: Dims, components: tuple[Any, ...]) -> Dims:
    """Return the shape of an array of shape `dims` under an index."""
    for component in components:
        is_basic = component is None or component is ... or isinstance(component, int | slice)
        if not is_basic and not (_is_array(component) and component.dtype.kind in "biu"):
            valid_kinds = "integers, slices, ..., None, and arrays of integers or bools"
            raise IndexingError(f"only {valid_kinds} are indices, got {describe(component)}", ())
    if dims is None or any(
        _is_array(component) and get_dims(component) is None for component in components
    ):
        return None
    unindexed_count = len(dims) - sum(map(_count_indexed_axes, components))
    ellipses = sum(component is ... for component in components)
    if unindexed_count < 0 or ellipses > 1:
        raise IndexingError(f"too many indices for a tensor of shape {dims}", ())
    sizes: list[int | None] = []
    advanced_shapes: list[Dims] = []
    advanced_positions: list[int] = []
    axis = start = 0
    for position, component in enumerate(components if ellipses else (*components, ...)):
        axis_dims = dims[
            axis : axis + (unindexed_count if component is ... else _count_indexed_axes(component))
        ]
        if component is None or component is ...:
            sizes += axis_dims if component is ... else [1]
        elif isinstance(component, slice):
            sizes.append(None if axis_dims[0] is None else len(range(axis_dims[0])[component]))
        else:
            start = start if advanced_positions else len(sizes)
            advanced_positions.append(position)
            advanced_shapes.append(_infer_advanced_dims(component, axis_dims, axis))
        axis += len(axis_dims)
    try:
        advanced_dims = broadcast_dims(*advanced_shapes) or ()
    except ShapeError as error:
        raise IndexingError(f"in an index, {error}", ()) from None
    # If the index arrays are not adjacent, their axes come first.
    start = (
        start
        if advanced_positions
        and advanced_positions[-1] - advanced_positions[0] < len(advanced_positions)
        else 0
    )
    return (*sizes[:start], *advanced_dims, *sizes[start:])


def _infer_advanced_dims(component: Any, axis_dims: Sizes, axis: int) -> Dims:
    """Return the shape that an integer, an integer array or a mask contributes."""
    dims: Any = get_dims(component)
    is_constant = isinstance(component, int | np.ndarray | np.generic)
    if is_mask(component):
        if any(
            None not in pair and pair[0] != pair[1] for pair in zip(dims, axis_dims, strict=True)
        ):
            raise IndexingError(
                f"a mask of shape {dims} does not fit axes of sizes {axis_dims}", ()
            )
        return (int(np.count_nonzero(component)) if is_constant else None,)
    size = axis_dims[0]
    if (
        is_constant
        and dims == ()
        and size is not None
        and not -size <= operator.index(component) < size
    ):
        raise IndexingError(f"index {component} is out of bounds for axis {axis} of {size}", ())
    return dims  # type: ignore[no-any-return]
