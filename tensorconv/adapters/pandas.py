"""The adapters for pandas, which use only its public interface."""

import sys
from typing import Any

import numpy as np

from tensorconv._array_types import is_null
from tensorconv.adapters import arrow
from tensorconv.adapters.protocols import TIME_ZONE_REASON
from tensorconv.adapters.results import (
    Adapter,
    Array,
    Labels,
    ObjectColumn,
    Table,
    apply_null_mask,
    insert_nulls,
    make_readonly_view,
    read_field,
    take_rows,
)

_MIN_GROUP_SIZE = 3
_TEXT_TYPES = ("string", "bytes", "mixed", "mixed-integer")


class IndexLabels(Labels):
    """The labels of a pandas index. Numbers and dates identify samples, and may differ."""

    __slots__ = ()

    def equals(self, other: Labels) -> bool:
        """Return whether `other` has the same labels in the same order."""
        if type(other) is not IndexLabels:
            return super().equals(other)
        return self.labels is other.labels or bool(self.labels.equals(other.labels))

    def is_strict(self, is_joined: bool) -> bool:
        """Return true for column names, and for text that names what an element means."""
        if self.axis_kind == "columns":
            return True
        if self.labels.dtype.kind in "biufMm":
            return False
        levels = getattr(self.labels, "levels", [self.labels])
        is_text = [
            getattr(each, "categories", each).inferred_type in _TEXT_TYPES for each in levels
        ]
        return any(is_text) if is_joined else self.axis_kind == "elements" and all(is_text)

    def is_sorted(self) -> bool:
        """Return whether the labels are numbers or times in increasing order."""
        return self.labels.dtype.kind in "biufMm" and bool(self.labels.is_monotonic_increasing)

    def to_list(self) -> list[Any]:
        """Return the labels, with `None` for NaN, which is not equal to itself."""
        labels: list[Any] = self.labels.tolist()
        if self.labels.nlevels > 1:
            levels = map(self.labels.get_level_values, range(self.labels.nlevels))
            return list(zip(*(IndexLabels(0, level).to_list() for level in levels), strict=True))
        return insert_nulls(labels, self.labels.isna())


def _read_column(column: Any) -> Any:
    """Read a `Series`, an `Index` or an `ExtensionArray`."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return _read_objects(column)
        # pandas guards a `Series` with a read-only view, but not always an `Index`.
        values = column.to_numpy()
        is_index = isinstance(column, pandas.Index)
        return make_readonly_view(values) if is_index and values.flags.writeable else values
    array = getattr(column, "array", column)
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return arrow.read_column(array.__arrow_array__())
    if isinstance(array, pandas.arrays.NumpyExtensionArray) and dtype.kind != "O":
        return make_readonly_view(np.asarray(array))  # NaN is a value.
    if isinstance(dtype, pandas.CategoricalDtype):
        null_mask = array.codes < 0
        categories = _read_column(dtype.categories)
        return take_rows(categories, array.codes, null_mask if null_mask.any() else None)
    if isinstance(dtype, pandas.SparseDtype):
        return _read_sparse_array(array)
    null_mask = np.asarray(array.isna())
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return ObjectColumn(insert_nulls(list(array), null_mask), TIME_ZONE_REASON)
    if dtype.kind in "biuf" and (numpy_dtype := getattr(dtype, "numpy_dtype", None)) is not None:
        if np.count_nonzero(null_mask):
            return apply_null_mask(array.to_numpy(numpy_dtype, na_value=0), null_mask)
        return make_readonly_view(array.to_numpy(numpy_dtype))
    values = np.asarray(array)
    if values.dtype.kind == "O":
        return insert_nulls(values.tolist(), null_mask)
    # NaT is a value, as it is in a `Series` of the same array.
    return apply_null_mask(make_readonly_view(values), None if dtype.kind in "Mm" else null_mask)


def _read_objects(column: Any) -> list[Any]:
    items: list[Any] = column.tolist()
    if getattr(column, "nlevels", 1) > 1:
        return items
    null_mask = np.asarray(column.isna())
    if not null_mask.any():
        return items
    if any(isinstance(item, str | bytes) for item in items):
        return insert_nulls(items, null_mask)
    return [None if is_null(item) else item for item in items]  # Among numbers NaN is a value.


def _read_sparse_array(array: Any) -> Any:
    """Expand the stored values. pandas would promote their dtype with that of the fill value."""
    stored, fill_value = array.sp_values, array.fill_value
    if stored.dtype.kind == "O":
        return _read_objects(sys.modules["pandas"].Series(list(array), dtype=object))
    indices = array.sp_index.to_int_index().indices
    values: Array = np.zeros(len(array), stored.dtype)
    null_mask = None
    is_nan = isinstance(fill_value, float | np.floating) and np.isnan(fill_value)
    if stored.dtype.kind in "Mm":
        is_missing = is_nan or is_null(fill_value)
        values[:] = "NaT" if is_missing else getattr(fill_value, "asm8", fill_value)
    elif is_null(fill_value) or (is_nan and stored.dtype.kind not in "fc"):
        null_mask = np.ones(len(array), bool)
        null_mask[indices] = False
    else:
        values[:] = fill_value
        if len(array) and not is_nan and values[0].item() != fill_value:
            return list(array)
    values[indices] = stored
    return apply_null_mask(values, null_mask)


def _is_numpy_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _get_series(frame: Any, index: int) -> Any:
    name = frame.columns[index]
    is_key = type(name) is str and frame.columns.is_unique
    return frame[name] if is_key else frame.iloc[:, index]  # A key takes half the time.


def _read_table(frame: Any) -> Table:
    # A `Series` takes 25 us to create, so many columns of one dtype are fetched together.
    indices_by_dtype: dict[Any, list[int]] = {}
    for index, dtype in enumerate(frame.dtypes.tolist()):
        indices_by_dtype.setdefault(dtype if _is_numpy_dtype(dtype) else None, []).append(index)
    columns: dict[int, Any] = {}
    names = frame.columns.tolist()
    for dtype, indices in indices_by_dtype.items():
        if dtype is not None and len(indices_by_dtype) == 1:
            columns.update(enumerate(frame.to_numpy().T))
        elif dtype is not None and len(indices) > _MIN_GROUP_SIZE:
            columns.update(zip(indices, frame.take(indices, axis=1).to_numpy().T, strict=True))
        else:
            for index in indices:
                columns[index] = read_field(names[index], _read_column, _get_series(frame, index))
    return Table([columns[i] for i in range(len(columns))], len(frame), names)


def _read_frame(frame: Any) -> Any:
    """Return one array if a dtype holds every column exactly, and a `Table` otherwise."""
    dtypes = frame.dtypes.tolist()
    if not dtypes or not all(map(_is_numpy_dtype, dtypes)):
        return _read_table(frame)
    if len(unique_dtypes := set(dtypes)) == 1:
        return frame.to_numpy()
    kinds = {dtype.kind for dtype in unique_dtypes}
    if kinds <= set("biuf") and ("f" in kinds or not kinds >= set("iu")):
        values = frame.to_numpy(np.result_type(*unique_dtypes))
        # Only a 64-bit integer can have been rounded.
        wide = [i for i, dtype in enumerate(dtypes) if dtype.kind in "iu" and dtype.itemsize == 8]
        if "f" not in kinds or not wide or np.abs(values.T[wide]).max(initial=0) < 2**53:
            return values
    return _read_table(frame)


def _get_series_labels(series: Any) -> list[Labels]:
    return [IndexLabels(0, series.index, "elements")]


def _get_frame_labels(frame: Any) -> list[Labels]:
    return [IndexLabels(1, frame.columns, "columns"), IndexLabels(0, frame.index, "rows")]


ADAPTERS = {
    "DataFrame": Adapter(_read_frame, _get_frame_labels, _read_table),
    "ExtensionArray": Adapter(_read_column),
    "Index": Adapter(_read_column),
    "Series": Adapter(_read_column, _get_series_labels),
}
