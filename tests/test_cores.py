"""The two cores, side by side in one process, on generated input."""

import importlib
import inspect
from collections import OrderedDict, defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import strategies
from both_cores import assert_cores_agree, load_cores
from hypothesis import given
from hypothesis import strategies as st
from results import capture_result

import tensorconv as tc

pytestmark = pytest.mark.skipif(tc.CORE != "compiled", reason="needs both cores")
PUBLIC_MODULES = {"tensorconv", "tensorconv.nest", "tensorconv.tree", "tensorconv.errors"}


def list_modules(suffix):
    root = Path(tc.__file__).parent
    files = [path.relative_to(root.parent) for path in root.rglob("*.*")]
    names = {".".join([*file.parts[:-1], file.name.partition(".")[0]]) for file in files}
    return sorted(n.removesuffix(suffix) for n in names if n.endswith(suffix) and "__py" not in n)


def list_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_every_compiled_module_has_pure_module():
    assert list_modules("_c") == list_modules("_py") != []


@pytest.mark.parametrize("name", [name for name in list_modules("_c") if "self_test" not in name])
def test_compiled_functions_have_pure_signatures(name):
    compiled, pure = (importlib.import_module(name + suffix) for suffix in ("_c", "_py"))
    for key, value in vars(compiled).items():
        if inspect.isbuiltin(value) and value.__self__ in (None, compiled):
            assert list_parameters(value) == list_parameters(getattr(pure, key)), key


@pytest.mark.parametrize("module_name", ["", "nest", "tree"])
def test_public_names_have_public_module_and_pure_docstring(module_name):
    compiled, pure = (getattr(core, module_name, core) for core in load_cores().values())
    for name in compiled.__all__:
        if inspect.isroutine(member := getattr(compiled, name)) or inspect.isclass(member):
            assert member.__module__ in PUBLIC_MODULES, name
            assert inspect.getdoc(member) == inspect.getdoc(getattr(pure, name)), name


@given(strategies.structures)
def test_traversal_agrees(structure):
    def is_leaf(value):
        return isinstance(value, tuple)

    for call in (
        lambda tc: tc.nest.flatten(structure),
        lambda tc: tc.nest.flatten(structure, is_leaf=is_leaf),
        lambda tc: tc.nest.flatten_with_tuple_paths(structure),
        lambda tc: tc.nest.map_structure(repr, structure),
        lambda tc: tc.nest.pack_sequence_as(structure, range(len(tc.nest.flatten(structure)))),
        lambda tc: tc.nest.pack_sequence_as(structure, [1, 2]),
        lambda tc: repr(tc.nest.treedef(structure)),
        lambda tc: tc.nest.treedef(structure).unflatten(tc.nest.flatten(structure)),
        lambda tc: tc.nest.is_nested(structure),
        lambda tc: [tc.nest.is_namedtuple(structure, strict) for strict in (False, True)],
        lambda tc: tc.nest.list_to_tuple(structure),
        lambda tc: tc.convert(structure),
    ):
        assert_cores_agree(call)


@given(strategies.keys_of_one_form)
def test_key_order_agrees(keys):
    mapping = {key: index for index, key in enumerate(keys)}
    assert_cores_agree(lambda tc: tc.nest.flatten(mapping))
    assert_cores_agree(lambda tc: tc.nest.map_structure(str, mapping))


@given(strategies.near_pairs(strategies.structures), st.booleans())
def test_comparison_agrees(pair, check_types):
    for call in (
        lambda tc: tc.nest.assert_same_structure(*pair, check_types),
        lambda tc: tc.nest.map_structure(lambda *both: both, *pair, check_types=check_types),
        lambda tc: tc.nest.flatten_up_to(*pair, check_types),
        lambda tc: tc.tree.map_structure_with_path(lambda *all: all, *pair),
        lambda tc: tc.nest.same_namedtuples(*pair),
        lambda tc: tc.nest.treedef(pair[0]) == tc.nest.treedef(pair[1]),
        lambda tc: tc.nest.treedef(pair[0]).flatten_up_to(pair[1]),
    ):
        assert_cores_agree(call)


@given(
    strategies.values,
    st.none() | strategies.dtypes | st.just(np.dtype(ml_dtypes.bfloat16)),
    st.none() | strategies.dtypes,
    st.sampled_from([None, None, True, False]),
    st.sampled_from([..., 0, 0.5]),
)
def test_conversion_agrees(value, dtype, preferred, copy, missing):
    options = {"copy": copy, "missing": missing}
    assert_cores_agree(lambda tc: tc.asarray(value, dtype))
    assert_cores_agree(lambda tc: tc.asarray(value, dtype, preferred_dtype=preferred, **options))
    assert_cores_agree(lambda tc: tc.convert({"x": value}, dtype=dtype, **options))
    assert_cores_agree(lambda tc: tc.convert({"x": value}, float_dtype="float32"))
    assert_cores_agree(lambda tc: tc.convert({"x": value}, is_leaf=lambda v: v is value))


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
@given(strategies.values, strategies.scalars, st.sampled_from(["type", "{int8, float32} = int8"]))
def test_tensors_signatures_and_tracing_agree(value, number, spec):
    def call_api(tc):
        add = tc.api({"x": "T", "y": "T"}, {"T": spec})(lambda x, y: [x, y])
        return add(value, y=number)

    def call_function(tc):
        echo = tc.function(lambda x, k: [x, k])
        results = [echo(argument, k=number) for argument in (value, value)]
        return repr(results), echo.cache_info()

    assert_cores_agree(lambda tc: tc.convert_to_tensor(value).numpy())
    assert_cores_agree(call_api)
    assert_cores_agree(call_function)


@given(strategies.record_lists(), st.sampled_from(["int8", "f4", None, {"x": "i1"}]))
def test_named_dtypes_and_dict_subclasses_agree(rows, dtype):
    assert_cores_agree(lambda tc: tc.convert(rows[0], dtype={"a": dtype}))
    ordered = [OrderedDict(row) if type(row) is dict else row for row in rows]
    assert_cores_agree(lambda tc: tc.stack(ordered))
    defaulted = [defaultdict(list, row) if type(row) is dict else row for row in rows]
    assert_cores_agree(lambda tc: tc.stack(defaulted))


@given(
    strategies.record_lists(),
    st.dictionaries(
        st.sampled_from("abc"), st.tuples(st.sampled_from([(), (2,)]), strategies.dtypes)
    ),
)
def test_spec_and_out_agree(rows, field_specs):
    spec = {key: np.zeros(*arguments) for key, arguments in field_specs.items()}

    def stack_into_out(tc):
        out = {key: np.ones((len(rows), *array.shape), array.dtype) for key, array in spec.items()}
        return capture_result(tc.stack, rows, out=out), out

    assert_cores_agree(lambda tc: tc.convert(rows[0], spec=spec))
    assert_cores_agree(lambda tc: tc.stack(rows, spec=spec))
    assert_cores_agree(stack_into_out)


@given(st.lists(st.tuples(strategies.numpy_scalars(), st.integers(0, 2)), min_size=1, max_size=3))
def test_byte_orders_and_buffers_agree(rows):
    forms = [lambda a: a, lambda a: a.astype(a.dtype.newbyteorder()), memoryview]
    records = [{"x": forms[form](np.full(2, value))} for value, form in rows]
    assert_cores_agree(lambda tc: tc.stack(records))
    assert_cores_agree(lambda tc: tc.asarray(records[0]["x"], "int16"))


@given(
    strategies.record_lists(),
    st.sampled_from([None, None, "int32", {"a": "float32"}]),
    st.sampled_from([None, None, "float16", "float32"]),
    st.sampled_from([None, None, 0, -1, {"a": 0.5}, "pad", "named"]),
    st.fixed_dictionaries(
        {},
        optional={
            "side": st.just("left"),
            "length": st.sampled_from([0, 2, 4]),
            "multiple_of": st.just(2),
            "truncate": st.just(True),
            "mask": st.sampled_from(["mask", "b"]),
        },
    ),
)
def test_batching_agrees(rows, dtype, float_dtype, pad, settings):
    def stack(tc):
        option = pad
        if pad in ("pad", "named"):
            option = tc.Pad(7, **settings) if pad == "pad" else {"a": tc.Pad(0, **settings)}
        return tc.stack(rows, dtype=dtype, float_dtype=float_dtype, pad=option)

    assert_cores_agree(stack)
    assert_cores_agree(lambda tc: tc.stack(rows))
    assert_cores_agree(lambda tc: tc.stack(rows, missing=0))
    assert_cores_agree(lambda tc: tc.unstack(tc.stack(rows)))
    assert_cores_agree(lambda tc: tc.unstack(rows[0]))
    assert_cores_agree(lambda tc: tc.concat([tc.stack([row]) for row in rows]))
    assert_cores_agree(lambda tc: tc.concat(rows))
    assert_cores_agree(lambda tc: tc.concat(rows, axis=-1))
