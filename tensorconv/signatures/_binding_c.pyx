"""Binding and checking call arguments. `_binding_py.py` is the reference implementation."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t

from tensorconv._cpython cimport (
    RefStack, call_vector, call_with_tuple, enable_vectorcall, free_ref_stack, get_positional_count,
    get_sequence_items, get_sequence_length, init_ref_stack, new_bound_method, new_ref,
    push_owned_ref, replace_ref, reserve_refs,
)
from tensorconv._ndarray cimport get_descr, is_exact_ndarray
from tensorconv.conversion._cast_c cimport INFERRED, UNKNOWN, get_descr_code, get_dtype_code
from tensorconv.conversion._promote_c cimport promote_builtin
from tensorconv.tensors._eager_c cimport get_tensor_array, is_variable, make_readonly_view

from tensorconv.conversion.context import GRAPH
from tensorconv.signatures.parameters import REQUIRED
from tensorconv.signatures.specs import ELLIPSIS, WILDCARD

cnp.import_array()

cdef enum:
    MAX_PARAMETER_COUNT = 32
    MAX_SIZE_COUNT = 64  # Of one shape spec, and of the names in one signature: a uint64_t mask.
    ANY_SIZE = -1
    NO_NAME = -1

cdef object required = REQUIRED


cdef list copy_to_list(PyObject** values, Py_ssize_t count):
    return [<object>values[i] for i in range(count)]


cdef class FunctionWrapper:
    def __cinit__(self):
        self.vectorcall = call_wrapper
        enable_vectorcall(self, <PyTypeObject*>FunctionWrapper, &self.vectorcall, False)

    def __init__(self, parameters):
        self._parameters, self.keyword_only = parameters, parameters.keyword_only
        self.names, self.defaults = parameters.names, parameters.defaults
        self.positional_only_count = parameters.positional_only_count
        self.positional_count = parameters.positional_count
        self.has_args, self.has_kwargs = parameters.has_args, parameters.has_kwargs
        self.parameter_count = len(self.names)

    def __call__(self, /, *args, **kwargs):
        return call_with_tuple(self, args, kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else new_bound_method(self, instance)

    cdef object invoke(self, PyObject** values):
        return self._invoke(copy_to_list(values, self.parameter_count))

    cdef object call_function(self, object function, PyObject** values, bint by_position):
        cdef Py_ssize_t count = self.parameter_count
        if self.has_args or self.has_kwargs:
            return self._parameters.call(function, copy_to_list(values, count), by_position)
        if by_position or self.positional_count == count:
            return call_vector(function, values, count, NULL)
        return call_vector(function, values, self.positional_count, <PyObject*>self.keyword_only)


cdef bint bind_interned_keywords(
    FunctionWrapper self, PyObject** args, Py_ssize_t count, PyObject* keywords, PyObject** values
) noexcept:
    """Bind a valid call whose keywords are identical to the parameter names, or return false."""
    cdef Py_ssize_t i, j
    cdef PyObject** names = get_sequence_items(<PyObject*>self.names)
    for i in range(self.parameter_count):
        values[i] = args[i] if i < count else get_sequence_items(<PyObject*>self.defaults)[i]
    for i in range(0 if keywords == NULL else get_sequence_length(keywords)):
        for j in range(max(count, self.positional_only_count), self.parameter_count):
            if names[j] == get_sequence_items(keywords)[i]:
                values[j] = args[count + i]
                break
        else:
            return False
    for i in range(count, self.parameter_count):
        if values[i] == <PyObject*>required:
            return False
    return True


cdef object call_wrapper(object wrapper, PyObject** args, size_t flags, PyObject* keywords):
    cdef FunctionWrapper self = <FunctionWrapper>wrapper
    cdef PyObject* values[MAX_PARAMETER_COUNT]
    cdef Py_ssize_t i, count = get_positional_count(flags), named_count = self.positional_count
    if keywords == NULL and count == named_count == self.parameter_count:
        return self.invoke(args)
    if self.parameter_count <= MAX_PARAMETER_COUNT and not self.has_kwargs:
        if not self.has_args:
            if count <= named_count and bind_interned_keywords(self, args, count, keywords, values):
                return self.invoke(values)
        elif keywords == NULL and count >= named_count == self.parameter_count - 1:
            extra_args = tuple(copy_to_list(args + named_count, count - named_count))
            for i in range(named_count):
                values[i] = args[i]
            values[named_count] = <PyObject*>extra_args
            return self.invoke(values)
    kwargs = {}
    for i in range(0 if keywords == NULL else get_sequence_length(keywords)):
        kwargs[<object>get_sequence_items(keywords)[i]] = <object>args[count + i]
    bound_values = tuple(self._parameters.bind(copy_to_list(args, count), kwargs))
    return self.invoke(get_sequence_items(<PyObject*>bound_values))


@cython.internal
cdef class InputSlot:
    cdef Py_ssize_t parameter
    cdef bint is_list, is_optional

    def __init__(self, slot):
        self.parameter, self.is_list, self.is_optional = slot


cdef inline bint is_omitted(InputSlot slot, PyObject** values) noexcept:
    return slot.is_optional and values[slot.parameter] == <PyObject*>None


cdef inline PyObject** get_items(InputSlot slot, PyObject** values, Py_ssize_t* count) noexcept:
    """Return the values of an input. `LengthCheck` has made each list input a private list."""
    if slot.is_list and not is_omitted(slot, values):
        count[0] = get_sequence_length(values[slot.parameter])
        return get_sequence_items(values[slot.parameter])
    count[0] = not is_omitted(slot, values)
    return values + slot.parameter


@cython.final
@cython.internal
cdef class AttrCheck:
    cdef Py_ssize_t parameter
    cdef bint is_optional
    cdef object builtin_type, minimum, choices, convert

    def __init__(self, check):
        self.parameter, self.is_optional, self.builtin_type = check[:3]
        self.minimum, self.choices, self.convert = check[3:]

    cdef int apply(self, PyObject** values) except -1:
        value = <object>values[self.parameter]
        if not (self.is_optional and value is None) and not (
            type(value) is self.builtin_type
            and (self.minimum is None or value >= self.minimum)
            and (self.choices is None or value in <frozenset>self.choices)
        ):
            replace_ref(values + self.parameter, self.convert(value))
        return 0


@cython.final
@cython.internal
cdef class LengthCheck:
    cdef tuple inputs
    cdef Py_ssize_t parameter, minimum

    def __init__(self, check):
        self.inputs = tuple(map(InputSlot, check.inputs))
        self.parameter, self.minimum = check.parameter, check.minimum

    cdef bint apply(self, PyObject** values) except -1:
        length = None if self.parameter < 0 else <object>values[self.parameter]
        for slot in self.inputs:
            if is_omitted(<InputSlot>slot, values):
                continue
            value = <object>values[(<InputSlot>slot).parameter]
            if type(value) is not list and type(value) is not tuple:
                return False
            items = list(value)
            replace_ref(values + (<InputSlot>slot).parameter, items)
            if len(items) < self.minimum or (length is not None and length != len(items)):
                return False
            length = len(items)
        return True


cdef inline int get_source_dtype_code(object value) except -3:
    """Return the dtype code of a value that has a dtype, or INFERRED for Python data."""
    cdef object cls = type(value)
    if is_exact_ndarray(value):
        return get_descr_code(<cnp.dtype>get_descr(<cnp.ndarray>value))
    if cls is float or cls is int or cls is list or cls is tuple or cls is bool:
        return INFERRED
    array = get_tensor_array(value)
    if array is not None:
        return get_dtype_code(<object>get_descr(<cnp.ndarray>array))
    if is_variable(value) or isinstance(value, cnp.number):
        return get_dtype_code(value.dtype)
    return UNKNOWN


cdef inline object convert_input(object value, int dtype_code):
    """Return `value` as an ndarray of the dtype, or `None` if that needs the fallback."""
    if is_exact_ndarray(value) and get_source_dtype_code(value) == dtype_code:
        return value
    if is_variable(value):
        # In a graph, reading a variable records an op.
        array = get_tensor_array(value.read_value()) if GRAPH.get() is None else None
        if array is None:
            return None
    else:
        array = get_tensor_array(value)
    if array is None:
        return promote_builtin(value, dtype_code, INFERRED)
    if get_source_dtype_code(array) != dtype_code:
        return None
    return make_readonly_view(<cnp.ndarray>array)


@cython.final
@cython.internal
cdef class DtypeCheck:
    cdef tuple inputs
    cdef Py_ssize_t parameter
    cdef int fixed, default  # Dtype codes.
    cdef unsigned int allowed  # One bit per dtype code.

    def __init__(self, check):
        self.inputs, self.parameter = tuple(map(InputSlot, check.inputs)), check.parameter
        self.fixed, self.default = get_dtype_code(check.fixed), get_dtype_code(check.default)
        self.allowed = 0 if check.allowed else ~<unsigned int>0
        for dtype in check.allowed:
            if get_dtype_code(dtype) >= 0:
                self.allowed |= 1u << get_dtype_code(dtype)

    cdef bint apply(self, PyObject** values) except -1:
        cdef int source_code, dtype_code = self.fixed
        cdef Py_ssize_t i, count = 0
        cdef PyObject** items
        for slot in self.inputs:
            if not is_omitted(<InputSlot>slot, values):
                break
        else:
            return True
        if self.parameter >= 0:
            dtype_code = get_dtype_code(<object>values[self.parameter])
        if dtype_code == INFERRED:
            for slot in self.inputs:
                items = get_items(<InputSlot>slot, values, &count)
                for i in range(count):
                    source_code = get_source_dtype_code(<object>items[i])
                    if dtype_code == INFERRED:
                        dtype_code = source_code
                    elif source_code != INFERRED and source_code != dtype_code:
                        return False
        if dtype_code == INFERRED:
            dtype_code = self.default
        if dtype_code == UNKNOWN:
            return False
        # For Python data with no default, each value is inferred alone, and all must agree.
        cdef int target_code = dtype_code
        for slot in self.inputs:
            items = get_items(<InputSlot>slot, values, &count)
            for i in range(count):
                array = convert_input(<object>items[i], target_code)
                if array is None:
                    return False
                replace_ref(items + i, array)
                if target_code == INFERRED:
                    source_code = get_source_dtype_code(array)
                    if dtype_code != INFERRED and dtype_code != source_code:
                        return False
                    dtype_code = source_code
        return dtype_code >= 0 and self.allowed >> dtype_code & 1


cdef struct SizeBindings:
    uint64_t bound_mask  # One bit per name. The arrays are valid only where it is set.
    cnp.npy_intp sizes[MAX_SIZE_COUNT]  # The size, or the rank of a variadic name.
    cnp.npy_intp* variadic_dims[MAX_SIZE_COUNT]  # Borrowed from the first array with that name.


cdef inline bint bind_size(SizeBindings* bindings, int name, cnp.npy_intp size) noexcept:
    """Bind the name with index `name` on its first use, and return whether it equals `size`."""
    if not bindings.bound_mask >> name & 1:
        bindings.bound_mask |= <uint64_t>1 << name
        bindings.sizes[name], bindings.variadic_dims[name] = size, NULL
    return bindings.sizes[name] == size


@cython.final
@cython.internal
cdef class ShapedInput(InputSlot):
    cdef int size_count, leading_count
    cdef bint is_variadic
    cdef int variadic_name  # An index into `SizeBindings`, or NO_NAME.
    cdef int names[MAX_SIZE_COUNT]  # The same, for each size.
    cdef cnp.npy_intp sizes[MAX_SIZE_COUNT]  # A fixed size, or ANY_SIZE.

    def __init__(self, shaped_input, dict name_indices):
        def get_name_index(size):
            if not isinstance(size, str) or size in (WILDCARD, ELLIPSIS):
                return NO_NAME
            return name_indices.setdefault(size, len(name_indices))

        # `DtypeCheck` has already rejected `None` for a required input.
        InputSlot.__init__(self, (shaped_input.parameter, shaped_input.is_list, True))
        leading, variadic, trailing = shaped_input.shape
        self.leading_count, self.size_count = len(leading), len(leading + trailing)
        self.is_variadic, self.variadic_name = variadic is not None, get_name_index(variadic)
        for i, size in enumerate(leading + trailing):
            self.names[i] = get_name_index(size)
            self.sizes[i] = ANY_SIZE if isinstance(size, str) else size

    cdef bint match(self, cnp.ndarray array, SizeBindings* bindings) noexcept:
        cdef cnp.npy_intp* dims = cnp.PyArray_DIMS(array)
        cdef cnp.npy_intp size
        cdef int i, name = self.variadic_name
        cdef int variadic_rank = cnp.PyArray_NDIM(array) - self.size_count
        if variadic_rank < 0 or (variadic_rank > 0 and not self.is_variadic):
            return False
        for i in range(self.size_count):
            size = dims[i if i < self.leading_count else i + variadic_rank]
            if self.sizes[i] != ANY_SIZE and self.sizes[i] != size:
                return False
            if self.names[i] != NO_NAME and not bind_size(bindings, self.names[i], size):
                return False
        if name == NO_NAME:
            return True
        if not bind_size(bindings, name, variadic_rank):
            return False
        for i in range(variadic_rank):
            if bindings.variadic_dims[name] == NULL:
                bindings.variadic_dims[name] = dims + self.leading_count
            if bindings.variadic_dims[name][i] != dims[self.leading_count + i]:
                return False
        return True


@cython.final
@cython.internal
cdef class ShapeCheck:
    cdef object signature
    cdef tuple inputs
    cdef tuple attrs  # In the order of their name indices: the parameter, or ~parameter of a list.
    cdef bint has_fast_path

    def __init__(self, check):
        self.signature, attrs = check.signature, check.signature.attrs
        name_indices = {attr.name: index for index, attr in enumerate(attrs)}
        self.inputs = tuple([ShapedInput(item, name_indices) for item in self.signature.inputs])
        self.attrs = tuple([a.parameter if a.parameter >= 0 else ~a.lists[0] for a in attrs])
        self.has_fast_path = len(name_indices) <= MAX_SIZE_COUNT

    cdef int apply(self, PyObject** values, Py_ssize_t parameter_count) except -1:
        if not (self.has_fast_path and self.match(values)):
            self.signature.match(copy_to_list(values, parameter_count))
        return 0

    cdef bint match(self, PyObject** values) except -1:
        """Return true if the shapes match, and false if Python must decide."""
        cdef SizeBindings bindings
        cdef Py_ssize_t i, parameter, count = 0
        cdef PyObject** items
        bindings.bound_mask = 0
        for i in range(len(self.attrs)):
            parameter = self.attrs[i]
            value = <object>values[parameter if parameter >= 0 else ~parameter]
            if type(value) is list:
                bind_size(&bindings, i, len(value))
            elif type(value) is int and 0 <= value < 1 << 30:
                bind_size(&bindings, i, value)
            elif value is not None or parameter < 0:
                return False
        for shaped_input in self.inputs:
            items = get_items(<InputSlot>shaped_input, values, &count)
            for i in range(count):
                if not (<ShapedInput>shaped_input).match(<cnp.ndarray>items[i], &bindings):
                    return False
        return True


cdef class ArgumentChecker(FunctionWrapper):
    cdef tuple attrs, lengths, dtypes
    cdef ShapeCheck shapes
    cdef bint has_fast_path
    cdef object function, fallback

    def __init__(self, parameters, checks, function, fallback):
        FunctionWrapper.__init__(self, parameters)
        self.attrs = tuple(map(AttrCheck, checks.attrs))
        self.lengths = tuple(map(LengthCheck, checks.lengths))
        self.dtypes = tuple(map(DtypeCheck, checks.dtypes))
        self.shapes = None if checks.shapes is None else ShapeCheck(checks.shapes)
        self.has_fast_path, self.function, self.fallback = checks.has_fast_path, function, fallback

    cdef object invoke(self, PyObject** arguments):
        cdef RefStack values
        cdef Py_ssize_t i
        init_ref_stack(&values)
        try:
            reserve_refs(&values, self.parameter_count)
            for i in range(self.parameter_count):
                push_owned_ref(&values, new_ref(arguments[i]))
            for check in self.attrs:
                (<AttrCheck>check).apply(values.items)
            if self.convert_inputs(values.items):
                if self.shapes is not None:
                    self.shapes.apply(values.items, self.parameter_count)
                return self.call_function(self.function, values.items, False)
            fallback_values = copy_to_list(arguments, self.parameter_count)
            for check in self.attrs:
                i = (<AttrCheck>check).parameter
                fallback_values[i] = <object>values.items[i]
            return self.fallback(fallback_values)
        finally:
            free_ref_stack(&values)

    cdef bint convert_inputs(self, PyObject** values) except -1:
        if not self.has_fast_path:
            return False
        for check in self.lengths:
            if not (<LengthCheck>check).apply(values):
                return False
        for check in self.dtypes:
            if not (<DtypeCheck>check).apply(values):
                return False
        return True
