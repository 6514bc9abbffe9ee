"""Op signatures: declare the parameters of a kernel, and each call is converted and checked."""

from typing import TYPE_CHECKING

from tensorconv._backend import COMPILED, set_public_module

if TYPE_CHECKING or not COMPILED:
    from tensorconv.signatures import _binding_py as _binding
else:
    from tensorconv.signatures import _binding_c as _binding  # noqa: F401

from tensorconv.signatures.decorators import api
from tensorconv.signatures.info import APIInfo
from tensorconv.signatures.op_defs import OpDef
from tensorconv.signatures.ops import register_op

__all__ = ["APIInfo", "OpDef", "api", "register_op"]

set_public_module(globals())
