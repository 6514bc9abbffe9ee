from libc.stdint cimport int64_t


# The bits of `get_adapter_flags`.
cdef enum:
    IS_ARRAY = 1
    IS_TABLE = 2
    HAS_METADATA = 4
    IS_TORCH_TENSOR = 8  # `view_tensor` may succeed.
    IS_LIBRARY_TYPE = 16  # Reading an instance twice has no side effect.
    HAS_DEVICES = 32  # An instance may be on a GPU, which `find_device` tells.


cdef enum:
    BFLOAT16_TYPE_NUMBER = -2


# A dense PyTorch tensor on the CPU. The pointers are borrowed, and valid until Python code runs.
cdef struct TensorView:
    char* data  # The address of the first element. It may be NULL if `size` is 0.
    int ndim  # At most 64.
    int type_number  # NumPy's number for the dtype, or `BFLOAT16_TYPE_NUMBER`.
    int itemsize  # In bytes.
    bint is_contiguous  # In C order.
    int64_t size  # The number of elements.
    int64_t* shape
    int64_t* strides  # In elements, not in bytes.


cdef int get_adapter_flags(object value) except -1
cdef bint view_tensor(object value, TensorView* view) except -1
cpdef object read_value(object value, bint temporary=*, object convert_registered=*)
