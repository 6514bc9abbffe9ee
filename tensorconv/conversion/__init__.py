"""Exact conversion of one value to an array."""

from typing import TYPE_CHECKING

from tensorconv import _backend
from tensorconv.conversion._builder_py import ConversionRequest as ConversionRequest
from tensorconv.conversion._builder_py import allocate_array as allocate_array
from tensorconv.conversion._builder_py import assemble_array as assemble_array
from tensorconv.conversion._builder_py import convert_fill_value as convert_fill_value
from tensorconv.conversion._promote_py import as_copy_mode as as_copy_mode
from tensorconv.conversion._promote_py import is_result_array as is_result_array
from tensorconv.conversion._reader_py import Chunk as Chunk
from tensorconv.conversion._reader_py import Region as Region
from tensorconv.conversion._reader_py import ValueReader as ValueReader
from tensorconv.conversion._sources_py import SourceCache as SourceCache
from tensorconv.conversion._sources_py import get_source_shape as get_source_shape

if TYPE_CHECKING or not _backend.COMPILED:
    from tensorconv.conversion._cast_py import cast_checked as cast_checked
    from tensorconv.conversion._cast_py import cast_into as cast_into
    from tensorconv.conversion._promote_py import asarray
    from tensorconv.conversion._promote_py import convert_value as convert_value
else:
    from tensorconv.conversion._cast_c import cast_checked as cast_checked
    from tensorconv.conversion._cast_c import cast_into as cast_into
    from tensorconv.conversion._promote_c import asarray
    from tensorconv.conversion._promote_c import convert_value as convert_value

__all__ = ["asarray"]

_backend.set_public_module(globals())
