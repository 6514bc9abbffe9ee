"""The rule that decides whether the elements of several values may be paired by position."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from tensorconv.adapters.lookup import get_adapter
from tensorconv.adapters.results import Attribute, Labels
from tensorconv.errors import describe

_LABELS_HINT = "select the same labels in one order, or pass plain arrays to pair by position"


class MetadataConflict(NamedTuple):
    """Metadata of one value that contradicts that of the earlier value at `first_location`."""

    description: str
    first_description: str
    first_location: Any
    hint: str

    def format_reason(self, first_name: str) -> str:
        """Return the message, given the formatted path of `first_location`."""
        return (
            f"it has {self.description}, but {first_name} has {self.first_description}; {self.hint}"
        )


def _count_labels(labels: list[Any]) -> Hashable:
    """Return a key that is equal for all permutations of `labels`."""
    try:
        return frozenset(Counter(labels).items())
    except TypeError:  # pandas allows unhashable labels.
        return frozenset(Counter(map(repr, labels)).items())


class _AxisLabels:
    """The labels that the values added so far have along one axis of the result."""

    def __init__(self) -> None:
        self._previous: Labels | None = None
        self._first_strict: tuple[Labels, Any] | None = None
        self._unhashed: list[tuple[Labels, Any]] = []
        self._by_multiset: dict[Hashable, tuple[list[Any], Labels, Any]] = {}

    def add(self, labels: Labels, location: Any, is_joined: bool) -> tuple[Labels, Any] | None:
        """Return the earlier labels that contradict `labels`, and their location, if any."""
        previous, self._previous = self._previous, labels
        if (
            previous is not None
            and previous.axis_kind == labels.axis_kind
            and labels.equals(previous)
        ):
            return None
        if labels.is_strict(is_joined):
            if self._first_strict is None:
                self._first_strict = labels, location
            elif not labels.equals(self._first_strict[0]):
                return self._first_strict
        self._unhashed.append((labels, location))
        # A permutation needs two sequences, of which one is unsorted. Until then none is hashed.
        if not self._by_multiset and (
            previous is None or (labels.is_sorted() and previous.is_sorted())
        ):
            return None
        unhashed, self._unhashed = self._unhashed, []
        for current, current_location in unhashed:
            items = current.to_list()
            first_items, first, first_location = self._by_multiset.setdefault(
                _count_labels(items), (items, current, current_location)
            )
            if items != first_items:
                return first, first_location
        return None


class MetadataChecker:
    """Compares the metadata of the values that go into one array, or into one set of rows.

    Args:
        joined_axis: The axis of the result along which the values are concatenated. Labels may
            differ along it.
        only_axis: The one axis of the result whose labels are compared, for values that are
            different fields. Attributes, such as units, are then ignored.
    """

    def __init__(self, joined_axis: int | None = None, only_axis: int | None = None) -> None:
        self._joined_axis, self._only_axis = joined_axis, only_axis
        self._attributes: dict[str, tuple[Attribute, Any]] = {}
        self._axes: dict[int, _AxisLabels] = {}

    def add(self, value: Any, first_axis: int, location: Any) -> MetadataConflict | None:
        """Compare `value`, whose axis 0 is `first_axis` of the result, with the earlier values."""
        get_metadata = get_adapter(type(value)).get_metadata
        for item in get_metadata(value) if get_metadata is not None else ():
            if type(item) is Attribute:
                conflict = self._add_attribute(item, location)
            else:
                conflict = self._add_labels(item, first_axis + item.axis, location)
            if conflict is not None:
                return conflict
        return None

    def _add_attribute(self, attribute: Attribute, location: Any) -> MetadataConflict | None:
        if self._only_axis is not None:
            return None
        first, first_location = self._attributes.setdefault(attribute.name, (attribute, location))
        if first is attribute or attribute.value == first.value:
            return None
        description = f"the {attribute.name} {describe(attribute.value)}"
        return MetadataConflict(description, describe(first.value), first_location, attribute.hint)

    def _add_labels(self, labels: Labels, axis: int, location: Any) -> MetadataConflict | None:
        if axis == self._joined_axis or self._only_axis not in (None, axis):
            return None
        if (axis_labels := self._axes.get(axis)) is None:
            axis_labels = self._axes[axis] = _AxisLabels()
        is_joined = self._joined_axis is not None or self._only_axis is not None
        if (earlier := axis_labels.add(labels, location, is_joined)) is None:
            return None
        description = f"the labels {describe(labels.to_list())}"
        first_description = describe(earlier[0].to_list())
        return MetadataConflict(description, first_description, earlier[1], _LABELS_HINT)
