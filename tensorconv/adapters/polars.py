"""The adapters for Polars, which read its columns through Arrow's C data interface."""

from typing import Any

from tensorconv.adapters import arrow
from tensorconv.adapters.results import Adapter, AdapterError, Labels, Table, read_field


def _can_export(dtype: Any) -> bool:
    """Return whether `dtype` has no objects, which export as addresses, and no NUL in a name."""
    match type(dtype).__name__:
        case "Array" | "List":
            return _can_export(dtype.inner)
        case "Struct":
            return all(
                "\0" not in field.name and _can_export(field.dtype) for field in dtype.fields
            )
        case name:
            return name != "Object"


def _read_series(series: Any) -> Any:
    if not _can_export(series.dtype):
        return series.to_list()
    return arrow.read_column(series.alias("") if "\0" in series.name else series)


def _read_frame(frame: Any) -> Table:
    columns = [read_field(series.name, _read_series, series) for series in frame.get_columns()]
    return Table(columns, frame.height, frame.columns)


def _reject_lazy_frame(frame: Any) -> Any:
    raise AdapterError("a LazyFrame has no values; call .collect() on it first")


ADAPTERS = {
    "DataFrame": Adapter(_read_frame, lambda frame: [Labels(1, frame.columns)], _read_frame),
    "LazyFrame": Adapter(_reject_lazy_frame, None, _reject_lazy_frame, is_array=False),
    "Series": Adapter(_read_series),
}
