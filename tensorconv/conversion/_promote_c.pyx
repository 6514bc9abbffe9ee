"""Promotion of one value to an array of numbers. `_promote_py.py` handles all other cases."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from tensorconv._cpython cimport (
    PyLong_Type, copy_bytes, copy_docstrings, get_sequence_item, get_sequence_items,
    get_sequence_length, get_type, is_list_or_tuple, read_compact_int, release_ref, replace_ref,
    steal_ref,
)
from tensorconv.adapters._readers_c cimport IS_TABLE, get_adapter_flags
from tensorconv.conversion._builder_c cimport (
    ArrayBuilder, allocate_array, finish_array, free_builder, free_context, get_scalar_code,
    get_source_cache, init_builder, init_context,
)
from tensorconv.conversion._cast_c cimport (
    FLOAT64, INT64, MAX_RANK, cast_buffer, get_dtype_code, get_itemsize, new_array,
)
from tensorconv.conversion._items cimport get_scalar_data, read_floats, read_ints
from tensorconv.conversion._reader_c cimport measure_value, write_value
from tensorconv.conversion._sources_c cimport read_root_source

import numpy as np

from tensorconv import adapters
from tensorconv.conversion import _promote_py, dtypes

cdef extern from "numpy/arrayobject.h":
    """
    #define tc_has_na_object(dtype) (((PyArray_StringDTypeObject *)(dtype))->na_object != NULL)
    #define tc_get_time_unit(scalar) (&((PyDatetimeScalarObject *)(scalar))->obmeta)
    """
    bint has_na_object "tc_has_na_object"(cnp.dtype)
    void* get_time_unit "tc_get_time_unit"(object)
    const size_t TIME_UNIT_SIZE "sizeof(PyArray_DatetimeMetaData)"
    enum: NPY_VSTRING

cnp.import_array()

cdef enum:
    SMALL_SIZE = 1024  # Up to this many elements, setting up a builder takes a significant time.

cdef object Table = adapters.Table, TEXT = dtypes.TEXT, BYTES = dtypes.BYTES
cdef object numpy_array = np.array, datetime64 = np.datetime64, timedelta64 = np.timedelta64


cdef bint is_inferred_dtype(cnp.dtype dtype, int float_code) noexcept:
    """Return whether an array keeps `dtype`, which has no code, when no dtype is requested."""
    if dtype.type_num == NPY_VSTRING:
        return not has_na_object(dtype)
    if dtype.type_num == cnp.NPY_OBJECT or not cnp.PyArray_ISNBO(dtype.byteorder):
        return False
    if dtype.type_num == cnp.NPY_VOID:
        return dtype.isnative
    return float_code == INFERRED or cnp.NPY_STRING <= dtype.type_num <= cnp.NPY_TIMEDELTA


cdef inline object promote_scalar(object value, int dtype_code):
    cdef int source_code = get_scalar_code(value)
    cdef void* source = get_scalar_data(<PyObject*>value)
    cdef int64_t integer = 0
    if source_code == UNKNOWN:
        return None
    dtype_code = source_code if dtype_code == INFERRED else dtype_code
    if isinstance(value, int):
        if not read_compact_int(<PyObject*>value, &integer):
            return None
        source_code, source = INT64, &integer
    array = new_array(dtype_code, 0, NULL)
    cdef void* target = cnp.PyArray_DATA(<cnp.ndarray>array)
    if dtype_code != source_code:
        return array if cast_buffer(source_code, source, dtype_code, target, 1, True) else None
    copy_bytes(target, source, get_itemsize(dtype_code))
    return array


cdef inline object get_first_item(object sequence):
    cdef PyObject* item = get_sequence_item(<PyObject*>sequence, 0)
    return None if item == NULL else steal_ref(item)


cdef inline bint read_row(PyObject* row, Py_ssize_t length, int code, char* out) noexcept:
    """Read a list or a tuple of `length` floats or ints, as `code` says."""
    if row == NULL or not is_list_or_tuple(<object>row):
        return False
    with cython.critical_section(<object>row):
        if get_sequence_length(row) != length:
            return False
        if code == FLOAT64:
            return read_floats(get_sequence_items(row), length, <double*>out) == length
        return get_type(get_sequence_items(row)[0]) == &PyLong_Type and (
            read_ints(get_sequence_items(row), length, <int64_t*>out) == length
        )


cdef inline object promote_short_list(object value, int dtype_code):
    """Convert a few floats or a few ints, in one or two levels, if they need no cast."""
    cdef cnp.npy_intp[2] shape = [get_sequence_length(<PyObject*>value), 1]
    cdef Py_ssize_t i
    first = get_first_item(value)
    cdef int rank = 1 + is_list_or_tuple(first)
    if rank == 2:
        shape[1], first = get_sequence_length(<PyObject*>first), get_first_item(first)
    cdef int code = FLOAT64 if type(first) is float else INT64 if type(first) is int else UNKNOWN
    if code == UNKNOWN or dtype_code != INFERRED and dtype_code != code:
        return None
    if not 0 < <double>shape[0] * shape[1] <= SMALL_SIZE:
        return None
    array = new_array(code, rank, shape)
    cdef char* out = cnp.PyArray_BYTES(<cnp.ndarray>array)
    if rank == 1:
        return array if read_row(<PyObject*>value, shape[0], code, out) else None
    for i in range(shape[0]):
        row = get_sequence_item(<PyObject*>value, i)
        is_read = read_row(row, shape[1], code, out + 8 * i * shape[1])
        release_ref(row)
        if not is_read:
            return None
    return array if get_sequence_length(<PyObject*>value) == shape[0] else None


cdef object promote_small(object value, int dtype_code):
    """Return a new array for a number, a short list or a small ndarray, or else `None`."""
    if dtype_code == UNKNOWN:
        return None
    if is_list_or_tuple(value):
        return promote_short_list(value, dtype_code)
    if not is_exact_ndarray(value):
        return promote_scalar(value, dtype_code)
    cdef int source_code = get_descr_code(<cnp.dtype>get_descr(<cnp.ndarray>value))
    cdef int axis, rank = cnp.PyArray_NDIM(<cnp.ndarray>value)
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(<cnp.ndarray>value)
    cdef Py_ssize_t count = 1
    for axis in range(rank):
        count *= shape[axis]
    if source_code == UNKNOWN or count > SMALL_SIZE or not cnp.PyArray_ISCARRAY_RO(value):
        return None
    dtype_code = source_code if dtype_code == INFERRED else dtype_code
    array = new_array(dtype_code, rank, shape)
    return array if cast_buffer(
        source_code, cnp.PyArray_DATA(<cnp.ndarray>value), dtype_code,
        cnp.PyArray_DATA(<cnp.ndarray>array), count, True,
    ) else None


cdef inline object run_builder(ArrayBuilder* builder, object value):
    cdef cnp.npy_intp[MAX_RANK] shape
    cdef int rank = 0, source_code = measure_value(builder, value, shape, &rank)
    if not allocate_array(builder, source_code, shape, rank):
        return None
    return finish_array(builder) if write_value(builder, value, shape, rank) else None


cdef object promote_builtin(object value, int dtype_code, int float_code):
    """Return a new array for numbers, lists and ndarrays, or `None`. No user code runs."""
    cdef BuildContext context
    cdef ArrayBuilder builder
    if float_code == INFERRED and (array := promote_small(value, dtype_code)) is not None:
        return array
    init_context(&context)
    init_builder(&builder, &context, dtype_code, float_code, None)
    builder.reads_adapters = False
    try:
        return run_builder(&builder, value)
    finally:
        free_builder(&builder)
        free_context(&context)


cdef object promote_value(ArrayBuilder* builder, object value, bint copies):
    """Return `value` as an array, which shares its memory if possible. Or return `None`."""
    cdef int dtype_code = builder.dtype_code, float_code = builder.float_code
    if is_list_or_tuple(value) or is_exact_ndarray(value) or get_scalar_code(value) != UNKNOWN:
        if not copies and is_result_array(value, dtype_code, float_code):
            return value
        return run_builder(builder, value)
    if type(value) is str or type(value) is bytes:
        return None
    if (source := read_root_source(builder, value, copies)) is NotImplemented:
        return None
    if not copies and is_result_array(source, dtype_code, float_code):
        return source
    builder.is_record_field = False
    if type(source) is Table:
        array = run_builder(builder, source.columns) if source.row_count else None
        return array.T if array is not None and cnp.PyArray_NDIM(array) == 2 else None
    if is_exact_ndarray(source) and cnp.PyArray_ISFORTRAN(source):
        if get_adapter_flags(value) & IS_TABLE:
            return None if (array := run_builder(builder, source.T)) is None else array.T
    return run_builder(builder, source)


cdef object build_array(
    object value, int dtype_code, int float_code, object missing, bint copies,
    BuildContext* context, bint is_record_field,
):
    """Convert `value`, or return `None` if it needs `convert_value`."""
    cdef ArrayBuilder builder
    if dtype_code == UNKNOWN or float_code == UNKNOWN:
        return None
    if not copies and is_result_array(value, dtype_code, float_code):
        return value
    if float_code == INFERRED or dtype_code != INFERRED:
        if (array := promote_small(value, dtype_code)) is not None:
            return array
    init_builder(&builder, context, dtype_code, float_code, missing)
    builder.is_record_field = is_record_field
    try:
        return promote_value(&builder, value, copies)
    finally:
        free_builder(&builder)


cdef object convert_uniform(object value, object dtype):
    """Convert a `str`, `bytes` or time scalar, or a flat list of one such type, with NumPy."""
    first = get_first_item(value) if is_list_or_tuple(value) else value
    cdef bint is_time = type(first) is datetime64 or type(first) is timedelta64
    if not (is_time or type(first) is str or type(first) is bytes):
        return None
    source_dtype = first.dtype if is_time else TEXT if type(first) is str else BYTES
    if dtype is not None and not dtypes.is_same_dtype(dtype, source_dtype):
        return None
    if first is not value:
        value = tuple(value)
        for item in <tuple>value:
            if type(item) is not type(first):
                return None
            if is_time and memcmp(get_time_unit(item), get_time_unit(first), TIME_UNIT_SIZE):
                return None
    try:
        return numpy_array(value, source_dtype)
    except (UnicodeError, TypeError):
        return None


def convert_value(value, request, location, *, shape=None, dict source_cache=None):
    cdef BuildContext context
    dtype, float_dtype, missing, copy = request
    if shape is None and copy is not False and (array := convert_uniform(value, dtype)) is not None:
        return array
    init_context(&context)
    try:
        if source_cache is not None:
            replace_ref(&context.source_cache, source_cache)
        if shape is None and copy is not False and (array := build_array(
            value, get_dtype_code(dtype), get_dtype_code(float_dtype), missing, copy is True,
            &context, False,
        )) is not None:
            return array
        return _promote_py.convert_value(
            value, request, location, shape=shape, source_cache=get_source_cache(&context)
        )
    finally:
        free_context(&context)


cdef object convert_array(value, dtype, preferred_dtype, copy, missing):
    cdef BuildContext context
    cdef ArrayBuilder builder
    requested = preferred_dtype if dtype is None else dtype
    cdef int code = get_dtype_code(requested)
    if copy is None or copy is False:
        if is_result_array(value, code, INFERRED):
            return value
    if not (copy is None or copy is True):
        return _promote_py.convert_array(value, dtype, preferred_dtype, copy, missing)
    if code == UNKNOWN:
        requested = dtypes.as_dtype(requested, "preferred_dtype" if dtype is None else "dtype")
        code = get_dtype_code(requested)
    if (array := promote_small(value, code)) is not None:
        return array
    if code < 0 and (array := convert_uniform(value, requested)) is not None:
        return array
    if code == UNKNOWN:
        return _promote_py.convert_array(value, dtype, preferred_dtype, copy, missing)
    init_context(&context)
    init_builder(&builder, &context, code, INFERRED, missing)
    try:
        array = promote_value(&builder, value, copy is True)
        free_builder(&builder)
        if array is None and dtype is None and code != INFERRED and builder.has_cast_failure:
            array = build_array(value, INFERRED, INFERRED, missing, copy is True, &context, False)
        if array is not None:
            return array
        return _promote_py.convert_array(
            value, dtype, preferred_dtype, copy, missing, get_source_cache(&context)
        )
    finally:
        free_builder(&builder)
        free_context(&context)


def asarray(value, dtype=None, *, preferred_dtype=None, copy=None, missing=...):
    if dtype is None and preferred_dtype is None and copy is None:
        if is_result_array(value, INFERRED, INFERRED):
            return value
        if (array := promote_small(value, INFERRED)) is not None:
            return array
    return convert_array(value, dtype, preferred_dtype, copy, missing)


copy_docstrings(globals(), _promote_py)
