# The parts of NumPy's C API that its own declarations leave out or make slow.

cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject

from tensorconv._cpython cimport get_type


cdef extern from "numpy/arrayobject.h":
    """
    #define tc_make_array(dtype, ...) \\
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)(dtype), __VA_ARGS__, NULL)
    """
    PyTypeObject PyArray_Type
    PyObject* get_descr "(PyObject*)PyArray_DESCR"(cnp.ndarray)
    cnp.npy_intp multiply_sizes "PyArray_OverflowMultiplyList"(cnp.npy_intp*, int)  # Or -1.
    cnp.npy_intp count_nonzero "PyArray_CountNonzero"(cnp.ndarray) except -1
    # These two steal the reference that they are given as a pointer.
    object make_array "tc_make_array"(PyObject*, int, cnp.npy_intp*, cnp.npy_intp*, void*, int)
    int set_base "PyArray_SetBaseObject"(cnp.ndarray, PyObject*) except -1


cdef inline bint is_exact_ndarray(object value) noexcept:
    return get_type(<PyObject*>value) == &PyArray_Type
