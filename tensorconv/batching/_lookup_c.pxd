cimport cython
from cpython.object cimport PyObject

from tensorconv._cpython cimport RefStack
from tensorconv.conversion._builder_c cimport BuildContext
from tensorconv.nest._traversal_c cimport Nodes, TreeDefBuilder

cdef enum:
    STACK, CONCAT, CONVERT  # As in `_options.py`.

cdef enum:
    STACKED, PADDED, PACKED, KEPT
    UNSUPPORTED  # Only `finish_field` can write the field.

cdef enum:
    MAX_ROW_RANK = 8  # Rows with more axes are padded or joined by `finish_field`.


@cython.final
cdef class CompiledPad:
    cdef object value
    cdef list element_cache  # `value` as a 0-d array of the last dtype. A list is thread-safe.
    cdef bint is_left, truncates, truncates_left, has_axis_tuple
    cdef int axis_count
    cdef int[MAX_ROW_RANK] axes
    cdef Py_ssize_t[MAX_ROW_RANK] lengths  # Or -1.
    cdef Py_ssize_t[MAX_ROW_RANK] limits  # `length`, `max_length` or PY_SSIZE_T_MAX.
    cdef Py_ssize_t[MAX_ROW_RANK] multiples


cdef struct Field:
    # A `FieldPlan`. The objects are borrowed from its `CompiledPlan`.
    int method
    int dtype_code
    bint is_named, is_ragged, is_placeholder, keeps_none, allows_null_rows, moves_batch_axis
    bint has_derived
    Py_ssize_t buffer_index, group_index
    Py_ssize_t[3] derived_indices
    PyObject* missing
    PyObject* expected_shape  # A tuple or None.
    PyObject* pad  # A `CompiledPad` or None.


cdef struct Derived:
    # A `DerivedPlan`.
    Py_ssize_t output_index
    PyObject* key  # Borrowed.
    bint has_error


@cython.final
cdef class CompiledPlan:
    cdef object source  # The `BatchPlan`.
    cdef Derived* derived
    cdef Py_ssize_t derived_count
    cdef list pads
    cdef Field* fields
    cdef Py_ssize_t field_count
    cdef Py_ssize_t stride  # 0 if one field stands for all.
    cdef bint has_groups, has_shapes, has_nested_keys


@cython.final
cdef class CompiledOptions:
    cdef object source  # The `Options`.
    cdef object guide, optional
    cdef int operation, mode, float_code
    cdef bint is_cacheable
    cdef int axis  # Clipped to a range that no array has.
    cdef dict plans
    cdef list recent_plan  # One item: the last structure key and its plan.
    cdef CompiledPlan uniform_plan


@cython.final
@cython.no_gc
cdef class Call:
    # One call. Nothing else refers to it, since the pointers refer to its caller's stack.
    cdef CompiledOptions options
    cdef CompiledPlan plan
    cdef Nodes* nodes  # Those of `builder`, or of `treedef` if Python flattened the record.
    cdef TreeDefBuilder* builder
    cdef BuildContext* build_context
    cdef object treedef, is_leaf, exporter, allocate, copy
    cdef bint exports_views  # Whether the exporter shares, and accepts, every core ndarray.
    cdef list buffers, derived_arrays, columns
    cdef dict group_lengths, forced_leaves
    cdef object context  # The `BatchContext`, which is created on first use.

    cdef object get_treedef(self)
    cdef object get_context(self)


cdef CompiledOptions get_options(int operation, axis, float_dtype, PyObject** values, list buffers)
cdef CompiledPlan get_plan(Call call)
cdef int flatten_record(Call call, object record, RefStack* leaves) except -1
cdef int use_treedef(Call call, object treedef) except -1


cdef inline Field* get_field(Call call, Py_ssize_t index) noexcept:
    return call.plan.fields + index * call.plan.stride
