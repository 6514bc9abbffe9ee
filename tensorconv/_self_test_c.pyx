"""The import-time check of NumPy's ABI and of CPython's layouts. See `_self_test_py.py`."""

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from tensorconv._cpython cimport DictEntry, get_dict_entries, read_int_magnitude

from tensorconv import _self_test_py

cnp.import_array()


def copy_value(value):
    cdef DictEntry* entries
    cdef uint64_t magnitude = 0
    if type(value) is dict and (entries := get_dict_entries(<PyObject*>value)) != NULL:
        return [(<object>entries[i].key, <object>entries[i].value) for i in range(len(value))]
    if type(value) is int and (sign := read_int_magnitude(<PyObject*>value, &magnitude)):
        return <object>sign * <object>magnitude
    return _self_test_py.copy_value(value)


def run_self_test(copy_in_place=copy_value):
    _self_test_py.run_self_test(copy_in_place)
