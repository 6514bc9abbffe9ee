"""The loops over the fields of a transfer buffer. `_device_buffer_py.py` documents them."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from tensorconv.adapters._parallel_copy cimport copy_buffers

from tensorconv.adapters import _device_buffer_py

cnp.import_array()

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cdef enum:
    MAX_INLINE_COPY_SIZE = 65536  # A larger copy releases the GIL.
    DLPACK_INT = 0
    DLPACK_UINT = 1
    DLPACK_FLOAT = 2
    DLPACK_COMPLEX = 5
    DLPACK_BOOL = 6

cdef const char* CAPSULE_NAME = "dltensor"  # A consumer renames the capsule when it takes it.


# `DLTensor` of dlpack.h, with its device and dtype structs written out.
cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t dtype_code
    uint8_t dtype_bits
    uint16_t dtype_lanes
    int64_t* shape
    int64_t* strides  # In elements.
    uint64_t byte_offset


# `DLManagedTensor` of dlpack.h. The shape and the strides follow it in the same allocation.
cdef struct DLManagedTensor:
    DLTensor tensor
    PyObject* owner
    void (*deleter)(DLManagedTensor*) noexcept nogil


def pack_arrays(cnp.ndarray buffer, list arrays, list offsets):
    cdef cnp.ndarray array
    cdef Py_ssize_t index
    cdef size_t offset, size, capacity = cnp.PyArray_NBYTES(buffer)
    cdef char* target
    cdef char* source
    for index in range(len(arrays)):
        array, offset = arrays[index], offsets[index]
        size = cnp.PyArray_NBYTES(array)
        target, source = cnp.PyArray_BYTES(buffer) + offset, cnp.PyArray_BYTES(array)
        if not cnp.PyArray_IS_C_CONTIGUOUS(array) or offset + size > capacity:
            _device_buffer_py.pack_arrays(buffer, [array], [offset])
        elif size > MAX_INLINE_COPY_SIZE:
            copy_buffers(&target, &source, &size, 1)
        else:
            memcpy(target, source, size)


cdef void release_owner(PyObject* owner) noexcept with gil:
    Py_XDECREF(owner)


cdef void delete_tensor(DLManagedTensor* managed) noexcept nogil:
    # A consumer may call this from any thread, and after the interpreter has shut down.
    if Py_IsInitialized():
        release_owner(managed.owner)
    free(managed)


cdef void delete_capsule(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, CAPSULE_NAME):
        delete_tensor(<DLManagedTensor*>PyCapsule_GetPointer(capsule, CAPSULE_NAME))


cdef uint8_t get_dlpack_code(int type_number) noexcept:
    if cnp.PyTypeNum_ISBOOL(type_number):
        return DLPACK_BOOL
    if cnp.PyTypeNum_ISUNSIGNED(type_number):
        return DLPACK_UINT
    if cnp.PyTypeNum_ISFLOAT(type_number):
        return DLPACK_FLOAT
    return DLPACK_COMPLEX if cnp.PyTypeNum_ISCOMPLEX(type_number) else DLPACK_INT


cdef object make_capsule(object owner, DLTensor tensor, cnp.ndarray array):
    """Return a capsule for `tensor`, of which only the address and the device are set."""
    cdef int axis, ndim = cnp.PyArray_NDIM(array)
    cdef int64_t stride = 1
    managed = <DLManagedTensor*>malloc(sizeof(DLManagedTensor) + 2 * ndim * sizeof(int64_t))
    if managed == NULL:
        raise MemoryError
    tensor.ndim = ndim
    tensor.dtype_code = get_dlpack_code(cnp.PyArray_TYPE(array))
    tensor.dtype_bits = 8 * cnp.PyArray_ITEMSIZE(array)
    tensor.dtype_lanes = 1
    tensor.shape = <int64_t*>(managed + 1)
    tensor.strides = tensor.shape + ndim
    tensor.byte_offset = 0
    for axis in reversed(range(ndim)):
        tensor.shape[axis] = cnp.PyArray_DIM(array, axis)
        tensor.strides[axis] = stride
        stride *= max(tensor.shape[axis], 1)
    managed.tensor, managed.owner, managed.deleter = tensor, <PyObject*>owner, delete_tensor
    try:
        capsule = PyCapsule_New(managed, CAPSULE_NAME, delete_capsule)
    except MemoryError:
        free(managed)
        raise
    Py_INCREF(owner)
    return capsule


def make_capsules(allocation, list arrays, list offsets):
    cdef DLTensor tensor
    cdef Py_ssize_t index
    cdef uintptr_t address = allocation.address
    tensor.device_type, tensor.device_id = allocation.dlpack_device
    capsules = []
    for index in range(len(arrays)):
        tensor.data = <char*>address + <Py_ssize_t>offsets[index]
        capsules.append(make_capsule(allocation, tensor, arrays[index]))
    return capsules
