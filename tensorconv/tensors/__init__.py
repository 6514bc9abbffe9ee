"""Eager and symbolic tensors, variables and graphs. NumPy does all their arithmetic."""

from typing import TYPE_CHECKING

from tensorconv import _backend

if TYPE_CHECKING or not _backend.COMPILED:
    from tensorconv.tensors import _eager_py as _eager
    from tensorconv.tensors import _replay_py as _replay
else:
    from tensorconv.tensors import _eager_c as _eager
    from tensorconv.tensors import _replay_c as _replay  # noqa: F401

from tensorconv.tensors import conversion, dispatch
from tensorconv.tensors.base import Tensor
from tensorconv.tensors.conversion import (
    TensorConverter,
    constant,
    convert_n_to_tensor,
    convert_to_tensor,
    is_tensor,
    placeholder,
    promote,
    register_tensor_conversion_function,
    register_tensor_like,
)
from tensorconv.tensors.eager import EagerTensor
from tensorconv.tensors.graphs import Graph, Operation, SymbolicTensor, executing_eagerly
from tensorconv.tensors.observing import observe
from tensorconv.tensors.sessions import Session
from tensorconv.tensors.shapes import TensorShape, TensorSpec
from tensorconv.tensors.variables import Variable

__all__ = [
    "EagerTensor",
    "Graph",
    "Operation",
    "Session",
    "SymbolicTensor",
    "Tensor",
    "TensorConverter",
    "TensorShape",
    "TensorSpec",
    "Variable",
    "constant",
    "convert_n_to_tensor",
    "convert_to_tensor",
    "executing_eagerly",
    "is_tensor",
    "observe",
    "placeholder",
    "promote",
    "register_tensor_conversion_function",
    "register_tensor_like",
]

dispatch.install_members()
_eager.bind_classes(EagerTensor, Variable, conversion.convert_any_value)
_backend.set_public_module(globals())
