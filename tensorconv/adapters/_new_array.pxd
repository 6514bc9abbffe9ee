# Creating ndarrays from C, for the compiled readers.

cimport numpy as cnp
from cpython.object cimport PyObject

from tensorconv._cpython cimport new_ref
from tensorconv._ndarray cimport make_array, set_base


cdef inline cnp.ndarray new_vector(object dtype, cnp.npy_intp length):
    """Return an uninitialized one-dimensional array."""
    return <cnp.ndarray>make_array(new_ref(<PyObject*>dtype), 1, &length, NULL, NULL, 0)


cdef inline cnp.ndarray view_memory(
    char* data, object dtype, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides, int flags,
    object owner,
):
    """Return an array over `data`, which stays valid while `owner` lives."""
    array = <cnp.ndarray>make_array(new_ref(<PyObject*>dtype), ndim, shape, strides, data, flags)
    set_base(array, new_ref(<PyObject*>owner))
    return array
