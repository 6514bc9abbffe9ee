"""Fast, exact conversion of nested Python data to arrays.

- `nest` and `tree` flatten, compare and map nested structures.
- `asarray` and `convert` create arrays, and raise where a value would change.
- `stack`, `stack_columns`, `unstack` and `concat` turn records into batches and back.
- `Collator` and `prefetch` deliver batches from worker processes and to a device.
- `api` and `register_op` check a kernel's arguments against a signature.
- `function` traces NumPy code and replays it, and `specialize` caches a compiler of your own.
- `constant`, `Variable` and `Graph` create the tensors that those work with.
"""

# Python 3.15 imports these at the first use of one of their names.
__lazy_modules__ = [
    "tensorconv.batching",
    "tensorconv.conversion",
    "tensorconv.loading",
    "tensorconv.signatures",
    "tensorconv.tensors",
    "tensorconv.tracing",
]

from tensorconv import nest, tree
from tensorconv._backend import CORE, CORE_REASON
from tensorconv._version import __version__
from tensorconv.batching import Pack, Pad, concat, convert, stack, stack_columns, unstack
from tensorconv.conversion import asarray
from tensorconv.errors import (
    AllocationError,
    ArgumentError,
    ArgumentTypeError,
    ArgumentValueError,
    ConversionError,
    DeviceError,
    EagerError,
    ExportError,
    FallbackWarning,
    GraphError,
    IndexingError,
    NestingError,
    RetracingWarning,
    ShapeError,
    SpecError,
    StateError,
    StructureError,
    StructureKeyError,
    StructureTypeError,
    SymbolicError,
    TensorconvError,
    TracingError,
)
from tensorconv.loading import Collator, prefetch
from tensorconv.signatures import APIInfo, OpDef, api, register_op
from tensorconv.tensors import (
    EagerTensor,
    Graph,
    Operation,
    Session,
    SymbolicTensor,
    Tensor,
    TensorConverter,
    TensorShape,
    TensorSpec,
    Variable,
    constant,
    convert_n_to_tensor,
    convert_to_tensor,
    executing_eagerly,
    is_tensor,
    observe,
    placeholder,
    promote,
    register_tensor_conversion_function,
    register_tensor_like,
)
from tensorconv.tracing import function, specialize

__all__ = [
    "CORE",
    "CORE_REASON",
    "APIInfo",
    "AllocationError",
    "ArgumentError",
    "ArgumentTypeError",
    "ArgumentValueError",
    "Collator",
    "ConversionError",
    "DeviceError",
    "EagerError",
    "EagerTensor",
    "ExportError",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "IndexingError",
    "NestingError",
    "OpDef",
    "Operation",
    "Pack",
    "Pad",
    "RetracingWarning",
    "Session",
    "ShapeError",
    "SpecError",
    "StateError",
    "StructureError",
    "StructureKeyError",
    "StructureTypeError",
    "SymbolicError",
    "SymbolicTensor",
    "Tensor",
    "TensorConverter",
    "TensorShape",
    "TensorSpec",
    "TensorconvError",
    "TracingError",
    "Variable",
    "__version__",
    "api",
    "asarray",
    "concat",
    "constant",
    "convert",
    "convert_n_to_tensor",
    "convert_to_tensor",
    "executing_eagerly",
    "function",
    "is_tensor",
    "nest",
    "observe",
    "placeholder",
    "prefetch",
    "promote",
    "register_op",
    "register_tensor_conversion_function",
    "register_tensor_like",
    "specialize",
    "stack",
    "stack_columns",
    "tree",
    "unstack",
]
