"""The lookup from a class to its adapter."""

import importlib
import weakref

from tensorconv.adapters import protocols
from tensorconv.adapters.results import Adapter

# The adapter module for each top-level package. A module is imported when a class of its package
# is first seen. Its dict `ADAPTERS` maps a class name to an adapter, or to a function that selects
# one for a subclass.
_MODULE_NAMES = {
    "PIL": "pillow",
    "cupy": "cupy",
    "datasets": "datasets",
    "jax": "jax",
    "jaxlib": "jax",
    "numpy": "numpy",
    "pandas": "pandas",
    "pint": "pint",
    "polars": "polars",
    "pyarrow": "arrow",
    "scipy": "scipy",
    "tensorflow": "tensorflow",
    "torch": "torch",
    "torchvision": "torchvision",
    "xarray": "xarray",
}

# By `id`, because a metaclass may define equality. The weak reference removes its own entry.
_cache: dict[int, tuple[Adapter, weakref.ref[type]]] = {}


def get_adapter(cls: type) -> Adapter:
    """Return the adapter of the nearest base of `cls` that has one, or else a protocol adapter."""
    key = id(cls)
    if (entry := _cache.get(key)) is None:
        reference = weakref.ref(cls, lambda _, pop=_cache.pop: pop(key, None))  # type: ignore[misc]
        entry = _cache[key] = _find_adapter(cls), reference
    return entry[0]


def _find_adapter(cls: type) -> Adapter:
    for base in cls.__mro__:
        if module_name := _MODULE_NAMES.get(str(base.__module__).partition(".")[0]):
            adapters = importlib.import_module(f"tensorconv.adapters.{module_name}").ADAPTERS
            if (adapter := adapters.get(base.__name__)) is not None:
                return adapter if type(adapter) is Adapter else adapter(cls)
    return protocols.select_adapter(cls)
