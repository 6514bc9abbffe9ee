"""The final steps of a call: derived arrays, shape checks, `axis`, `out`, export and unflatten.

An output may be a `RowLayout`, whose rows are copied once its target is known.
"""

cimport numpy as cnp
from cpython.object cimport PyObject

from tensorconv._cpython cimport (
    get_sequence_items, get_sequence_length, new_list, new_ref, push_ref, replace_ref,
    truncate_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray, multiply_sizes
from tensorconv.batching._layout_c cimport RowLayout
from tensorconv.batching._lookup_c cimport STACK, Field, get_field
from tensorconv.batching._rows_c cimport (
    MIN_DEFERRED_BYTES, copy_rows, create_array, overlaps_rows,
)
from tensorconv.conversion._builder_c cimport enqueue_copy, flush_copies
from tensorconv.conversion._cast_c cimport (
    INFERRED, MAX_RANK, get_descr_code, get_dtype,
)
from tensorconv.conversion._promote_c cimport is_result_array, promote_builtin
from tensorconv.nest._classify_c cimport DICT, FIELDS, FROZENDICT, NAMEDTUPLE
from tensorconv.nest._treedef_c cimport unflatten_nodes

from tensorconv.adapters import AdapterError, mark_modified
from tensorconv.batching import _buffers, _outputs_py

cnp.import_array()

cdef enum:
    MAX_PAIRWISE_BUFFERS = 64


cdef object finish_batch(Call call, RefStack* outputs, object owned):
    cdef Py_ssize_t index
    if call.derived_arrays is not None:
        while outputs.size < call.plan.field_count:
            push_ref(outputs, None)
        place_derived_arrays(call, outputs)
    if call.plan.has_shapes:
        for index in range(outputs.size):
            if not has_expected_shape(get_field(call, index), <object>outputs.items[index]):
                array = materialize_output(outputs, index)
                array = _outputs_py.check_shape(call.get_context(), index, array)
                replace_ref(outputs.items + index, array)
    if call.options.axis and call.options.operation == STACK:
        for index in range(outputs.size):
            array = move_batch_axis(call, index, <object>outputs.items[index])
            replace_ref(outputs.items + index, array)
    if call.context is not None and call.context.output_devices:
        arrays = [materialize_output(outputs, index) for index in range(outputs.size)]
        return _outputs_py.deliver_batch(call.context, arrays, owned, call.allocate)
    if call.buffers and not can_write_buffers(call, outputs):
        arrays = [materialize_output(outputs, index) for index in range(outputs.size)]
        for index, array in enumerate(arrays):
            arrays[index] = _outputs_py.check_shape(call.get_context(), index, array)
        return _outputs_py.deliver_batch(call.get_context(), arrays, owned, call.allocate)
    if call.allocate is not None:
        copy_to_allocated(call, outputs)
    if call.buffers:
        write_buffers(call, outputs)
    elif call.exporter is not None:
        export_outputs(call, outputs, owned, False)
    return build_result(call, outputs)


cdef int place_derived_arrays(Call call, RefStack* outputs) except -1:
    cdef Py_ssize_t derived_index, index
    cdef int code
    for derived_index in range(call.plan.derived_count):
        derived, entry = &call.plan.derived[derived_index], call.derived_arrays[derived_index]
        index = derived.output_index
        leaf, code = <object>outputs.items[index], get_field(call, index).dtype_code
        if entry is None and not get_field(call, index).is_named:
            continue
        array = None if entry is None else (<tuple>entry)[1]
        if array is not None and not is_result_array(array, code, INFERRED):
            array = promote_builtin(array, code, INFERRED)
        if array is None or leaf is not None or derived.has_error:
            array = _outputs_py.get_derived_output(call.get_context(), derived_index, leaf)
        replace_ref(outputs.items + index, array)
    return 0


cdef inline int get_shape(object output, cnp.npy_intp** shape) noexcept:
    """Return the rank of an ndarray or a `RowLayout` and point at its shape, or return -1."""
    if is_exact_ndarray(output):
        shape[0] = cnp.PyArray_DIMS(<cnp.ndarray>output)
        return cnp.PyArray_NDIM(<cnp.ndarray>output)
    if type(output) is RowLayout:
        shape[0] = (<RowLayout>output).shape
        return (<RowLayout>output).rank
    return -1


cdef inline object get_output_dtype(object output):
    if type(output) is RowLayout:
        return get_dtype((<RowLayout>output).dtype_code)
    return <object>get_descr(<cnp.ndarray>output)


cdef object materialize_output(RefStack* outputs, Py_ssize_t index):
    """Return the output at `index`, after replacing a `RowLayout` by its array."""
    if type(output := <object>outputs.items[index]) is RowLayout:
        replace_ref(outputs.items + index, create_array(<RowLayout>output))
    return <object>outputs.items[index]


cdef bint has_expected_shape(Field* field, object output) except -1:
    cdef cnp.npy_intp* shape = NULL
    cdef int axis, rank = get_shape(output, &shape)
    if rank < 0 or <object>field.expected_shape is None:
        return True
    if get_sequence_length(field.expected_shape) != rank:
        return False
    for axis in range(rank):
        size = <object>get_sequence_items(field.expected_shape)[axis]
        if size is not None and size != shape[axis]:
            return False
    return True


cdef object move_batch_axis(Call call, Py_ssize_t index, object array):
    cdef cnp.npy_intp[MAX_RANK] order
    if not (is_exact_ndarray(array) and get_field(call, index).moves_batch_axis):
        return array
    cdef int i, rank = cnp.PyArray_NDIM(array), axis = call.options.axis
    if not -rank <= axis < rank:
        return _outputs_py.move_batch_axis(call.get_context(), index, array)
    axis += rank if axis < 0 else 0
    for i in range(rank):
        order[i] = 0 if i == axis else i + (i < axis)
    cdef cnp.PyArray_Dims permutation = cnp.PyArray_Dims(&order[0], rank)
    return cnp.PyArray_GETCONTIGUOUS(cnp.PyArray_Transpose(array, &permutation))


cdef bint is_copy_target(object target, object output) except -1:
    """Return whether the bytes of `output` can be copied to `target` as they are."""
    cdef cnp.npy_intp* shape = NULL
    cdef int rank = get_shape(output, &shape)
    if not (is_exact_ndarray(target) and cnp.PyArray_ISCARRAY(target)):
        return False
    if rank != cnp.PyArray_NDIM(target) or not cnp.PyArray_CompareLists(
        shape, cnp.PyArray_DIMS(target), rank
    ):
        return False
    cdef int code = get_descr_code(<cnp.dtype>get_descr(target))
    return code >= 0 and code == get_descr_code(get_output_dtype(output)) and (
        type(output) is RowLayout or cnp.PyArray_IS_C_CONTIGUOUS(output)
    )


cdef int copy_output(Call call, object output, cnp.ndarray target) except -1:
    if type(output) is RowLayout:
        return copy_rows(<RowLayout>output, cnp.PyArray_BYTES(target), False)
    enqueue_copy(call.build_context, cnp.PyArray_BYTES(target), output)
    flush_copies(call.build_context)
    return 0


cdef inline cnp.ndarray get_view(Call call, Py_ssize_t buffer_index):
    return <cnp.ndarray>(<tuple>call.buffers[buffer_index])[1]


cdef bint can_write_buffers(Call call, RefStack* outputs) except -1:
    """Return whether `out` takes plain copies of its outputs, after which nothing can fail."""
    cdef Py_ssize_t i, j
    cdef int kind
    if call.exporter is not None and not call.exports_views:
        return False
    for i in range(call.nodes.size):
        kind = call.nodes.items[i].kind
        if kind > FROZENDICT and kind != NAMEDTUPLE and kind != FIELDS:
            return False
    for i in range(outputs.size):
        j = get_field(call, i).buffer_index
        if j >= 0 and not is_copy_target(get_view(call, j), <object>outputs.items[i]):
            return False
    if len(call.buffers) > MAX_PAIRWISE_BUFFERS:
        indices = [(i, get_field(call, i).buffer_index) for i in range(outputs.size)]
        targets = {i: get_view(call, j) for i, j in indices if j >= 0}
        _buffers.check_disjoint(call.get_context(), targets)
        return True
    for i in range(len(call.buffers)):
        for j in range(i):
            if have_common_bytes(get_view(call, i), get_view(call, j)):
                return False
    return True


cdef inline bint have_common_bytes(cnp.ndarray first, cnp.ndarray second) noexcept:
    cdef char* left = cnp.PyArray_BYTES(first)
    cdef char* right = cnp.PyArray_BYTES(second)
    return left < right + cnp.PyArray_NBYTES(second) and right < left + cnp.PyArray_NBYTES(first)


cdef int write_buffers(Call call, RefStack* outputs) except -1:
    """Copy the outputs that `out` names into it, and export all outputs."""
    cdef Py_ssize_t index, buffer_index
    for index in range(outputs.size):
        output = <object>outputs.items[index]
        if type(output) is RowLayout and overlaps_rows(<RowLayout>output, call.buffers):
            materialize_output(outputs, index)
    if call.exporter is not None:
        export_outputs(call, outputs, True, False)
    for index in range(outputs.size):
        if (buffer_index := get_field(call, index).buffer_index) >= 0:
            array, view = <tuple>call.buffers[buffer_index]
            copy_output(call, <object>outputs.items[index], view)
            replace_ref(outputs.items + index, array)
            if array is not view:
                mark_modified(array)
    if call.exporter is not None:
        export_outputs(call, outputs, False, True)
    return 0


cdef int copy_to_allocated(Call call, RefStack* outputs) except -1:
    cdef cnp.npy_intp* shape = NULL
    cdef Py_ssize_t index, byte_count = 0
    cdef int axis, rank
    cdef list indices = [], layouts = []
    for index in range(outputs.size):
        output = <object>outputs.items[index]
        if (rank := get_shape(output, &shape)) >= 0 and get_field(call, index).buffer_index < 0:
            dtype = get_output_dtype(output)
            if get_descr_code(dtype) >= 0 or _outputs_py.is_numeric(dtype):
                indices.append(index)
                byte_count += multiply_sizes(shape, rank) * (<cnp.dtype>dtype).itemsize
    if byte_count < MIN_DEFERRED_BYTES:
        return 0
    for index in indices:
        rank = get_shape(output := <object>outputs.items[index], &shape)
        layouts.append((tuple([shape[axis] for axis in range(rank)]), get_output_dtype(output)))
    targets = call.allocate(layouts) or [None] * len(indices)
    for index, target in zip(indices, targets, strict=True):
        if target is None:
            materialize_output(outputs, index)
            continue
        if is_copy_target(target, <object>outputs.items[index]):
            copy_output(call, <object>outputs.items[index], target)
        else:
            target[...] = materialize_output(outputs, index)
        replace_ref(outputs.items + index, target)
    return 0


cdef int export_outputs(Call call, RefStack* outputs, object owned, bint are_buffers) except -1:
    """Export the ndarrays that `out` names if `are_buffers`, and otherwise all others."""
    cdef Py_ssize_t i, index
    cdef list arrays = [], indices = []
    for index in range(outputs.size):
        if is_exact_ndarray(<object>outputs.items[index]):
            if (get_field(call, index).buffer_index >= 0) == are_buffers:
                arrays.append(<object>outputs.items[index])
                indices.append(index)
    if type(owned) is list:
        owned = [(<list>owned)[index] for index in indices]
    try:
        exported = call.exporter(arrays, owned, call.copy)
    except AdapterError as error:
        index = indices[error.array_index]
        raise _outputs_py.make_export_error(call.get_context(), index, error) from error.__cause__
    for i in range(len(indices)):
        replace_ref(outputs.items + <Py_ssize_t>indices[i], exported[i])
    return 0


cdef object build_result(Call call, RefStack* outputs):
    """Return the outputs in the containers of the first record, with the derived arrays' keys."""
    cdef Py_ssize_t i, index, leaf_count = call.nodes.num_leaves
    if outputs.size == leaf_count:
        return unflatten_nodes(call.nodes, outputs, True)
    cdef int root_kind = call.nodes.items[0].kind if call.nodes.size else -1
    cdef bint is_flat = root_kind == DICT or root_kind == FROZENDICT
    is_flat = is_flat and not call.plan.has_nested_keys
    context = None if is_flat else call.get_context()
    cdef list values = new_list(outputs.size)
    for i in range(outputs.size):
        get_sequence_items(<PyObject*>values)[i] = new_ref(outputs.items[i])
    truncate_refs(outputs, leaf_count)
    batch = unflatten_nodes(call.nodes, outputs, is_flat)
    if not is_flat:
        return _outputs_py.insert_derived_arrays(context, batch, values)
    cdef dict items = batch if root_kind == DICT else {}
    for i in range(call.plan.derived_count):
        index = call.plan.derived[i].output_index
        if index >= leaf_count and call.derived_arrays[i] is not None:
            items[<object>call.plan.derived[i].key] = values[index]
    return batch if root_kind == DICT else batch | items
