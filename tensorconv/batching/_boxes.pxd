# Copying rectangular rows into a padded array, without the GIL and in threads if they are large.

from libc.string cimport memcpy, memset

from tensorconv.adapters._parallel_copy cimport count_copy_threads, run_in_threads
from tensorconv.batching._lookup_c cimport MAX_ROW_RANK
from tensorconv.conversion._cast_c cimport NOGIL_BYTES

cdef extern from *:
    """
    #ifdef _WIN32
    #define tc_claim_index(counter) ((*(counter))++)  /* Windows copies in one thread. */
    #else
    #define tc_claim_index(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
    #endif
    """
    int claim_index "tc_claim_index"(int*) noexcept nogil

cdef enum:
    PATTERN_BYTES = 64
    BOX_QUEUE_SIZE = 32


cdef struct BoxTarget:
    # What all rows of one array have in common.
    int depth  # The axes that need a loop. From the last of them on, a row is contiguous.
    bint is_left
    bint is_zero  # All bits of the pad value are zero.
    bint is_zeroed  # The padding is in the array already.
    Py_ssize_t[MAX_ROW_RANK] steps  # For each axis: the bytes per index.
    char[PATTERN_BYTES] pattern  # The pad value, repeated, unless `is_zero`.


cdef struct Box:
    # One row. Its owner keeps `source` alive until the queue is flushed.
    char* source
    char* target
    Py_ssize_t[MAX_ROW_RANK] shape, strides, padding_bytes


cdef struct BoxQueue:
    BoxTarget* target
    int count
    int next_index  # The first box that no thread has claimed.
    size_t byte_count
    Box[BOX_QUEUE_SIZE] boxes


cdef inline void fill_padding(BoxTarget* target, char* start, Py_ssize_t size) noexcept nogil:
    if target.is_zeroed or not size:
        return
    if target.is_zero:
        memset(start, 0, size)
        return
    while size >= PATTERN_BYTES:
        memcpy(start, target.pattern, PATTERN_BYTES)
        start, size = start + PATTERN_BYTES, size - PATTERN_BYTES
    memcpy(start, target.pattern, size)


cdef inline char* pad_line(
    BoxTarget* target, char* start, Py_ssize_t item_bytes, Py_ssize_t padding_bytes
) noexcept nogil:
    """Write the padding of the line at `start`, and return the address of its first item."""
    fill_padding(target, start if target.is_left else start + item_bytes, padding_bytes)
    return start + padding_bytes if target.is_left else start


cdef inline void copy_box(
    BoxTarget* target, Box* box, char* source, char* start, int axis
) noexcept nogil:
    cdef Py_ssize_t i, size, padding, count = box.shape[axis]
    cdef Py_ssize_t step = target.steps[axis], stride = box.strides[axis]
    start = pad_line(target, start, count * step, box.padding_bytes[axis])
    if axis + 1 == target.depth:
        memcpy(start, source, count * step)
    elif axis + 2 == target.depth:
        size, padding = box.shape[axis + 1] * target.steps[axis + 1], box.padding_bytes[axis + 1]
        for i in range(count):
            memcpy(pad_line(target, start + i * step, size, padding), source + i * stride, size)
    else:
        for i in range(count):
            copy_box(target, box, source + i * stride, start + i * step, axis + 1)


cdef inline void* copy_queued_boxes(void* argument) noexcept nogil:
    cdef BoxQueue* queue = <BoxQueue*>argument
    cdef Box* box
    cdef int index = claim_index(&queue.next_index)
    while index < queue.count:
        box = &queue.boxes[index]
        copy_box(queue.target, box, box.source, box.target, 0)
        index = claim_index(&queue.next_index)
    return NULL


cdef inline void init_box_queue(BoxQueue* queue, BoxTarget* target) noexcept:
    queue.target, queue.count, queue.next_index, queue.byte_count = target, 0, 0, 0


cdef inline void flush_boxes(BoxQueue* queue) noexcept:
    cdef int thread_count
    if queue.count:
        thread_count = min(count_copy_threads(queue.byte_count), queue.count)
        with nogil:
            run_in_threads(copy_queued_boxes, queue, thread_count)
        init_box_queue(queue, queue.target)


cdef inline void submit_box(BoxQueue* queue, Py_ssize_t size) noexcept:
    """Copy `queue.boxes[queue.count]`, of `size` bytes: at once if it is small, or else later."""
    cdef Box* box = &queue.boxes[queue.count]
    if size < NOGIL_BYTES:
        copy_box(queue.target, box, box.source, box.target, 0)
        return
    queue.count, queue.byte_count = queue.count + 1, queue.byte_count + size
    if queue.count == BOX_QUEUE_SIZE:
        flush_boxes(queue)
