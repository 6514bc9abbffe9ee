"""The entry points of the functions of `nest` that are compiled. See `_nest_py.py`."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_Concat

from tensorconv._cpython cimport (
    RefStack, Vectorcall, copy_docstrings, free_ref_stack, get_sequence_items, get_vectorcall,
    init_ref_stack, move_refs, move_refs_to_sequence, new_list, new_ref, new_tuple, pop_ref,
    push_ref, push_sequence_items, replace_ref, reserve_refs, truncate_refs,
)
from tensorconv.nest._classify_c cimport (
    COMPOSITES, FLAT, LEAF, NONE_IS_NODE, TEMPLATES, TRANSIENT, KindCache, get_node_kind,
    init_kind_cache, is_known_leaf,
)
from tensorconv.nest._matching_c cimport check_same_structure, match_flat_dict, match_nodes
from tensorconv.nest._traversal_c cimport (
    Nodes, TreeDefBuilder, free_treedef_builder, init_treedef_builder, traverse_structure,
)
from tensorconv.nest._treedef_c cimport (
    TreeDefBase, list_nodes, push_child_keys, push_path_results, push_paths, unflatten_nodes,
)

from tensorconv.nest import _diagnostics, _nest_py
from tensorconv.nest._comparison import SAME_STRUCTURE, TREEDEF_MATCHER

cdef list same_structure_matchers = SAME_STRUCTURE
cdef object treedef_matcher = TREEDEF_MATCHER


cdef inline int get_mode(object expand_composites, object none_is_leaf) except -1:
    return (COMPOSITES if expand_composites else 0) | (0 if none_is_leaf else NONE_IS_NODE)


def is_nested(seq):
    cdef KindCache kinds = init_kind_cache(0)
    return get_node_kind(seq, &kinds) != LEAF


def flatten(structure, expand_composites=False, *, is_leaf=None, none_is_leaf=True):
    cdef RefStack leaves
    cdef int mode = FLAT | get_mode(expand_composites, none_is_leaf)
    init_ref_stack(&leaves)
    try:
        traverse_structure(structure, mode, is_leaf, &leaves, NULL)
        return move_refs_to_sequence(&leaves, new_list(leaves.size))
    finally:
        free_ref_stack(&leaves)


def flatten_with_tuple_paths(
    structure, expand_composites=False, *, is_leaf=None, none_is_leaf=True
):
    cdef RefStack cells  # The leaves, then their paths.
    cdef TreeDefBuilder builder
    cdef Py_ssize_t i, leaf_count
    cdef PyObject** slots
    cdef int mode = FLAT | get_mode(expand_composites, none_is_leaf)
    init_ref_stack(&cells)
    init_treedef_builder(&builder)
    try:
        traverse_structure(structure, mode, is_leaf, &cells, &builder)
        leaf_count = cells.size
        push_paths(&builder.nodes, &cells)
        for i in range(leaf_count):
            pair = new_tuple(2)
            slots = get_sequence_items(<PyObject*>pair)
            slots[0], cells.items[leaf_count + i] = cells.items[leaf_count + i], NULL
            slots[1], cells.items[i] = cells.items[i], new_ref(<PyObject*>pair)
        cells.size = leaf_count
        return move_refs_to_sequence(&cells, new_list(leaf_count))
    finally:
        free_ref_stack(&cells)
        free_treedef_builder(&builder)


def pack_sequence_as(
    structure, flat_sequence, expand_composites=False, *, is_leaf=None, none_is_leaf=True
):
    cdef RefStack old_leaves, new_leaves
    cdef TreeDefBuilder builder
    cdef int mode = FLAT | TEMPLATES | TRANSIENT | get_mode(expand_composites, none_is_leaf)
    if type(flat_sequence) is not list and type(flat_sequence) is not tuple:
        flat_sequence = _diagnostics.read_flat_sequence(flat_sequence)
    init_ref_stack(&old_leaves)
    init_ref_stack(&new_leaves)
    init_treedef_builder(&builder)
    try:
        push_sequence_items(flat_sequence, &new_leaves)
        traverse_structure(structure, mode, is_leaf, &old_leaves, &builder)
        if new_leaves.size != old_leaves.size:
            is_nested = builder.nodes.size > 0
            raise _diagnostics.make_leaf_count_error(old_leaves.size, new_leaves.size, is_nested)
        return unflatten_nodes(&builder.nodes, &new_leaves, True)
    finally:
        free_ref_stack(&old_leaves)
        free_ref_stack(&new_leaves)
        free_treedef_builder(&builder)


def map_structure(
    func, *structure, check_types=True, expand_composites=False, is_leaf=None, none_is_leaf=True,
    **unknown
):
    cdef RefStack cells  # One column of leaves per structure.
    cdef TreeDefBuilder builder
    cdef Py_ssize_t i
    if not callable(func) or not structure or unknown:
        _diagnostics.check_map_call(func, structure, unknown)
    cdef int mode = get_mode(expand_composites, none_is_leaf)
    init_ref_stack(&cells)
    init_treedef_builder(&builder)
    try:
        traverse_structure(structure[0], mode | TEMPLATES | TRANSIENT, is_leaf, &cells, &builder)
        for i in range(1, len(structure)):
            matcher = (<dict>same_structure_matchers[1 if check_types else 0])[mode]
            if (
                match_nodes(&builder.nodes, structure[i], mode, matcher, &cells) is not None
                or not are_leaves(&cells, builder.nodes.num_leaves, mode, is_leaf)
            ):
                _diagnostics.check_same_structure(
                    structure[0], structure[i], check_types, mode, is_leaf
                )
                raise _diagnostics.make_mutation_error()
        apply_to_rows(func, &cells, len(structure))
        return unflatten_nodes(&builder.nodes, &cells, True)
    finally:
        free_ref_stack(&cells)
        free_treedef_builder(&builder)


cdef bint are_leaves(RefStack* cells, Py_ssize_t count, int mode, object is_leaf) except -1:
    """Return whether the last `count` cells may be paired with the first `count`, the leaves."""
    cdef KindCache kinds = init_kind_cache(mode)
    cdef PyObject** values = cells.items + cells.size - count
    cdef Py_ssize_t i
    for i in range(count):
        if is_known_leaf(values[i], &kinds) or get_node_kind(<object>values[i], &kinds) == LEAF:
            continue
        if is_leaf is None or not (is_leaf(<object>cells.items[i]) or is_leaf(<object>values[i])):
            return False
    return True


def assert_same_structure(nest1, nest2, check_types=True, expand_composites=False):
    check_same_structure(nest1, nest2, check_types, get_mode(expand_composites, True))


def get_joined_paths(TreeDefBase treedef not None, separator):
    cdef RefStack pending, paths
    cdef Nodes* nodes = &treedef.nodes
    cdef Py_ssize_t index, i
    init_ref_stack(&pending)
    init_ref_stack(&paths)
    try:
        push_ref(&pending, "")
        for index in range(nodes.size):
            move_refs(&pending, &paths, nodes.items[index].leaves_before)
            prefix = PyUnicode_Concat(pop_ref(&pending), separator if index else "")
            push_child_keys(nodes, &nodes.items[index], &pending)
            for i in range(pending.size - nodes.items[index].arity, pending.size):
                step = str(<object>pending.items[i])
                replace_ref(pending.items + i, PyUnicode_Concat(prefix, step))
        move_refs(&pending, &paths, pending.size)
        return move_refs_to_sequence(&paths, new_list(paths.size))
    finally:
        free_ref_stack(&pending)
        free_ref_stack(&paths)


def transpose_subtrees(TreeDefBase outer not None, TreeDefBase inner not None, subtrees):
    cdef RefStack cells, leaves, results
    cdef Py_ssize_t row, column, column_count = inner.nodes.num_leaves
    cdef tuple rows = tuple(subtrees)
    init_ref_stack(&cells)
    init_ref_stack(&leaves)
    init_ref_stack(&results)
    try:
        for row in range(len(rows)):
            if not match_flat_dict(&inner.nodes, <PyObject*>rows[row], &cells):
                mismatch = match_nodes(&inner.nodes, rows[row], 0, treedef_matcher, &cells)
                if mismatch is not None:
                    mismatch.row = row
                    return mismatch
        for column in range(column_count):
            for row in range(len(rows)):
                push_ref(&leaves, <object>cells.items[row * column_count + column])
            push_ref(&results, unflatten_nodes(&outer.nodes, &leaves, False))
        return unflatten_nodes(&inner.nodes, &results, False)
    finally:
        free_ref_stack(&cells)
        free_ref_stack(&leaves)
        free_ref_stack(&results)


def map_shallow(shallow, func, structures, matcher, is_leaf, bint with_paths):
    cdef RefStack leaves, cells
    cdef TreeDefBuilder builder
    cdef Nodes* nodes = &builder.nodes
    cdef Py_ssize_t i, column_count = 0
    if not structures or not callable(func):
        _diagnostics.check_map_call(func, structures, {})
    cdef int mode = <int>matcher.mode | TEMPLATES | TRANSIENT
    init_ref_stack(&leaves)
    init_ref_stack(&cells)
    init_treedef_builder(&builder)
    try:
        traverse_structure(shallow, mode, is_leaf, &leaves, &builder)
        for structure in structures:
            column_count += 1
            if structure is shallow:
                for i in range(leaves.size):
                    push_ref(&cells, <object>leaves.items[i])
            elif (mismatch := match_nodes(nodes, structure, 0, matcher, &cells)) is not None:
                raise _diagnostics.make_mismatch_error(list_nodes(nodes, nodes.size), mismatch)
        if not with_paths:
            apply_to_rows(func, &cells, column_count)
            return unflatten_nodes(nodes, &cells, True)
        truncate_refs(&leaves, 0)
        reserve_refs(&cells, 1 + column_count)
        push_path_results(nodes, &leaves, func, &cells, column_count)
        return unflatten_nodes(nodes, &leaves, True)
    finally:
        free_ref_stack(&leaves)
        free_ref_stack(&cells)
        free_treedef_builder(&builder)


cdef int apply_to_rows(object func, RefStack* cells, Py_ssize_t column_count) except -1:
    """Replace the consecutive columns in `cells` with the result of `func` for each row."""
    cdef Py_ssize_t row, column, row_count = cells.size // column_count
    cdef Vectorcall call = get_vectorcall(func)
    reserve_refs(cells, column_count)
    cdef PyObject** arguments = cells.items + cells.size
    for row in range(row_count):
        for column in range(column_count):
            arguments[column] = cells.items[column * row_count + row]
        replace_ref(cells.items + row, call(func, arguments, column_count, NULL))
        if row & 0xFFF == 0xFFF:
            PyErr_CheckSignals()
    truncate_refs(cells, row_count)
    return 0


copy_docstrings(globals(), _nest_py)
