# Reading the entries of a dict, and sorting them if all keys have one of these types: str, bytes,
# compact int, float, or a flat tuple of those. `_key_order.py` sorts all other keys.

cimport cython
from cpython.bytes cimport PyBytes_GET_SIZE
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from tensorconv._cpython cimport (
    DictEntry, PyBytes_Type, PyFloat_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type, RefStack,
    compare_strings, get_ascii_data, get_dict_size, get_float_value, get_sequence_items,
    get_sequence_length, get_string_length, get_type, is_ascii, new_ref, next_dict_item,
    push_owned_ref, read_compact_int, reserve_refs,
)

cdef enum:
    UNSORTABLE_KEY, STR_KEY, INT_KEY, FLOAT_KEY, BYTES_KEY, TUPLE_KEY


cdef inline int read_entries(object mapping, RefStack* entries) except -1:
    """Push a snapshot of the entries of a dict, as alternating keys and values."""
    cdef Py_ssize_t position = 0
    cdef DictEntry entry
    with cython.critical_section(mapping):
        reserve_refs(entries, 2 * get_dict_size(<PyObject*>mapping))
        while next_dict_item(<PyObject*>mapping, &position, &entry.key, &entry.value):
            push_owned_ref(entries, new_ref(entry.key))
            push_owned_ref(entries, new_ref(entry.value))
    return 0


cdef inline bint is_same_key(PyObject* left, PyObject* right) noexcept:
    """Return whether two keys are identical or equal ASCII strings. No Python code runs."""
    return left == right or (
        get_type(left) == get_type(right) == &PyUnicode_Type and is_ascii(left) and is_ascii(right)
        and get_string_length(left) == get_string_length(right)
        and memcmp(get_ascii_data(left), get_ascii_data(right), get_string_length(left)) == 0
    )


cdef inline bint inherits_comparison(PyObject* key, PyTypeObject* base) noexcept:
    """Return whether `key` compares and hashes as `base` does, as an `IntEnum` or a namedtuple."""
    cdef PyTypeObject* cls = get_type(key)
    return cls.tp_richcompare == base.tp_richcompare and cls.tp_hash == base.tp_hash


cdef inline int get_key_type(PyObject* key) noexcept:
    cdef int64_t value
    if inherits_comparison(key, &PyUnicode_Type) and isinstance(<object>key, str):
        return STR_KEY
    if inherits_comparison(key, &PyLong_Type) and isinstance(<object>key, int):
        return INT_KEY if read_compact_int(key, &value) else UNSORTABLE_KEY
    if get_type(key) == &PyFloat_Type:
        return FLOAT_KEY if get_float_value(key) == get_float_value(key) else UNSORTABLE_KEY
    if inherits_comparison(key, &PyTuple_Type) and isinstance(<object>key, tuple):
        return TUPLE_KEY
    return BYTES_KEY if get_type(key) == &PyBytes_Type else UNSORTABLE_KEY


cdef inline int compare_keys(PyObject* left, PyObject* right) noexcept:
    """Return the sign of the difference between two keys of one key type."""
    cdef int64_t a = 0, b = 0
    cdef Py_ssize_t i
    cdef int sign = 0
    cdef double x, y
    if isinstance(<object>left, str):
        return compare_strings(left, right)
    if isinstance(<object>left, int):
        read_compact_int(left, &a)
        read_compact_int(right, &b)
    elif get_type(left) == &PyFloat_Type:
        x, y = get_float_value(left), get_float_value(right)
        a, b = x > y, x < y
    elif get_type(left) == &PyBytes_Type:
        a, b = PyBytes_GET_SIZE(<object>left), PyBytes_GET_SIZE(<object>right)
        sign = memcmp(<char*><bytes>left, <char*><bytes>right, min(a, b))
    else:
        a, b = get_sequence_length(left), get_sequence_length(right)
        for i in range(min(a, b)):
            sign = sign or compare_keys(get_sequence_items(left)[i], get_sequence_items(right)[i])
    return sign or (a > b) - (a < b)


cdef inline bint is_key_less(PyObject* left, PyObject* right) noexcept:
    cdef Py_ssize_t i, length
    if not isinstance(<object>left, str):
        return compare_keys(left, right) < 0
    if not (is_ascii(left) and is_ascii(right)):
        return compare_strings(left, right) < 0
    length = min(get_string_length(left), get_string_length(right))
    for i in range(length):
        if get_ascii_data(left)[i] != get_ascii_data(right)[i]:
            return get_ascii_data(left)[i] < get_ascii_data(right)[i]
    return length < get_string_length(right)


cdef inline void insertion_sort(DictEntry** order, Py_ssize_t count) noexcept:
    cdef Py_ssize_t i, j
    cdef DictEntry* entry
    for i in range(1, count):
        entry, j = order[i], i
        while j and is_key_less(entry.key, order[j - 1].key):
            order[j] = order[j - 1]
            j -= 1
        order[j] = entry


cdef inline void merge_sort(DictEntry** order, Py_ssize_t count, DictEntry** scratch) noexcept:
    cdef Py_ssize_t half = count >> 1, left = 0, right = half, i = 0
    if count <= 8:
        insertion_sort(order, count)
        return
    merge_sort(order, half, scratch)
    merge_sort(order + half, count - half, scratch)
    if is_key_less(order[half - 1].key, order[half].key):
        return
    memcpy(scratch, order, half * sizeof(void*))
    while left < half:
        if right < count and is_key_less(order[right].key, scratch[left].key):
            order[i] = order[right]
            right += 1
        else:
            order[i] = scratch[left]
            left += 1
        i += 1


cdef inline bint are_keys_sortable(DictEntry* entries, Py_ssize_t count) noexcept:
    """Return whether `is_key_less` can order the keys."""
    cdef Py_ssize_t i, j
    cdef int item_type, key_type = get_key_type(entries[0].key) if count else STR_KEY
    cdef uint64_t item_types = 0  # Four bits per tuple index: the key type of its items.
    for i in range(count):
        if key_type == UNSORTABLE_KEY or get_key_type(entries[i].key) != key_type:
            return False
        for j in range(get_sequence_length(entries[i].key) if key_type == TUPLE_KEY else 0):
            item_type = get_key_type(get_sequence_items(entries[i].key)[j])
            if j > 15 or item_type in (UNSORTABLE_KEY, TUPLE_KEY):
                return False
            if <int>(item_types >> 4 * j & 15) not in (0, item_type):
                return False
            item_types |= <uint64_t>item_type << 4 * j
    return True


cdef inline void sort_entries(DictEntry* entries, Py_ssize_t count, DictEntry** order) noexcept:
    """Fill `order` with pointers to `entries` by key. Its capacity must be `2 * count`."""
    cdef Py_ssize_t i
    for i in range(count):
        order[i] = entries + i
    if count <= 8:
        insertion_sort(order, count)
    else:
        merge_sort(order, count, order + count)
