"""The inverse of padding and packing: the rows of a field, from its mask, lengths or offsets."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorconv.adapters.device_lookup import download_arrays, find_device
from tensorconv.batching._containers import get_children, is_mapping, rebuild_container
from tensorconv.batching._lookup_py import flatten_record, get_options
from tensorconv.batching._options import STACK, UNSTACK, get_added_keys, make_option_error
from tensorconv.batching._ragged_options import Pack, Pad, get_axes, resolve_axes
from tensorconv.conversion import ConversionRequest, convert_value
from tensorconv.conversion.diagnostics import ErrorLocation
from tensorconv.conversion.dtypes import Array
from tensorconv.errors import ConversionError, Path, describe, make_error
from tensorconv.nest import _classify, _treedef
from tensorconv.nest._diagnostics import IsLeaf
from tensorconv.nest._handlers import RECORDS, TEMPLATES
from tensorconv.nest._value_kinds import ARRAY, NUMBER


def restore_rows(
    batch: Any, axis: int, option_values: tuple[Any, ...], is_leaf: IsLeaf
) -> tuple[Any, dict[Path, list[Any]]]:
    """Return `batch` without the keys that `pad` and `pack` added, and their fields' rows by path.

    Those fields are `None` in the returned batch. `option_values` holds the arguments `pad`,
    `pack`, `keep` and `optional`.
    """
    options = get_options(STACK, axis, None, (None, None, None, None, *option_values), [])
    flatten_record(batch, options.guide, UNSTACK, is_leaf)  # It raises for a cycle.
    restorer = _RowRestorer(axis, is_leaf)
    if get_children(batch) is None:
        name = "pack" if options.pad is None else "pad"
        raise make_option_error(name, (), "a bare array has no mask, lengths or offsets")
    entries = _Entries(options.pad, options.pack, options.keep, options.optional)
    return restorer.restore_container(batch, (), entries, None), restorer.rows


class _Entries(NamedTuple):
    """The entries of the options at one path."""

    pad: Any
    pack: Any
    keep: Any
    optional: Any

    def get_child_entries(self, key: Any) -> _Entries:
        """Return the entries for the child at `key`."""
        entries = _Entries(*[each.get(key) if type(each) is dict else None for each in self])
        return entries._replace(optional=True) if self.optional is True else entries

    def select_option(self, path: Path) -> Pad | Pack | None:
        """Return the `Pad` or the `Pack` that names `path` itself."""
        if type(self.pad) is Pad and type(self.pack) is Pack:
            raise make_option_error("pad", path, "pack names the field too")
        return self.pad if type(self.pad) is Pad else self.pack if type(self.pack) is Pack else None


class _RowRestorer:
    """Follows the options through a batch, and collects the rows of the fields that they name."""

    def __init__(self, axis: int, is_leaf: IsLeaf) -> None:
        self.axis, self.is_leaf = axis, is_leaf
        self.rows: dict[Path, list[Any]] = {}

    def restore_container(
        self, container: Any, path: Path, entries: _Entries, inherited: Pad | Pack | None
    ) -> Any:
        """Return a copy of `container`, the value at `path`."""
        children = get_children(container)
        assert children is not None
        for name, option in ("pad", entries.pad), ("pack", entries.pack):
            for key in option.keys() - children.keys() if type(option) is dict else ():
                if entries.get_child_entries(key).optional is not True:
                    reason = f"key {describe(key)} matches nothing among {describe(list(children))}"
                    raise make_option_error(name, path, reason)
        inherited = entries.select_option(path) or inherited
        named = {
            key: entries.get_child_entries(key).select_option((*path, key)) for key in children
        }
        added_keys = {key for each in (inherited, *named.values()) for key in get_added_keys(each)}
        added_keys.discard(None)
        result: dict[Any, Any] = {}
        for key, child in children.items():
            option, child_path = named[key] or inherited, (*path, key)
            child_entries, rows = entries.get_child_entries(key), None
            if key in added_keys:
                result |= {} if is_mapping(container) else {key: None}
                continue
            if child_entries.keep is True or not (option or any(child_entries[:2])):
                pass
            elif (self.is_leaf is not None and self.is_leaf(child)) or get_children(child) is None:
                if option is not None and _classify.get_value_kinds((child,)) & (ARRAY | NUMBER):
                    rows = self._cut_field(child, child_path, option, children, named[key] is None)
            elif named[key] and is_mapping(child) and _has_layout(option, children, child):
                rows = self._cut_mappings(child, child_path, option, children)
            else:
                child = self.restore_container(child, child_path, child_entries, inherited)
            if rows is not None:
                self.rows[child_path] = rows
            result[key] = child if rows is None else None
        return rebuild_container(container, result, path)

    def _cut_mappings(
        self, mapping: Any, path: Path, option: Any, siblings: dict[Any, Any]
    ) -> list[Any]:
        """Return each row as a list of mappings, from one padded or packed array per key."""
        leaves, treedef = _treedef.flatten_structure(
            _treedef.TreeDefBase, mapping, RECORDS | TEMPLATES, None
        )
        columns = []
        for leaf, leaf_path in zip(leaves, _treedef.get_leaf_paths(treedef), strict=True):
            if type(leaf) is not list:
                leaf = self._cut_field(leaf, (*path, *leaf_path), option, siblings, False)
            columns.append(leaf)
        return [
            [treedef.unflatten(values) for values in zip(*row, strict=False)]
            for row in zip(*columns, strict=True)
        ]

    def _cut_field(
        self, value: Any, path: Path, option: Any, siblings: dict[Any, Any], is_inherited: bool
    ) -> list[Any] | None:
        """Return the rows of one field, or `None` if an option for all fields skipped it."""
        device = find_device(value)
        device = device if device and device.get_dtype(value) is not None else None
        array = _read_array(value, path) if device is None else value
        name = "pad" if type(option) is Pad else "pack"
        axes = resolve_axes(option, array.ndim - 1) if name == "pad" else [0] * bool(array.ndim)
        if not axes and (is_inherited or (name == "pad" and array.ndim == 1)):
            return None
        if not axes:
            raise _make_field_error(path, f"it has shape {array.shape}, which {name} cannot give")
        keys = (option.mask, option.lengths) if name == "pad" else (option.offsets,)
        if all(key is None for key in keys):
            required = "a mask or lengths" if name == "pad" else "offsets"
            raise make_option_error(name, path, f"unstack needs {required} to cut the rows by")
        layout = []
        for key in keys:
            if key is not None and siblings.get(key) is None:
                raise make_option_error(name, path, f"the batch has no key {describe(key)}")
            layout.append(None if key is None else _read_array(siblings[key], (*path[:-1], key)))
        if name == "pack":
            return _cut_packed(array, path, layout[0], is_inherited)
        if not -array.ndim <= self.axis < array.ndim:
            raise _make_field_error(path, f"it has no batch axis {self.axis}")
        mask, lengths = layout
        if mask is not None and self.axis and -mask.ndim <= self.axis < mask.ndim:
            mask = np.moveaxis(mask, self.axis, 0)
        array = (np.moveaxis if device is None else device.move_axis)(array, self.axis, 0)
        return _cut_padded(array, path, option, axes, mask, lengths)


def _has_layout(option: Any, siblings: dict[Any, Any], mapping: Any) -> bool:
    """Return whether the derived arrays lie beside `mapping`, as they do for a list of mappings."""
    keys = [key for key in get_added_keys(option) if key is not None]
    return bool(keys) and all(key in siblings and key not in mapping for key in keys)


def _read_array(value: Any, path: Path) -> Array:
    location = ErrorLocation("batch", has_options=False).descend(path)
    (value,) = download_arrays([value], [find_device(value)])
    return convert_value(value, ConversionRequest(), location)


def _make_field_error(path: Path, reason: str) -> ConversionError:
    return make_error(ConversionError, "batch", path, reason)


def _cut_packed(array: Array, path: Path, offsets: Any, is_inherited: bool) -> list[Any] | None:
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise _make_field_error(path, f"its offsets must be 1-D integers, got {describe(offsets)}")
    bounds = offsets.tolist()
    if is_inherited and array.ndim == 1 and len(array) == len(bounds) - 1:
        if len(array) != bounds[-1]:
            return None
        reason = "it may hold one item per row or be packed; name the packed fields in pack"
        raise _make_field_error(path, reason)
    if bounds[0] != 0 or bounds[-1] != len(array) or bounds != sorted(bounds):
        reason = f"its offsets must rise from 0 to its length, {len(array)}, got {describe(bounds)}"
        raise _make_field_error(path, reason)
    return [array[start:end] for start, end in pairwise(bounds)]


def _cut_padded(
    array: Array, path: Path, pad: Pad, axes: list[int], mask: Any, lengths: Any
) -> list[Any]:
    sizes = [array.shape[axis + 1] for axis in axes]
    ordered_axes = sorted(axes)
    if mask is not None:
        expected = (len(array), *[array.shape[axis + 1] for axis in ordered_axes])
        if mask.shape != expected:
            raise _make_field_error(path, f"its mask has shape {mask.shape}, expected {expected}")
        mask = mask.astype(bool, copy=False)
    if lengths is None:
        lengths = np.stack([_count_items(mask, ordered_axes.index(axis), pad) for axis in axes], 1)
    elif lengths.dtype.kind not in "iu" or lengths.size != len(array) * len(get_axes(pad)):
        raise _make_field_error(path, f"its lengths do not fit its shape: {describe(lengths)}")
    lengths = lengths.reshape(len(array), len(axes))
    if ((lengths < 0) | (lengths > sizes)).any():
        raise _make_field_error(path, f"its lengths must lie between 0 and {sizes}")
    are_boxes = [True] * len(array)
    if mask is not None:
        counts = mask.sum(axis=tuple(range(1, mask.ndim)))
        are_boxes = (counts == lengths.prod(axis=1)).tolist()
    rows: list[Any] = []
    slices: list[Any] = [slice(None)] * (ordered_axes[-1] + 1)
    for row, row_lengths in enumerate(lengths.tolist()):
        for axis, size, length in zip(axes, sizes, row_lengths, strict=True):
            slices[axis] = slice(size - length, size) if pad.side == "left" else slice(length)
        box: Any = array[row, *slices]
        if not are_boxes[row]:
            if len(axes) == 1 or len(axes) != len(slices):
                reason = f"its mask is not that of padding on the {pad.side}, in row {row}"
                raise _make_field_error(path, reason)
            box = _cut_nested(box, mask[row, *slices], pad)
        rows.append(box)
    return rows


def _count_items(mask: Array, axis: int, pad: Pad) -> Array:
    """Return each row's length on one axis of `mask`, up to its item nearest to the padding."""
    other_axes = tuple(each for each in range(1, mask.ndim) if each != axis + 1)
    present = mask.any(axis=other_axes) if other_axes else mask
    counts = np.arange(1, present.shape[1] + 1)
    lengths: Array = (present * (counts[::-1] if pad.side == "left" else counts)).max(1, initial=0)
    return lengths


def _cut_nested(box: Array, mask: Array, pad: Pad) -> list[Any]:
    """Return nested lists of arrays for a row that is ragged within itself."""
    items = []
    lengths = _count_items(mask, 0, pad).tolist()
    for item, item_mask, length in zip(box, mask, lengths, strict=True):
        span = slice(len(item) - length, None) if pad.side == "left" else slice(length)
        is_box = item_mask[span].all()
        items.append(
            item[span]
            if is_box or item_mask.ndim == 1
            else _cut_nested(item[span], item_mask[span], pad)
        )
    return items
