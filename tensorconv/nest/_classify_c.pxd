from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t

from tensorconv._cpython cimport (
    NONE, PyBool_Type, PyFloat_Type, PyLong_Type, PyUnicode_Type, get_type, get_type_version,
)

# The constants of `_handlers.py`. The module checks at import that the values agree.
cdef enum:
    LEAF, TUPLE, LIST, DICT, FROZENDICT, DICT_SUBCLASS, MAPPING, NAMESPACE, NAMEDTUPLE, FIELDS
    REGISTERED, NONE_NODE, OTHER, ASK

cdef enum:
    COMPOSITES = 1
    RECORDS = 2
    FLAT = 4
    TEMPLATES = 8
    TRANSIENT = 16
    NONE_IS_NODE = 32
    MAX_DEPTH = 1000


cdef struct KindCache:
    int mode  # The bits that select a table: COMPOSITES and RECORDS.
    uint64_t abc_token  # Shifted left by 5. Bit 4 is set once it has been read.
    PyObject* leaf_none  # `None` if it is a leaf, else NULL.
    PyObject* list_cache  # A borrowed `ListCache`, or `None`.


# By mode and type version: the version in the high half, the ABC token, and the kind in the low
# four bits. An entry holds no reference, and a thread reads or writes it in one operation.
cdef uint64_t[4][256] kind_table
cdef PyTypeObject* ndarray_type
cdef PyTypeObject* frozendict_type  # NULL before Python 3.15.


cdef inline KindCache init_kind_cache(int mode) noexcept:
    cdef PyObject* leaf_none = NULL if mode & NONE_IS_NODE else NONE
    return KindCache(mode & (COMPOSITES | RECORDS), 32, leaf_none, NONE)


cdef inline uint64_t get_cached_kind(PyTypeObject* cls, KindCache* kinds) noexcept:
    """Return the kind of `cls`, or a number above 15 on a cache miss."""
    cdef uint64_t version = get_type_version(cls)
    return kind_table[kinds.mode][version & 255] ^ (version << 32 | kinds.abc_token)


cdef inline bint is_known_leaf(PyObject* value, KindCache* kinds) noexcept:
    """Return whether `value` is a leaf by its type alone. No Python code runs."""
    cdef PyTypeObject* cls = get_type(value)
    return (
        cls == &PyLong_Type or cls == &PyFloat_Type or cls == ndarray_type
        or cls == &PyUnicode_Type or value == kinds.leaf_none or cls == &PyBool_Type
        or get_cached_kind(cls, kinds) == LEAF
    )


cdef inline bint is_dict_kind(int kind) noexcept:
    """Return whether a container of this kind stores its items in its own dict table."""
    return DICT <= kind <= DICT_SUBCLASS


cdef inline bint has_keys(int kind) noexcept:
    """Return whether a node of this kind has entries in the key array."""
    return DICT <= kind <= NAMESPACE


cdef int get_node_kind(object value, KindCache* kinds) except -1
cdef object get_handler_of_kind(object value, int kind, KindCache* kinds)
cdef int get_value_kind(object value) except -1
cpdef int get_value_kinds(values) except -1
