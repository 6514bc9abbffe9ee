"""The `to` option: handing the arrays of a call to another library."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorconv._backend import COMPILED
from tensorconv.adapters.device_lookup import select_device
from tensorconv.adapters.inspection import HOST_DEVICE
from tensorconv.adapters.results import Array
from tensorconv.errors import ArgumentError, describe

if TYPE_CHECKING or not COMPILED:
    from tensorconv.adapters._readers_py import Exporter as Exporter
else:
    from tensorconv.adapters._readers_c import Exporter as Exporter

# The module that each target needs. The adapter module named like the target has `export_arrays`.
_TARGET_MODULES = {"tensor": "tensorconv.tensors", "torch": "torch", "jax": "jax"}
TARGET_NAMES = ("numpy", *_TARGET_MODULES, "cupy")

_exporters_by_name: dict[str, Exporter] = {}


def get_exporter(to: str | Callable[[Array], Any], device: Any = None) -> Exporter | None:
    """Return the exporter for the options `to` and `device`, or `None` if arrays stay ndarrays."""
    if device is None and type(to) is str and to in _exporters_by_name:
        return _exporters_by_name[to]
    if not (to in TARGET_NAMES if isinstance(to, str) else callable(to)):
        message = f"to must be a function or one of {list(TARGET_NAMES)}, got {describe(to)}"
        raise ArgumentError(message, ())
    if (device is not None or to == "cupy") and (selected := select_device(to, device)):
        return Exporter(*selected.start_upload(), None, selected.target, selected)
    host = None if device is None else HOST_DEVICE
    if not isinstance(to, str):
        return Exporter(lambda arrays, owned, copy: [to(array) for array in arrays], device=host)
    if to == "numpy":
        return None if host is None else Exporter(lambda arrays, *_: arrays, device=host)
    library = importlib.import_module(_TARGET_MODULES[to])
    adapter = importlib.import_module(f"tensorconv.adapters.{to}")
    wrap_array = library.from_numpy if to == "torch" else None
    exporter = Exporter(adapter.export_arrays, None, wrap_array, to, host)
    return exporter if host else _exporters_by_name.setdefault(to, exporter)
