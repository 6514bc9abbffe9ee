"""Calling adapters to read and to export. `_readers_py.py` is the pure implementation."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from tensorconv._cpython cimport get_type, get_type_version
from tensorconv._ndarray cimport is_exact_ndarray
from tensorconv.adapters._new_array cimport view_memory

import importlib
import sys

import numpy as np

from tensorconv.adapters import _readers_py as pure
from tensorconv.adapters.device_lookup import find_target
from tensorconv.adapters.lookup import get_adapter
from tensorconv.adapters.results import AdapterError

cnp.import_array()


cdef extern from "Python.h":
    int PyUnstable_Type_AssignVersionTag(PyTypeObject*)


cdef enum:
    CACHE_SIZE = 256
    MAX_RANK = 64
    DTYPE_CODE_COUNT = 64
    IS_TENSOR_SUBCLASS = 128  # A private flag: an attribute of such a tensor runs Python code.
    FLAG_BIT_COUNT = 8


# Functions of PyTorch's stable C interface, in the order of `SHIM_FUNCTION_NAMES`. Each returns 0
# on success.
cdef struct TorchShim:
    int32_t (*create_handle)(PyObject*, void**) noexcept
    int32_t (*delete_handle)(void*) noexcept
    int32_t (*get_device_type)(void*, int32_t*) noexcept
    int32_t (*get_dtype)(void*, int32_t*) noexcept
    int32_t (*get_rank)(void*, int64_t*) noexcept
    int32_t (*get_shape)(void*, int64_t**) noexcept
    int32_t (*get_strides)(void*, int64_t**) noexcept
    int32_t (*get_data)(void*, char**) noexcept
    int32_t (*get_storage_offset)(void*, int64_t*) noexcept
    int32_t (*get_storage_size)(void*, int64_t*) noexcept
    int32_t (*is_negated)(void*, uint8_t*) noexcept
    int32_t (*is_conjugated)(void*, uint8_t*) noexcept


cdef tuple SHIM_FUNCTION_NAMES = (
    "torch_tensor_from_pyobject",
    "aoti_torch_delete_tensor_object",
    "aoti_torch_get_device_type",
    "aoti_torch_get_dtype",
    "aoti_torch_get_dim",
    "aoti_torch_get_sizes",
    "aoti_torch_get_strides",
    "torch_get_mutable_data_ptr",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "torch_is_neg",
    "torch_is_conj",
)


cdef struct TorchDtype:
    int type_number
    int itemsize  # 0 for a dtype that only the pure implementation reads.
    char kind  # As in `np.dtype.kind`.


cdef TorchShim shim
cdef TorchDtype[DTYPE_CODE_COUNT] torch_dtypes
cdef int32_t cpu_device_type
cdef Py_ssize_t handle_offset
cdef bint is_shim_loaded = False, can_borrow_handles = False
cdef object requires_grad_descriptor

cdef list cache = [None] * CACHE_SIZE
# The type version and the flags of each entry, in one word, which is read without a reference.
cdef uint64_t[CACHE_SIZE] packed_flags
cdef frozenset unchanged_types = pure.UNCHANGED_TYPES, result_types = pure.RESULT_TYPES
cdef object normalize_result = pure.normalize_result, call_adapter = pure.call_adapter
cdef int max_wrapper_depth = pure.MAX_WRAPPER_DEPTH


@cython.final
@cython.internal
cdef class CacheEntry:
    # Never modified once it is in `cache`, so threads may share it.
    cdef uint64_t type_version
    cdef int flags
    cdef bint is_unchanged, is_result
    cdef object read, retain_memory


cdef bint load_shim(object torch_adapter) except -1:
    """Resolve the functions of `shim`, and return whether this release of PyTorch has them."""
    global cpu_device_type, handle_offset, is_shim_loaded, requires_grad_descriptor
    if is_shim_loaded or (symbols := torch_adapter.load_shim(SHIM_FUNCTION_NAMES)) is None:
        return is_shim_loaded
    addresses, cpu_device_type, dtype_names = symbols
    for index, address in enumerate(addresses):
        (<size_t*>&shim)[<size_t>index] = address
    for code, name in dtype_names.items():
        dtype = np.dtype("float16" if name == "bfloat16" else name)
        type_number = BFLOAT16_TYPE_NUMBER if name == "bfloat16" else dtype.num
        if code < DTYPE_CODE_COUNT:
            torch_dtypes[<int>code] = TorchDtype(type_number, dtype.itemsize, ord(dtype.kind))
    requires_grad_descriptor = sys.modules["torch"].Tensor.requires_grad
    handle_offset, is_shim_loaded = torch_adapter.HANDLE_OFFSET, True
    return True


cdef CacheEntry create_entry(object cls):
    cdef CacheEntry entry = CacheEntry.__new__(CacheEntry)
    adapter = get_adapter(cls)
    entry.read, entry.retain_memory = adapter.read, adapter.retain_memory
    # A metaclass may make a class unhashable. The builtin types have none.
    entry.is_unchanged = type(cls) is type and cls in unchanged_types
    entry.is_result = any([cls is result_type for result_type in result_types])
    entry.flags = (
        (IS_ARRAY if adapter.is_array else 0)
        | (IS_TABLE if adapter.is_table else 0)
        | (HAS_METADATA if adapter.get_metadata is not None else 0)
        | (IS_LIBRARY_TYPE if adapter.is_library else 0)
        | (HAS_DEVICES if find_target(cls) else 0)
    )
    if entry.retain_memory is not None:
        torch_adapter = importlib.import_module("tensorconv.adapters.torch")
        if torch_adapter.is_plain_tensor_type(cls) and load_shim(torch_adapter):
            entry.flags |= IS_TORCH_TENSOR
            entry.flags |= IS_TENSOR_SUBCLASS if torch_adapter.overrides_functions(cls) else 0
    PyUnstable_Type_AssignVersionTag(<PyTypeObject*>cls)
    entry.type_version = get_type_version(<PyTypeObject*>cls)
    cache[entry.type_version % CACHE_SIZE] = entry
    packed_flags[entry.type_version % CACHE_SIZE] = (
        entry.type_version << FLAG_BIT_COUNT | entry.flags
    )
    return entry


cdef inline CacheEntry get_entry(object value):
    cdef uint64_t type_version = get_type_version(get_type(<PyObject*>value))
    cdef CacheEntry entry = <CacheEntry>cache[type_version % CACHE_SIZE]
    if entry is None or entry.type_version != type_version or type_version == 0:
        return create_entry(type(value))
    return entry


cdef inline int get_flags(object value) except -1:
    cdef uint64_t type_version = get_type_version(get_type(<PyObject*>value))
    cdef uint64_t packed = packed_flags[type_version % CACHE_SIZE]
    if packed >> FLAG_BIT_COUNT == type_version != 0:
        return packed & (1 << FLAG_BIT_COUNT) - 1
    return create_entry(type(value)).flags


cdef int get_adapter_flags(object value) except -1:
    """Return the `IS_*` and `HAS_*` bits for the class of `value`."""
    return get_flags(value)


cdef inline TorchDtype* describe_tensor(void* handle, TensorView* view) noexcept:
    """Fill `view` and return the dtype, or return NULL if the memory cannot be read as it is."""
    cdef int32_t device_type, code
    cdef int64_t rank, offset, storage_size, last_index = 0
    cdef uint8_t is_lazy = False
    cdef int axis
    if shim.get_device_type(handle, &device_type) or device_type != cpu_device_type:
        return NULL
    if shim.get_dtype(handle, &code) or not 0 <= code < DTYPE_CODE_COUNT:
        return NULL
    cdef TorchDtype* dtype = &torch_dtypes[code]
    if dtype.itemsize == 0 or shim.is_negated(handle, &is_lazy) or is_lazy:
        return NULL
    if dtype.kind == b"c" and (shim.is_conjugated(handle, &is_lazy) or is_lazy):
        return NULL
    # A sparse, nested or batched tensor fails here.
    if shim.get_data(handle, &view.data) or shim.get_shape(handle, &view.shape):
        return NULL
    if shim.get_strides(handle, &view.strides) or shim.get_rank(handle, &rank) or rank > MAX_RANK:
        return NULL
    if shim.get_storage_offset(handle, &offset) or shim.get_storage_size(handle, &storage_size):
        return NULL
    view.ndim, view.type_number, view.itemsize = rank, dtype.type_number, dtype.itemsize
    view.size, view.is_contiguous = 1, True
    for axis in reversed(range(view.ndim)):
        if view.shape[axis] != 1 and view.strides[axis] != view.size:
            view.is_contiguous = False
        last_index += (view.shape[axis] - 1) * view.strides[axis]
        view.size *= view.shape[axis]
    if view.size == 0:
        view.is_contiguous = True
    # A view of a storage that has no memory counts its offset from NULL.
    elif <size_t>view.data <= <size_t>(offset * view.itemsize):
        return NULL
    elif (offset + last_index + 1) * view.itemsize > storage_size:
        return NULL
    return dtype


cdef inline TorchDtype* inspect_tensor(object tensor, TensorView* view) noexcept:
    """Call `describe_tensor` with a handle, which is the address of a C++ tensor.

    A new handle costs twice as much as all the calls on it. So the C++ tensor inside the Python
    object is borrowed, once a new handle has shown that it is at `handle_offset`.
    """
    global can_borrow_handles
    cdef void* handle = <char*><PyObject*>tensor + handle_offset
    cdef void* new_handle
    if can_borrow_handles:
        return describe_tensor(handle, view)
    if shim.create_handle(<PyObject*>tensor, &new_handle):
        return NULL
    can_borrow_handles = (<void**>new_handle)[0] == (<void**>handle)[0]
    cdef TorchDtype* dtype = describe_tensor(new_handle, view)
    shim.delete_handle(new_handle)  # `tensor` keeps the memory alive.
    return dtype


cdef bint view_tensor(object value, TensorView* view) except -1:
    """Describe `value` in `view`, and return whether it is a readable dense tensor on the CPU."""
    cdef int flags = get_flags(value)
    cdef TorchDtype* dtype = inspect_tensor(value, view) if flags & IS_TORCH_TENSOR else NULL
    if dtype == NULL or dtype.kind not in b"fc":  # Only these kinds can require grad.
        return dtype != NULL
    if flags & IS_TENSOR_SUBCLASS:  # Its Python code invalidates `view`.
        return not value.requires_grad and inspect_tensor(value, view) != NULL
    descriptor = <PyObject*>requires_grad_descriptor
    return get_type(descriptor).tp_descr_get(<object>descriptor, value, None) is False


cdef object read_tensor(object tensor, bint temporary):
    """Return an ndarray over the memory of `tensor`, or `None` if the adapter must read it."""
    cdef TensorView view
    cdef cnp.npy_intp[MAX_RANK] shape, strides
    cdef int axis
    if not view_tensor(tensor, &view) or view.type_number == BFLOAT16_TYPE_NUMBER or not view.size:
        return None
    for axis in range(view.ndim):
        shape[axis], strides[axis] = view.shape[axis], view.strides[axis] * view.itemsize
    if temporary:
        dtype, storage = cnp.PyArray_DescrFromType(view.type_number), tensor.untyped_storage()
        return view_memory(
            view.data, dtype, view.ndim, shape, strides, cnp.NPY_ARRAY_WRITEABLE, storage
        )
    array = tensor.numpy()
    # Under `FakeTensorMode` the result is other memory.
    is_same_memory = cnp.PyArray_CheckExact(array) and cnp.PyArray_BYTES(array) == view.data
    return array if is_same_memory else None


cpdef object read_value(object value, bint temporary=False, object convert_registered=None):
    cdef CacheEntry entry
    for _ in range(max_wrapper_depth):
        if is_exact_ndarray(value) and cnp.PyArray_TYPE(<cnp.ndarray>value) < cnp.NPY_OBJECT:
            return value
        entry = get_entry(value)
        if entry.is_unchanged:
            return value
        if entry.is_result:
            result = normalize_result(value)
            if result is value or type(result) is list:
                return result
        elif convert_registered is None or (result := convert_registered(value)) is None:
            if entry.flags & (IS_TORCH_TENSOR | IS_TENSOR_SUBCLASS) == IS_TORCH_TENSOR:
                if (result := read_tensor(value, temporary)) is not None:
                    return result
            try:
                result = entry.read(value)
            except Exception as error:
                if not entry.flags & IS_LIBRARY_TYPE or isinstance(error, pure.UNWRAPPED_ERRORS):
                    raise
                raise pure.wrap_error(error, value) from error
            if result is value:
                return value
            if not temporary and entry.retain_memory is not None:
                call_adapter(entry.retain_memory, value)
        value, temporary = result, False
    raise AdapterError(pure.WRAPPER_DEPTH_REASON)


@cython.final
cdef class Exporter:
    cdef readonly object allocate, target, device
    cdef object export_arrays, wrap_array

    def __init__(self, export_arrays, allocate=None, wrap_array=None, target=None, device=None):
        self.target, self.device = target, device
        self.export_arrays, self.allocate, self.wrap_array = export_arrays, allocate, wrap_array

    def __call__(self, list arrays not None, owned, copy=None):
        arrays = normalize_bools(arrays, copy)
        if owned is True and self.wrap_array is not None:
            try:
                return [self.wrap_array(array) for array in arrays]
            except (TypeError, ValueError):
                pass
        return self.export_arrays(arrays, owned, copy)


cdef list normalize_bools(list arrays, object copy):
    cdef cnp.ndarray array
    cdef uint8_t* data
    cdef uint8_t bits = 0
    cdef Py_ssize_t index
    for array in arrays:
        if cnp.PyArray_ISBOOL(array):
            if not cnp.PyArray_ISONESEGMENT(array):
                return pure.normalize_bools(arrays, copy)
            data = <uint8_t*>cnp.PyArray_DATA(array)
            for index in range(cnp.PyArray_SIZE(array)):
                bits |= data[index]
    return pure.normalize_bools(arrays, copy) if bits > 1 else arrays
