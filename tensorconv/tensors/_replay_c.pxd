cimport cython

from tensorconv._cpython cimport RefStack


@cython.final
cdef class Program:
    cdef tuple slots, calls, outputs
    cdef object generic_plan
    cdef readonly list plans
    cdef Py_ssize_t generic_run_count, planning_threshold

    cdef int execute(self, RefStack* inputs, RefStack* outputs) except -1
    cdef bint should_plan(self) noexcept
