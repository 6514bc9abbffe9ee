from cpython.object cimport PyObject

from tensorconv._cpython cimport Vectorcall


cdef class FunctionWrapper:
    cdef Vectorcall vectorcall
    cdef readonly object _parameters
    cdef tuple names, defaults, keyword_only
    cdef Py_ssize_t positional_only_count, positional_count, parameter_count
    cdef bint has_args, has_kwargs

    # `values` holds one borrowed reference per parameter.
    cdef object invoke(self, PyObject** values)
    cdef object call_function(self, object function, PyObject** values, bint by_position)


cdef list copy_to_list(PyObject** values, Py_ssize_t count)
