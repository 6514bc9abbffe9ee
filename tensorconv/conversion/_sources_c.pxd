cimport numpy as cnp

from tensorconv.adapters._readers_c cimport TensorView
from tensorconv.conversion._builder_c cimport ArrayBuilder
from tensorconv.conversion._cast_c cimport ArrayView


cdef bint is_nested_number(object value) except -1
cdef object normalize_source(ArrayBuilder* builder, object value, int flags, bint keeps_result)
cdef object convert_rare_number(ArrayBuilder* builder, object number)
cdef bint check_metadata(ArrayBuilder* builder, object value, int first_axis) except -1
cdef int get_source_flags(ArrayBuilder* builder, object value) except -1
cdef bint is_field_data(ArrayBuilder* builder, object value, int flags) except -1
cdef object read_source(ArrayBuilder* builder, object value, int first_axis)
cdef object read_root_source(ArrayBuilder* builder, object value, bint copies)
cdef int get_tensor_code(object value, TensorView* tensor) except -3
cdef bint get_array_view(object source, ArrayView* view) except -1
cdef Py_ssize_t get_row_length(object source) except -2
