cimport numpy as cnp


cdef class TensorStorage:
    cdef readonly object _array  # Never written, and never exposed.
    cdef object cached_shape


cpdef object wrap_array(array)
cpdef object wrap_result(result)
cpdef object make_readonly_view(cnp.ndarray array)
cdef object get_tensor_array(object value)
cdef bint is_variable(object value) noexcept
