"""The operators and the methods of a tensor, and the NumPy functions that they stand for."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

BINARY_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "divmod": np.divmod,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
"""Each also has a reflected form."""

UNREFLECTED_OPERATORS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}

UFUNC_OPERATORS: dict[Any, Callable[..., Any]] = {
    ufunc: getattr(operator, f"__{name}__", divmod)
    for name, ufunc in (BINARY_OPERATORS | UNREFLECTED_OPERATORS).items()
}

SPECIAL_OPERATORS = np.power, np.equal, np.not_equal
"""An ndarray's operator differs from these ufuncs: `x ** 0.5` is `sqrt`, `x == "a"` is false."""

OPERATORS = frozenset(
    [f"__{name}__" for name in (*BINARY_OPERATORS, *UNREFLECTED_OPERATORS, "getitem")]
    + [f"__r{name}__" for name in BINARY_OPERATORS]
)


def astype(
    a: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    """Cast `a` like `ndarray.astype`. `np.astype` takes fewer options."""
    if casting == "unsafe":  # CuPy takes no `casting`.
        return a.astype(dtype, order, copy=copy)
    return a.astype(dtype, order, casting, subok, copy)


def flatten(a: Any, order: Any = "C") -> Any:
    """Call `ndarray.flatten`, for which NumPy has no function."""
    return a.flatten(order)


def _unpack_single(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for names in (
            "all any argmax argmin max mean min prod std sum var cumprod cumsum",
            "diagonal dot ravel repeat round squeeze swapaxes take trace argsort nonzero",
        )
        for name in names.split()
    },
    "astype": astype,
    "flatten": flatten,
    "conj": np.conjugate,
    "conjugate": np.conjugate,
    "copy": np.copy,
    "clip": np.clip,
    "reshape": np.reshape,
    "transpose": np.transpose,
}

ARGUMENT_ADAPTERS: dict[str, Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]] = {
    "copy": lambda order="C": ((order,), {}),
    "clip": lambda min=None, max=None, out=None, **options: ((min, max), {"out": out, **options}),
    "reshape": lambda size, *sizes, **options: ((_unpack_single((size, *sizes)),), options),
    "transpose": lambda *axes: ((_unpack_single(axes) if axes else None,), {}),
}
"""Converts the arguments of a method to those of its function, where they differ."""

PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda a: a.transpose(),
    "mT": lambda a: a.swapaxes(-1, -2),
    "real": np.real,
    "imag": np.imag,
}
