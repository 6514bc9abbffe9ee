"""Concatenation of the leaves of a structure into one vector, and its inverse."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorconv.errors import (
    ConversionError,
    ShapeError,
    TensorconvError,
    make_error,
    prefix_error_path,
)
from tensorconv.nest import _treedef
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import FLAT, TEMPLATES, get_mode
from tensorconv.nest._treedefs import TreeDef

type _Segment = tuple[slice, tuple[int, ...], np.dtype[Any]]
"""The position of one leaf in the vector, with its shape and dtype."""


def ravel_structure(
    structure: Any, *, expand_composites: bool = False, is_leaf: IsLeaf = None
) -> tuple[NDArray[Any], Callable[[Any], Any]]:
    """Return the leaves of `structure` as one new vector, and the function that inverts this.

    The vector has the common dtype of the leaves, and a value that it cannot represent exactly
    raises `ConversionError`. `None` is skipped. The inverse takes a vector of the same length,
    and restores the containers, the shapes and, with checked casts, the dtypes. Its arrays are
    views of that vector where the dtype is the same.

    >>> vector, unravel = nest.ravel_structure({"w": np.eye(2), "b": np.float32(0.5)})
    >>> vector
    array([0.5, 1. , 0. , 0. , 1. ])
    >>> unravel(2 * vector)["b"]
    array(1., dtype=float32)
    """
    mode = FLAT | TEMPLATES | get_mode(expand_composites, none_is_leaf=False)
    arrays, treedef = _treedef.flatten_structure(TreeDef, structure, mode, is_leaf)
    segments: list[_Segment] = []
    size = 0
    for index, array in enumerate(arrays):
        if type(array) is not np.ndarray:
            array = arrays[index] = _convert_leaf(array, None, treedef, index, "structure")
        segments.append((slice(size, size := size + array.size), array.shape, array.dtype))
    dtypes = {segment[2] for segment in segments}
    for dtype in dtypes:
        if dtype.kind in "OSTUMm" or not np.can_cast(dtype, np.clongdouble):
            path = treedef.paths[[array.dtype for array in arrays].index(dtype)]
            raise make_error(ConversionError, "structure", path, f"{dtype} is not a numeric dtype")
    if len(dtypes) > 1:
        vector = _concatenate_exactly(arrays, dtypes, treedef)
    else:
        vector = np.concatenate(arrays, axis=None) if arrays else np.empty(0)
    return vector, functools.partial(_unravel_vector, treedef, segments, size)


def _convert_leaf(value: Any, dtype: Any, treedef: TreeDef, index: int, root: str) -> Any:
    """Return `asarray(value, dtype)`, or raise its error with the path of leaf `index`."""
    try:
        return _get_asarray()(value, dtype)
    except TensorconvError as error:
        raise prefix_error_path(error, root, treedef.paths[index]) from error.__cause__


@functools.cache
def _get_asarray() -> Any:
    # The public function, since conversion depends on this package.
    return importlib.import_module("tensorconv").asarray


def _concatenate_exactly(arrays: list[Any], dtypes: set[Any], treedef: TreeDef) -> NDArray[Any]:
    # NumPy has no promotion between some pairs of small floats, but float32 holds them all.
    common = np.result_type(*[np.float32 if dtype.isbuiltin == 2 else dtype for dtype in dtypes])
    for index, array in enumerate(arrays if common.kind in "fc" else ()):
        # Promotion is lossy only from a 64-bit integer to a float.
        if array.dtype.kind in "iu" and array.itemsize == 8:
            rounded = array.astype(common).real
            with np.errstate(invalid="ignore"):
                is_changed = rounded.astype(array.dtype) != array
            # A value that rounds up out of range may saturate to itself in the cast above.
            is_changed |= rounded >= float(np.iinfo(array.dtype).max + 1)
            if is_changed.any():
                position = tuple(map(int, np.argwhere(is_changed)[0]))
                reason = f"{array[position]} does not fit {common}, the dtype of the vector"
                raise make_error(
                    ConversionError, "structure", treedef.paths[index] + position, reason
                )
    vector: NDArray[Any] = np.concatenate(arrays, axis=None, dtype=common)
    return vector


def _unravel_vector(treedef: TreeDef, segments: list[_Segment], size: int, vector: Any) -> Any:
    if type(vector) is not np.ndarray:
        vector = _get_asarray()(vector)
    if vector.shape != (size,):
        raise ShapeError(f"vector must have shape {(size,)}, got {vector.shape}", ())
    leaves: list[Any] = []
    vector_dtype = vector.dtype
    for span, shape, dtype in segments:
        leaf = vector[span] if len(shape) == 1 else vector[span].reshape(shape)
        if dtype is not vector_dtype:
            leaf = _convert_leaf(leaf, dtype, treedef, len(leaves), "structure")
        leaves.append(leaf)
    return treedef.unflatten(leaves)
