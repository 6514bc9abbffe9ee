"""The tables of what a trace may use without observing it. Anything else causes a fallback."""

import array
import builtins
import collections
import contextvars
import datetime
import functools
import operator
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorconv.tracing.checks import ABSENT


def parse_names(text: str) -> frozenset[str]:
    """Return the names in `text`, which whitespace separates."""
    return frozenset(text.split())


PACKAGE = __name__.partition(".")[0]
SCALAR_TYPES = frozenset([int, float, bool, complex, str, bytes, type(None)])

_IMMUTABLE_TYPES = SCALAR_TYPES | {range, re.Pattern, type(...), type(NotImplemented)}
_IMMUTABLE_TYPES |= {datetime.date, datetime.datetime, datetime.timedelta}

# Their functions have no side effects except on their arguments, and read no hidden state.
_TRUSTED_PACKAGES = parse_names(
    f"numpy {PACKAGE} ml_dtypes abc bisect _bisect cmath collections _collections _collections_abc "
    "copy dataclasses enum functools _functools heapq _heapq itertools math _math_integer numbers "
    "operator _operator types typing"
)
_IMPURE_MODULES = (
    "numpy.random",
    "numpy.testing",
    "numpy.ctypeslib",
    "numpy.matlib",
    "numpy.f2py",
    f"{PACKAGE}.loading",
)
_IMPURE_FUNCTIONS = parse_names(
    "load loadtxt genfromtxt fromfile fromregex save savez savez_compressed savetxt memmap "
    "open_memmap DataSource info show_config show_runtime test geterr seterr geterrcall "
    "seterrcall getbufsize setbufsize get_printoptions set_printoptions printoptions "
    "set_default_printstyle shares_memory may_share_memory is_ is_not observe Session Graph"
)
_PURE_BUILTINS = parse_names(
    "abs all any ascii bin bool bytearray bytes callable chr classmethod complex delattr dict dir "
    "divmod enumerate filter float format frozendict frozenset getattr hasattr hex int isinstance "
    "issubclass iter len list map max min next object oct ord pow property range repr reversed "
    "round set setattr slice sorted staticmethod str sum super tuple type vars zip NoneType "
    "function"
)

OUTPUT_PACKAGES = frozenset(["logging", "warnings", "_warnings", "_py_warnings"])
OUTPUT_FUNCTIONS = parse_names("debug info warning warn error exception critical log getLogger")
"""The functions and methods of `OUTPUT_PACKAGES` that a hit may skip."""

IMPURE_ATTRIBUTES = parse_names(
    "tofile dump ctypes now today utcnow cache_info cache_clear explain_last_miss __subclasses__ "
    "__enter__ __globals__ __closure__ __defaults__ __kwdefaults__ __array_interface__"
)
"""The attributes of otherwise pure objects that perform I/O or expose unguarded state."""

MUTATING_METHODS = parse_names(
    "append appendleft extend extendleft insert pop popleft popitem remove discard add clear "
    "update sort reverse rotate move_to_end set reset fill put resize setflags"
)

REFLECTIVE_ATTRIBUTES = parse_names(
    "__dict__ __getattribute__ __setattr__ __delattr__ __getstate__ __reduce__ __reduce_ex__ "
    "__replace__ format format_map"
)
"""The attributes through which code can access other attributes without naming them."""

_REFLECTIVE_FUNCTIONS = parse_names(
    "getattr hasattr setattr delattr vars dir attrgetter methodcaller"
)

NATIVE_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    types.GenericAlias: ("__origin__",),
    types.UnionType: ("__args__",),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    types.SimpleNamespace: (),
    typing.Generic: (),
    object: (),
}
"""For the types implemented in C, the attributes that hold their state."""


def _list_pairs(pairs: Any) -> list[Any]:
    return [member for pair in list(pairs) for member in pair]


def _list_mapping(base: Any, mapping: Any) -> list[Any]:
    return _list_pairs(base.items(mapping))


def _list_collection(base: Any, items: Any) -> list[Any]:
    return list(base.__iter__(items))


def _list_scalar(base: Any, scalar: Any) -> list[Any]:
    return [sys.intern(base.__repr__(scalar))]  # Interned, to be the same object at each read.


def _dereference_proxy(proxy: Any) -> list[Any]:
    try:
        return [getattr(proxy.__repr__, "__self__", None)]
    except ReferenceError:
        return []


_MAPPING_TYPES = (
    dict,
    collections.OrderedDict,
    types.MappingProxyType,
    getattr(builtins, "frozendict", dict),
)
_COLLECTION_TYPES: tuple[type, ...] = (
    list,
    tuple,
    set,
    frozenset,
    collections.deque,
    type({}.keys()),
)
_SCALAR_BASES = int, float, complex, str, bytes, bytearray, array.array

NATIVE_READERS: dict[type, Callable[[Any], list[Any]]] = {
    **{cls: functools.partial(_list_mapping, cls) for cls in _MAPPING_TYPES},
    **{cls: functools.partial(_list_collection, cls) for cls in _COLLECTION_TYPES},
    **{cls: functools.partial(_list_scalar, cls) for cls in _SCALAR_BASES},
    type({}.values()): list,
    type({}.items()): _list_pairs,
    **dict.fromkeys(weakref.ProxyTypes, _dereference_proxy),
    weakref.ref: lambda reference: [reference()],
    threading.local: lambda local: _list_pairs(local.__dict__.items()),
    contextvars.ContextVar: lambda variable: [variable.get(ABSENT)],
    operator.itemgetter: lambda getter: list(getter.__reduce__()[1]),
}
"""For the types implemented in C, a function that lists the contents of an instance."""

STATELESS_TYPES = frozenset(
    [
        object,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        type(vars(collections.namedtuple("Pair", "first second"))["first"]),
        type(np.s_),
        type(np.mgrid),
        type(np.ogrid),
        type(np.r_),
        type(np.c_),
        np.finfo,
        np.iinfo,
    ]
)
"""The types whose instances are fully described by their identity."""

_C_METHOD_TYPES = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)
_IMMUTABLE_TYPE_FLAG, _HEAP_TYPE_FLAG = 1 << 8, 1 << 9


def get_package(module_name: object) -> str:
    """Return the top-level package of the module named `module_name`."""
    return str(module_name).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_stdlib_module(module_name: object) -> bool:
    """Tell whether the module named `module_name` is in the standard library."""
    package = get_package(module_name)
    if package == "__main__" or package not in sys.stdlib_module_names:
        return False
    filename = getattr(sys.modules.get(package), "__file__", None)
    return filename is None or filename.startswith(sys._stdlib_dir)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def is_trusted_module(module_name: object) -> bool:
    """Tell whether the code of a module runs unobserved."""
    package = get_package(module_name)
    if str(module_name).startswith(f"{PACKAGE}.bench"):
        return False
    if package in _TRUSTED_PACKAGES or package in OUTPUT_PACKAGES:
        # A user's `operator.py` or `numbers.py` can shadow the standard module.
        return package not in sys.stdlib_module_names or is_stdlib_module(package)
    # The constructor of a namedtuple has globals of its own.
    return str(module_name).startswith(("importlib._bootstrap", "_frozen_importlib", "namedtuple_"))


def is_immutable(value: Any) -> bool:
    """Tell whether `value` is a scalar that `is_same_value` can compare."""
    cls = type(value)
    if issubclass(cls, np.generic | np.dtype):
        return not issubclass(cls, np.void) and is_trusted_module(cls.__module__)
    return cls in _IMMUTABLE_TYPES


def compares_by_identity(cls: Any) -> bool:
    """Tell whether `==` on the instances of `cls` is `is`."""
    return cls.__eq__ is object.__eq__


def is_logger(value: Any) -> bool:
    """Tell whether `value` is a `logging.Logger`, without importing that module."""
    return issubclass(type(value), getattr(sys.modules.get("logging"), "Logger", ()))


def is_python_class(cls: type) -> bool:
    """Tell whether `cls` adds no state or behaviour that is implemented in C."""
    if not cls.__flags__ & _HEAP_TYPE_FLAG:
        return False
    return not any(
        (type(member) in _C_METHOD_TYPES and member.__objclass__ is cls)
        or (type(member) is types.BuiltinMethodType and member.__self__ is cls)
        for member in vars(cls).copy().values()
    )


def accepts_attributes(value: Any) -> bool:
    """Tell whether a program can assign new attributes to the class or function `value`."""
    if issubclass(type(value), type):
        return not value.__flags__ & _IMMUTABLE_TYPE_FLAG
    return bool(type(value).__dictoffset__)


def get_library_name(value: Any) -> tuple[str, str] | None:
    """Return the module and name of a function or class whose code cannot be observed."""
    cls = type(value)
    if cls in _C_METHOD_TYPES:
        value = value.__objclass__
    elif cls is types.FunctionType:
        module_name = value.__globals__.get("__name__")
        return (module_name, value.__name__) if is_trusted_module(module_name) else None
    elif cls is types.BuiltinFunctionType:
        if not isinstance(value.__self__, types.ModuleType | None):
            return None
    elif issubclass(cls, type):
        if is_python_class(value) and not is_trusted_module(value.__module__):
            return None
    elif cls is np.ufunc:
        # `frompyfunc` hides an arbitrary callable.
        return "" if value.__name__.endswith("(vectorized)") else "numpy", value.__name__
    elif cls.__name__ not in ("_ArrayFunctionDispatcher", "cython_function_or_method"):
        return None
    return str(value.__module__), value.__name__


def is_pure(value: Any, module_name: str, name: str) -> bool:
    """Tell whether a library function or class, named by `get_library_name`, is known as pure."""
    if module_name == "builtins":
        is_exception = isinstance(value, type) and issubclass(value, BaseException)
        return name in _PURE_BUILTINS or is_exception
    if get_package(module_name) in OUTPUT_PACKAGES:
        return name in OUTPUT_FUNCTIONS
    if module_name.startswith(_IMPURE_MODULES) or name.startswith("register_"):
        return False
    return is_trusted_module(module_name) and name not in _IMPURE_FUNCTIONS


def is_reflective(module_name: str, name: str) -> bool:
    """Tell whether a library function can access any attribute of its arguments."""
    if get_package(module_name) in ("copy", "dataclasses"):
        return True
    is_traversal = get_package(module_name) == PACKAGE and name.islower() and name != "constant"
    return is_traversal or name in _REFLECTIVE_FUNCTIONS


def list_native_bases(cls: type) -> list[type]:
    """Return the classes in the MRO of `cls` that are implemented in C."""
    return [base for base in cls.__mro__ if not is_python_class(base)]


def is_guardable(cls: type) -> bool:
    """Tell whether a guard can read all the state of the instances of `cls`."""
    return all(base in NATIVE_FIELDS or base in NATIVE_READERS for base in list_native_bases(cls))
