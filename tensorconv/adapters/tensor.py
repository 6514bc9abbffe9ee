"""The exporter for tensorconv's own tensors, whose package is imported by name on use."""

import importlib
from collections.abc import Sequence
from typing import Any

from tensorconv.adapters.results import Array


def export_arrays(arrays: list[Array], owned: bool | Sequence[bool], copy: bool | None) -> Any:
    """Return `arrays` as a list of eager tensors."""
    owned_flags = [owned] * len(arrays) if isinstance(owned, bool) else list(owned)
    eager = importlib.import_module("tensorconv.tensors.eager")
    return eager.export_arrays(arrays, owned_flags, copy)
