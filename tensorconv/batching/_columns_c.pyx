"""The fast paths of `_columns_py.py` and `_columns_layout.py`, which are complete."""

cimport numpy as cnp

from tensorconv._ndarray cimport is_exact_ndarray
from tensorconv.adapters._readers_c cimport IS_TABLE, get_adapter_flags
from tensorconv.batching._lookup_c cimport STACKED, Field, get_field
from tensorconv.batching._rows_c cimport write_rows
from tensorconv.conversion._promote_c cimport build_array
from tensorconv.nest._classify_c cimport get_value_kind

from numpy import count_nonzero

from tensorconv import adapters
from tensorconv.adapters.results import densify_lists
from tensorconv.batching import _columns_py as pure
from tensorconv.nest import _value_kinds

cnp.import_array()

cdef object ListArray = adapters.ListArray, NullableArray = adapters.NullableArray
cdef object StructArray = adapters.StructArray, FieldColumn = pure.FieldColumn
cdef object new_object = object.__new__
cdef int NODE_KIND = _value_kinds.NODE


cdef list split_columns(object columns, object options, bint has_is_leaf):
    cdef Py_ssize_t index
    cdef bint has_rows = False
    keep, guide = options.keep, options.guide
    is_supported = not has_is_leaf and keep is not True and options.spec is None
    if not is_supported or (table := read_columns(columns, keep)) is None:
        return pure.split_columns(columns, options, has_is_leaf)
    keys, fields, row_count = <tuple>table
    if not row_count:
        return []
    cdef list children = list(fields)
    cdef bint has_optional = options.optional is not None
    cdef dict record = {}
    for index in range(len(keys)):
        key, column = keys[index], children[index]
        if (keep is None or key not in keep) and is_one_field(column):
            child = new_object(FieldColumn)  # `__init__` would take a Python frame.
            child.column = column
        else:
            child = pure.split_field(key, column, guide, keep, has_optional)
            has_rows |= type(child) is list
        record[key] = children[index] = child
    if not has_rows and len(record) == len(keys):
        return [record]
    return pure.join_children(StructArray(keys, fields, row_count), children)


cdef tuple read_columns(object columns, object keep):
    """Return the keys, columns and row count of a table, or of a dict of lists and ndarrays."""
    if type(columns) is not dict:
        if not get_adapter_flags(columns) & IS_TABLE:
            return None
        table = pure.read_located_table(columns, ())
        return table.column_names, table.columns, table.row_count
    cdef list keys = [], fields = []
    for key, column in (<dict>columns).copy().items():
        if type(column) is list:
            column = (<list>column).copy()
        elif keep is not None or not (is_numeric_array(column) and cnp.PyArray_NDIM(column)):
            return None
        if fields and len(column) != len(fields[0]):
            return None
        keys.append(key)
        fields.append(column)
    return keys, fields, len(fields[0]) if fields else 0


cdef inline bint is_numeric_array(object value) noexcept:
    return is_exact_ndarray(value) and cnp.PyArray_ISNUMBER(value)


cdef bint is_one_field(object column) except -1:
    """Return whether `column`, which has rows, is one field under any option but `spec`."""
    if type(column) is list:
        return (first := (<list>column)[0]) is not None and get_value_kind(first) != NODE_KIND
    while type(column) is ListArray or type(column) is NullableArray:
        column = column.values
    return is_numeric_array(column)


cdef object stack_column(Call call, Py_ssize_t index, object column):
    """Return the output of a field that is given as an adapter's column, or `None`."""
    cdef Field* field = get_field(call, index)
    if type(column) is ListArray:
        if field.method != STACKED:
            if type(column.values) is ListArray:
                column = ListArray(column.offsets, densify_lists(column.values), column.null_mask)
            return write_rows(call, index, column)
        column = reshape_uniform_lists(column)
    values = column.values if type(column) is NullableArray else column
    if not is_numeric_array(values) or not cnp.PyArray_SIZE(values):
        return None
    if field.method != STACKED and (field.is_ragged or cnp.PyArray_NDIM(values) > 1):
        return None
    if values is not column and count_nonzero(column.null_mask) == values.size:
        return None
    return build_array(
        column, field.dtype_code, call.options.float_code, <object>field.missing, True,
        call.build_context, False,
    )


cdef object reshape_uniform_lists(object lists):
    """Return `lists` as an ndarray if its values are one and its rows are equally long."""
    cdef cnp.ndarray offsets = cnp.PyArray_FROM_OTF(
        lists.offsets, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO
    )
    cdef cnp.int64_t* bounds = <cnp.int64_t*>cnp.PyArray_DATA(offsets)
    cdef Py_ssize_t row, row_count = cnp.PyArray_SIZE(offsets) - 1
    if lists.null_mask is not None or not is_exact_ndarray(values := lists.values):
        return None
    for row in range(row_count + 1):
        if bounds[row] != row * bounds[1]:
            return None
    return values.reshape((row_count, bounds[1]) + values.shape[1:])
