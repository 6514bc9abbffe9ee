"""The storage of an eager tensor, and its fast paths. `_eager_py.py` is the specification."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcpy

from tensorconv._cpython cimport (
    NONE, RefStack, Vectorcall, allocate_object, call_vector, call_with_tuple, copy_docstrings,
    enable_vectorcall, free_ref_stack, get_positional_count, get_sequence_length, has_heap_type,
    init_ref_stack, is_builtin_number, is_context_var_set, is_list_or_tuple, move_refs_to_sequence,
    new_bound_method, new_ref, new_tuple, push_owned_ref, push_ref, release_ref, steal_ref,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray, make_array, set_base
from tensorconv.conversion._cast_c cimport INFERRED, get_dtype_code
from tensorconv.conversion._promote_c cimport (
    convert_array, is_result_array, promote_builtin, promote_small,
)

import numpy as np

from tensorconv.conversion import context, registry
from tensorconv.tensors import _eager_py, shapes

cdef extern from "numpy/arrayobject.h":
    """
    #ifdef Py_GIL_DISABLED
    #define tc_is_recyclable(array) 0  /* Nothing would guard the free list. */
    #else
    #define tc_is_recyclable(array) \\
        (Py_REFCNT(array) == 1 && ((PyArrayObject_fields *)(array))->weakreflist == NULL)
    #endif
    """
    bint is_recyclable "tc_is_recyclable"(PyObject*)
    object PyArray_FromScalar(object, void*)

cnp.import_array()

cdef enum:
    OPERATOR, REFLECTED, METHOD, UFUNC, FUNCTION, ASSIGNMENT

cdef enum:
    MAX_OPERANDS = 8
    NPY_ITEM_REFCOUNT = 1
    FREE_LIST_LENGTH = 31
    MAX_RECYCLED_BYTES = 4096

cdef object GRAPH = context.GRAPH, OBSERVERS = context.OBSERVERS, no_observers = OBSERVERS.get()
cdef list registrations = registry.REGISTRATIONS, tensor_likes = _eager_py.TENSOR_LIKES
cdef list variable_locks = _eager_py.VARIABLE_LOCKS
cdef object tensor_class, variable_class, convert_fallback, shape_class = shapes.TensorShape
cdef object number_class = np.number, bool_class = np.bool_, ufunc_class = np.ufunc
cdef object new_tuple_instance = tuple.__new__, float64_dtype = np.dtype(float)

TENSOR_LIKES = tensor_likes

# The arrays of dead tensors, by byte count. Creating a small array takes longer than filling it.
cdef PyObject* free_arrays[FREE_LIST_LENGTH]


cdef inline void recycle_array(PyObject* array) noexcept:
    """Add `array`, of a tensor that is being freed, to the free list if it can be reused."""
    if array == NULL or not is_exact_ndarray(<object>array) or not is_recyclable(array):
        return
    if not cnp.PyArray_CHKFLAGS(<cnp.ndarray>array, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_OWNDATA):
        return
    cdef size_t byte_count = count_bytes(<cnp.ndarray>array)
    if byte_count <= MAX_RECYCLED_BYTES and cnp.PyArray_ISNUMBER(<cnp.ndarray>array):
        release_ref(free_arrays[byte_count % FREE_LIST_LENGTH])
        free_arrays[byte_count % FREE_LIST_LENGTH] = new_ref(array)


cdef inline size_t count_bytes(cnp.ndarray array) noexcept:
    cdef size_t count = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        count *= cnp.PyArray_DIM(array, axis)
    return count


cdef inline object copy_to_recycled(
    void* data, size_t byte_count, PyObject* dtype, int rank, cnp.npy_intp* shape
):
    """Return an array from the free list with a copy of `data`, or `None` if none matches."""
    cdef PyObject* array = free_arrays[byte_count % FREE_LIST_LENGTH]
    cdef int axis
    if array == NULL or get_descr(<cnp.ndarray>array) != dtype:
        return None
    if cnp.PyArray_NDIM(<cnp.ndarray>array) != rank:
        return None
    for axis in range(rank):
        if cnp.PyArray_DIM(<cnp.ndarray>array, axis) != shape[axis]:
            return None
    free_arrays[byte_count % FREE_LIST_LENGTH] = NULL
    memcpy(cnp.PyArray_DATA(<cnp.ndarray>array), data, byte_count)
    return steal_ref(array)


cdef inline object copy_small_value(object value):
    """Copy a float or a contiguous ndarray to an array from the free list, or return `None`."""
    cdef double number
    if type(value) is float:
        number = value
        return copy_to_recycled(&number, sizeof(number), <PyObject*>float64_dtype, 0, NULL)
    if not is_exact_ndarray(value) or not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value):
        return None
    array = <cnp.ndarray>value
    if not is_result_array(array, INFERRED, INFERRED):
        return None
    return copy_to_recycled(
        cnp.PyArray_DATA(array), count_bytes(array), get_descr(array), cnp.PyArray_NDIM(array),
        cnp.PyArray_DIMS(array),
    )


@cython.no_gc  # It holds only an array and its shape.
cdef class TensorStorage:
    def __dealloc__(self):
        recycle_array(<PyObject*>self._array)

    @property
    def _dims(self):
        return self._array.shape

    @property
    def shape(self):
        """The shape."""
        with cython.critical_section(self):
            shape = self.cached_shape
        if shape is None:
            shape = new_tuple_instance(shape_class, self._array.shape)
            with cython.critical_section(self):
                self.cached_shape = shape
        return shape

    @property
    def dtype(self):
        """The dtype."""
        array = self._array
        return <object>get_descr(array) if is_exact_ndarray(array) else array.dtype

    @property
    def ndim(self):
        """The rank."""
        return cnp.PyArray_NDIM(self._array) if is_exact_ndarray(self._array) else self._array.ndim

    def __len__(self):
        if is_exact_ndarray(self._array) and cnp.PyArray_NDIM(self._array):
            return cnp.PyArray_DIM(self._array, 0)
        return super(TensorStorage, self).__len__()


def bind_classes(tensor_type, variable_type, fallback):
    global tensor_class, variable_class, convert_fallback
    tensor_class, variable_class, convert_fallback = tensor_type, variable_type, fallback


cpdef object wrap_array(array):
    tensor = allocate_object(<PyTypeObject*>tensor_class, 0)
    # Both fields are NULL, which an assignment in Cython would try to release.
    (<PyObject**>(<PyObject*>tensor + 1))[0] = new_ref(<PyObject*>array)
    (<PyObject**>(<PyObject*>tensor + 1))[1] = new_ref(NONE)
    return tensor


cdef inline bint is_numpy_number(object value) except -1:
    return not has_heap_type(value) and isinstance(value, number_class)


cpdef object wrap_result(result):
    if is_exact_ndarray(result) and cnp.PyArray_TYPE(<cnp.ndarray>result) != cnp.NPY_OBJECT:
        return wrap_array(result)
    if is_numpy_number(result) or type(result) is bool_class:
        return wrap_array(PyArray_FromScalar(result, NULL))
    if type(result) is tuple:
        return tuple([wrap_result(item) for item in result])
    return wrap_array(_eager_py.make_storable(result))


@cython.final
@cython.no_gc
@cython.internal
cdef class ReadOnlyBase:
    cdef object array


cpdef object make_readonly_view(cnp.ndarray array):
    if cnp.PyDataType_FLAGS(<cnp.dtype>get_descr(array)) & NPY_ITEM_REFCOUNT:
        return _eager_py.make_readonly_view(array)
    cdef ReadOnlyBase base = ReadOnlyBase.__new__(ReadOnlyBase)
    base.array = array
    view = make_array(
        new_ref(get_descr(array)), cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array),
        cnp.PyArray_STRIDES(array), cnp.PyArray_DATA(array), 0,
    )
    set_base(view, new_ref(<PyObject*>base))
    return view


cpdef object get_variable_lock(variable):
    return variable_locks[<size_t><PyObject*>variable % <size_t>len(variable_locks)]


cdef object get_tensor_array(object value):
    """Return the ndarray of an eager tensor on the host, or `None`."""
    if type(value) is tensor_class and is_exact_ndarray((<TensorStorage>value)._array):
        return (<TensorStorage>value)._array
    return None


cdef bint is_variable(object value) noexcept:
    return type(value) is variable_class


cdef inline object read_variable(object variable):
    """Return the value of `variable` in eager mode, and `None` in graph mode."""
    return None if is_context_var_set(GRAPH, None) else variable._value


cdef bint is_static_argument(object value, int depth=3) except -1:
    """Return whether `value` is an axis, a shape, an index or the like, and holds no array."""
    if is_list_or_tuple(value) or type(value) is shape_class:
        for item in value if depth else ():
            if type(item) is not int and not is_static_argument(item, depth - 1):
                return False
        return depth > 0
    return (
        is_builtin_number(value) or value is None or type(value) is slice or value is Ellipsis
        or type(value) is str or type(value) is type or isinstance(value, cnp.dtype)
    )


cdef inline object get_operand(object value, bint accepts_data):
    """Return the ndarray or the number to pass to a ufunc for `value`, or `None`."""
    array = get_tensor_array(read_variable(value) if is_variable(value) else value)
    if array is None and accepts_data:
        if is_builtin_number(value) or is_numpy_number(value):
            return value
        array = promote_builtin(value, INFERRED, INFERRED) if is_list_or_tuple(value) else value
    return array if is_exact_ndarray(array) and not cnp.PyArray_ISOBJECT(array) else None


cdef inline object get_numeric_operand(object value):
    """Return a Python number, or the array of a numeric tensor on the host, or else `None`."""
    array = get_tensor_array(value)
    if array is None:
        return value if is_builtin_number(value) else None
    return array if cnp.PyArray_ISNUMBER(<cnp.ndarray>array) else None


cdef list get_numeric_operands(object values):
    cdef list operands = list(values)
    cdef Py_ssize_t i
    for i in range(len(operands)):
        if (operand := get_numeric_operand(operands[i])) is None:
            return None
        operands[i] = operand
    return operands


@cython.final
@cython.internal
cdef class Method:
    """The result of `make_method`. `__wrapped__` is the fallback."""

    cdef Vectorcall vectorcall
    cdef object function
    cdef readonly object __wrapped__
    cdef int form

    def __call__(self, *args, **kwargs):
        return call_with_tuple(self, args, kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else new_bound_method(self, instance)

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __reduce__(self):
        return self.__wrapped__.__qualname__

    @property
    def __module__(self):
        return self.__wrapped__.__module__

    @property
    def __doc__(self):
        return self.__wrapped__.__doc__


cdef object call_operator(object method, PyObject** args, size_t flags, PyObject* names):
    """Handle the forms OPERATOR, REFLECTED, METHOD and UFUNC."""
    cdef Method self = <Method>method
    cdef RefStack operands
    cdef Py_ssize_t i, count = get_positional_count(flags), first = 0
    cdef Py_ssize_t keyword_count = 0 if names == NULL else get_sequence_length(names)
    function = self.function
    if self.form == UFUNC and count > 3 and type(<object>args[1]) is ufunc_class:
        function, first = <object>args[1] if <object>args[2] == "__call__" else None, 3
    if (
        function is None or count == 0 or count + keyword_count > MAX_OPERANDS
        or (keyword_count and self.form != METHOD) or is_context_var_set(OBSERVERS, no_observers)
        or (first and count - first != (<cnp.ufunc>function).nin)
    ):
        return call_vector(self.__wrapped__, args, count, names)
    init_ref_stack(&operands)
    try:
        for i in range(first, count + keyword_count):
            value = <object>args[i]
            if i == 0 or self.form != METHOD:
                if (value := get_operand(value, i > 0)) is None:
                    break
            elif not is_static_argument(value):
                break
            push_owned_ref(&operands, new_ref(<PyObject*>value))
        else:
            if self.form == REFLECTED and count == 2:
                operands.items[0], operands.items[1] = operands.items[1], operands.items[0]
            return wrap_result(call_vector(function, operands.items, count - first, names))
    finally:
        free_ref_stack(&operands)
    return call_vector(self.__wrapped__, args, count, names)


cdef bint push_operands(tuple values, Py_ssize_t operand_count, RefStack* operands) except -1:
    """Push the arguments of a NumPy function. An `operand_count` of -1 means one list of arrays."""
    cdef Py_ssize_t i
    for i in range(len(values)):
        value = values[i]
        if i < operand_count:
            value = get_numeric_operand(value)
        elif i == 0:
            value = get_numeric_operands(value) if is_list_or_tuple(value) else None
        elif not is_static_argument(value):
            return False
        if value is None and (i < operand_count or i == 0):
            return False
        push_ref(operands, value)
    return operands.size > 0


cdef object call_function(object method, PyObject** args, size_t flags, PyObject* names):
    cdef Method self = <Method>method
    cdef Py_ssize_t operand_count, count = get_positional_count(flags)
    cdef RefStack operands
    if count != 5 or names != NULL or is_context_var_set(OBSERVERS, no_observers):
        return call_vector(self.__wrapped__, args, count, names)
    values, kwargs = <tuple?><object>args[3], <dict?><object>args[4]
    function, operand_count = <tuple>(<dict>self.function).get(<object>args[1], (None, 0))
    init_ref_stack(&operands)
    try:
        if function is not None and push_operands(values, operand_count, &operands):
            if not kwargs:
                return wrap_result(call_vector(function, operands.items, operands.size, NULL))
            if is_static_argument(tuple(kwargs.values())):
                arrays = move_refs_to_sequence(&operands, new_tuple(operands.size))
                return wrap_result(function(*arrays, **kwargs))
    finally:
        free_ref_stack(&operands)
    return call_vector(self.__wrapped__, args, count, names)


cdef inline bint have_same_layout(object old, object new) noexcept:
    if old is None or new is None or get_descr(old) != get_descr(new):
        return False
    return cnp.PyArray_ISNUMBER(old) and cnp.PyArray_SAMESHAPE(old, new) and (
        cnp.PyArray_IS_C_CONTIGUOUS(new) and cnp.PyArray_IS_C_CONTIGUOUS(old)
    )


cdef object call_assignment(object method, PyObject** args, size_t flags, PyObject* names):
    cdef Method self = <Method>method
    cdef Py_ssize_t count = get_positional_count(flags)
    if count == 2 and names == NULL and not is_context_var_set(OBSERVERS, no_observers):
        variable, tensor = <object>args[0], <object>args[1]
        is_eager = not is_context_var_set(GRAPH, None)
        if is_eager and is_variable(variable) and variable._handle is None:
            with get_variable_lock(variable):
                old, new = get_tensor_array(variable._value), get_tensor_array(tensor)
                if have_same_layout(old, new):
                    if self.function is not None:
                        tensor = wrap_result(self.function(old, new))
                    variable._value = tensor
                    return tensor
    return call_vector(self.__wrapped__, args, count, names)


def make_method(function, fallback, int form):
    cdef Method method = Method.__new__(Method)
    method.function, method.__wrapped__, method.form = function, fallback, form
    method.vectorcall = call_function if form == FUNCTION else call_operator
    if form == ASSIGNMENT:
        method.vectorcall = call_assignment
    enable_vectorcall(method, <PyTypeObject*>Method, &method.vectorcall, True)
    return method


def is_tensor(x):
    cls = x.__class__
    for base in tensor_likes:
        if issubclass(cls, base):
            return True
    return False


cdef inline object convert_eagerly(object value, object dtype):
    """Return the tensor for a tensor, a variable or builtin data in eager mode, or `None`."""
    if type(value) is tensor_class or is_variable(value):
        return None if dtype is not None else read_variable(value) if is_variable(value) else value
    if is_context_var_set(GRAPH, None):
        return None
    if registrations and not (is_exact_ndarray(value) or is_builtin_number(value)):
        if registry.find_converters(type(value)):
            return None
    if dtype is None and (array := copy_small_value(value)) is not None:
        return wrap_array(array)
    cdef int dtype_code = INFERRED if dtype is None else get_dtype_code(dtype)
    if (array := promote_small(value, dtype_code)) is not None:
        return wrap_array(array)
    first_type = type(value[0] if is_list_or_tuple(value) and value else value)
    if first_type is str and dtype is None and not registrations:
        return wrap_array(convert_array(value, None, None, True, ...))
    if first_type is tensor_class:
        value = get_numeric_operands(value)
        if value is None:
            return None
    array = promote_builtin(value, dtype_code, INFERRED)
    return None if array is None else wrap_array(array)


def convert_to_tensor(value, dtype=None, name=None, preferred_dtype=None, as_ref=False):
    if as_ref is False:
        tensor = convert_eagerly(value, preferred_dtype if dtype is None else dtype)
        if tensor is not None:
            return tensor
    return convert_fallback(value, dtype, name, preferred_dtype, as_ref)


copy_docstrings(globals(), _eager_py)
