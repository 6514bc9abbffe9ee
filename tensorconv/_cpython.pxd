# Unchecked access to CPython's objects, and a growable stack of owned references.

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy


cdef extern from "_cpython.h":
    PyTypeObject PyBool_Type, PyBytes_Type, PyComplex_Type, PyDict_Type, PyFloat_Type
    PyTypeObject PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type
    PyObject* NONE "Py_None"
    PyObject* TRUE "Py_True"

    bint PyCFunction_Check(object)
    double get_float_value "PyFloat_AS_DOUBLE"(PyObject*)
    PyTypeObject* get_type "Py_TYPE"(PyObject*)
    PyObject* new_ref "Py_NewRef"(PyObject*)
    object steal_ref "(PyObject*)"(PyObject*)  # Cython then owns the reference.
    void release_ref "Py_XDECREF"(PyObject*)
    Py_ssize_t get_ref_count "Py_REFCNT"(PyObject*)
    PyObject** get_sequence_items "PySequence_Fast_ITEMS"(PyObject*)
    Py_ssize_t get_sequence_length "PySequence_Fast_GET_SIZE"(PyObject*)
    Py_ssize_t get_dict_size "PyDict_GET_SIZE"(PyObject*)
    bint next_dict_item "PyDict_Next"(PyObject*, Py_ssize_t*, PyObject**, PyObject**)
    int set_dict_item "PyDict_SetItem"(object, PyObject*, PyObject*) except -1
    Py_ssize_t get_string_length "PyUnicode_GET_LENGTH"(PyObject*)
    int compare_strings "PyUnicode_Compare"(PyObject*, PyObject*)
    object new_list "PyList_New"(Py_ssize_t)
    object new_tuple "PyTuple_New"(Py_ssize_t)
    object new_tuple_subclass "tc_new_tuple_subclass"(PyTypeObject*, Py_ssize_t)
    object allocate_object "PyType_GenericAlloc"(PyTypeObject*, Py_ssize_t)
    object allocate_uninitialized "tc_allocate_uninitialized"(PyTypeObject*)
    object get_instance_dict "PyObject_GenericGetDict"(object, void*)
    int set_attribute "PyObject_GenericSetAttr"(object, PyObject*, PyObject*) except -1
    object call_vector "PyObject_Vectorcall"(object, PyObject**, size_t, PyObject*)

    ctypedef struct DictEntry "tc_dict_entry":
        PyObject* key
        PyObject* value

    DictEntry* get_dict_entries "tc_get_dict_entries"(PyObject*)
    void set_docstring "tc_set_docstring"(object, const char*)
    int read_int_magnitude "tc_read_int_magnitude"(PyObject*, uint64_t*)
    bint read_compact_int "tc_read_compact_int"(PyObject*, int64_t*)
    PyObject* get_dict_item "tc_get_dict_item"(PyObject*, PyObject*) except? NULL
    PyObject* get_sequence_item "tc_get_sequence_item"(PyObject*, Py_ssize_t)
    uint64_t get_type_version "tc_get_type_version"(PyTypeObject*)
    bint has_instance_dict "tc_has_instance_dict"(PyTypeObject*)
    bint is_ascii "PyUnicode_IS_COMPACT_ASCII"(PyObject*)
    const unsigned char* get_ascii_data "tc_get_ascii_data"(PyObject*)


cdef inline int copy_docstrings(dict namespace, object pure_module) except -1:
    """Give each function of a compiled module the docstring of its namesake in `pure_module`."""
    for name, function in namespace.items():
        if PyCFunction_Check(function) and function.__module__ == namespace["__name__"]:
            docstring = getattr(pure_module, name).__doc__ if hasattr(pure_module, name) else None
            if docstring and function.__text_signature__:
                text = f"{name}{function.__text_signature__}\n--\n\n{docstring}".encode()
                set_docstring(function, <bytes><object>new_ref(<PyObject*>text))
    return 0


cdef inline bint is_list_or_tuple(object value) noexcept:
    return type(value) is list or type(value) is tuple


cdef inline bint is_direct_tuple_subclass(object cls) noexcept:
    """Return whether `cls` adds no C state to tuple, so `new_tuple_subclass` can create it."""
    cdef PyTypeObject* type_object = <PyTypeObject*>cls
    return isinstance(cls, type) and type_object.tp_base == &PyTuple_Type and (
        type_object.tp_basicsize == PyTuple_Type.tp_basicsize
    )


cdef inline bint is_builtin_number(object value) noexcept:
    return type(value) is float or type(value) is int or type(value) is bool


cdef inline void copy_bytes(void* target, void* source, size_t size) noexcept:
    """Copy `size` bytes, without a function call for 4 or 8."""
    if size == 8:
        memcpy(target, source, 8)
    elif size == 4:
        memcpy(target, source, 4)
    else:
        memcpy(target, source, size)


cdef struct RefStack:
    PyObject** items  # Each is owned, or NULL.
    Py_ssize_t size
    Py_ssize_t capacity
    PyObject* local[64]  # The initial storage, so that small stacks need no allocation.


cdef inline void init_ref_stack(RefStack* refs) noexcept:
    refs.items, refs.size, refs.capacity = &refs.local[0], 0, 64


cdef inline void truncate_refs(RefStack* refs, Py_ssize_t size) noexcept:
    while refs.size > size:
        refs.size -= 1
        release_ref(refs.items[refs.size])


cdef inline void free_ref_stack(RefStack* refs) noexcept:
    truncate_refs(refs, 0)
    if refs.items != refs.local:
        PyMem_Free(refs.items)


cdef inline void* grow_buffer(void* items, void* local, size_t used, size_t capacity) except NULL:
    """Move `used` bytes of `items` to a new block of `capacity` bytes. No Python code runs."""
    cdef void* block = PyMem_Malloc(capacity)
    if block == NULL:
        raise MemoryError
    memcpy(block, items, used)
    if items != local:
        PyMem_Free(items)
    return block


cdef inline int reserve_refs(RefStack* refs, Py_ssize_t count) except -1:
    cdef Py_ssize_t capacity
    if refs.size + count > refs.capacity:
        capacity = max(2 * refs.capacity, refs.size + count)
        refs.items = <PyObject**>grow_buffer(
            refs.items, refs.local, refs.size * sizeof(void*), capacity * sizeof(void*)
        )
        refs.capacity = capacity
    return 0


cdef inline void push_owned_ref(RefStack* refs, PyObject* owned) noexcept:
    """Steal the reference `owned`. The caller must have reserved capacity for it."""
    refs.items[refs.size] = owned
    refs.size += 1


cdef inline int push_ref(RefStack* refs, object value) except -1:
    reserve_refs(refs, 1)
    push_owned_ref(refs, new_ref(<PyObject*>value))
    return 0


cdef inline int push_sequence_items(object sequence, RefStack* refs) except -1:
    """Push the stored items of `sequence`, a list or a tuple, in order."""
    cdef Py_ssize_t i
    cdef PyObject** items
    cdef PyObject** slots
    with cython.critical_section(sequence):
        reserve_refs(refs, get_sequence_length(<PyObject*>sequence))
        items, slots = get_sequence_items(<PyObject*>sequence), refs.items + refs.size
        for i in range(get_sequence_length(<PyObject*>sequence)):
            slots[i] = new_ref(items[i])
        refs.size += get_sequence_length(<PyObject*>sequence)
    return 0


cdef inline void replace_ref(PyObject** slot, object value) noexcept:
    """Store `value` in `slot`, and release the reference that the slot held."""
    cdef PyObject* old = slot[0]
    slot[0] = new_ref(<PyObject*>value)
    release_ref(old)


cdef inline bint has_heap_type(object value) noexcept:
    """Return whether the class of `value` is a heap type, as Python subclasses are."""
    return get_type(<PyObject*>value).tp_flags & Py_TPFLAGS_HEAPTYPE != 0


cdef inline PyObject* peek_ref(RefStack* refs) noexcept:
    return refs.items[refs.size - 1]


cdef inline object pop_ref(RefStack* refs):
    refs.size -= 1
    return steal_ref(refs.items[refs.size])


cdef inline int move_refs(RefStack* source, RefStack* target, Py_ssize_t count) except -1:
    """Move the top `count` references of `source` to `target`, which reverses their order."""
    cdef Py_ssize_t i
    reserve_refs(target, count)
    for i in range(count):
        target.items[target.size + i] = source.items[source.size - 1 - i]
    source.size -= count
    target.size += count
    return 0


cdef inline object move_refs_to_sequence(RefStack* refs, object sequence):
    """Move all references into `sequence`, a new list or tuple of that length, and return it."""
    if refs.size:
        memcpy(get_sequence_items(<PyObject*>sequence), refs.items, refs.size * sizeof(void*))
    refs.size = 0
    return sequence


ctypedef object (*Vectorcall)(object, PyObject**, size_t, PyObject*)


cdef extern from "_cpython.h":
    void enable_vectorcall "tc_enable_vectorcall"(object, PyTypeObject*, void*, bint)
    bint is_uniquely_referenced "PyUnstable_Object_IsUniquelyReferenced"(PyObject*)
    bint is_context_var_set "tc_is_context_var_set"(object, object)
    Py_ssize_t get_positional_count "PyVectorcall_NARGS"(size_t)
    Vectorcall get_vectorcall "tc_get_vectorcall"(object)
    object call_with_tuple "PyVectorcall_Call"(object, tuple, dict)
    object new_bound_method "PyMethod_New"(object, object)
