cimport numpy as cnp

from tensorconv.conversion._builder_c cimport ArrayBuilder


cdef int measure_value(
    ArrayBuilder* builder, object value, cnp.npy_intp* shape, int* rank
) except -3
cdef bint write_value(ArrayBuilder* builder, object value, cnp.npy_intp* shape, int rank) except -1
cdef bint write_items(
    ArrayBuilder* builder, object sequence, Py_ssize_t start, Py_ssize_t stop,
    cnp.npy_intp* item_shape, int item_rank,
) except -1
