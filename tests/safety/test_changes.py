"""User code that changes a container during a call. The result is a snapshot's, or an error."""

import collections
import contextlib
import itertools
import sys

import numpy as np
import pytest
from results import normalize_result
from safety.calls import BATCHES, CONVERSIONS, TRAVERSALS, Pair, make_leaf, return_last
from safety.child import in_child

import tensorconv as tc
from tensorconv import nest

THREAD = "another thread"
SAMPLE_COUNT = 3
"""The number of a hook's calls, evenly spaced from first to last, at which a mutation is tried."""


class Trigger:
    """Runs a mutation when the selected hook has been called `trigger_count` times."""

    hook, change, call_count, trigger_count = None, None, 0, -1

    def __call__(self, hook):
        if hook == self.hook:
            self.call_count += 1
            if self.call_count == self.trigger_count:
                self.change()

    @contextlib.contextmanager
    def arm_hook(self, hook, change, trigger_count):
        self.hook, self.change, self.call_count, self.trigger_count = hook, change, 0, trigger_count
        if hook == THREAD:  # A thread switch can happen at any call.
            sys.setprofile(lambda *_: self(hook))
        try:
            yield
        finally:
            self.hook = None
            sys.setprofile(None)


trigger = Trigger()


def add_hooks(base, *methods, **more):
    """Return a subclass whose methods call `trigger` first."""

    def wrap_method(name):
        method = getattr(base, name)
        return lambda *arguments: (trigger(name), method(*arguments))[1]

    return type(base.__name__, (base,), {name: wrap_method(name) for name in methods} | more)


class Number:
    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return f"Number({self.number})"

    def __index__(self):
        trigger("__index__")
        return self.number


class Vector(Number):
    def __array__(self, dtype=None, copy=None):
        trigger("__array__")
        return make_leaf(self.number)


class Row(collections.abc.Sequence):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        trigger("__len__")
        return len(self.items)

    def __getitem__(self, index):
        trigger("__getitem__")
        return self.items[index]


class Key(add_hooks(int, "__lt__", "__eq__")):
    def __hash__(self):
        trigger("__hash__")
        return 0  # They collide, so that a look-up compares them.


class TemporaryTuple(tuple):
    """Only the traversal references one, so it is freed in the middle of the call."""

    def __del__(self):
        trigger("__del__")


class Lazy(collections.UserList):
    """A registered container."""


nest.register_node(
    Lazy,
    lambda lazy: (trigger("flatten"), ([TemporaryTuple(lazy)], None))[1],
    lambda _, items: (trigger("unflatten"), Lazy(items[0]))[1],
)
HookedOrderedDict = add_hooks(collections.OrderedDict, "__init__")
HookedPair = add_hooks(Pair, "__getattribute__")

SUBTREE_FACTORIES = {
    **dict.fromkeys(["f", THREAD], make_leaf),
    **dict.fromkeys(
        ["__lt__", "__hash__", "__eq__"], lambda: {Key(2): make_leaf(), Key(1): make_leaf()}
    ),
    **dict.fromkeys(["__len__", "__getitem__"], lambda: Row([make_leaf()])),
    **dict.fromkeys(["flatten", "unflatten", "__del__"], lambda: Lazy([make_leaf()])),
    "__array__": lambda: Vector(1),
    "__init__": lambda: HookedOrderedDict({"k": make_leaf()}),
    "__getattribute__": lambda: HookedPair(make_leaf(), make_leaf()),
}
"""For each hook, a factory of a subtree that calls it."""

ROW_FACTORIES = {
    THREAD: lambda: [1, 2],
    "__index__": lambda: [Number(1), Number(2)],
    "__array__": lambda: Vector(1),
    **dict.fromkeys(["__len__", "__getitem__"], lambda: Row([1, 2])),
}
"""For each hook, a factory of a row of two numbers that calls it."""


def grow_container(container):
    """Add enough items to reallocate the container's storage."""
    if isinstance(container, list):
        container += [container[-1]] * 8
    else:
        container.update({f"new {i}": make_leaf(i) for i in range(8)})


def permute_container(container):
    """Keep the length, and free or move what the container held."""
    if isinstance(container, list):
        container.reverse()
    else:
        container.pop(next(iter(container)))
        container["other"] = make_leaf(9)


def clear_container(container):
    container.clear()


def shrink_container(container):
    """Clear a dict. A list keeps an array, which makes it a container in a record."""
    if isinstance(container, list):
        del container[:-1]
    else:
        container.clear()


def call_catching(call, arguments):
    try:
        return call(*arguments)
    except (tc.TensorconvError, RuntimeError) as error:
        return error


def summarize_result(result):
    return type(result) if isinstance(result, Exception) else normalize_result(result)


def assert_snapshot_or_error(
    call, hook, make_arguments, changes=(clear_container, grow_container, permute_container)
):
    """`make_arguments` returns the arguments of the call, and the containers in them to change."""
    arguments, containers = make_arguments()
    with trigger.arm_hook(hook, None, -1):
        before = call_catching(call, arguments)
    trigger_counts = {
        1 + (trigger.call_count - 1) * step // (SAMPLE_COUNT - 1) for step in range(SAMPLE_COUNT)
    }
    if not trigger.call_count:
        return
    before = summarize_result(before)
    for index, change in itertools.product(range(len(containers)), changes):
        for trigger_count in sorted(trigger_counts):
            arguments, containers = make_arguments()
            with trigger.arm_hook(hook, lambda: change(containers[index]), trigger_count):  # noqa: B023
                result = call_catching(call, arguments)
            # A mutation at an arbitrary time is indistinguishable from invalid data.
            if isinstance(result, Exception if hook == THREAD else RuntimeError):
                continue
            if (actual := summarize_result(result)) != before:
                after = summarize_result(call_catching(call, arguments))
                assert actual == after, (hook, index, change.__name__, trigger_count, result)


@pytest.mark.parametrize("name", TRAVERSALS)
@in_child
def test_traversal_mutated_structure_gives_snapshot_or_error(name):
    def f(*arguments):
        trigger("f")
        return return_last(*arguments)

    for hook, make_subtree in SUBTREE_FACTORIES.items():

        def make_arguments(make_subtree=make_subtree):
            a, b = (
                {"a": [make_subtree(), make_leaf(3)], "b": {"c": make_leaf(4), 0: make_leaf(5)}}
                for _ in "ab"
            )
            return (a, b, f), [a, a["a"], a["b"], b, b["a"]]

        assert_snapshot_or_error(
            TRAVERSALS[name],
            hook,
            make_arguments,
            (shrink_container, grow_container, permute_container),
        )


def cast_to_float(value):
    return value.astype(float) if type(value) is np.ndarray else value


@pytest.mark.parametrize("name", CONVERSIONS)
@in_child
def test_conversion_mutated_value_gives_snapshot_or_error(name):
    def convert_to_floats(value):
        # A preferred dtype may be dropped for a value that was removed later.
        return nest.map_structure(cast_to_float, CONVERSIONS[name](value))

    for hook, items in ROW_FACTORIES.items():

        def make_arguments(items=items):
            value = [items(), [3, 4.5], items(), [5, 6]]
            return (value,), [value, value[1]]

        assert_snapshot_or_error(convert_to_floats, hook, make_arguments)


@pytest.mark.parametrize("name", BATCHES)
@in_child
def test_batching_mutated_records_gives_snapshot_or_error(name):
    for hook, make_subtree in SUBTREE_FACTORIES.items():

        def make_arguments(make_subtree=make_subtree):
            records = [{"part": make_subtree(), "x": [row, row + 0.5 * row]} for row in range(3)]
            return (records,), [records, records[0], records[1], records[1]["x"]]

        assert_snapshot_or_error(BATCHES[name], hook, make_arguments)


@pytest.mark.parametrize("hook", ["unflatten", "__init__", THREAD])
@in_child
def test_unstack_mutated_column_gives_snapshot_or_error(hook):
    def make_arguments():
        batch = {"part": SUBTREE_FACTORIES[hook](), "names": ["a", "b"]}
        return (batch,), [batch["names"]]

    assert_snapshot_or_error(tc.unstack, hook, make_arguments)


@in_child
def test_flatten_key_that_clears_its_dict_gives_snapshot_or_error():
    def make_arguments():
        entries = {Key(number): [make_leaf(number)] for number in (3, 1, 2)}
        return ([entries],), [entries]

    for hook in "__lt__", "__hash__", "__eq__":
        for call in nest.flatten, lambda structure: nest.map_structure(return_last, structure):
            assert_snapshot_or_error(call, hook, make_arguments)


@in_child
def test_asarray_index_that_clears_its_list_gives_snapshot_or_error():
    def make_arguments():
        value = [0, Number(1), 2, Number(3), np.int8(4)]
        return (value,), [value]

    assert_snapshot_or_error(tc.asarray, "__index__", make_arguments)


@in_child
def test_map_structure_unflatten_that_clears_children_raises():
    class Unbuildable:
        pass

    def unflatten(_, children):
        children[0].clear()
        return NotImplemented

    nest.register_node(
        Unbuildable, lambda _: ([{f"key {n}": n for n in range(50)}], None), unflatten
    )
    with pytest.raises(tc.StructureTypeError, match="cannot rebuild a Unbuildable"):
        nest.map_structure(return_last, [Unbuildable()])


@in_child
def test_flatten_mapping_that_loses_key_raises():
    class ShrinkingMapping(collections.UserDict):
        def __getitem__(self, key):
            self.data.pop("b", None)
            return self.data[key]

    with pytest.raises(tc.StateError, match="a ShrinkingMapping changed"):
        nest.flatten(ShrinkingMapping(a=1, b=2))
