"""A mock of CuPy that runs the GPU path in host memory, with CuPy's restrictions.

An array has no implicit conversion to an ndarray, takes no ndarray or list as an operand, has no
read-only form, and computes only while its own device is current.
"""

import contextlib
import types

import numpy as np

_current = [0]


class CUDARuntimeError(RuntimeError):
    pass


def _unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        if value._index != _current[-1]:
            raise ValueError(f"the array is on device {value._index}, which is not current")
        return value._data
    return value


def _wrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrap, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _call(function, *args, **kwargs):
    return _wrap(function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()}))


def _make_method(name):
    return lambda *args, **kwargs: _call(getattr(np.ndarray, name), *args, **kwargs)


def _forward_attribute(name):
    return property(lambda self: getattr(self._data, name))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, data):
        self._data, self._index = data, _current[-1]

    shape, dtype, ndim, size, base, flags, item, tolist = map(
        _forward_attribute, ["shape", "dtype", "ndim", "size", "base", "flags", "item", "tolist"]
    )
    astype, flatten, __setitem__ = map(_make_method, ["astype", "flatten", "__setitem__"])

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        parts = [p._data if isinstance(p, ndarray) else p for p in parts]
        if isinstance(parts[0], list | np.ndarray) and np.asarray(parts[0]).dtype.kind == "i":
            parts[0] = np.mod(parts[0], self.shape[0])  # CuPy wraps an index that is out of range.
        return _wrap(_unwrap(self)[tuple(parts)])

    def __bool__(self):
        return bool(self._data)

    def get(self):
        return self._data.copy()

    def copy(self, order="C"):
        return ndarray(self._data.copy(order))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(isinstance(value, list) for value in args):
            raise TypeError("Unsupported type <class 'list'>")
        if any(type(value).__module__ == "tensorconv" for value in args):
            return NotImplemented
        return _call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if not all(issubclass(cls, ndarray | np.ndarray) for cls in types):
            return NotImplemented
        operands = args[0] if function in (np.concatenate, np.stack) else args
        if function in (np.concatenate, np.stack, np.where) and list in map(type, operands):
            raise TypeError("Unsupported type <class 'list'>")
        return _call(function, *args, **kwargs)

    def __dlpack_device__(self):
        return 2, self._index

    def __dlpack__(self, **options):
        return self._data


@contextlib.contextmanager
def _use_device(index):
    _current.append(index)
    try:
        yield
    finally:
        _current.pop()


def make_mock_cupy():
    """Return a module that reports two GPUs."""
    runtime = types.SimpleNamespace(
        getDeviceCount=lambda: 2, CUDARuntimeError=CUDARuntimeError, deviceSynchronize=lambda: None
    )
    stream = types.SimpleNamespace(synchronize=lambda: None)
    module = types.ModuleType("cupy")
    vars(module).update(
        ndarray=ndarray,
        array=lambda value: ndarray(np.array(value)),
        ones=lambda shape: ndarray(np.ones(shape)),
        from_dlpack=lambda value: ndarray(value.__dlpack__()),
        cuda=types.SimpleNamespace(
            runtime=runtime, Device=_use_device, get_current_stream=lambda: stream
        ),
    )
    return module
