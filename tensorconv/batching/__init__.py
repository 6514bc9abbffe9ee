"""Conversion of whole structures, and batching."""

from typing import TYPE_CHECKING

from tensorconv._backend import COMPILED, set_public_module
from tensorconv.batching._batch_py import check_options as check_options
from tensorconv.batching._ragged_options import Pack, Pad

if TYPE_CHECKING or not COMPILED:
    from tensorconv.batching._batch_py import concat, convert, stack, stack_columns
    from tensorconv.batching._batch_py import stack_into as stack_into
    from tensorconv.batching._split_py import unstack
else:
    from tensorconv.batching._batch_c import concat, convert, stack, stack_columns
    from tensorconv.batching._batch_c import stack_into as stack_into
    from tensorconv.batching._split_c import unstack

__all__ = ["Pack", "Pad", "concat", "convert", "stack", "stack_columns", "unstack"]
set_public_module(globals())
