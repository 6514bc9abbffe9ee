"""`Pad` and `Pack`: how the rows of a ragged field become one array."""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from tensorconv.adapters import is_object_scalar
from tensorconv.batching._option_keys import PACK, PAD, RaggedOption, freeze_value
from tensorconv.conversion import convert_fill_value
from tensorconv.errors import ArgumentError, describe

type Sizes = int | tuple[int | None, ...] | None


class AxisRule(NamedTuple):
    """The arguments of a `Pad` for one of its axes."""

    axis: int
    length: int | None
    max_length: int | None
    multiple_of: int

    @property
    def limit(self) -> int | None:
        """The greatest length that a row may keep."""
        return self.max_length if self.length is None else self.length

    def get_padded_size(self, longest: int) -> int:
        """Return the size of the axis, where `longest` does not exceed `limit`."""
        return longest + -longest % self.multiple_of if self.length is None else self.length


@dataclass(frozen=True, slots=True)
class Pad(RaggedOption):
    """How to pad a field whose rows differ in shape.

    `length`, `max_length` and `multiple_of` take one integer, or a tuple with one for each axis.

    Attributes:
        value: The fill value. It must fit the field's dtype.
        side: Where the padding goes.
        length: The length of every padded row. The default is that of the longest row.
        multiple_of: Rounds the longest row's length up. It must divide `length` and `max_length`.
        truncate: What a row that exceeds `length` or `max_length` loses: its end for `True` or
            `"right"`, and its start for `"left"`. With `False`, such a row raises.
        mask: A key beside the field, for a bool array that is false at padding. It has the batch
            axis and the padded axes.
        axis: The axis of one row to pad, or a tuple of axes.
        max_length: Pads to the longest row, up to this length.
        lengths: A key beside the field, for the rows' lengths as int64. Its shape is `(batch,)`,
            or `(batch, len(axis))` for a tuple of axes.
        group: Fields with the same group are padded to the same length.

    >>> tc.stack([{"ids": [7]}, {"ids": [8, 9]}], pad={"ids": tc.Pad(-1, side="left", mask="real")})
    {'ids': array([[-1,  7],
           [ 8,  9]]), 'real': array([[False,  True],
           [ True,  True]])}
    """

    # Pickles store the fields by position, so new fields go last.
    value: Any = 0
    _: KW_ONLY
    side: Literal["left", "right"] = "right"
    length: Sizes = None
    multiple_of: int | tuple[int, ...] = 1
    truncate: bool | Literal["left", "right"] = False
    mask: Hashable | None = None
    axis: int | tuple[int, ...] = 0
    max_length: Sizes = None
    lengths: Hashable | None = None
    group: Hashable | None = None

    def __post_init__(self) -> None:
        if type(self.value) not in (int, float, bool) and not is_object_scalar(self.value):
            convert_fill_value(self.value, "pad")
        if self.side not in ("left", "right"):
            raise ArgumentError(f"side must be 'left' or 'right', got {describe(self.side)}", ())
        if not (
            self.length is self.max_length is None
            and self.truncate is False
            and type(self.axis) is type(self.multiple_of) is int
            and self.multiple_of > 0
        ):
            self._check_sizes()
        key = (
            *(PAD, freeze_value(self.value), self.side, self.length, self.multiple_of),
            *(self.truncate, self.mask, self.axis, self.max_length, self.lengths, self.group),
        )
        _set_key(self, key, self.mask, self.lengths)

    def __setstate__(self, state: list[Any]) -> None:
        for index, field in enumerate(dataclasses.fields(self)):
            value = state[index] if index < len(state) else field.default
            object.__setattr__(self, field.name, value)
        self.__post_init__()

    def _check_sizes(self) -> None:
        for name, minimum in ("axis", None), ("multiple_of", 1), ("length", 0), ("max_length", 0):
            given = getattr(self, name)
            if isinstance(given, tuple | list):
                sizes: Any = tuple([_parse_size(name, size, minimum) for size in given])
                if not sizes or len(sizes) != len(get_axes(self)):
                    message = f"{name} must have one entry for each axis, got {describe(given)}"
                    raise ArgumentError(f"{message} for axis={describe(self.axis)}", ())
            else:
                sizes = _parse_size(name, given, minimum)
            object.__setattr__(self, name, sizes)
        rules = get_axis_rules(self)
        if len({rule.axis for rule in rules}) != len(rules):
            raise ArgumentError(f"axis {self.axis} names an axis twice", ())
        for rule in rules:
            if rule.length is not None and rule.max_length is not None:
                raise ArgumentError("an axis takes either length or max_length, not both", ())
            if rule.limit is not None and rule.limit % rule.multiple_of:
                name = "max_length" if rule.length is None else "length"
                raise ArgumentError(f"{name} {rule.limit} is no multiple of {rule.multiple_of}", ())
        if not isinstance(self.truncate, str):
            object.__setattr__(self, "truncate", bool(self.truncate))
        elif self.truncate not in ("left", "right"):
            message = f"truncate must be a bool, 'left' or 'right', got {describe(self.truncate)}"
            raise ArgumentError(message, ())
        if self.truncate and all(rule.limit is None for rule in rules):
            raise ArgumentError("truncate needs a length or a max_length to truncate to", ())


@dataclass(frozen=True, slots=True, kw_only=True)
class Pack(RaggedOption):
    """Concatenates the rows of a field along their first axis, with no padding or batch axis.

    Each attribute is a key beside the field, for an array that describes the rows.

    Attributes:
        offsets: The start of each row and then the total length, as int32.
        positions: The index of each item within its row, as int64.
        segments: The index of each item's row, as int64.

    >>> tc.stack([{"ids": [5, 6, 7]}, {"ids": [8]}], pack={"ids": tc.Pack(offsets="starts")})
    {'ids': array([5, 6, 7, 8]), 'starts': array([0, 3, 4], dtype=int32)}
    """

    offsets: Hashable | None = None
    positions: Hashable | None = None
    segments: Hashable | None = None

    def __post_init__(self) -> None:
        names = self.offsets, self.positions, self.segments
        _set_key(self, (PACK, *names), *names)

    __setstate__ = Pad.__setstate__


def _set_key(option: RaggedOption, key: tuple[Any, ...], *added_keys: Any) -> None:
    try:
        hash(key)
    except TypeError as error:
        raise ArgumentError(f"the keys in {option} must be hashable: {error}", ()) from None
    for added_key in added_keys:
        if added_key is not None and added_keys.count(added_key) > 1:
            raise ArgumentError(f"{option} uses the key {describe(added_key)} twice", ())
    object.__setattr__(option, "_key", key)


def _parse_size(name: str, size: Any, minimum: int | None) -> int | None:
    if size is None and minimum == 0:
        return None
    if not hasattr(size, "__index__") or (minimum is not None and size < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ArgumentError(f"{name} must be an integer{bound}, got {describe(size)}", ())
    return operator.index(size)


def get_axes(pad: Pad) -> Sequence[int]:
    """Return `pad.axis` as a sequence."""
    return (pad.axis,) if isinstance(pad.axis, int) else pad.axis


def get_axis_rules(pad: Pad) -> list[AxisRule]:
    """Return the arguments of `pad` for each of its axes, in the order of `pad.axis`."""
    axes = get_axes(pad)
    columns = [
        sizes if isinstance(sizes, tuple) else (sizes,) * len(axes)
        for sizes in (pad.length, pad.max_length, pad.multiple_of)
    ]
    return list(map(AxisRule._make, zip(axes, *columns, strict=True)))


def resolve_axes(pad: Pad, rank: int) -> list[int] | None:
    """Return the axes of `pad` as distinct indices below `rank`, or `None` if they are not."""
    axes = [axis + rank if axis < 0 else axis for axis in get_axes(pad)]
    return axes if min(axes) >= 0 and max(axes) < rank and len(set(axes)) == len(axes) else None
