# The innermost loops of array promotion. Each reads the leading items of a list that have one
# type, and returns their count. None runs Python code.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    TRUE, PyBool_Type, PyFloat_Type, PyLong_Type, get_type, read_int_magnitude,
    read_compact_int,
)


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(PyObject*, int*)
    unsigned long long PyLong_AsUnsignedLongLong(PyObject*)
    PyObject* PyErr_Occurred()
    void PyErr_Clear()


cdef inline void* get_scalar_data(PyObject* scalar) noexcept:
    """Return the value of a float, a complex or a NumPy scalar, which follows the object header."""
    return scalar + 1


cdef inline bint have_type(PyObject** items, PyTypeObject* cls) noexcept:
    """Return whether four items have the type `cls`, with one branch for all."""
    return (
        (<size_t>get_type(items[0]) ^ <size_t>cls) | (<size_t>get_type(items[1]) ^ <size_t>cls)
        | (<size_t>get_type(items[2]) ^ <size_t>cls) | (<size_t>get_type(items[3]) ^ <size_t>cls)
    ) == 0


cdef inline Py_ssize_t copy_values(
    PyObject** items, Py_ssize_t count, PyTypeObject* cls, size_t itemsize, char* out
) noexcept:
    cdef Py_ssize_t j, i = 0
    while i + 4 <= count and have_type(items + i, cls):
        for j in range(4):
            memcpy(out + (i + j) * itemsize, get_scalar_data(items[i + j]), itemsize)
        i += 4
    while i < count and get_type(items[i]) == cls:
        memcpy(out + i * itemsize, get_scalar_data(items[i]), itemsize)
        i += 1
    return i


cdef inline Py_ssize_t read_scalars(
    PyObject** items, Py_ssize_t count, size_t itemsize, char* out
) noexcept:
    # A constant `itemsize` turns each `memcpy` into one move.
    if itemsize == 8:
        return copy_values(items, count, get_type(items[0]), 8, out)
    if itemsize == 4:
        return copy_values(items, count, get_type(items[0]), 4, out)
    return copy_values(items, count, get_type(items[0]), itemsize, out)


cdef inline Py_ssize_t read_floats(PyObject** items, Py_ssize_t count, double* out) noexcept:
    return copy_values(items, count, &PyFloat_Type, 8, <char*>out)


cdef inline Py_ssize_t read_floats_and_ints(
    PyObject** items, Py_ssize_t count, double* out
) noexcept:
    """Read floats and compact ints, with no branch on the type, which may be unpredictable."""
    cdef Py_ssize_t i, start = read_floats(items, count, out)
    cdef size_t cls, float_mask, int_mask, address
    cdef uint64_t float_bits, int_bits
    cdef int64_t integer = 0
    cdef double converted
    for i in range(start, count):
        cls = <size_t>get_type(items[i])
        float_mask = -<size_t>(cls == <size_t>&PyFloat_Type)
        int_mask = -<size_t>(cls == <size_t>&PyLong_Type)
        # For a float, `True` is read as the int and then ignored.
        address = <size_t>items[i] & int_mask | <size_t>TRUE & float_mask
        if address == 0 or not read_compact_int(<PyObject*>address, &integer):
            return i
        converted = <double>integer
        memcpy(&int_bits, &converted, 8)
        memcpy(&float_bits, get_scalar_data(items[i]), 8)  # An int is at least as large as a float.
        float_bits ^= (float_bits ^ int_bits) & -<uint64_t>(int_mask & 1)
        memcpy(out + i, &float_bits, 8)
    return count


cdef inline bint read_int(PyObject* item, int64_t* out) noexcept:
    cdef uint64_t absolute = 0
    cdef int sign, overflow
    if read_compact_int(item, out):
        return True
    if (sign := read_int_magnitude(item, &absolute)) and absolute <= INT64_MAX:
        out[0] = sign * <int64_t>absolute
        return True
    out[0] = PyLong_AsLongLongAndOverflow(item, &overflow)
    return not overflow


cdef inline Py_ssize_t read_ints(PyObject** items, Py_ssize_t count, int64_t* out) noexcept:
    cdef PyTypeObject* cls = get_type(items[0])
    cdef Py_ssize_t j, i = 0
    while i + 4 <= count and have_type(items + i, cls):
        for j in range(4):
            if not read_int(items[i + j], out + i + j):
                return i + j
        i += 4
    while i < count and get_type(items[i]) == cls and read_int(items[i], out + i):
        i += 1
    return i


cdef inline Py_ssize_t read_unsigned_ints(
    PyObject** items, Py_ssize_t count, uint64_t* out
) noexcept:
    cdef PyTypeObject* cls = get_type(items[0])
    cdef Py_ssize_t i
    cdef int64_t integer = 0
    for i in range(count):
        if get_type(items[i]) != cls:
            return i
        if read_compact_int(items[i], &integer) and integer >= 0:
            out[i] = integer
        elif read_int_magnitude(items[i], &out[i]) <= 0:
            out[i] = PyLong_AsUnsignedLongLong(items[i])
            if PyErr_Occurred():
                PyErr_Clear()
                return i
    return count


cdef inline Py_ssize_t read_bools(PyObject** items, Py_ssize_t count, uint8_t* out) noexcept:
    cdef Py_ssize_t j, i = 0
    while i + 4 <= count and have_type(items + i, &PyBool_Type):
        for j in range(4):
            out[i + j] = items[i + j] == TRUE
        i += 4
    while i < count and get_type(items[i]) == &PyBool_Type:
        out[i] = items[i] == TRUE
        i += 1
    return i


cdef inline size_t hash_addresses(PyObject** items, Py_ssize_t count) noexcept:
    """Return a checksum that changes when an item is replaced, moved, added or removed."""
    cdef size_t total = 0, weighted_total = 0
    cdef Py_ssize_t i
    for i in range(count):
        total += <size_t>items[i]
        weighted_total += total
    return weighted_total * 1000003 + total
