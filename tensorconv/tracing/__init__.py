"""`function` and `specialize`, and the signature cache that they share."""

from typing import TYPE_CHECKING

from tensorconv._backend import COMPILED, set_public_module

if TYPE_CHECKING or not COMPILED:
    from tensorconv.tracing import _cache_py as _cache
else:
    from tensorconv.tracing import _cache_c as _cache  # noqa: F401

from tensorconv.tracing.functions import function
from tensorconv.tracing.specializing import specialize

__all__ = ["function", "specialize"]

set_public_module(globals())
