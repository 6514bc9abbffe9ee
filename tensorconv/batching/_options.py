"""The options of one call, decoded from their key, and what they imply for any record."""

import dataclasses
import struct
from typing import Any, NamedTuple

import numpy as np

from tensorconv.batching import _option_keys as tags
from tensorconv.batching._ragged_options import Pack, Pad
from tensorconv.conversion.dtypes import DType
from tensorconv.errors import ArgumentError, Path, describe, make_error

STACK, CONCAT, CONVERT, UNSTACK = range(4)

OPTION_NAMES = ("dtype", "spec", "out", "missing", "pad", "pack", "keep", "optional")
"""The options that may be partial structures, in the order in which a key holds them."""

# How the first record is flattened at one path. The first three are in order of precedence.
ARRAY_LIST_IS_LEAF, SEQUENCE_IS_LEAF, ALWAYS_LEAF, SPLIT_LIST, DEFAULT_RULE = range(5)


class Spec(NamedTuple):
    """The dtype and shape that a spec requires. `None` accepts any."""

    dtype: DType | None
    shape: tuple[int | None, ...] | None


class BufferSlot(NamedTuple):
    """The dtype of an array in `out`, and its index in the buffers of the call."""

    dtype: DType
    buffer_index: int


class Guide(NamedTuple):
    """Where the options overrule the list rule, as a tree that follows the record.

    Attributes:
        rule: What applies to the value itself.
        children: The guides of the children that an option names, by key.
        pads_descendants: Whether a list of arrays at any depth below is one field.
    """

    rule: int
    children: dict[Any, Guide]
    pads_descendants: bool


class Options:
    """The options of a call. A partial structure is a dict, and an absent option is `None`.

    Attributes:
        named_keys: Maps each container key that an option mentions to itself.
        is_uniform: Whether all fields of any container get the same `FieldPlan`.
        is_cacheable: Whether the key of the options is exact.
        plans: The plans that were compiled from these options, by structure key.
    """

    dtype: Any
    spec: Any
    out: Any
    missing: Any
    pad: Any
    pack: Any
    keep: Any
    optional: Any

    def __init__(self, key: tuple[Any, ...]) -> None:
        operation, axis, float_dtype, *keys = key
        self.operation: int = operation
        self.axis: int = axis
        self.float_dtype: DType | None = float_dtype
        self.named_keys: dict[Any, Any] = {}
        self.is_cacheable = self.is_uniform = True
        self.plans: dict[tuple[Any, ...], Any] = {}
        for name, option_key in zip(OPTION_NAMES, keys, strict=True):
            setattr(self, name, self._decode_option(option_key, name, ()))
        if self.pack is not None and axis:
            raise ArgumentError("pack cannot be combined with axis: it makes no batch axis", ())
        self.guide = build_guide(self)

    def _decode_option(self, key: Any, name: str, path: Path) -> Any:
        if key is None:
            return None
        if type(key) is tuple and key[0] == tags.PARTIAL:
            self.is_uniform = False
            self.named_keys.update(zip(key[1::2], key[1::2], strict=True))
            children = {}
            for step, child in zip(key[1::2], key[2::2], strict=True):
                children[step] = self._decode_option(child, name, (*path, step))
            return children
        if type(key) is tuple and key[0] == tags.INVALID:
            raise make_option_error(name, path, key[1])
        value = self._decode_value(key)
        if name == "pack":
            if type(value) is bool:
                value = Pack() if value else None
            elif type(value) is not Pack:
                reason = f"expected a Pack or True, got {describe(value)}"
                raise make_option_error(name, path, reason)
        elif isinstance(value, Pack) or (isinstance(value, Pad) and name != "pad"):
            raise make_option_error(name, path, f"expected a fill value, got {describe(value)}")
        elif name == "pad" and type(value) is not Pad:
            value = Pad(value)
        added_keys = [each for each in get_added_keys(value) if each is not None]
        self.named_keys.update(zip(added_keys, added_keys, strict=True))
        if added_keys or name in ("spec", "out") or (name == "pad" and value.group is not None):
            self.is_uniform = False
        return value

    def _decode_value(self, key: Any) -> Any:
        match key:
            case (tags.LITERAL | tags.BOOL, value):
                return value
            case (tags.FLOAT, bits):
                return struct.unpack("d", bits)[0]
            case (tags.SCALAR, dtype, bits):
                return np.frombuffer(bits, dtype)[0]
            case (tags.SPEC, dtype, shape):
                return Spec(dtype, shape)
            case (tags.BUFFER, dtype, index):
                return BufferSlot(dtype, index)
            case (tags.PAD, value, *arguments):
                names = [field.name for field in dataclasses.fields(Pad)][1:]
                return Pad(self._decode_value(value), **dict(zip(names, arguments, strict=True)))
            case (tags.PACK, offsets, positions, segments):
                return Pack(offsets=offsets, positions=positions, segments=segments)
            case (tags.UNCACHEABLE, wrapper):
                self.is_cacheable = False
                return wrapper.value
        return key


def get_added_keys(option: Any) -> tuple[Any, ...]:
    """Return the keys of the arrays that a `Pad` or a `Pack` can add, with `None` for absent."""
    if type(option) is Pad:
        return option.mask, option.lengths
    return (option.offsets, option.positions, option.segments) if type(option) is Pack else ()


def make_option_error(name: str, path: Path, reason: str) -> ArgumentError:
    """Return the error for the entry at `path` in the option `name`."""
    return make_error(ArgumentError, name, path, reason)


def build_guide(options: Options, forced_leaves: Any = None) -> Guide | None:
    """Return the guide for `options`, or `None` if the list rule alone finds the fields.

    `forced_leaves` is a partial structure of `True`, like `options.keep`.
    """
    leaf_options = [options.keep, forced_leaves]
    guide = _build_guide([options.pad, options.pack], leaf_options, options.spec, False)
    if guide is not None and guide.rule < ALWAYS_LEAF:
        return guide._replace(rule=DEFAULT_RULE)  # One pad for all fields does not name the root.
    return guide


def _build_guide(
    ragged_options: list[Any], leaf_options: list[Any], spec: Any, is_inherited: bool
) -> Guide | None:
    if type(spec) is Spec or any(option is True for option in leaf_options):
        return Guide(ALWAYS_LEAF, {}, False)
    is_named = any(isinstance(option, Pad | Pack) for option in ragged_options)
    if is_named:
        rule = SEQUENCE_IS_LEAF
    elif is_inherited:
        rule = ARRAY_LIST_IS_LEAF
    else:
        rule = DEFAULT_RULE
    if type(spec) is dict and not is_named:
        rule = SPLIT_LIST
    options = [*ragged_options, *leaf_options, spec]
    children = {}
    for key in {key: None for option in options if type(option) is dict for key in option}:
        first, second, *flags, child_spec = [
            option.get(key) if type(option) is dict else None for option in options
        ]
        child = _build_guide([first, second], flags, child_spec, is_named or is_inherited)
        if child is not None:
            children[key] = child
    if rule == DEFAULT_RULE and not children:
        return None
    return Guide(rule, children, is_named or is_inherited)
