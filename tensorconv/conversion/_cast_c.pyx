"""The checked cast between the dtypes that have a code. `_cast_py.py` handles all others."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strcmp

from tensorconv._cpython cimport get_sequence_items, new_ref
from tensorconv._ndarray cimport make_array
from tensorconv.conversion._kernels cimport (
    Source, cast_numbers, cast_to_bfloat16, cast_to_bool, cast_to_float16, decode_float16,
    gather_words,
)

import numpy as np

from tensorconv.conversion import _cast_py, dtypes


cdef extern from *:
    """
    /* With GCC or Clang on x86-64 Linux, the loops are also compiled for wider vectors. */
    static int tc_cast_block(int, void *, int, void *, Py_ssize_t, int);
    #if defined(__GNUC__) && defined(__x86_64__) && defined(__linux__)
    #define TC_CAST_FOR(name, features) __attribute__((target(features), flatten)) \\
        static int name(int from, void *source, int to, void *target, Py_ssize_t n, int rounds) { \\
            return tc_cast_block(from, source, to, target, n, rounds); \\
        }
    TC_CAST_FOR(tc_cast_avx2, "avx2")
    TC_CAST_FOR(tc_cast_avx512, "avx512f,avx512bw,avx512dq")
    #define tc_supports(feature) __builtin_cpu_supports(feature)
    #define tc_cast_vectorized (tc_supports("avx512bw") && tc_supports("avx512dq") \\
        ? tc_cast_avx512 : tc_supports("avx2") ? tc_cast_avx2 : tc_cast_block)
    #else
    #define tc_cast_vectorized tc_cast_block
    #endif
    """
    bint cast_vectorized "tc_cast_vectorized"(int, void*, int, void*, Py_ssize_t, bint) nogil

cnp.import_array()

cdef enum:
    BLOCK_SIZE = 2048  # Some loops read their values twice, so a block must stay in the cache.
    BUFFER_SIZE = 512  # The elements of an intermediate buffer on the stack.

cdef tuple core_dtypes = dtypes.CORE_DTYPES
cdef dict parsed_dtypes = dtypes.PARSED_DTYPES
cdef dict codes_by_name = {
    name: core_dtypes.index(dtype) for name, dtype in dtypes.DTYPES_BY_NAME.items()
}
cdef PyObject* bfloat16 = NULL  # Set once, when the dtype is first seen, and never released.
codes_by_type_number[:] = [
    core_dtypes.index(dtype) if dtype in core_dtypes and dtype.char not in "gG" else UNKNOWN
    for dtype in sorted(map(np.dtype, "?bBhHiIlLqQfdgFDGOSUVMme"), key=lambda dtype: dtype.num)
]


cdef int get_extension_code(cnp.dtype dtype) noexcept:
    global bfloat16
    if bfloat16 == NULL and strcmp(dtype.typeobj.tp_name, "ml_dtypes.bfloat16") == 0:
        native_dtype = cnp.PyArray_DescrFromType(dtype.type_num)
        bfloat16 = new_ref(<PyObject*>native_dtype)
    if bfloat16 != NULL and dtype.type_num == (<cnp.dtype>bfloat16).type_num:
        return BFLOAT16
    return UNKNOWN


cdef int get_dtype_code(object dtype) except -3:
    """Return the code of a dtype argument. An unusual name is UNKNOWN until it has been parsed."""
    if dtype is None:
        return INFERRED
    if type(dtype) is type or type(dtype) is str:
        if (code := codes_by_name.get(dtype)) is not None:
            return code
    elif isinstance(dtype, cnp.dtype):
        return get_descr_code(<cnp.dtype>dtype)
    entry = parsed_dtypes.get(dtype if type(dtype) is str else <object><size_t><PyObject*>dtype)
    return UNKNOWN if entry is None else get_descr_code((<tuple>entry)[0])


cdef bint load_bfloat16() except -1:
    """Return whether an array of BFLOAT16 can be created, which needs `ml_dtypes`."""
    return bfloat16 != NULL or get_dtype_code(dtypes.find_bfloat16()) == BFLOAT16


cdef bint is_bfloat16_type(PyTypeObject* cls) noexcept:
    return bfloat16 != NULL and (<cnp.dtype>bfloat16).typeobj == cls


cdef object get_dtype(int dtype_code):
    if dtype_code == BFLOAT16:
        return <object>bfloat16
    return <object>get_sequence_items(<PyObject*>core_dtypes)[dtype_code]


cdef object new_array(int dtype_code, int rank, cnp.npy_intp* shape):
    dtype = get_dtype(dtype_code)
    return make_array(new_ref(<PyObject*>dtype), rank, shape, NULL, NULL, 0)


cdef bint cast_from(
    Source* values, int target_code, void* out, Py_ssize_t count, bint allows_rounding
) noexcept nogil:
    if target_code == BOOL:
        return cast_to_bool(values, <uint8_t*>out, count)
    elif target_code == INT8:
        return cast_numbers(values, <int8_t*>out, count, allows_rounding)
    elif target_code == INT16:
        return cast_numbers(values, <int16_t*>out, count, allows_rounding)
    elif target_code == INT32:
        return cast_numbers(values, <int32_t*>out, count, allows_rounding)
    elif target_code == INT64:
        return cast_numbers(values, <int64_t*>out, count, allows_rounding)
    elif target_code == UINT8:
        return cast_numbers(values, <uint8_t*>out, count, allows_rounding)
    elif target_code == UINT16:
        return cast_numbers(values, <uint16_t*>out, count, allows_rounding)
    elif target_code == UINT32:
        return cast_numbers(values, <uint32_t*>out, count, allows_rounding)
    elif target_code == UINT64:
        return cast_numbers(values, <uint64_t*>out, count, allows_rounding)
    elif target_code == FLOAT16:
        return cast_to_float16(values, <uint16_t*>out, count, allows_rounding)
    elif target_code == FLOAT32:
        return cast_numbers(values, <float*>out, count, allows_rounding)
    elif target_code == FLOAT64:
        return cast_numbers(values, <double*>out, count, allows_rounding)
    return cast_to_bfloat16(values, <uint16_t*>out, count, allows_rounding)


cdef bint cast_block "tc_cast_block"(
    int source_code, void* source, int target_code, void* out, Py_ssize_t count,
    bint allows_rounding,
) noexcept nogil:
    """Cast real numbers. A BOOL source always gives bytes, and a 16-bit float gives float32."""
    cdef Py_ssize_t i
    if source_code == INT8:
        return cast_from(<int8_t*>source, target_code, out, count, allows_rounding)
    elif source_code == INT16:
        return cast_from(<int16_t*>source, target_code, out, count, allows_rounding)
    elif source_code == INT32:
        return cast_from(<int32_t*>source, target_code, out, count, allows_rounding)
    elif source_code == INT64:
        return cast_from(<int64_t*>source, target_code, out, count, allows_rounding)
    elif source_code == UINT8:
        return cast_from(<uint8_t*>source, target_code, out, count, allows_rounding)
    elif source_code == UINT16:
        return cast_from(<uint16_t*>source, target_code, out, count, allows_rounding)
    elif source_code == UINT32:
        return cast_from(<uint32_t*>source, target_code, out, count, allows_rounding)
    elif source_code == UINT64:
        return cast_from(<uint64_t*>source, target_code, out, count, allows_rounding)
    elif source_code == FLOAT32:
        return cast_from(<float*>source, target_code, out, count, allows_rounding)
    elif source_code == FLOAT64:
        return cast_from(<double*>source, target_code, out, count, allows_rounding)
    elif source_code == BOOL:  # Any nonzero byte is true.
        for i in range(count):
            (<uint8_t*>out)[i] = (<uint8_t*>source)[i] != 0
    elif source_code == FLOAT16:
        for i in range(count):
            (<float*>out)[i] = decode_float16((<uint16_t*>source)[i])
    else:
        for i in range(count):
            (<uint32_t*>out)[i] = <uint32_t>(<uint16_t*>source)[i] << 16
    return True


cdef inline void interleave_zeros(
    cython.floating* real_parts, cython.floating* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[2 * i], out[2 * i + 1] = real_parts[i], 0


cdef inline bint is_direct_cast(int source_code, int target_code) noexcept nogil:
    """Return whether `cast_block` performs the cast in one step."""
    if source_code == BOOL:
        return target_code == BOOL or target_code == INT8 or target_code == UINT8
    if source_code == FLOAT16 or source_code == BFLOAT16:
        return target_code == FLOAT32
    return not (is_complex_code(source_code) or is_complex_code(target_code))


cdef bint cast_indirect(
    int source_code, void* source, int target_code, void* out, Py_ssize_t count,
    bint allows_rounding,
) noexcept nogil:
    """Cast at most BUFFER_SIZE values through a buffer. A complex to real cast always fails."""
    cdef double[BUFFER_SIZE] buffer
    cdef int buffer_code = FLOAT64 if target_code == COMPLEX128 else FLOAT32
    if is_complex_code(source_code):
        source_code = FLOAT64 if source_code == COMPLEX128 else FLOAT32
        return is_complex_code(target_code) and cast_vectorized(
            source_code, source, buffer_code, out, 2 * count, allows_rounding
        )
    if source_code == BOOL or source_code == FLOAT16 or source_code == BFLOAT16:
        buffer_code = UINT8 if source_code == BOOL else FLOAT32
        cast_vectorized(source_code, source, buffer_code, buffer, count, True)
        return cast_buffer(buffer_code, buffer, target_code, out, count, allows_rounding)
    if not cast_vectorized(source_code, source, buffer_code, buffer, count, allows_rounding):
        return False
    if buffer_code == FLOAT64:
        interleave_zeros(&buffer[0], <double*>out, count)
    else:
        interleave_zeros(<float*>buffer, <float*>out, count)
    return True


cdef bint cast_buffer(
    int source_code, void* source, int target_code, void* target, Py_ssize_t count,
    bint allows_rounding,
) noexcept nogil:
    """Cast contiguous, aligned, native elements, and return whether all were preserved."""
    if source_code == target_code != BOOL:
        memcpy(target, source, count * get_itemsize(source_code))
        return True
    cdef bint is_direct = is_direct_cast(source_code, target_code)
    if count < 16 and is_direct:
        return cast_block(source_code, source, target_code, target, count, allows_rounding)
    cdef Py_ssize_t size
    while count:
        size = min(count, BLOCK_SIZE if is_direct else BUFFER_SIZE)
        if not (
            cast_vectorized(source_code, source, target_code, target, size, allows_rounding)
            if is_direct
            else cast_indirect(source_code, source, target_code, target, size, allows_rounding)
        ):
            return False
        source = <char*>source + size * get_itemsize(source_code)
        target = <char*>target + size * get_itemsize(target_code)
        count -= size
    return True


cdef inline void gather_elements(
    char* out, char* data, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t itemsize
) noexcept nogil:
    cdef Py_ssize_t i
    if stride == itemsize:
        memcpy(out, data, count * itemsize)
    elif itemsize == 8:
        gather_words(<uint64_t*>out, data, count, stride)
    elif itemsize == 4:
        gather_words(<uint32_t*>out, data, count, stride)
    elif itemsize == 2:
        gather_words(<uint16_t*>out, data, count, stride)
    elif itemsize == 1:
        gather_words(<uint8_t*>out, data, count, stride)
    else:
        for i in range(count):
            memcpy(out + 16 * i, data + i * stride, 16)


cdef inline void swap_bytes(char* data, Py_ssize_t byte_count, int dtype_code) noexcept nogil:
    cdef Py_ssize_t i, size = get_itemsize(dtype_code) >> is_complex_code(dtype_code)
    cdef char* end = data + byte_count
    while data < end:
        for i in range(size // 2):
            data[i], data[size - 1 - i] = data[size - 1 - i], data[i]
        data += size


cdef bint cast_strided(
    ArrayView* view, char* data, int first_axis, int target_code, char* target, bint allows_rounding
) noexcept nogil:
    """Cast the axes of `view` from `first_axis` on, starting at `data`, to C order in `target`."""
    cdef uint64_t[2 * BUFFER_SIZE] buffer
    cdef cnp.npy_intp[MAX_RANK] index
    cdef int axis, line_axis = view.rank, source_code = view.dtype_code
    cdef Py_ssize_t itemsize = get_itemsize(source_code), stride = itemsize, line_length = 1
    # A line is as many of the last axes as have one common stride.
    while line_axis > first_axis:
        if line_length == 1:
            stride = view.strides[line_axis - 1]
        elif view.shape[line_axis - 1] != 1 and view.strides[line_axis - 1] != stride * line_length:
            break
        line_axis -= 1
        line_length *= view.shape[line_axis]
    cdef Py_ssize_t count, position = 0, buffered = 0, remaining = line_length
    for axis in range(first_axis, line_axis):
        index[axis] = 0
        remaining *= view.shape[axis]
    cdef bint is_copy = source_code == target_code != BOOL and not view.is_swapped
    cdef char* out = target if is_copy else <char*>buffer
    cdef Py_ssize_t capacity = remaining if is_copy else <Py_ssize_t>sizeof(buffer) // itemsize
    while remaining:
        count = min(line_length - position, capacity - buffered)
        gather_elements(
            out + buffered * itemsize, data + position * stride, count, stride, itemsize
        )
        buffered, position, remaining = buffered + count, position + count, remaining - count
        if not is_copy and (buffered == capacity or remaining == 0):
            if view.is_swapped:
                swap_bytes(out, buffered * itemsize, source_code)
            if not cast_buffer(source_code, out, target_code, target, buffered, allows_rounding):
                return False
            target, buffered = target + buffered * get_itemsize(target_code), 0
        if position == line_length and remaining:
            axis, position = line_axis - 1, 0
            while index[axis] == view.shape[axis] - 1:
                data -= index[axis] * view.strides[axis]
                index[axis] = 0
                axis -= 1
            index[axis] += 1
            data += view.strides[axis]
    return True


def cast_into(cnp.ndarray out not None, cnp.ndarray values not None, bint allows_rounding):
    cdef int source_code = get_array_code(values), target_code = get_array_code(out)
    if (
        source_code >= 0 and target_code >= 0 and cnp.PyArray_SAMESHAPE(out, values)
        and cnp.PyArray_ISCARRAY_RO(values) and cnp.PyArray_ISCARRAY(out)
        and cast_buffer(
            source_code, cnp.PyArray_DATA(values), target_code, cnp.PyArray_DATA(out),
            cnp.PyArray_SIZE(out), allows_rounding,
        )
    ):
        return None
    return _cast_py.cast_into(out, values, allows_rounding)


def cast_checked(array, dtype, allows_rounding):
    out = np.empty(array.shape, dtype)
    return out if cast_into(out, array, allows_rounding) is None else None
