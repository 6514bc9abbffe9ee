"""`unstack`: splitting a batch into records."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject

from tensorconv._cpython cimport (
    RefStack, allocate_uninitialized, copy_bytes, copy_docstrings, free_ref_stack,
    get_sequence_items, init_ref_stack, new_ref, push_owned_ref, push_sequence_items, replace_ref,
    reserve_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray, make_array, set_base
from tensorconv.adapters._readers_c cimport HAS_METADATA, IS_TORCH_TENSOR, get_adapter_flags
from tensorconv.conversion._builder_c cimport BuildContext, free_context, init_context
from tensorconv.conversion._cast_c cimport INFERRED
from tensorconv.conversion._promote_c cimport build_array
from tensorconv.nest._traversal_c cimport (
    Nodes, TreeDefBuilder, free_treedef_builder, init_treedef_builder, traverse_structure,
)
from tensorconv.nest._treedef_c cimport TreeDefBase, unflatten_nodes

import numpy as np

from tensorconv.batching import _split_py
from tensorconv.nest._diagnostics import make_mutation_error

cnp.import_array()

cdef int FLATTEN_MODE = _split_py.FLATTEN_MODE
cdef tuple numpy_bools = (np.False_, np.True_)
cdef object zero = 0


def unstack(
    batch, *, axis=0, pad=None, pack=None, keep=None, optional=None, copy=False, is_leaf=None
):
    cdef RefStack columns
    cdef TreeDefBuilder builder
    cdef Py_ssize_t row_count
    init_ref_stack(&columns)
    init_treedef_builder(&builder)
    try:
        if pad is pack is keep is is_leaf is None and axis is zero and type(copy) is bool:
            traverse_structure(batch, FLATTEN_MODE, None, &columns, &builder)
            if (row_count := read_columns(&columns, copy)) >= 0:
                return split_rows(&builder.nodes, &columns, row_count, copy)
        treedef, values, row_count = _split_py.read_columns(
            batch, axis, pad, pack, keep, optional, copy, is_leaf
        )
        free_ref_stack(&columns)
        init_ref_stack(&columns)
        push_sequence_items(values, &columns)
        return split_rows(&(<TreeDefBase?>treedef).nodes, &columns, row_count, False)
    finally:
        free_ref_stack(&columns)
        free_treedef_builder(&builder)


cdef Py_ssize_t read_columns(RefStack* columns, bint copies) except -2:
    """Return the common length of lists, ndarrays and tensors, or -1 for any other columns."""
    cdef Py_ssize_t index, length, row_count = -1
    for index in range(columns.size):
        if (column := <object>columns.items[index]) is None:
            continue
        if type(column) is list:
            length = len(<list>column)
            for item in <list>column if copies else ():
                if type(item) is not str:
                    return -1
        else:
            if not is_exact_ndarray(column):
                replace_ref(columns.items + index, column := read_tensor_column(column, copies))
            if column is None or not cnp.PyArray_NDIM(column):
                return -1
            if copies and not cnp.PyArray_ISNUMBER(column):
                return -1
            length = cnp.PyArray_DIM(column, 0)
        if row_count >= 0 and length != row_count:
            return -1
        row_count = length
    return row_count


cdef object read_tensor_column(object column, bint copies):
    """Return an ndarray for a PyTorch tensor that has no metadata, or else `None`."""
    cdef BuildContext context
    if get_adapter_flags(column) & (IS_TORCH_TENSOR | HAS_METADATA) != IS_TORCH_TENSOR:
        return None
    init_context(&context)
    try:
        return build_array(column, INFERRED, INFERRED, None, copies, &context, False)
    finally:
        free_context(&context)


cdef inline object get_row(object column, Py_ssize_t row):
    """Return `column[row]`, or `None` if `column` is `None`."""
    if not is_exact_ndarray(column):
        return None if column is None else column[row]
    cdef cnp.ndarray array = <cnp.ndarray>column
    cdef int rank = cnp.PyArray_NDIM(array), type_number = cnp.PyArray_TYPE(array)
    if rank == 0 or row >= cnp.PyArray_DIM(array, 0):
        raise make_mutation_error()
    cdef char* data = cnp.PyArray_BYTES(array) + row * cnp.PyArray_STRIDE(array, 0)
    if rank > 1 and cnp.PyArray_ISNUMBER(array):
        view = make_array(
            new_ref(get_descr(array)), rank - 1, cnp.PyArray_DIMS(array) + 1,
            cnp.PyArray_STRIDES(array) + 1, data,
            cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE,
        )
        set_base(view, new_ref(<PyObject*>array))
        return view
    if cnp.NPY_BYTE <= type_number <= cnp.NPY_DOUBLE and cnp.PyArray_ISNOTSWAPPED(array):
        # The value of such a scalar follows its object header.
        scalar = allocate_uninitialized((<cnp.dtype>get_descr(array)).typeobj)
        copy_bytes(<PyObject*>scalar + 1, data, cnp.PyArray_ITEMSIZE(array))
        return scalar
    return numpy_bools[data[0] != 0] if type_number == cnp.NPY_BOOL else column[row]


cdef list split_rows(Nodes* nodes, RefStack* columns, Py_ssize_t row_count, bint copies):
    cdef RefStack leaves
    cdef Py_ssize_t row, index
    cdef list records = [None] * row_count
    for index in range(columns.size):
        if type(column := <object>columns.items[index]) is list:
            replace_ref(columns.items + index, column := tuple(column))
            if len(column) != row_count:
                raise make_mutation_error()
    init_ref_stack(&leaves)
    try:
        reserve_refs(&leaves, columns.size)
        for row in range(row_count):
            for index in range(columns.size):
                leaf = get_row(<object>columns.items[index], row)
                if copies and is_exact_ndarray(leaf):
                    leaf = cnp.PyArray_NewCopy(leaf, cnp.NPY_CORDER)
                push_owned_ref(&leaves, new_ref(<PyObject*>leaf))
            record = unflatten_nodes(nodes, &leaves, False)
            replace_ref(get_sequence_items(<PyObject*>records) + row, record)
            if row & 0xFF == 0xFF:
                PyErr_CheckSignals()
        return records
    finally:
        free_ref_stack(&leaves)


copy_docstrings(globals(), _split_py)
