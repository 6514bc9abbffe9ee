from tensorconv.batching._lookup_c cimport Call


cdef list split_columns(object columns, object options, bint has_is_leaf)
cdef object stack_column(Call call, Py_ssize_t index, object column)
