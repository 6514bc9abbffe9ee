"""The record classes of the standard library, in `nest` and in batching."""

import builtins
import collections
import contextlib
import dataclasses
import pickle
import sqlite3
import types
import weakref

import numpy as np
import pytest
from results import assert_same, run_python

import tensorconv as tc
from tensorconv import nest

frozendict = getattr(builtins, "frozendict", None)
needs_frozendict = pytest.mark.skipif(frozendict is None, reason="needs Python 3.15")


@dataclasses.dataclass
class Row:
    y: object
    x: object


class Wrapped(collections.UserDict):
    pass


RECORD_CLASSES = [
    collections.OrderedDict,
    collections.UserDict,
    Wrapped,
    Row,
    types.SimpleNamespace,
    *([frozendict] if frozendict else []),
]


def get_items(record):
    return dict(record) if isinstance(record, collections.abc.Mapping) else vars(record)


@pytest.mark.parametrize("cls", RECORD_CLASSES)
def test_stack_record_class_batches_by_field(cls):
    rows = [cls(y=1, x=[0.5]), cls(x=[1.5], y=2)]
    batch = tc.stack(rows)
    assert type(batch) is cls
    assert_same(get_items(batch), {"y": np.array([1, 2]), "x": np.array([[0.5], [1.5]])})
    assert [get_items(row)["y"] for row in tc.unstack(tc.concat([batch, batch]))] == [1, 2, 1, 2]


@pytest.mark.parametrize("cls", [collections.OrderedDict, Wrapped, Row])
@pytest.mark.parametrize("row_index", [0, 1])
def test_stack_attribute_in_one_record_raises(cls, row_index):
    rows = [cls(y=1, x=2), cls(y=3, x=4)]
    rows[row_index].unit = "m"
    with pytest.raises(tc.StructureError, match="unit"):
        tc.stack(rows)


def test_stack_dataclass_with_reordered_attributes_pairs_by_name():
    second = Row(3, 4)
    second.y = vars(second).pop("y")
    assert_same(tc.stack([Row(1, 2), second]), Row(np.array([1, 3]), np.array([2, 4])))


def test_stack_namespace_mismatch_raises_with_path():
    first = types.SimpleNamespace(a=1)
    for second in types.SimpleNamespace(b=1), types.SimpleNamespace(a=1, b=1), {"a": 1}:
        with pytest.raises(tc.TensorconvError) as caught:
            tc.stack([[first], [second]])
        assert caught.value.path == (1, 0)
    assert nest.flatten(first) == [first]


def test_flatten_user_dict_with_own_getitem_calls_it():
    class Doubling(collections.UserDict):
        def __getitem__(self, key):
            return 2 * self.data[key]

    assert nest.flatten(Doubling(a=1)) == [2]
    assert nest.map_structure(lambda x, y: y, {"a": 0}, Doubling(a=1)) == {"a": 2}


def select_rows(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(query).fetchall()


def test_stack_sqlite_rows_gives_dict_by_column_name():
    rows = select_rows("SELECT 1 AS id, 0.5 AS x") + select_rows("SELECT 1.5 AS x, 2 AS id")
    assert_same(tc.stack(rows), {"id": np.array([1, 2]), "x": np.array([0.5, 1.5])})
    assert nest.flatten(rows[1]) == [1.5, 2]


def test_stack_sqlite_rows_with_duplicate_column_raises():
    with pytest.raises(tc.StructureError, match="more than one column named 'id'"):
        tc.stack(select_rows("SELECT 1 AS id, 2 AS id"))


@pytest.mark.parametrize("valid_count", [0, 1])
def test_stack_nested_sqlite_row_with_duplicate_column_raises_with_path(valid_count):
    rows = select_rows("SELECT 1 AS id, 2 AS x") * valid_count
    rows += select_rows("SELECT 1 AS id, 2 AS id")
    with pytest.raises(tc.StructureError, match="more than one column named 'id'") as caught:
        tc.stack([{"a": 0, "b": (1, row)} for row in rows])
    assert caught.value.path == ("b", 1)


@needs_frozendict
@pytest.mark.parametrize("keys", ["", "ba", [2, 1], [(1,), "a"], [frozenset("a"), frozenset("b")]])
def test_map_structure_frozendict_returns_new_frozendict(keys):
    original = frozendict(zip(keys, [1, 2], strict=False))
    before = dict(original), hash(original)
    expected = frozendict(zip(keys, [-1, -2], strict=False))
    for other in original, dict(reversed(original.items())):
        result = nest.map_structure(lambda x, y: x - 2 * y, original, other)
        assert_same(result, expected)
        assert hash(result) == hash(expected)
    assert (dict(original), hash(original)) == before


@needs_frozendict
def test_treedef_of_frozendict_references_no_leaf_and_pickles():
    leaf = np.zeros(1)
    treedef, reference = nest.treedef(frozendict(b=leaf, a=0)), weakref.ref(leaf)
    del leaf
    assert reference() is None
    for copy in treedef, pickle.loads(pickle.dumps(treedef)):
        assert_same(
            [copy.unflatten([n, 2]) for n in (0, 1)], [frozendict(b=2, a=n) for n in (0, 1)]
        )
    assert treedef != nest.treedef({"b": 0, "a": 0})


@needs_frozendict
def test_treedef_state_of_frozendict_with_spec_loads():
    template = {"b": None, "a": None}, ("items", None, {}, {})
    treedef = nest.TreeDef(1, 2, [("mapping", frozendict, (), 2, ("a", "b"), template, 0)])
    assert_same(treedef.unflatten([1, 2]), frozendict(b=2, a=1))


@needs_frozendict
def test_frozendict_subclass_with_own_constructor_is_rebuilt():
    class Config(frozendict):
        def __new__(cls, name, size, **items):
            self = super().__new__(cls, items)
            self.name = name
            return self

    mapped = nest.map_structure(abs, Config("run", 2, b=-1, a=-2))
    assert (type(mapped), mapped.name, list(mapped.items())) == (
        Config,
        "run",
        [("b", 1), ("a", 2)],
    )
    rows = [Config("run", 1, ids=ids) for ids in ([1], [2, 3])]
    batch = tc.stack(rows, pad=tc.Pad(mask="mask"))
    assert (type(batch), batch.name) == (Config, "run")
    assert batch["mask"].tolist() == [[True, False], [True, True]]


def test_traversal_imports_no_record_library():
    source = """
        import sys, types, tensorconv as tc
        tc.stack([{"a": types.SimpleNamespace(x=1), "b": object()}])
        print(sorted({"sqlite3", "pydantic", "msgspec", "tensordict", "torch"} & set(sys.modules)))
    """
    assert run_python(source) == "[]"
