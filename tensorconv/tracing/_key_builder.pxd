# The compiled form of a key. The functions are inline because a hit calls them for every leaf.

cimport numpy as cnp
from cpython.mem cimport PyMem_Free
from cpython.object cimport Py_EQ, PyObject, PyObject_RichCompareBool
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    RefStack, free_ref_stack, get_float_value, get_sequence_items, get_sequence_length, grow_buffer,
    init_ref_stack, push_ref, read_compact_int,
)
from tensorconv._ndarray cimport get_descr

# The low byte of a word that starts a token. Its payload is in the other bytes.
cdef enum:
    ARRAY_TAG, NUMPY_SCALAR_TAG, ALIAS_TAG, NONE_TAG, BOOL_TAG, INT_TAG, FLOAT_TAG, OBJECT_TAG
    TUPLE_TAG, LIST_TAG, DICT_TAG, NODE_TAG, IDENTITY_TAG, DTYPE_TAG, TENSOR_TAG

cdef enum:
    SHAPE, NDIM, DTYPE

cdef enum:
    UNKNOWN_RANK = 65
    OTHER_DTYPE = 255  # The dtype itself follows among the objects.


cdef struct KeyBuilder:
    uint64_t* words
    Py_ssize_t size
    Py_ssize_t capacity
    RefStack objects  # Compared by type and `==`.
    PyObject** builtin_dtypes  # NumPy's own instance for each type number up to `NPY_CLONGDOUBLE`.
    uint64_t local[64]  # The initial storage of `words`.


cdef inline void init_key_builder(KeyBuilder* builder, PyObject** builtin_dtypes) noexcept:
    builder.words, builder.size, builder.capacity = &builder.local[0], 0, 64
    builder.builtin_dtypes = builtin_dtypes
    init_ref_stack(&builder.objects)


cdef inline void free_key_builder(KeyBuilder* builder) noexcept:
    free_ref_stack(&builder.objects)
    if builder.words != builder.local:
        PyMem_Free(builder.words)


cdef inline uint64_t* append_words(KeyBuilder* builder, Py_ssize_t count) except NULL:
    if builder.size + count > builder.capacity:
        builder.words = <uint64_t*>grow_buffer(
            builder.words, builder.local, 8 * builder.size, 32 * (builder.size + count)
        )
        builder.capacity = 4 * (builder.size + count)
    builder.size += count
    return builder.words + builder.size - count


cdef inline int add_word(KeyBuilder* builder, int tag, uint64_t payload) except -1:
    append_words(builder, 1)[0] = payload << 8 | tag
    return 0


cdef inline int add_object(KeyBuilder* builder, object token) except -1:
    add_word(builder, OBJECT_TAG, 0)
    return push_ref(&builder.objects, token)


cdef inline int add_identity(KeyBuilder* builder, object value) except -1:
    add_word(builder, IDENTITY_TAG, 0)
    append_words(builder, 1)[0] = <size_t><PyObject*>value
    return 0


cdef inline bint add_scalar(KeyBuilder* builder, object value) except -1:
    """Add an int, a float, a bool, a string or `None`, and return whether `value` is one."""
    cdef int64_t small = 0
    cdef double real
    if type(value) is int:
        if read_compact_int(<PyObject*>value, &small):
            add_word(builder, INT_TAG, small)
        else:
            add_object(builder, value)
    elif type(value) is float:
        real = get_float_value(<PyObject*>value)
        add_word(builder, FLOAT_TAG, 2 if real != real else 1)
        if real == real:
            memcpy(append_words(builder, 1), &real, 8)
    elif value is None or type(value) is bool:
        add_word(builder, NONE_TAG if value is None else BOOL_TAG, value is True)
    elif type(value) is str or type(value) is bytes:
        add_object(builder, value)
    else:
        return False
    return True


cdef inline int get_type_number(PyObject* dtype) noexcept:
    """Return the number of a native numeric dtype that has no fields, or `OTHER_DTYPE`."""
    cdef int number = (<cnp.dtype>dtype).type_num
    if number > cnp.NPY_CLONGDOUBLE and number != cnp.NPY_FLOAT16:
        return OTHER_DTYPE
    if cnp.PyDataType_HASFIELDS(<cnp.dtype>dtype):
        return OTHER_DTYPE
    return number if cnp.PyArray_ISNBO((<cnp.dtype>dtype).byteorder) else OTHER_DTYPE


cdef inline int add_shape(
    KeyBuilder* builder, int type_number, int rank, cnp.npy_intp* shape, int detail
) except -1:
    cdef int axis, count = rank if detail == SHAPE and rank != UNKNOWN_RANK else 0
    cdef uint64_t* words = append_words(builder, 1 + count)
    words[0] = ARRAY_TAG | type_number << 8 | (0 if detail == DTYPE else rank) << 16
    for axis in range(count):
        words[1 + axis] = shape[axis]
    return 0


cdef inline int add_array(KeyBuilder* builder, cnp.ndarray array, int detail) except -1:
    cdef int number = cnp.PyArray_TYPE(array)
    if number > cnp.NPY_CLONGDOUBLE or get_descr(array) != builder.builtin_dtypes[number]:
        number = get_type_number(get_descr(array))
    add_shape(builder, number, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), detail)
    return add_object(builder, <object>get_descr(array)) if number == OTHER_DTYPE else 0


cdef inline Py_hash_t compute_hash(KeyBuilder* builder) except -1:
    cdef uint64_t total = 0
    cdef Py_ssize_t i
    for i in range(builder.size):
        total = (total ^ total >> 29 ^ builder.words[i]) * 0x9E3779B97F4A7C15ULL
    for i in range(builder.objects.size):
        total = total * 1000003 + <uint64_t>hash(<object>builder.objects.items[i])
    return <Py_hash_t>((total ^ total >> 31) & 0x3FFFFFFF)


cdef inline bint has_contents(KeyBuilder* builder, bytes words, tuple objects) except -1:
    cdef Py_ssize_t i
    cdef PyObject** items = get_sequence_items(<PyObject*>objects)
    cdef PyObject** own_items = builder.objects.items
    if len(words) != 8 * builder.size:
        return False
    if get_sequence_length(<PyObject*>objects) != builder.objects.size:
        return False
    for i in range(builder.size):
        if (<uint64_t*><char*>words)[i] != builder.words[i]:
            return False
    for i in range(builder.objects.size):
        if items[i] != own_items[i] and not (
            type(<object>items[i]) is type(<object>own_items[i])
            and PyObject_RichCompareBool(<object>items[i], <object>own_items[i], Py_EQ)
        ):
            return False
    return True
