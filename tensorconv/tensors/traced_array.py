"""The proxies that a body receives while it is recorded with real values."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorconv.tensors import tables
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tensors.numpy_functions import Variability
from tensorconv.tensors.shapes import make_shape

_METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate
    copy cumprod cumsum diagonal dot fill flatten item max mean min nonzero partition prod put ravel
    repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var view"""
_OPTIONAL_PROTOCOLS = frozenset(["__len__", "__iter__", "__getitem__", "__array__", "__index__"])
_GRAPH_ATTRIBUTES = frozenset(["graph", "op", "name", "value_index"])


class Storage:
    """The memory of a traced array, shared by its views.

    Attributes:
        dependencies: The inputs that the contents depend on. With none they are constant.
        inputs: The inputs whose memory this may be.
        is_mutated: Whether the body writes or returns it, so that each call needs its own.
        is_exported: Whether code that is not recorded holds a view of it.
    """

    __slots__ = ("dependencies", "inputs", "is_exported", "is_mutated")

    def __init__(self, dependencies: frozenset[int], inputs: frozenset[int] = frozenset()) -> None:
        self.dependencies, self.inputs = dependencies, inputs
        self.is_mutated = self.is_exported = False


def is_user_frame(frame: FrameType) -> bool:
    """Return whether `frame` is outside NumPy and tensorconv, or is in a benchmark program."""
    name = f"{frame.f_globals.get('__name__')}."
    return name.startswith("tensorconv.bench.") or not name.startswith(("numpy.", "tensorconv."))


def is_executing(opname: str, depth: int) -> bool:
    """Return whether the frame `depth` levels above the caller is at an instruction `opname`."""
    frame = sys._getframe(depth + 1)
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap[opname]


def _make_property(name: str) -> property:
    def get_attribute(array: Any) -> Any:
        return getattr(array, name)

    get_attribute.__name__ = name
    return property(lambda self: self.graph.record(get_attribute, [self], {}))


def _measure_unshared_refcount() -> int:
    """Return the reference count that `__array_ufunc__` sees for `a += x` with a local array."""

    class Probe:
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> int:
            return sys.getrefcount(args[0])

    array: Any = np.empty(1)
    array += Probe()
    return int(array)


_UNSHARED_REFCOUNT = _measure_unshared_refcount()


class TracedArray(SymbolicTensor):
    """A symbolic tensor that holds its real value, and presents the class of that value.

    It is no ndarray subclass, because NumPy could then read its elements unobserved. Every way to
    the value passes through `_read_value`, which fails the recording unless the value is constant.
    """

    __slots__ = ("_is_tensor", "_storage", "_value", "_variability")

    _value: Any
    _storage: Storage
    _variability: Variability
    _is_tensor: bool  # Whether the plain function has an EagerTensor here.

    if TYPE_CHECKING:

        @property
        def graph(self) -> Any: ...  # A `Recorder`.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return EagerTensor if self._is_tensor else type(self._value)

    def _read_value(self, use: str) -> Any:
        """Return the value for `use`, by code that is not recorded."""
        if self._storage.dependencies:
            self.graph.fail(f"{use} needs a value that depends on the arguments", self._storage)
        return self._value

    def _require_static(self, name: str, limit: Variability = Variability.NONE) -> None:
        """Fail the recording if the attribute `name` may differ in another call."""
        if self._variability > limit:
            self.graph.fail(f"the {name} that is read here depends on values")

    def _read_metadata(self, name: str, limit: Variability = Variability.NONE) -> Any:
        self._require_static(name, limit)
        return getattr(self._value, name)

    @property
    def shape(self) -> Any:
        """The shape of the value."""
        shape = self._read_metadata("shape")
        return make_shape(shape) if self._is_tensor else shape

    dtype = property(lambda self: self._read_metadata("dtype", Variability.SHAPE))
    ndim = property(lambda self: self._read_metadata("ndim"))
    size = property(lambda self: self._read_metadata("size"))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._value, name):
            self.graph.fail(f"the attribute {name!r} of an array cannot be recorded")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    @property
    def numpy(self) -> Any:  # type: ignore[override]
        """The method `EagerTensor.numpy`, which an ndarray does not have."""
        if not self._is_tensor:
            raise AttributeError("numpy")
        return lambda: self.graph.record_export(self)

    def tolist(self) -> Any:  # type: ignore[override]
        """Return nested lists of traced Python numbers."""
        return [item.tolist() for item in self] if self.ndim else self.item()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        kernel = ufunc if method == "__call__" else getattr(ufunc, method)
        is_operator = is_executing("BINARY_OP", 1)
        if is_operator and "out" in kwargs and ufunc is not np.power:
            # In `total += x`, the result replaces the variable's array. That is equivalent to
            # writing the array if nothing else refers to its memory.
            if sys.getrefcount(args[0]) == _UNSHARED_REFCOUNT and args[0].flags.owndata:
                target = self.graph.adopt_array(args[0])
                args, kwargs["out"] = (target, *args[1:]), (target,)
        elif is_operator and not kwargs:
            # An untraced array or scalar is on the left. Its operator may differ from the ufunc.
            kernel = tables.UFUNC_OPERATORS.get(kernel, kernel)
        return self.graph.record(kernel, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.graph.record(function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._value.__array_namespace__(api_version=api_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:  # type: ignore[override]
        array = np.array(self._read_value("converting to an ndarray"), dtype, copy=copy)
        if array is self._value:
            self._storage.is_exported = True
            array = array.view()
            array.flags.writeable = False
        return array

    def __len__(self) -> int:
        self._require_static("shape")
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self.graph.record(operator.getitem, [self, index], {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.graph.record(operator.setitem, [self, index, value], {})

    def __round__(self, ndigits: int | None = None) -> Any:
        return self.graph.record(round, [self, ndigits], {})

    def __copy__(self, memo: object = None) -> Any:
        return self.copy("K") if type(self._value) is np.ndarray else self

    __deepcopy__ = __copy__

    def __contains__(self, value: object) -> bool:  # type: ignore[override]
        return value in self._read_value("the operator `in`")

    def __hash__(self) -> int:
        return id(self) if self._is_tensor else hash(self._read_value("hash()"))

    def __reduce__(self) -> Any:
        self.graph.fail("pickling an array cannot be recorded")

    def __format__(self, spec: str) -> str:
        return repr(self) if self._storage.dependencies else format(self._value, spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        if not self._storage.dependencies:
            return repr(self._value)
        self.graph.was_formatted = True
        return f"<traced {self.__class__.__name__} {self.name!r}>"

    def _convert_to_tensor(self, dtype: Any) -> Any:
        return (
            super()._convert_to_tensor(dtype)
            if self._is_tensor
            else self.graph.record_conversion(self, dtype)
        )


class TracedScalar(TracedArray):
    """A traced NumPy scalar or Python number. It hides the attributes that its value lacks."""

    __slots__ = ()
    __iter__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" and is_user_frame(sys._getframe(1)):
            self._require_static("class", Variability.SHAPE)  # It may be real or complex.
        is_checked = name in _OPTIONAL_PROTOCOLS or not (
            name[0] == "_" or name in _GRAPH_ATTRIBUTES
        )
        if is_checked and not hasattr(object.__getattribute__(self, "_value"), name):
            raise AttributeError(name)
        return object.__getattribute__(self, name)


def _make_conversion(convert: Any, use: str) -> Callable[[TracedArray], Any]:
    return lambda self: convert(self._read_value(use))


def _make_method(name: str) -> Callable[..., Any]:
    def method(self: TracedArray, *args: Any, **kwargs: Any) -> Any:
        # The class of a value whose shape varies may change between an array and a scalar.
        is_varying = self._variability is not Variability.NONE
        kernel = _MethodCaller(name) if is_varying else getattr(type(self._value), name)
        return self.graph.record(
            kernel, [self, *args], kwargs, is_tensor=False if name == "item" else None
        )

    return method


class _MethodCaller:
    """Calls a method of its first argument."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(value, self.__name__)(*args, **kwargs)


def _make_operator(kernel: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        self, other = operands[0], operands[-1]
        if not isinstance(self._value, np.ndarray | np.generic):
            if not isinstance(other, int | float | complex | np.ndarray | np.generic | TracedArray):
                return NotImplemented
            if kernel is operator.add and not is_executing("BINARY_OP", 1):
                self._read_value("sum(), which compensates for the rounding of Python floats,")
        elif not isinstance(other, TracedArray) and getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return self.graph.record(kernel, operands[::-1] if is_reflected else operands, {})

    return method


def _make_in_place_operator(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: TracedArray, other: Any) -> Any:
        if self._is_tensor or type(self._value) is not np.ndarray:
            return NotImplemented  # Python then computes a new value.
        return self.graph.record(kernel, [self, other], {}, target=self)

    return method


def _install_members() -> None:
    members: dict[str, Any] = {name: _make_method(name) for name in _METHODS.split()}
    for name in tables.BINARY_OPERATORS | tables.UNREFLECTED_OPERATORS:
        kernel = getattr(operator, f"__{name}__", divmod)
        members[f"__{name}__"] = _make_operator(kernel)
        if name in tables.BINARY_OPERATORS:
            members[f"__r{name}__"] = _make_operator(kernel, is_reflected=True)
        if hasattr(operator, f"__i{name}__"):
            members[f"__i{name}__"] = _make_in_place_operator(getattr(operator, f"__i{name}__"))
    for name in "T", "mT", "real", "imag":
        members[name] = _make_property(name)
    for name, convert, use in [
        ("bool", bool, "a condition"),
        ("float", float, "converting to a Python float"),
        ("int", int, "converting to a Python int"),
        ("complex", complex, "converting to a Python complex"),
        ("index", operator.index, "a size, a slice bound or a list index"),
    ]:
        members[f"__{name}__"] = _make_conversion(convert, use)
    for name, member in members.items():
        setattr(TracedArray, name, member)


_install_members()
