# Copying large buffers without the GIL, in several threads if the process has cores to spare.

from cpython.dict cimport PyDict_GetItemString
from cpython.module cimport PyImport_GetModuleDict, PyModule_Check, PyModule_GetDict
from cpython.object cimport PyObject


cdef extern from "adapters/_parallel_copy.h":
    const size_t TC_BYTES_PER_COPY_THREAD
    int tc_count_copy_threads(size_t size)
    void tc_copy_buffers(char**, char**, size_t*, int, int) nogil
    void run_in_threads "tc_run_in_threads"(void* (*)(void*) noexcept nogil, void*, int) nogil


cdef inline bint is_worker_process() noexcept:
    """Return whether `multiprocessing.parent_process()` is set, without running Python code."""
    module = PyDict_GetItemString(<object>PyImport_GetModuleDict(), "multiprocessing.process")
    if module == NULL or not PyModule_Check(<object>module):
        return False
    parent = PyDict_GetItemString(<object>PyModule_GetDict(<object>module), "_parent_process")
    return parent != NULL and parent != <PyObject*>None


cdef inline int count_copy_threads(size_t size) noexcept:
    """Return the number of threads for a copy of `size` bytes."""
    # The workers of a loader already occupy the cores.
    if size < 2 * TC_BYTES_PER_COPY_THREAD or is_worker_process():
        return 1
    return tc_count_copy_threads(size)


cdef inline void copy_buffers(char** targets, char** sources, size_t* sizes, int count) noexcept:
    """Copy `sizes[i]` bytes from `sources[i]` to `targets[i]`. No two buffers may overlap."""
    cdef size_t total_size = 0
    cdef int i
    for i in range(count):
        total_size += sizes[i]
    cdef int thread_count = count_copy_threads(total_size)
    with nogil:
        tc_copy_buffers(targets, sources, sizes, count, thread_count)
