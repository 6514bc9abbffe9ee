cimport numpy as cnp
from cpython.object cimport PyTypeObject

from tensorconv._ndarray cimport get_descr

# A dtype code is an index of `CORE_DTYPES`, or BFLOAT16.
cdef enum:
    UNKNOWN = -2  # A dtype that only the pure implementation handles.
    INFERRED = -1  # No dtype was requested.
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
    FLOAT16, FLOAT32, FLOAT64, COMPLEX128, COMPLEX64, BFLOAT16

cdef enum:
    MAX_RANK = 64
    NOGIL_BYTES = 1 << 14  # The smallest copy that is worth a release of the GIL.


cdef struct ArrayView:
    char* data
    int dtype_code
    int rank
    bint is_swapped  # The elements are not in native byte order.
    cnp.npy_intp[MAX_RANK] shape
    cnp.npy_intp[MAX_RANK] strides  # In bytes.


cdef int[24] codes_by_type_number

cdef int get_extension_code(cnp.dtype dtype) noexcept
cdef int get_dtype_code(object dtype) except -3
cdef bint load_bfloat16() except -1
cdef bint is_bfloat16_type(PyTypeObject* cls) noexcept
cdef object get_dtype(int dtype_code)
cdef object new_array(int dtype_code, int rank, cnp.npy_intp* shape)
cdef bint cast_buffer(
    int source_code, void* source, int target_code, void* target, Py_ssize_t count,
    bint allows_rounding,
) noexcept nogil
cdef bint cast_strided(
    ArrayView* view, char* data, int first_axis, int target_code, char* target, bint allows_rounding
) noexcept nogil


cdef inline int get_itemsize_log2(int dtype_code) noexcept nogil:
    return (<const char*>b"\0\0\1\2\3\0\1\2\3\1\2\3\4\3\1")[dtype_code]


cdef inline Py_ssize_t get_itemsize(int dtype_code) noexcept nogil:
    return <Py_ssize_t>1 << get_itemsize_log2(dtype_code)


cdef inline bint is_float_code(int dtype_code) noexcept nogil:
    return FLOAT16 <= dtype_code <= FLOAT64 or dtype_code == BFLOAT16


cdef inline bint is_complex_code(int dtype_code) noexcept nogil:
    return dtype_code == COMPLEX128 or dtype_code == COMPLEX64


cdef inline int get_type_code(cnp.dtype dtype) noexcept:
    """Return the code of `dtype`, in either byte order."""
    if 0 <= dtype.type_num < 24:
        return codes_by_type_number[dtype.type_num]
    return get_extension_code(dtype)


cdef inline int get_descr_code(cnp.dtype dtype) noexcept:
    """Return the code of `dtype`, or UNKNOWN if it is not in native byte order."""
    return get_type_code(dtype) if cnp.PyArray_ISNBO(dtype.byteorder) else UNKNOWN


cdef inline int get_array_code(cnp.ndarray array) noexcept:
    """Return the code of the dtype of `array`, in either byte order."""
    return get_type_code(<cnp.dtype>get_descr(array))


cdef inline bint keeps_dtype(int source_code, int dtype_code, int float_code) noexcept:
    """Return whether an array of `source_code` needs no cast for `dtype` and `float_dtype`."""
    if dtype_code == INFERRED and is_float_code(source_code):
        dtype_code = float_code
    return dtype_code == INFERRED or dtype_code == source_code
