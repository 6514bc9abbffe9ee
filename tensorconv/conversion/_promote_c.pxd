cimport numpy as cnp

from tensorconv._ndarray cimport get_descr, is_exact_ndarray
from tensorconv.conversion._builder_c cimport BuildContext
from tensorconv.conversion._cast_c cimport INFERRED, UNKNOWN, get_descr_code, keeps_dtype


cdef bint is_inferred_dtype(cnp.dtype dtype, int float_code) noexcept
cdef object promote_small(object value, int dtype_code)
cdef object promote_builtin(object value, int dtype_code, int float_code)
cdef object build_array(
    object value, int dtype_code, int float_code, object missing, bint copies,
    BuildContext* context, bint is_record_field,
)
cdef object convert_array(value, dtype, preferred_dtype, copy, missing)


cdef inline bint is_result_array(object value, int dtype_code, int float_code) noexcept:
    """Return whether `value` is an exact ndarray that needs no conversion."""
    if not is_exact_ndarray(value):
        return False
    cdef int source_code = get_descr_code(<cnp.dtype>get_descr(<cnp.ndarray>value))
    if source_code == UNKNOWN:
        return dtype_code == INFERRED and is_inferred_dtype(
            <cnp.dtype>get_descr(<cnp.ndarray>value), float_code
        )
    return keeps_dtype(source_code, dtype_code, float_code)
