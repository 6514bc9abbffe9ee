"""Shape specs and optional parameters in `api`, eager and symbolic."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from results import assert_same

import tensorconv as tc


@tc.api({"x": "T[..., k]", "weights": "T[k, m]", "bias": "T[m]?"}, {"T": "type = float32"})
def apply_dense(x, weights, bias=None):
    return x @ weights if bias is None else x @ weights + bias


@pytest.mark.parametrize("wrap", [np.asarray, np.ndarray.tolist, tc.constant, tc.Variable])
def test_api_shapes_are_checked_for_each_source(wrap):
    x, weights = wrap(np.ones((2, 3), "f4")), wrap(np.ones((3, 1), "f4"))
    assert_same(apply_dense(x, weights), np.full((2, 1), 3, "f4"))
    assert_same(apply_dense(x, weights, [1]), np.full((2, 1), 4, "f4"))
    with pytest.raises(tc.ShapeError) as raised:
        apply_dense(x, x)
    reason = "size k is 2 in weights of shape (2, 3), but 3 in x of shape (2, 3)"
    assert (str(raised.value), raised.value.path) == (f"apply_dense(): {reason}", ("weights",))
    with pytest.raises(tc.ShapeError, match=r"bias has shape \(\), but must have shape \[m\]"):
        apply_dense(x, weights, 1)


def is_valid_by_enumeration(patterns, shapes):
    """Try every assignment of the names, and every length of the anonymous axes."""
    variadics = [shape for rank in range(4) for shape in itertools.product(range(3), repeat=rank)]

    def is_match(pattern, shape, values):
        if not pattern:
            return not shape
        head, *tail = pattern
        if head in ("...", "_"):
            ranks = range(len(shape) + 1) if head == "..." else [1] * bool(shape)
            return any(is_match(tail, shape[rank:], values) for rank in ranks)
        prefix = values[head]
        return shape[: len(prefix)] == prefix and is_match(tail, shape[len(prefix) :], values)

    return any(
        all(
            is_match(pattern, shape, {"n": (n,), "k": (k,), "2": (2,), "*b": b})
            for pattern, shape in zip(patterns, shapes, strict=True)
        )
        for n, k, b in itertools.product(range(3), range(3), variadics)
    )


sizes = st.lists(st.sampled_from(["n", "k", "2", "_"]), max_size=1)
patterns = st.tuples(sizes, st.sampled_from([[], ["..."], ["*b"], ["n"]]), sizes).map(
    lambda parts: [*itertools.chain(*parts)]
)


@given(st.tuples(patterns, patterns))
def test_api_shape_check_matches_enumeration(patterns):
    specs = {name: f"float64[{','.join(p)}]" for name, p in zip("xy", patterns, strict=True)}
    function = tc.api(specs)(lambda x, y: None)
    shapes = [(), (0,), (2,), (2, 2), (1, 2), (2, 1, 2)]
    for pair in zip(shapes * 2, shapes + shapes[::-1], strict=True):
        is_valid = is_valid_by_enumeration(patterns, pair)
        for call in function, function.info.convert:
            if is_valid:
                call(*map(np.ones, pair))
            else:
                with pytest.raises(tc.ShapeError):
                    call(*map(np.ones, pair))


def test_api_list_items_share_sizes_and_length():
    @tc.api({"rows": "N * int64[n]", "weights": "int64[N]"}, {"N": "int"})
    def combine(rows, weights):
        return weights @ rows

    assert combine([[1, 2], [3, 4], [5, 6]], [1, 0, 1]).tolist() == [6, 8]
    with pytest.raises(tc.ShapeError, match=r"n is 1 in rows\[1\] .* 2 in rows\[0\]") as raised:
        combine([[1, 2], [3]], [1, 1])
    assert raised.value.path == ("rows", 1)
    with pytest.raises(tc.ShapeError, match=r"N is 2 in weights .* but 1 in the attr N"):
        combine([[1, 2]], [1, 1])


def test_api_attrs_bind_sizes():
    function = tc.api({"x": "int64[k, *s]"}, {"k": "int?", "s": "shape?"})(lambda x, k, s: x.shape)
    assert function([[1, 2]]) == function([[1, 2]], 1) == function([[1, 2]], 1, [None]) == (1, 2)
    for k in 2, 2**70:
        with pytest.raises(tc.ShapeError, match=f"but {k} in the attr k"):
            function([[1, 2]], k)
    with pytest.raises(tc.ShapeError, match=r"\*s is \(2,\) in x .* \(3,\) in the attr s"):
        function([[1, 2]], s=[3])
    with pytest.raises(ValueError, match="k is -1, but it is a size"):
        function([[1, 2]], -1)


def test_api_more_than_64_size_names_are_checked():
    names = {name: ",".join(f"{name}{axis}" for axis in range(40)) for name in "xy"}
    specs = {name: f"bool[{names[source]}]" for name, source in zip("xyz", "xyy", strict=True)}
    function, array = tc.api(specs)(lambda x, y, z: z), np.ones([1] * 40, bool)
    assert function(array, array, array) is array
    with pytest.raises(tc.ShapeError, match="size y39 is 2"):
        function(array, array, array.repeat(2, -1))


@pytest.mark.parametrize(
    ("spec", "attrs", "value", "inferred"),
    [
        ("string?", {}, "a", {}),
        ("T?", {"T": "type"}, 1, {"T": None}),
        ("T?", {"T": "type = int8"}, 1, {"T": np.dtype("i1")}),
        ("N * T[N]?", {"T": "type", "N": "int"}, [[1]], {"N": 0, "T": None}),
        ("L?", {"L": "list(type)"}, [1], {"L": []}),
    ],
)
def test_api_optional_input_defaults_to_none(spec, attrs, value, inferred):
    function = tc.api({"x": spec}, attrs)(lambda x: x)
    assert function() is function(None) is None
    assert np.array(function(value)).tolist() == value
    assert function.info.convert() == ([None], inferred)


def test_api_optional_list_rejects_none_item():
    function = tc.api({"x": "N * int64[]?"}, {"N": "int"})(lambda x: x)
    with pytest.raises(tc.ConversionError, match=r"x\[1\] is None"):
        function([1, None])


@pytest.mark.parametrize(
    ("spec", "default", "valid", "invalid"),
    [
        ("int? >= 0", None, 0, -1),
        ("int? = 2", 2, 3, 0.5),
        ("{'a'}?", None, "a", "b"),
        ("list(int)?", None, [1], [None]),
    ],
)
def test_api_optional_attr_accepts_none_and_checks_values(spec, default, valid, invalid):
    function = tc.api(attrs={"a": spec})(lambda a: a)
    assert (function(), function(None), function(valid)) == (default, None, valid)
    with pytest.raises(tc.TensorconvError, match=r"\(\): a"):
        function(invalid)


def test_api_optional_dtype_is_inferred_if_none():
    function = tc.api({"x": "dtype"}, {"dtype": "{int8, float32}?"})(lambda x, dtype=None: x.dtype)
    assert (function([0.5]), function([1], "int8")) == ("float32", "int8")
    with pytest.raises(TypeError, match="x is float64, but dtype must be one of"):
        function(np.ones(1))


def test_api_known_symbolic_shapes_are_checked_at_graph_construction():
    with tc.Graph().as_default() as graph:
        x = tc.placeholder("f4", [2, 3])
        assert apply_dense(x, np.ones((3, 1), "f4")).shape == (2, 1)
        with pytest.raises(tc.ShapeError, match="size k is 2"):
            apply_dense(tc.placeholder("f4", [None, 3]), x)
    assert "check_shapes" not in [operation.type for operation in graph.get_operations()]


@tc.api({"x": "float64[n]", "y": "float64[n]"})
def add_vectors(x, y):
    return x + y  # NumPy would broadcast a vector of size 1.


@pytest.mark.parametrize("shape", [[None], None])
def test_api_unknown_sizes_are_checked_in_session(shape):
    with tc.Graph().as_default() as graph:
        x = tc.placeholder("f8", shape)
        total = add_vectors(x, [1, 2])
    assert tc.Session(graph).run(total, {x: [1, 1]}).tolist() == [2, 3]
    with pytest.raises(tc.ShapeError, match="size n is 2 in y"):
        tc.Session(graph).run(total, {x: [1]})


def test_api_unknown_sizes_are_checked_at_replay():
    specs = [tc.TensorSpec([None], "f8")] * 2
    traced = tc.function(lambda x, y: add_vectors(x, y) * 2, input_signature=specs)
    for _ in range(2):
        assert traced(np.ones(2), np.ones(2)).tolist() == [4, 4]
    with pytest.raises(tc.ShapeError, match="size n is 1 in y"):
        traced(np.ones(2), np.ones(1))
