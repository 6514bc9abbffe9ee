"""Selection of the compiled or the pure core, once for all packages."""

import importlib
import os
from collections.abc import Mapping
from typing import Any


def _select_core() -> tuple[str, str]:
    """Return the name of the core to use, and the reason for the choice."""
    requested = os.environ.get("TENSORCONV_CORE") or "auto"
    if requested not in ("auto", "compiled", "pure"):
        raise ImportError(f"TENSORCONV_CORE must be auto, compiled or pure, not {requested!r}")
    if requested == "pure":
        return "pure", "TENSORCONV_CORE=pure"
    try:
        # The build installs all extensions or none, so this one stands for the rest.
        importlib.import_module("tensorconv._self_test_c").run_self_test()
    except ModuleNotFoundError:
        from pathlib import Path

        report = Path(__file__).with_name("not_compiled.txt")
        reason = report.read_text("utf-8") if report.exists() else "the extensions are not built"
    except (ImportError, ValueError) as error:  # Cython's check of NumPy's ABI raises ValueError.
        reason = f"the extensions are built, but do not load: {error}"
        if requested == "auto":
            import warnings

            warnings.warn(f"tensorconv is using its pure core: {reason}", stacklevel=2)
    else:
        return "compiled", "the extensions are built and loaded"
    if requested == "compiled":
        raise ImportError(f"TENSORCONV_CORE=compiled, but {reason}")
    return "pure", reason


CORE, CORE_REASON = _select_core()
COMPILED = CORE == "compiled"


def set_public_module(namespace: Mapping[str, Any], module_name: str = "tensorconv") -> None:
    """Set `__module__` of each function and class in `namespace["__all__"]` to `module_name`.

    A pickle then names the public module, and loads in either core and in later releases.
    """
    for name in namespace["__all__"]:
        if callable(member := namespace[name]):
            member.__module__ = module_name
