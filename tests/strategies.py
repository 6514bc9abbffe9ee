"""The Hypothesis strategies that the tests share."""

import collections
import dataclasses
import enum
import math
import types

import attrs
import ml_dtypes
import numpy as np
from hypothesis import strategies as st

Point = collections.namedtuple("Point", "x y")
Other = collections.namedtuple("Other", "x y")


@attrs.define
class Pair:
    left: object
    right: object


@dataclasses.dataclass
class Sample:
    first: object
    second: object


class Level(enum.IntEnum):
    HIGH = 300
    LOW = 1


class Side(enum.Enum):
    RIGHT = "r"
    LEFT = "l"


class Items(list):
    pass


class Table(dict):
    pass


leaves = st.sampled_from([0, 1, 2.5, None, "text", b"bytes", True, frozenset([1])])
text_keys = st.sampled_from(["a", "b", "c", "ab", "", "é", "日本", "key_10", "key_9"])
any_keys = text_keys | st.sampled_from(
    [0, -3, 2**40, 0.5, None, (1, "a"), ("a", 1), frozenset([1]), frozenset([2]), b"a"]
)
_key_elements = st.sampled_from(
    [0, 1, -1, Level.HIGH, 2**40, "a", "b", "é", 0.5, -0.0, b"", b"a\0", ()]
)
keys_of_one_form = st.one_of(
    st.lists(kind, max_size=10)
    for kind in (
        st.floats(),
        st.binary(max_size=2),
        st.integers(-2, 2) | st.sampled_from([True, *Level]),
        st.sampled_from(Side),
        st.lists(_key_elements, max_size=2).map(tuple),
        st.tuples(text_keys, st.integers(0, 2)) | st.builds(Point, text_keys, st.integers(0, 2)),
    )
)


def _list_common_node_strategies(children, keys):
    items = st.lists(children, max_size=4)
    entries = st.dictionaries(keys, children, max_size=4)
    return [
        items,
        items.map(tuple),
        items.map(Items),
        entries,
        entries.map(collections.OrderedDict),
        entries.map(lambda d: collections.defaultdict(list, d)),
        entries.map(Table),
        st.builds(Point, children, children),
        st.builds(Other, children, children),
    ]


def peer_structures(with_attrs=False):
    """Structures that tf.nest and dm-tree treat as we do."""

    def extend_with_node(children):
        more = [st.builds(Pair, children, children)] * with_attrs
        numbered = st.dictionaries(st.integers(-2, 2), children, max_size=3)
        return st.one_of(*_list_common_node_strategies(children, text_keys), numbered, *more)

    return st.recursive(leaves, extend_with_node, max_leaves=12)


def _extend_with_any_node(children):
    entries = st.dictionaries(any_keys, children, max_size=4)
    return st.one_of(
        *_list_common_node_strategies(children, any_keys | text_keys),
        st.dictionaries(st.text(max_size=3), children, min_size=9, max_size=12),
        st.lists(children, max_size=3).map(lambda items: collections.deque(items, 5)),
        entries.map(types.MappingProxyType),
        entries.map(collections.UserDict),
        entries.map(_add_deleted_key),
        st.builds(Pair, children, children),
        st.builds(Sample, children, children),
    )


def _add_deleted_key(entries):
    result = {"deleted": 0, **entries}
    del result["deleted"]
    return result


structures = st.recursive(leaves, _extend_with_any_node, max_leaves=20)


@st.composite
def near_pairs(draw, source):
    """Two structures that agree, or differ at one path."""
    first = draw(source)

    def mutate_structure(value):
        if draw(st.integers(0, 11)) == 0:
            return draw(source)
        if isinstance(value, dict):
            keys = draw(st.permutations(list(value)))
            cls = draw(st.sampled_from([dict, dict, collections.OrderedDict]))
            return cls((key, mutate_structure(value[key])) for key in keys)
        if type(value) in (list, tuple, Items):
            cls = draw(st.sampled_from([type(value)] * 5 + [list, tuple]))
            return cls(map(mutate_structure, value))
        if type(value) in (Point, Other):
            cls = draw(st.sampled_from([type(value)._make] * 5 + [tuple]))
            return cls(map(mutate_structure, value))
        return (
            Pair(mutate_structure(value.left), mutate_structure(value.right))
            if type(value) is Pair
            else value
        )

    return first, mutate_structure(first)


DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 F D".split()]
dtypes = st.sampled_from(DTYPES)

_POWERS = (7, 8, 11, 15, 16, 24, 30, 31, 32, 51, 52, 53, 60, 63, 64, 128, 1024)
edge_ints = st.sampled_from(
    [0, 1, 2, -1, 65504, 65519, 65520, 2**60 + 2**36 + 1, 2**70 + 2**46 + 1]
    + [sign * 2**power + step for power in _POWERS for sign in (1, -1) for step in (-1, 0, 1)]
)
edge_floats = st.sampled_from(
    [0.0, -0.0, 0.1, 0.5, 2.0, -1.0, 255.0, 256.0, 1e-60, 1e40, 65519.99, 65520.0, 2.0**-25, 6e-8]
    + [3.4028235677973366e38, 3.4028235677973362e38, math.inf, -math.inf, math.nan, 5e-324]
    + [sign * 2.0**power + step for power in _POWERS[:-1] for sign in (1, -1) for step in (-1, 0)]
)
small_numbers = st.booleans() | st.integers(-3, 300) | st.sampled_from([0.5, 2.0, -1.5])
numbers = st.one_of(
    small_numbers,
    edge_ints,
    edge_floats,
    st.integers(),
    st.floats(),
    st.floats(width=16),
    st.sampled_from([1 + 0j, 1 + 2j, 1e40j, complex(math.nan, 0)]),
)


@st.composite
def numpy_scalars(draw):
    dtype, value = draw(dtypes), draw(numbers)
    with np.errstate(all="ignore"):
        try:
            return dtype.type(value)
        except OverflowError, TypeError, ValueError:
            return dtype.type(1)


scalars = numbers | numpy_scalars()
_irregular_leaves = st.sampled_from(
    [None, "a", b"b", np.ma.masked, {}, range(2), Level.HIGH, np.longlong(5)]
)
_FORMS = [
    lambda a: a,
    lambda a: np.repeat(a, 2)[::-2],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: a.astype(object),
    lambda a: a.view(np.recarray),
    memoryview,
]
_plain_arrays = st.builds(lambda value, n: np.full(n, value), numpy_scalars(), st.integers(0, 2))
_other_arrays = st.builds(
    np.ones,
    st.sampled_from([(), (0, 2), (2,), (2,)]),
    st.sampled_from(["M8[s]", "M8[D]", "m8[s]", "U1", "S2", "T", "g", ml_dtypes.bfloat16]),
).filter(lambda array: array.ndim or array.dtype.kind not in "SUT")
_arrays = st.one_of(
    _plain_arrays,
    st.builds(lambda form, array: form(array), st.sampled_from(_FORMS), _plain_arrays),
    _other_arrays,
)


def _extend_with_sequence(children):
    items = st.lists(children, max_size=3)
    others = st.builds(Point, children, children), items.map(collections.deque)
    return st.one_of(items, st.tuples(children, children), *others)


values = st.one_of(
    st.lists(scalars, max_size=5),
    st.lists(st.lists(scalars, min_size=2, max_size=2) | _arrays, max_size=3),
    st.recursive(scalars | _arrays | _irregular_leaves, _extend_with_sequence, max_leaves=6),
    st.lists(small_numbers | st.none(), max_size=4),
    st.recursive(st.sampled_from(["a", "é"]), _extend_with_sequence, max_leaves=4),
    st.lists(st.lists(st.sampled_from([b"", b"a\0"]), min_size=1, max_size=2), max_size=2),
)
"""Input for `asarray`, valid and invalid."""

_FIELDS = [
    small_numbers,
    scalars,
    st.lists(small_numbers, min_size=2, max_size=2),
    st.lists(small_numbers, max_size=3),
    st.sampled_from(["a", "b", None]),
    st.none(),
    small_numbers | st.none(),
    st.sampled_from([*Level, np.datetime64(1, "s"), np.datetime64(1, "D")]),
    _arrays,
    _other_arrays,
    st.tuples(small_numbers, small_numbers),
    st.lists(st.sampled_from(["a", "b"]), max_size=2),
    st.lists(_arrays, min_size=1, max_size=1),
]


@st.composite
def record_lists(draw):
    """Records that mostly match, with an occasional mismatching field or key."""
    kinds = draw(st.dictionaries(st.sampled_from("abc"), st.sampled_from(_FIELDS), min_size=1))
    wrap = draw(st.sampled_from([dict, dict, lambda d: Point(d, 1), lambda d: Sample(d, "x")]))
    rows = []
    for _ in range(draw(st.integers(1, 4))):
        keys = draw(st.permutations(list(kinds)))
        row = {key: draw(kinds[key]) for key in keys}
        if draw(st.integers(0, 7)) == 0:
            row[draw(st.sampled_from("abc"))] = draw(st.one_of(_FIELDS))
        rows.append(wrap(row))
    return rows
