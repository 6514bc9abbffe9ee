"""The state of one call that the per-field fallback and the final steps share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorconv.adapters.base_device import Device
from tensorconv.batching._option_keys import Buffer
from tensorconv.batching._options import CONCAT, CONVERT, STACK, Options, make_option_error
from tensorconv.batching._plan import BatchPlan
from tensorconv.batching._records import ForcedLeaves
from tensorconv.conversion import ConversionRequest
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import ArgumentError, Path, describe
from tensorconv.nest import _treedef
from tensorconv.nest._diagnostics import IsLeaf

_ROOTS = {STACK: "records", CONCAT: "batches", CONVERT: "structure"}


class BatchContext:
    """One call of `stack`, `concat` or `convert`.

    Attributes:
        source_cache: What the adapters have read, so that no value is read twice.
        derived_arrays: For each of `plan.derived`, `None` until a field computes it, and then
            the index of that field and the array.
        columns: For each field, its values in all rows. Only `concat` keeps them.
        group_lengths: The greatest row lengths in each `Pad.group`, by group index.
        output_devices: The device of each output whose rows are on one, and which stays there.
        relocate: For the fields nested in one field, maps their error paths to the records'.
    """

    def __init__(
        self,
        options: Options,
        plan: BatchPlan,
        treedef: _treedef.TreeDefBase,
        is_leaf: IsLeaf,
        exporter: Any,
        buffers: list[Buffer],
        source_cache: dict[Any, Any],
        derived_arrays: list[Any],
    ) -> None:
        self.options, self.plan, self.treedef = options, plan, treedef
        self.is_leaf, self.exporter, self.buffers = is_leaf, exporter, buffers
        self.source_cache, self.derived_arrays = source_cache, derived_arrays
        self.root = _ROOTS[options.operation]
        self.copy: bool | None = None
        self.columns: list[Any] = []
        self.forced_leaves: ForcedLeaves = {}
        self.group_lengths: dict[int, list[int]] = {}
        self.output_devices: dict[int, Device] = {}
        self.relocate: Callable[[Path, Path], Path] | None = None
        self._paths: list[Path] | None = None

    def get_path(self, index: int) -> Path:
        """Return the path of the output at `index` within one record."""
        if self._paths is None:
            self._paths = _treedef.get_leaf_paths(self.treedef)
            added = [each for each in self.plan.derived if each.output_index >= len(self._paths)]
            self._paths += [(*each.parent_path, each.key) for each in added]
        return self._paths[index]

    def get_location(self, index: int, ragged_hint: str | Callable[[], str] = "") -> ErrorLocation:
        """Return the location of the output at `index`, whose first axis counts any records."""
        row_rank = int(self.options.operation != CONVERT)

        def get_error_path(steps: Path) -> Path:
            if self.relocate is not None:
                return self.relocate(self.get_path(index), steps)
            return *steps[:row_rank], *self.get_path(index), *steps[row_rank:]

        has_options = self.options.operation != CONCAT
        return ErrorLocation(self.root, get_error_path, ragged_hint, has_options)

    def make_request(self, index: int) -> ConversionRequest:
        """Return the conversion options of the output at `index`."""
        field = self.plan.get_field(index)
        return ConversionRequest(field.dtype, self.options.float_dtype, field.missing, self.copy)

    def make_option_error(self, index: int, name: str, reason: str) -> ArgumentError:
        """Return the error for the entry of the output at `index` in the option `name`."""
        return make_option_error(name, self.get_path(index), reason)

    def get_row_shape(self, index: int) -> tuple[int | None, ...] | None:
        """Return the shape of one row of the output at `index`, if `out` or `spec` gives it."""
        field = self.plan.get_field(index)
        if field.buffer_index < 0:
            return field.spec_shape
        shape: list[int | None] = list(self.buffers[field.buffer_index][1].shape)
        if field.pack is not None and shape:
            shape[0] = None
        elif -len(shape) <= self.options.axis < len(shape):
            del shape[self.options.axis]
        return tuple(shape)

    def store_derived(self, index: int, kind: int, make_array: Callable[[], Array]) -> None:
        """Store the derived array `kind` of the field at `index`, if the field requests it."""
        if (derived_index := self.plan.get_field(index).derived_indices[kind]) < 0:
            return
        array, previous = make_array(), self.derived_arrays[derived_index]
        if previous is None:
            self.derived_arrays[derived_index] = index, array
        elif not np.array_equal(previous[1], array):
            derived = self.plan.derived[derived_index]
            reason = (
                f"another field has other lengths and the same {derived.argument_name} key, "
                f"{describe(derived.key)}"
            )
            raise self.make_option_error(index, derived.option_name, reason)
