# cython: boundscheck=False, wraparound=False
"""Reading any Arrow producer through the C data interface. `_arrow_py.py` is complete.

This module decodes numbers, times, bools, strings, lists and structs, and passes any other column
to that one.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport atoll
from libc.string cimport memcmp, memcpy, memset, strcmp, strlen

from tensorconv.adapters._new_array cimport new_vector, view_memory

import numpy as np

from tensorconv.adapters import _arrow_py as pure
from tensorconv.adapters import _arrow_types, results

cnp.import_array()


cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags, n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept
    void* private_data


cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    char** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data


cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept nogil
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept nogil
    const char* (*get_last_error)(ArrowArrayStream*) noexcept


cdef struct Segment:
    ArrowArray* array
    int64_t start  # The index of the first row in the buffers of `array`.
    int64_t length  # The number of rows, which is never 0.
    PyObject* owner  # Borrowed. It keeps `array` alive.


cdef enum:
    MAX_INLINE_LENGTH = 12  # Of a value that a view stores in itself.


cdef object NullableArray = results.NullableArray, ListArray = results.ListArray
cdef object StructArray = results.StructArray
cdef object bool_dtype = np.dtype(bool), int64_dtype = np.dtype(np.int64)
cdef dict fixed_width_dtypes = {
    name.encode(): dtype for name, dtype in _arrow_types.FIXED_WIDTH_DTYPES.items()
}
cdef int max_depth = pure.MAX_DEPTH
cdef uint8_t[256][8] bits_by_byte = [[byte >> bit & 1 for bit in range(8)] for byte in range(256)]


@cython.final
@cython.internal
cdef class ExportedStruct:
    # An array that a stream fills. It is released with this object.
    cdef ArrowArray array

    def __dealloc__(self):
        if self.array.release != NULL:
            self.array.release(&self.array)


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Segments:
    # The ranges of rows that make up one column.
    cdef Segment* items
    cdef Segment single  # The storage for `items` if there is one chunk.
    cdef Py_ssize_t count
    cdef int64_t row_count

    def __dealloc__(self):
        if self.items != &self.single:
            PyMem_Free(self.items)

    cdef inline void append(
        self, ArrowArray* array, int64_t first_row, int64_t length, PyObject* owner
    ) noexcept:
        if length:
            self.items[self.count] = Segment(array, array.offset + first_row, length, owner)
            self.count += 1
            self.row_count += length


cdef Segments create_segments(Py_ssize_t capacity):
    cdef Segments segments = Segments.__new__(Segments)
    segments.items = &segments.single
    if capacity > 1:
        segments.items = <Segment*>PyMem_Malloc(capacity * sizeof(Segment))
        if segments.items == NULL:
            raise MemoryError
    return segments


def read_column(producer):
    cdef Segments segments
    cdef ArrowArray* array
    if getattr(type(producer), "__arrow_c_array__", None) is None:
        return read_stream(producer.__arrow_c_stream__())
    schema_capsule, capsule = producer.__arrow_c_array__()
    array, segments = <ArrowArray*>PyCapsule_GetPointer(capsule, "arrow_array"), create_segments(1)
    segments.append(array, 0, array.length, <PyObject*>capsule)
    schema = <ArrowSchema*>PyCapsule_GetPointer(schema_capsule, "arrow_schema")
    return decode_column(schema, segments, 0)


cdef object read_stream(object capsule):
    cdef ArrowSchema schema
    cdef ExportedStruct chunk
    cdef Segments segments
    cdef list chunks = []
    cdef int error_code
    stream = <ArrowArrayStream*>PyCapsule_GetPointer(capsule, "arrow_array_stream")
    schema.release = NULL
    try:
        error_code = stream.get_schema(stream, &schema)
        while not error_code:
            chunk = ExportedStruct.__new__(ExportedStruct)
            with nogil:  # A stream may wait for a thread that runs Python code.
                error_code = stream.get_next(stream, &chunk.array)
            if not error_code and chunk.array.release == NULL:
                segments = create_segments(len(chunks))
                for chunk in chunks:
                    segments.append(&chunk.array, 0, chunk.array.length, <PyObject*>chunk)
                return decode_column(&schema, segments, 0)
            chunks.append(chunk)
        message = stream.get_last_error(stream)
        raise pure.make_stream_error(None if message == NULL else <bytes>message)
    finally:
        if schema.release != NULL:
            schema.release(&schema)


cdef object decode_column(ArrowSchema* schema, Segments segments, int depth):
    cdef Segment segment
    column = None
    if schema.dictionary == NULL and not is_extension(schema.metadata) and depth <= max_depth:
        column = decode_storage(schema, segments, depth)
    if column is not None:
        return column
    addresses = []
    for segment in segments.items[:segments.count]:
        owner = <object>segment.owner
        addresses.append((<size_t>segment.array, segment.start, segment.length, owner))
    return pure.decode_addresses(<size_t>schema, addresses, depth)


cdef object decode_storage(ArrowSchema* schema, Segments segments, int depth):
    """Return the column, or `None` if the pure implementation must decode it."""
    cdef const char* name = schema.format
    if name[0] == b"+":
        if name[1] in b"lL":
            return decode_lists(schema, segments, depth + 1)
        if name[1] == b"w":
            return decode_fixed_size_lists(schema, segments, depth + 1)
        return decode_structs(schema, segments, depth + 1) if name[1] == b"s" else None
    if name[0] in b"uUzZ" or strcmp(name, "vu") == 0 or strcmp(name, "vz") == 0:
        return decode_strings(name, segments)
    if name[0] == b"b":
        values = read_bools(segments)
    elif (dtype := fixed_width_dtypes.get(<bytes>name)) is not None:
        values = read_buffer(segments, <cnp.dtype>dtype)
    else:
        return None
    null_mask = read_null_mask(segments)
    return values if null_mask is None else NullableArray(values, null_mask)


cdef bint is_extension(const char* metadata) noexcept:
    cdef const char* key = "ARROW:extension:name"
    cdef int32_t index, size, pair_count = 0
    if metadata != NULL:
        memcpy(&pair_count, metadata, 4)
        metadata += 4
    for index in range(2 * pair_count):
        memcpy(&size, metadata, 4)
        if index % 2 == 0 and <size_t>size == strlen(key) and memcmp(metadata + 4, key, size) == 0:
            return True
        metadata += 4 + size
    return False


cdef cnp.ndarray read_buffer(Segments segments, cnp.dtype dtype):
    """Return a read-only view of one segment, or a copy of several."""
    cdef Segment segment
    cdef int64_t itemsize = dtype.itemsize
    cdef cnp.npy_intp length = segments.row_count
    if segments.count == 1:
        segment = segments.items[0]
        data = segment.array.buffers[1] + segment.start * itemsize
        return view_memory(data, dtype, 1, &length, NULL, 0, <object>segment.owner)
    values = new_vector(dtype, length)
    cdef char* target = cnp.PyArray_BYTES(values)
    for segment in segments.items[:segments.count]:
        data = segment.array.buffers[1] + segment.start * itemsize
        memcpy(target, data, segment.length * itemsize)
        target += segment.length * itemsize
    return values


cdef inline uint8_t get_bit(const char* bitmap, int64_t index) noexcept:
    return <uint8_t>bitmap[index >> 3] >> (index & 7) & 1


cdef uint8_t unpack_bits(
    const char* bitmap, int64_t start, int64_t count, uint8_t inversion, uint8_t* target
) noexcept:
    """Write `count` bits as bytes, inverted if `inversion` is 255. Return nonzero if any is 1."""
    cdef int64_t index = 0
    cdef uint8_t byte, seen = 0
    while index < count:
        if (start + index) & 7 == 0 and index + 8 <= count:
            byte = <uint8_t>bitmap[(start + index) >> 3] ^ inversion
            memcpy(target + index, bits_by_byte[byte], 8)
            index += 8
        else:
            byte = target[index] = get_bit(bitmap, start + index) ^ (inversion & 1)
            index += 1
        seen |= byte
    return seen


cdef cnp.ndarray read_bools(Segments segments):
    cdef Segment segment
    values = new_vector(bool_dtype, segments.row_count)
    target = <uint8_t*>cnp.PyArray_DATA(values)
    for segment in segments.items[:segments.count]:
        unpack_bits(segment.array.buffers[1], segment.start, segment.length, 0, target)
        target += segment.length
    return values


cdef inline const char* get_validity_bitmap(Segment* segment) noexcept:
    # A `null_count` of -1 means that it is unknown.
    return segment.array.buffers[0] if segment.array.null_count else NULL


cdef cnp.ndarray read_null_mask(Segments segments):
    """Return the null mask, or `None` if no row is null."""
    cdef Segment segment
    cdef uint8_t has_null = False
    for segment in segments.items[:segments.count]:
        if get_validity_bitmap(&segment) != NULL:
            break
    else:
        return None
    null_mask = new_vector(bool_dtype, segments.row_count)
    target = <uint8_t*>cnp.PyArray_DATA(null_mask)
    for segment in segments.items[:segments.count]:
        if (bitmap := get_validity_bitmap(&segment)) == NULL:
            memset(target, 0, segment.length)
        else:
            has_null |= unpack_bits(bitmap, segment.start, segment.length, 255, target)
        target += segment.length
    return null_mask if has_null else None


cdef inline int64_t get_offset(const char* offsets, int64_t index, bint is_large) noexcept:
    return (<int64_t*>offsets)[index] if is_large else (<int32_t*>offsets)[index]


cdef list decode_strings(const char* name, Segments segments):
    cdef Segment segment
    cdef const char* data
    cdef const char* bitmap
    cdef int32_t* view
    cdef int64_t row, length, offset
    cdef bint is_view = name[0] == b"v", is_large = name[0] in b"UZ"
    cdef bint is_text = name[<int>is_view] in b"uU"
    cdef list items = []
    for segment in segments.items[:segments.count]:
        bitmap, buffers = get_validity_bitmap(&segment), segment.array.buffers
        for row in range(segment.start, segment.start + segment.length):
            if bitmap != NULL and not get_bit(bitmap, row):
                items.append(None)
                continue
            if is_view:
                # The length, then either the bytes or a prefix, a buffer and an offset.
                view = <int32_t*>buffers[1] + 4 * row
                length, data = view[0], <char*>(view + 1)
                if length > MAX_INLINE_LENGTH:
                    data = buffers[2 + view[2]] + view[3]
            else:
                offset = get_offset(buffers[1], row, is_large)
                length = get_offset(buffers[1], row + 1, is_large) - offset
                data = buffers[2] + offset if length else name  # The buffer may be NULL.
            if is_text:
                items.append(PyUnicode_DecodeUTF8(<char*>data, length, NULL))
            else:
                items.append(PyBytes_FromStringAndSize(data, length))
    return items


cdef object decode_lists(ArrowSchema* schema, Segments segments, int depth):
    cdef Segment segment
    cdef int64_t row, first, shift
    cdef bint is_large = schema.format[1] == b"L"
    cdef Segments children = create_segments(segments.count)
    offsets = new_vector(int64_dtype, segments.row_count + 1)
    target = <int64_t*>cnp.PyArray_DATA(offsets)
    target[0] = 0
    for segment in segments.items[:segments.count]:
        source = segment.array.buffers[1]
        first = get_offset(source, segment.start, is_large)
        shift = children.row_count - first
        for row in range(1, segment.length + 1):
            target[row] = get_offset(source, segment.start + row, is_large) + shift
        target += segment.length
        children.append(
            segment.array.children[0], first, target[0] - children.row_count, segment.owner
        )
    null_mask = read_null_mask(segments)
    if null_mask is not None:
        target, is_null = <int64_t*>cnp.PyArray_DATA(offsets), cnp.PyArray_BYTES(null_mask)
        for row in range(segments.row_count):
            if is_null[row] and target[row + 1] != target[row]:
                return None  # The values of this row must be removed.
    return ListArray(offsets, decode_column(schema.children[0], children, depth), null_mask)


cdef Segments get_children(Segments segments, int64_t index, int64_t width):
    """Return the rows of child `index`, which has `width` rows for each row of `segments`."""
    cdef Segment segment
    cdef Segments children = create_segments(segments.count)
    for segment in segments.items[:segments.count]:
        child = segment.array.children[index]
        children.append(child, segment.start * width, segment.length * width, segment.owner)
    return children


cdef object decode_fixed_size_lists(ArrowSchema* schema, Segments segments, int depth):
    cdef int64_t width = atoll(schema.format + 3)
    values = decode_column(schema.children[0], get_children(segments, 0, width), depth)
    return pure.group_rows(values, segments.row_count, width, read_null_mask(segments))


cdef object decode_structs(ArrowSchema* schema, Segments segments, int depth):
    cdef int64_t index
    cdef list names = [], fields = []
    if read_null_mask(segments) is not None:
        return None
    for index in range(schema.n_children):
        child = schema.children[index]
        names.append("" if child.name == NULL else child.name.decode())
        try:
            fields.append(decode_column(child, get_children(segments, index, 1), depth))
        except results.AdapterError as error:
            error.path = (names[index], *error.path)
            raise
    return StructArray(names, fields, segments.row_count)
