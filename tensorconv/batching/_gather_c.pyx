"""Matching each record to the first, and writing or collecting the values of each field."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from tensorconv._cpython cimport (
    DictEntry, RefStack, free_ref_stack, get_dict_entries, get_dict_size, get_float_value,
    get_sequence_item, get_sequence_items, get_sequence_length, init_ref_stack, new_ref, push_ref,
    read_compact_int, release_ref, replace_ref, steal_ref, truncate_refs,
)
from tensorconv._ndarray cimport multiply_sizes
from tensorconv.batching._lookup_c cimport (
    CONCAT, KEPT, STACKED, Call, Field, flatten_record, get_field, get_plan, use_treedef,
)
from tensorconv.batching._rows_c cimport MIN_DEFERRED_BYTES
from tensorconv.conversion._builder_c cimport (
    ArrayBuilder, allocate_array, finish_array, free_builder, init_builder,
)
from tensorconv.conversion._cast_c cimport (
    FLOAT64, INT64, MAX_RANK, UNKNOWN, get_dtype, get_itemsize,
)
from tensorconv.conversion._reader_c cimport measure_value, write_value
from tensorconv.nest._classify_c cimport DICT, RECORDS
from tensorconv.nest._matching_c cimport match_flat_dict, match_nodes
from tensorconv.nest._traversal_c cimport Nodes

from tensorconv.batching import _columns_py, _gather_py, _records
from tensorconv.conversion.diagnostics import make_allocation_error
from tensorconv.errors import ArgumentError
from tensorconv.nest._diagnostics import make_mutation_error

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define TC_HAS_GIL 0
    #else
    #define TC_HAS_GIL 1
    #endif
    """
    const bint HAS_GIL "TC_HAS_GIL"

cnp.import_array()

cdef enum:
    STREAMING  # Each row is written to the field's array as it is matched.
    GATHERING  # The rows' values are collected in a list.
    ABANDONED  # A row could not be written, so a second pass collects the values.

cdef enum:
    LOCAL_COLUMN_COUNT = 8

cdef object match_children = _records.match_children, FieldColumn = _columns_py.FieldColumn


cdef struct Column:
    int state
    PyObject** rows  # The items of the list, if the column is gathering.
    ArrayBuilder builder  # Initialized for every column that has been started.


cdef struct Records:
    # A copy of the list could outweigh the batch, so a checksum of its items detects a change.
    PyObject* sequence
    Py_ssize_t count
    size_t checksum
    size_t running_checksum


cdef int read_records(Call call, object sequence, RefStack* outputs) except -1:
    """Find the plan, and push for each field its array or a list of its rows' values."""
    cdef Records records = Records(<PyObject*>sequence, 0, 0, 0)
    cdef Py_ssize_t row
    with cython.critical_section(sequence):
        records.count = get_sequence_length(records.sequence)
        for row in range(records.count):
            records.checksum *= 1000003
            records.checksum += <size_t>get_sequence_items(records.sequence)[row]
    flatten_record(call, get_record(&records, 0), outputs)
    try:
        call.plan = get_plan(call)
    except ArgumentError as error:
        resolve_structure(call, sequence, error)
    if not read_columns(call, &records, outputs):
        if call.forced_leaves is None:
            resolve_structure(call, sequence, None)
        if not read_columns(call, &records, outputs):
            raise make_mutation_error()
    return 0


cdef int resolve_structure(Call call, object sequence, object option_error) except -1:
    treedef, call.forced_leaves = _gather_py.resolve_structure(
        call.options.source, call.get_treedef(), tuple(sequence), call.is_leaf, option_error
    )
    use_treedef(call, treedef)
    call.plan = get_plan(call)
    return 0


cdef object raise_mutation_error():
    raise make_mutation_error()  # Out of line, so that `get_record` is small enough to inline.


cdef inline object get_record(Records* records, Py_ssize_t row):
    """Return the next record of a pass over all of them, or raise if the list has changed."""
    cdef PyObject* owned = get_sequence_item(records.sequence, row)
    records.running_checksum = (records.running_checksum * 1000003 if row else 0) + <size_t>owned
    if owned == NULL or row == records.count - 1 and records.running_checksum != records.checksum:
        release_ref(owned)
        return raise_mutation_error()
    return steal_ref(owned)


cdef inline bint match_record(Call call, object record, RefStack* values) except -1:
    return match_flat_dict(call.nodes, <PyObject*>record, values) or (
        match_nodes(call.nodes, record, RECORDS, match_children, values) is None
    )


cdef bint read_columns(Call call, Records* records, RefStack* outputs) except -1:
    """Visit each record once, and return whether all match the structure of `call`."""
    cdef Py_ssize_t row, index, started_count = 0, field_count = call.nodes.num_leaves
    cdef RefStack values
    cdef Column[LOCAL_COLUMN_COUNT] local_columns
    cdef Column* columns = &local_columns[0]
    cdef Column* column
    cdef PyObject* value
    cdef bint is_flat = call.nodes.size == 1 and call.nodes.items[0].kind == DICT
    truncate_refs(outputs, 0)
    if field_count > LOCAL_COLUMN_COUNT:
        if (columns := <Column*>PyMem_Malloc(field_count * sizeof(Column))) == NULL:
            raise MemoryError
    init_ref_stack(&values)
    try:
        row = 0
        while row < records.count:
            if not match_record(call, get_record(records, row), &values):
                return False
            while started_count < field_count:
                index, started_count = started_count, started_count + 1
                column = &columns[index]
                start_column(call, index, column, <object>values.items[index], records.count)
                push_ref(outputs, None)
                if column.state == GATHERING:
                    replace_ref(outputs.items + index, create_none_list(records.count))
                    column.rows = get_sequence_items(outputs.items[index])
                is_flat &= column.state == GATHERING or column.builder.rank == 1
            for index in range(field_count):
                column, value = &columns[index], values.items[index]
                if column.state == GATHERING:
                    column.rows[row], values.items[index] = value, NULL  # None is immortal.
                elif column.state == STREAMING and not write_row(&column.builder, <object>value):
                    column.state = ABANDONED
            truncate_refs(&values, 0)
            if row & 0xFF == 0xFF:
                PyErr_CheckSignals()
            row += 1
            if is_flat:
                row = read_flat_rows(call.nodes, records, columns, row)
        finish_streams(call, records, columns, outputs, &values)
        return True
    finally:
        free_ref_stack(&values)
        for index in range(started_count):
            free_builder(&columns[index].builder)
        if field_count > LOCAL_COLUMN_COUNT:
            PyMem_Free(columns)


cdef inline Py_ssize_t read_flat_rows(
    Nodes* nodes, Records* records, Column* columns, Py_ssize_t row
) noexcept:
    """Read dicts from `row` on while no Python code need run, and return the next row.

    It stops before the last record, where the checksum is compared, and before each signal check.
    """
    cdef Py_ssize_t index, stop = min(records.count - 1, row | 0xFF)
    cdef PyObject* record
    cdef PyObject* value
    cdef DictEntry* entries
    if not HAS_GIL or get_sequence_length(records.sequence) != records.count:
        return row
    while row < stop:
        record = get_sequence_items(records.sequence)[row]
        if type(<object>record) is not dict or get_dict_size(record) != nodes.num_leaves:
            break
        if (entries := get_dict_entries(record)) == NULL:
            break
        for index in range(nodes.num_leaves):
            if entries[nodes.keys[index].position].key != nodes.keys[index].key:
                return row
            value = entries[nodes.keys[index].position].value
            if columns[index].state != GATHERING and not (
                columns[index].state == STREAMING and store_number(&columns[index].builder, value)
            ):
                return row
        for index in range(nodes.num_leaves):
            if columns[index].state == GATHERING:
                columns[index].rows[row] = new_ref(entries[nodes.keys[index].position].value)
            else:
                columns[index].builder.cursor += 8
        records.running_checksum = records.running_checksum * 1000003 + <size_t>record
        row += 1
    return row


cdef inline bint store_number(ArrayBuilder* builder, PyObject* value) noexcept:
    """Store a float or a compact int at the cursor, if the array has its dtype. Do not advance."""
    cdef int code = builder.dtype_code
    if builder.rank != 1 or not builder.seen_dtypes >> code & 1:
        return False
    if code == FLOAT64 and type(<object>value) is float:
        (<double*>builder.cursor)[0] = get_float_value(value)
        return True
    return code == INT64 and type(<object>value) is int and (
        read_compact_int(value, <int64_t*>builder.cursor)
    )


cdef int start_column(
    Call call, Py_ssize_t index, Column* column, object value, Py_ssize_t row_count
) except -1:
    """Decide how to read the field at `index`, whose first row is `value`."""
    cdef Field* field = get_field(call, index)
    cdef ArrayBuilder* builder = &column.builder
    cdef cnp.npy_intp[MAX_RANK] shape
    cdef int axis, code, rank = 1
    init_builder(
        builder, call.build_context, field.dtype_code, call.options.float_code,
        <object>field.missing,
    )
    builder.is_record_field, column.state, shape[0] = not field.is_named, GATHERING, row_count
    if call.options.operation == CONCAT or field.is_placeholder or type(value) is str:
        return 0
    if type(value) is FieldColumn:
        return 0
    if field.dtype_code == UNKNOWN or call.options.float_code == UNKNOWN or field.method >= KEPT:
        return 0
    if field.is_ragged or type(value) is tuple or type(value) is list and field.method != STACKED:
        return 0
    if (code := measure_value(builder, value, shape, &rank)) < 0:
        return 0
    if rank > 1 and field.method != STACKED:
        return 0
    cdef bint has_target = field.buffer_index >= 0 or call.allocate is not None
    if rank > 1 and has_target and type(value) is not list:
        if multiply_sizes(shape, rank) >= MIN_DEFERRED_BYTES // get_itemsize(code):
            return 0  # Its rows are copied once, when their target is known.
    if not allocate_array(builder, code, shape, rank):
        if multiply_sizes(shape, rank) == 0:
            return 0
        sizes = tuple([shape[axis] for axis in range(rank)])
        dtype = get_dtype(code if field.dtype_code < 0 else field.dtype_code)
        raise make_allocation_error(call.get_context().get_location(index), sizes, dtype)
    column.state = STREAMING
    return 0


cdef inline bint write_row(ArrayBuilder* builder, object value) except -1:
    if store_number(builder, <PyObject*>value):
        builder.cursor += 8
        return True
    if type(value) is tuple and builder.is_record_field:
        return False
    return write_value(builder, value, builder.shape + 1, builder.rank - 1)


cdef int finish_streams(
    Call call, Records* records, Column* columns, RefStack* outputs, RefStack* values
) except -1:
    """Store the array of each streamed field, or collect its values if it has none."""
    cdef Py_ssize_t row, index
    cdef list abandoned = None
    for index in range(outputs.size):
        if (state := columns[index].state) == GATHERING:
            continue
        output = finish_array(&columns[index].builder) if state == STREAMING else None
        free_builder(&columns[index].builder)
        if output is None:
            output, abandoned = [], abandoned or []
            abandoned.append(index)
        replace_ref(outputs.items + index, output)
    for row in range(0 if abandoned is None else records.count):
        if not match_record(call, get_record(records, row), values):
            raise make_mutation_error()
        for index in abandoned:
            (<list>outputs.items[index]).append(<object>values.items[index])
        truncate_refs(values, 0)
        if row & 0xFF == 0xFF:
            PyErr_CheckSignals()
    return 0
