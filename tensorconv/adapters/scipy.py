"""The adapter for SciPy's sparse matrices, which are objects to `convert` and `stack`."""

from typing import Any

from tensorconv.adapters.results import Adapter, AdapterError
from tensorconv.errors import type_name


def _reject_sparse_matrix(matrix: Any) -> Any:
    raise AdapterError(f"a {type_name(matrix)} is sparse; call .toarray() on it first")


ADAPTERS = dict.fromkeys(["sparray", "spmatrix"], Adapter(_reject_sparse_matrix, is_array=False))
