"""`compile_plan`: the meaning of the options for each field of one structure.

A plan holds no class and no array, and only those container keys that the options mention.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.batching._options import (
    CONCAT,
    STACK,
    Options,
    get_added_keys,
    make_option_error,
)
from tensorconv.batching._ragged_options import Pack, Pad, get_axes, get_axis_rules
from tensorconv.conversion.dtypes import DType
from tensorconv.errors import Path, describe
from tensorconv.nest._handlers import Node

# The kinds of derived array. Each indexes `FieldPlan.derived_indices`.
MASK, LENGTHS = range(2)
OFFSETS, POSITIONS, SEGMENTS = range(3)

_ARGUMENT_NAMES = {"pad": ("mask", "lengths"), "pack": ("offsets", "positions", "segments")}
_NAMED = sys.maxsize


class FieldPlan(NamedTuple):
    """What the options require of one array of the result.

    Attributes:
        missing: The fill value for nulls, or `...`.
        is_named: Whether `dtype`, `spec` or `out` names the field, which makes any value data.
        spec_shape: The shape of one row, if a spec gives it.
        expected_shape: The shape that the spec requires of the batched array.
        buffer_index: The index of the field's `out` array in the buffers of the call, or -1.
        is_ragged: Whether `pad` or `pack` names the field itself, and not a container around it.
        is_placeholder: Whether a derived array replaces the field if it is `None` in every row.
        moves_batch_axis: Whether the option `axis` applies.
        group_index: Shared by the fields of one `Pad.group`, or -1.
        derived_indices: For each kind of derived array, its index in `BatchPlan.derived`, or -1.
        item_options: The partial `dtype` and `missing` for the items of a list of mappings.
    """

    dtype: DType | None = None
    missing: Any = ...
    is_named: bool = False
    has_spec: bool = False
    spec_shape: tuple[int | None, ...] | None = None
    expected_shape: tuple[int | None, ...] | None = None
    buffer_index: int = -1
    pad: Pad | None = None
    pack: Pack | None = None
    is_ragged: bool = False
    is_kept: bool = False
    is_optional: bool = False
    is_placeholder: bool = False
    moves_batch_axis: bool = True
    group_index: int = -1
    derived_indices: tuple[int, ...] = (-1, -1, -1)
    item_options: dict[str, Any] | None = None

    @property
    def keeps_none(self) -> bool:
        """Whether the field stays `None` if it is `None` in every row."""
        return not self.is_named or (not self.has_spec and self.missing is ...)

    @property
    def allows_null_rows(self) -> bool:
        """Whether a row that is `None` counts as empty when the field is padded or packed."""
        return self.is_optional or self.missing is not ...


class DerivedPlan(NamedTuple):
    """An array that a `Pad` or a `Pack` adds beside its field, such as a mask.

    Attributes:
        output_index: The index of its `FieldPlan`. That of a new key follows those of the leaves.
        option_name: `"pad"` or `"pack"`.
        argument_name: The argument of the `Pad` or `Pack` that gives `key`.
        error_reason: Why it cannot be added. It is raised only if the array is computed.
    """

    key: Any
    parent_path: Path
    output_index: int
    option_name: str
    argument_name: str
    error_reason: str


class BatchPlan(NamedTuple):
    """The plans of all arrays of the result.

    Attributes:
        fields: One for each leaf and then for each new key, or a single one if `is_uniform`.
    """

    fields: tuple[FieldPlan, ...]
    derived: tuple[DerivedPlan, ...] = ()
    is_uniform: bool = False

    def get_field(self, index: int) -> FieldPlan:
        """Return the plan of the output at `index`."""
        return self.fields[0 if self.is_uniform else index]

    @property
    def is_cacheable(self) -> bool:
        """Whether the structure key determines the paths of the derived arrays."""
        return all(type(step) in (str, int) for each in self.derived for step in each.parent_path)


class _Entry(NamedTuple):
    """An option value for a field, and the index of the node that it was given for."""

    value: Any
    origin: int = _NAMED


class _Structure:
    """The paths and parents of the nodes and leaves of a record."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.node_paths: list[Path] = []
        self.node_indices: dict[tuple[int, Any], int] = {}
        leaves: list[tuple[int, Path]] = []
        pending: list[tuple[int, Path]] = [(-1, ())]
        for index, node in enumerate(nodes):
            leaves += [pending.pop() for _ in range(node.leaves_before)]
            parent, path = pending.pop()
            self.node_paths.append(path)
            self.node_indices[parent, path[-1] if path else None] = index
            pending += [(index, (*path, key)) for key in reversed(node.keys)]
        leaves += reversed(pending)
        self.parents = [parent for parent, _ in leaves]
        self.paths = [path for _, path in leaves]
        self.leaf_indices = {
            (parent, path[-1]): index for index, (parent, path) in enumerate(leaves) if path
        }

    def broadcast_option(
        self, option: Any
    ) -> tuple[list[_Entry], list[_Entry], dict[tuple[int, Any], Any]]:
        """Return the entries of the leaves and of the nodes, and those that match no child."""
        leaf_entries: list[_Entry] = []
        node_entries: list[_Entry] = []
        unmatched = {}
        pending = [_Entry(option)]
        for index, node in enumerate(self.nodes):
            leaf_entries += [pending.pop() for _ in range(node.leaves_before)]
            node_entries.append(entry := pending.pop())
            if type(entry.value) is dict:
                children = dict(entry.value)
                pending += [_Entry(children.pop(key, None)) for key in reversed(node.keys)]
                unmatched.update({(index, key): child for key, child in children.items()})
            else:
                pending += [_Entry(entry.value, min(entry.origin, index))] * node.arity
        return leaf_entries + pending[::-1], node_entries, unmatched


def compile_uniform_plan(options: Options) -> BatchPlan:
    """Return the plan for any container, given that `options.is_uniform`."""
    if options.pad is not None and options.pack is not None:
        raise make_option_error("pack", (), "pad names the same fields")
    field = FieldPlan(
        options.dtype,
        ... if options.missing is None else options.missing,
        pad=options.pad,
        pack=options.pack,
        is_optional=options.optional is True,
    )
    return BatchPlan((field,), is_uniform=True)


def compile_plan(options: Options, nodes: Sequence[Node]) -> BatchPlan:
    """Return the plan for a record that has the containers `nodes`.

    Raises:
        ArgumentError: An option does not match the record, or two options conflict.
    """
    return _PlanCompiler(options, _Structure(nodes)).build_plan()


class _PlanCompiler:
    """Collects the attributes of each `FieldPlan`, one option at a time."""

    def __init__(self, options: Options, structure: _Structure) -> None:
        self.options, self.structure = options, structure
        self.paths = list(structure.paths)
        self.fields: list[dict[str, Any]] = [{} for _ in self.paths]
        self.derived: list[DerivedPlan] = []
        self.derived_indices: dict[tuple[int, Any], int] = {}
        self.packed_outputs: set[int] = set()
        self.named_dtypes: dict[int, DType] = {}
        leaf_entries, self.optional_nodes, _ = structure.broadcast_option(options.optional)
        for field, entry in zip(self.fields, leaf_entries, strict=True):
            field["is_optional"] = entry.value is True

    def build_plan(self) -> BatchPlan:
        self._assign_ragged_options()
        self._assign_groups()
        self._add_derived_arrays()
        for index, entry in self._match_option("missing"):
            self.fields[index]["missing"] = entry.value
        for index, entry in self._match_option("dtype"):
            if entry.origin == _NAMED:
                self._set_dtype(index, entry.value, "dtype")
            elif not self.fields[index].get("is_placeholder"):
                self.fields[index]["dtype"] = entry.value
        for index, entry in self._match_option("spec"):
            self._set_spec(index, entry.value.dtype, entry.value.shape)
        for index, entry in self._match_option("out"):
            if entry.origin != _NAMED:
                reason = "each field needs an array of its own"
                raise make_option_error("out", self.paths[index], reason)
            self._set_dtype(index, entry.value.dtype, "out")
            self.fields[index]["buffer_index"] = entry.value.buffer_index
        return BatchPlan(tuple([FieldPlan(**field) for field in self.fields]), tuple(self.derived))

    def _match_option(self, name: str) -> list[tuple[int, _Entry]]:
        """Return each output index for which the option `name` has a value, with that value."""
        if (option := getattr(self.options, name)) is None:
            return []
        leaf_entries, _, unmatched = self.structure.broadcast_option(option)
        entries = list(enumerate(leaf_entries))
        for (parent, key), value in unmatched.items():
            if name in ("dtype", "spec", "out") and (parent, key) in self.derived_indices:
                output_index = self.derived[self.derived_indices[parent, key]].output_index
                entries.append((output_index, _Entry(value)))
            elif not self._is_absent(parent, key, name):
                keys = describe(list(self.structure.nodes[parent].keys))
                reason = f"key {describe(key)} matches nothing among {keys}"
                raise make_option_error(name, self.structure.node_paths[parent], reason)
        matched = []
        for index, entry in entries:
            field = self.fields[index]
            if type(entry.value) is not dict:
                matched += [(index, entry)] * (entry.value is not None)
            elif name in ("dtype", "missing") and field.get("is_ragged"):
                field.setdefault("item_options", {})[name] = entry.value
            else:
                reason = f"keys {describe(list(entry.value))} were given for one field"
                raise make_option_error(name, self.paths[index], f"{reason}: it matches nothing")
        return matched

    def _is_absent(self, parent: int, key: Any, name: str) -> bool:
        """Return whether `key` is optional, or would be added beside an optional field."""
        optional = self.optional_nodes[parent].value
        if optional is True:
            return True
        if type(optional) is not dict:
            return False
        if optional.get(key) is True:
            return True
        for option in (self.options.pad, self.options.pack) if name != "missing" else ():
            for step in self.structure.node_paths[parent]:
                option = option.get(step) if type(option) is dict else option
            for step in optional:
                child = option.get(step) if type(option) is dict else option
                if key is not None and key in get_added_keys(child):
                    return True
        return False

    def _assign_ragged_options(self) -> None:
        """Give each field the one of `pad`, `pack` and `keep` that names it most closely."""
        chosen: dict[int, tuple[str, _Entry]] = {}
        for name in "keep", "pack", "pad":
            for index, entry in self._match_option(name):
                other_name, other = chosen.setdefault(index, (name, entry))
                if other is not entry and other.origin == entry.origin:
                    reason = f"{other_name} names the field too"
                    raise make_option_error(name, self.paths[index], reason)
                if entry.origin > other.origin:
                    chosen[index] = name, entry
        for index, (name, entry) in chosen.items():
            if name == "keep":
                self.fields[index]["is_kept"] = True
            else:
                self.fields[index] |= {name: entry.value, "is_ragged": entry.origin == _NAMED}

    def _assign_groups(self) -> None:
        groups: dict[Any, tuple[int, Pad]] = {}
        for index, field in enumerate(self.fields):
            if (pad := field.get("pad")) is None or pad.group is None:
                continue
            field["group_index"], first = groups.setdefault(pad.group, (len(groups), pad))
            sizes = [[rule[1:] for rule in get_axis_rules(each)] for each in (pad, first)]
            if sizes[0] != sizes[1]:
                reason = (
                    f"the fields of group {describe(pad.group)} must have the same number of "
                    "axes, length, max_length and multiple_of"
                )
                raise make_option_error("pad", self.paths[index], reason)

    def _add_derived_arrays(self) -> None:
        structure = self.structure
        sources = [
            (index, name, field[name], parent)
            for index, (field, parent) in enumerate(
                zip(self.fields, structure.parents, strict=True)
            )
            for name in ("pad", "pack")
            if name in field
        ]
        for index, name, option, parent in sources:
            keys = get_added_keys(option)
            if self.options.operation == CONCAT and parent >= 0 and self.paths[index][-1] in keys:
                continue  # The mask or lengths of the batches, under one pad for all fields.
            indices = [-1, -1, -1]
            for kind, key in enumerate(keys):
                if key is not None:
                    if (parent, key) not in self.derived_indices:
                        self._add_derived_array(index, name, option, kind)
                    indices[kind] = self.derived_indices[parent, key]
                    if (output_index := self.derived[indices[kind]].output_index) != index:
                        self.fields[output_index]["is_placeholder"] = True
            self.fields[index]["derived_indices"] = tuple(indices)

    def _add_derived_array(self, index: int, name: str, option: Any, kind: int) -> None:
        structure = self.structure
        parent, key = structure.parents[index], get_added_keys(option)[kind]
        parent_path = self.paths[index][:-1]
        output_index = structure.leaf_indices.get((parent, key), len(self.fields))
        error_reason = ""
        if output_index == len(self.fields):
            self.fields.append({})
            self.paths.append((*parent_path, key))
            if parent < 0:
                error_reason = "a bare field has no place for a mask, lengths or offsets"
            elif (parent, key) in structure.node_indices:
                error_reason = format_key_conflict(key)
            elif not structure.nodes[parent].is_mapping:
                error_reason = (
                    f"there is no dict around the field to take the key {describe(key)}; give the "
                    "records a field of that name that is None"
                )
        field = self.fields[output_index]
        if name == "pack":
            self.packed_outputs.add(output_index)
            field["dtype"] = np.dtype(np.int32) if kind == OFFSETS else None
        elif kind == LENGTHS:
            field["moves_batch_axis"] = False
        if self.options.operation == CONCAT:
            # The batches may hold the array already: a mask is then padded like its field.
            ordered = sorted(get_axes(option))
            are_sizes_equal = len({rule[1:] for rule in get_axis_rules(option)}) == 1
            is_order_relevant = not are_sizes_equal or option.group is not None
            if kind == MASK and is_order_relevant and ordered[0] < 0 <= ordered[-1]:
                reason = f"to pad this mask, concat needs axes of one sign, got axis={option.axis}"
                raise make_option_error(name, self.paths[index], reason)
            axes = tuple(map(ordered.index, get_axes(option)))
            mask_pad = dataclasses.replace(option, value=False, axis=axes, mask=None, lengths=None)
            field["pad"], field["is_ragged"] = mask_pad if kind == MASK else None, False
            field["group_index"] = self.fields[index].get("group_index", -1) if kind == MASK else -1
        self.derived_indices[parent, key] = len(self.derived)
        self.derived.append(
            DerivedPlan(
                key, parent_path, output_index, name, _ARGUMENT_NAMES[name][kind], error_reason
            )
        )

    def _set_dtype(self, index: int, dtype: DType | None, name: str) -> None:
        """Set the dtype of a field that the option `name` names. Two such options must agree."""
        field = self.fields[index]
        if field.get("is_kept"):
            raise make_option_error(name, self.paths[index], "keep names the field too")
        if dtype is not None:
            if (previous := self.named_dtypes.setdefault(index, dtype)) != dtype:
                reason = f"it is {dtype}, but another option requires {previous}"
                raise make_option_error(name, self.paths[index], reason)
            field["dtype"] = dtype
        field["is_named"] = True

    def _set_spec(self, index: int, dtype: DType | None, shape: Any) -> None:
        self._set_dtype(index, dtype, "spec")
        field = self.fields[index]
        field["has_spec"], field["spec_shape"] = True, shape
        if shape is None or self.options.operation != STACK or index in self.packed_outputs:
            field["expected_shape"] = shape
        elif "pack" in field and shape:
            field["expected_shape"] = None, *shape[1:]
        else:
            field["expected_shape"] = None, *shape


def format_key_conflict(key: Any) -> str:
    """Return the reason for which a derived array cannot take `key`."""
    return f"the records already have {describe(key)}; pad that field too, or choose another key"
