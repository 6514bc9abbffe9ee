"""The inferred shape and dtype of a symbolic op are those that NumPy computes."""

import operator
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorconv as tc
from tensorconv.tensors.shape_functions import OP_SPECS

UFUNCS = sorted({u for u in vars(np).values() if isinstance(u, np.ufunc)}, key=str)
dtypes = st.sampled_from(["?", "i1", "u1", "i8", "f2", "f4", "f8", "D"])
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
axes = st.integers(-3, 2)

# Each takes two arrays, an axis and a flag.
CALLS = {
    **{
        name: lambda a, b, axis, flag, name=name: getattr(np, name)(a, axis=axis, keepdims=flag)
        for name in "sum prod mean nansum nanprod nanmean max min amax amin nanmax nanmin any all "
        "argmax argmin var std".split()
    },
    **{
        name: lambda a, b, axis, flag, name=name: getattr(np, name)(a, b)
        for name in "dot isclose outer inner cross".split()
    },
    **{
        name: lambda a, b, axis, flag, name=name: getattr(np, name)(a)
        for name in "round around zeros_like ones_like copy real imag ravel tril triu trace diff "
        "diagonal flip".split()
    },
    **{
        name: lambda a, b, axis, flag, name=name: getattr(np, name)(a, axis if flag else None)
        for name in "cumsum cumprod squeeze".split()
    },
    **{
        name: lambda a, b, axis, flag, name=name: getattr(np, name)([a, b if flag else a])
        for name in "hstack vstack column_stack".split()
    },
    "concatenate": lambda a, b, axis, flag: np.concatenate([a, b], axis if flag else None),
    "stack": lambda a, b, axis, flag: np.stack([a, b if flag else a], axis=axis),
    "where": lambda a, b, axis, flag: np.where(a, b, 2 if flag else a),
    "clip": lambda a, b, axis, flag: a.clip(b, 2) if flag else np.clip(a, None, b),
    "full_like": lambda a, b, axis, flag: np.full_like(a, 1, dtype="f4" if flag else None),
    "reshape": lambda a, b, axis, flag: a.reshape(-1, 2) if flag else np.reshape(a, (1, -1)),
    "transpose": lambda a, b, axis, flag: a.T if flag else a.transpose(1, 0, 2),
    "swapaxes": lambda a, b, axis, flag: a.swapaxes(axis, 0),
    "moveaxis": lambda a, b, axis, flag: np.moveaxis(a, axis, 0),
    "expand_dims": lambda a, b, axis, flag: np.expand_dims(a, (axis, 3) if flag else axis),
    "broadcast_to": lambda a, b, axis, flag: np.broadcast_to(a, (2, 3, 2)),
    "roll": lambda a, b, axis, flag: np.roll(a, 1, axis if flag else None),
    "repeat": lambda a, b, axis, flag: a.repeat(2, axis if flag else None),
    "tile": lambda a, b, axis, flag: np.tile(a, [2, 1]),
    "pad": lambda a, b, axis, flag: np.pad(a, 1),
    "tensordot": lambda a, b, axis, flag: np.tensordot(a, b, int(flag)),
    "take": lambda a, b, axis, flag: np.take(a, [0, 0], axis),
    "take_along_axis": lambda a, b, i, flag: np.take_along_axis(a, a.argmax(i, keepdims=True), i),
    "einsum": lambda a, b, axis, flag: np.einsum("...i,...i->...", a, b),
    "norm": lambda a, b, axis, flag: np.linalg.norm(a, axis=axis, keepdims=flag),
    "astype": lambda a, b, axis, flag: a.astype("f4" if flag else complex),
    "flatten": lambda a, b, axis, flag: a.flatten(),
    "methods": lambda a, b, axis, flag: a.sum(axis) if flag else a.mean(),
    "reduce": lambda a, b, axis, flag: np.add.reduce(a, axis) if flag else np.maximum.reduce(a),
    "operators": lambda a, b, axis, flag: (a**2 == b) * 2 if flag else 2.5 * a**0.5 - b**a,
}


def make_array(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) % 5).reshape(shape).astype(dtype)


def assert_matches_numpy(call, values, unknown_mask):
    """Compare with NumPy. Sizes whose bit is set in `unknown_mask` are unknown in the graph."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = call(*values)
        except TypeError, ValueError, IndexError:
            return
        bits = (unknown_mask >> bit & 1 for bit in range(99))
        with tc.Graph().as_default() as graph:
            inputs = [
                tc.placeholder(v.dtype, [None if next(bits) else size for size in v.shape])
                for v in values
            ]
            try:
                symbolic = call(*inputs)
            except tc.SymbolicError as error:
                if unknown_mask and "needs more sizes" in str(error):
                    return
                raise
        fetched = tc.Session(graph).run(symbolic, dict(zip(inputs, values, strict=True)))
        eager = call(*map(tc.constant, values))
    flat = map(tc.nest.flatten, (expected, symbolic, fetched, eager))
    for reference, tensor, result, other in zip(*flat, strict=True):
        assert tensor.dtype == result.dtype == other.dtype == reference.dtype
        assert tensor.shape.is_compatible_with(reference.shape)
        assert unknown_mask or tensor.shape == reference.shape
        np.testing.assert_array_equal(result, reference, strict=reference.ndim > 0)
        np.testing.assert_array_equal(other.numpy(), reference)


@st.composite
def array_pairs(draw):
    first = draw(shapes)
    second = draw(st.sampled_from([first, first[1:], first[::-1], (*first[:-1], 1)]) | shapes)
    return [make_array(shape, draw(dtypes)) for shape in (first, second)]


unknown_masks = st.just(0) | st.integers(0, 63)


def test_op_specs_all_have_test_case():
    assert {function.__name__ for function in OP_SPECS} <= set(CALLS)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=settings().max_examples // 5)
@given(array_pairs(), axes, st.booleans(), unknown_masks)
def test_function_infers_numpy_result(name, values, axis, flag, unknown_mask):
    assert_matches_numpy(lambda a, b: CALLS[name](a, b, axis, flag), values, unknown_mask)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@settings(max_examples=settings().max_examples // 15)
@given(array_pairs(), unknown_masks)
def test_ufunc_infers_numpy_result(ufunc, values, unknown_mask):
    assert_matches_numpy(ufunc, values[: ufunc.nin], unknown_mask)


@given(array_pairs(), unknown_masks, st.sampled_from([np.matmul, np.dot, operator.matmul]))
def test_product_infers_numpy_result(values, unknown_mask, function):
    assert_matches_numpy(function, values, unknown_mask)


parts = st.sampled_from(
    [0, -1, None, ..., slice(None), slice(1, None), slice(None, None, -2), [0, 0], [[0], [1]], []]
) | st.sampled_from([True, np.array([True, False]), np.int8(0), np.array(1), "ints", "mask"])


@settings(max_examples=settings().max_examples * 4)
@given(
    arrays.array_shapes(max_dims=4, min_side=2, max_side=3),
    st.lists(parts, max_size=4),
    unknown_masks,
)
def test_indexing_infers_numpy_result(shape, index, unknown_mask):
    def call(a, ints, mask):
        named = {"ints": ints, "mask": mask}
        return a[tuple(named[part] if isinstance(part, str) else part for part in index)]

    # The size that a symbolic mask selects is unknown. Bit 9 corresponds to no axis.
    unknown_mask |= any(part == "mask" for part in index if isinstance(part, str)) << 9
    assert_matches_numpy(
        call, [make_array(shape, "f4"), np.array([1, 0]), np.array([True, True])], unknown_mask
    )


@pytest.mark.parametrize("count", [1, 7, 2048, 5000])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_broadcast_chain_matches_numpy_bits(count, dtype, order):
    def compute_chain(a, row, column):
        shifted = np.tanh(a * 2 + row) / (column + 1)
        shifted = np.where(a > 1, shifted, 0.5) * (a < 2) + np.where(column > 1, 2, shifted)
        return (
            np.exp(-shifted) * (a > 1),
            np.maximum(a @ np.eye(3, dtype=dtype), row) - 1,
            shifted**3,
        )

    a = np.random.default_rng(0).uniform(0, 3, (count, 3)).astype(dtype, order)
    assert_matches_numpy(
        compute_chain, [a, make_array((3,), dtype), make_array((count, 1), dtype)], 0
    )
    assert_matches_numpy(
        compute_chain, [a, make_array((3,), dtype), make_array((count, 1), dtype)], 0b1001
    )
