"""The result equals the input or the call raises. The oracle is Python's exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorconv as tc

EXTENSION_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
TARGETS = strategies.DTYPES + [
    np.dtype(d) for d in (*EXTENSION_FLOATS, "int4", "uint4", "g", "G", ">i2")
]


def get_exact_parts(number):
    """Return the real and the imaginary part, each as a Fraction, or as a string if not finite."""
    if isinstance(number, np.generic) and number.dtype.char not in "gG":
        number = number.item()
    parts = (number.real, number.imag)
    return tuple(
        Fraction(*part.as_integer_ratio())
        if isinstance(part, int) or np.isfinite(part)
        else str(part)
        for part in parts
    )


def round_part(part, dtype):
    """Round one part to a float dtype, or return None if the dtype has no value for it."""
    info = ml_dtypes.finfo(dtype)
    if isinstance(part, str):
        unsupported = {"float8_e4m3fn": ("inf", "-inf"), "float4_e2m1fn": ("inf", "-inf", "nan")}
        return None if part in unsupported.get(dtype.name, ()) else part
    if part == 0:
        return part
    exponent = abs(part.numerator).bit_length() - part.denominator.bit_length()
    exponent -= abs(part) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    rounded = round(part / step) * step
    return rounded if abs(rounded) <= get_exact_parts(info.max)[0] else None


def compute_expected(number, dtype):
    real, imaginary = get_exact_parts(number)
    if dtype.kind == "c":
        parts = round_part(real, dtype), round_part(imaginary, dtype)
        return None if None in parts else parts
    if imaginary != 0:
        return None
    if "float" in dtype.name:
        real = round_part(real, dtype)
        return None if real is None else (real, 0)
    info = None if dtype.kind == "b" else ml_dtypes.iinfo(dtype)
    low, high = (int(info.min), int(info.max)) if info else (0, 1)
    fits = not isinstance(real, str) and real.denominator == 1 and low <= real <= high
    return (real, 0) if fits else None


class ArraySource:
    def __init__(self, array):
        self.array = array

    def __array__(self):
        return self.array


class DLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def generate_containers(number):
    """Yield `number` in every kind of container."""
    yield from (number, [number], (number,) * 40, [[number]], np.array([number], object))
    array = np.array([number] * 40)
    if array.dtype != object:
        yield from (array[0], [array[0]], array, array[::2], [array, array], [array[::-1]])
        yield from (array.astype(array.dtype.newbyteorder()), np.ma.array(array, mask=False))
        yield from (memoryview(array), ArraySource(array), [ArraySource(array)], DLPack(array))


def capture_value(call):
    try:
        result = call()
    except tc.ConversionError:
        return None
    (only,) = {get_exact_parts(item) for item in result.flat}
    return only


@pytest.mark.parametrize("dtype", TARGETS, ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(number=strategies.scalars)
def test_asarray_any_container_matches_exact_arithmetic(number, dtype):
    expected_value = compute_expected(
        number, dtype.newbyteorder("=") if not dtype.isnative else dtype
    )
    for value in generate_containers(number):
        assert capture_value(lambda value=value: tc.asarray(value, dtype)) == expected_value, value
    assert capture_value(lambda: tc.stack([{"x": number}] * 2, dtype=dtype)["x"]) == expected_value
    assert capture_value(lambda: tc.convert([number], dtype=dtype)) == expected_value


@pytest.mark.parametrize("source", strategies.DTYPES[1:12], ids=str)
@pytest.mark.parametrize("target", strategies.DTYPES[:12], ids=str)
def test_asarray_boundary_value_in_long_array_matches_exact_arithmetic(source, target):
    edges = {sign * 2**power + step for power in range(65) for sign in (1, -1) for step in (-1, 0)}
    for edge in [*sorted(edges)[::3], *sorted(edges)[:9], *sorted(edges)[-9:], 0.5, -0.0, math.nan]:
        if compute_expected(edge, source) is not None:
            array = np.ones(70, source)
            array[37] = edge
            expected_value = compute_expected(array[37], target)
            assert capture_value(lambda a=array: tc.asarray(a, target)[37:38]) == expected_value, (
                edge
            )


def test_asarray_float16_ties_round_to_even():
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for signed in values, -values:
        assert tc.asarray(signed, "float16").tobytes() == signed.astype(np.float16).tobytes()


@given(st.lists(strategies.scalars, min_size=1, max_size=5), st.randoms())
def test_asarray_inferred_dtype_is_exact_in_any_order(numbers, random):
    shuffled = random.sample(numbers, len(numbers))
    dtypes = set()
    for row in numbers, shuffled:
        for call in tc.asarray, tc.stack, lambda row: tc.asarray([[n] for n in row]):
            try:
                result = call(row)
            except tc.ConversionError:
                dtypes.add(None)
            else:
                dtypes.add(result.dtype.name)
                assert list(map(get_exact_parts, result.flat)) == list(map(get_exact_parts, row))
    assert len(dtypes) == 1


@given(st.lists(strategies.numbers, min_size=1, max_size=4))
def test_asarray_inferred_dtype_matches_numpy_if_exact(numbers):
    numpy_result = np.asarray(numbers)
    integers_as_floats = numpy_result.dtype.kind == "f" and all(isinstance(n, int) for n in numbers)
    is_exact = numpy_result.dtype != object and list(map(get_exact_parts, numpy_result)) == list(
        map(get_exact_parts, numbers)
    )
    fallbacks = [
        d for d in map(np.dtype, ["i8", "u8"]) if all(compute_expected(n, d) for n in numbers)
    ]
    if is_exact and not integers_as_floats:
        assert tc.asarray(numbers).dtype == numpy_result.dtype
    elif fallbacks:
        assert tc.asarray(numbers).dtype == fallbacks[0]
    else:
        with pytest.raises(tc.ConversionError):
            tc.asarray(numbers)


@pytest.mark.parametrize("name", EXTENSION_FLOATS)
def test_asarray_extension_float_source_converts(name):
    array = np.array([0.5, -3], name)
    assert tc.asarray(array).dtype == tc.asarray([array, array]).dtype == array.dtype
    assert tc.asarray([array[0], np.float16(1), 2]).tolist() == [0.5, 1, 2]
    with pytest.raises(tc.ConversionError, match=r"value\[0\]: 0.5 does not fit int8"):
        tc.asarray(array, "int8")


@pytest.mark.parametrize(
    "name", ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"]
)
def test_asarray_float8_rounds_once_to_nearest_even(name):
    dtype = np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    every = np.arange(256, dtype="u1").view(dtype).astype("f4")
    steps = np.unique(every[np.isfinite(every)])
    halves = (steps[:-1] + steps[1:]) / 2
    neighbors = [np.nextafter(halves, np.float32(end)) for end in (-np.inf, np.inf)]
    singles = np.concatenate([steps, halves, *neighbors, np.float32([-0.0, 1e-40, -1e-40])])
    for values in singles, singles.astype("f8"):
        assert tc.asarray(values, dtype).tobytes() == singles.astype(dtype).tobytes()
    # Through float32 these would round to a tie, and then to even.
    just_above = np.nextafter(halves.astype("f8"), np.inf)
    assert tc.asarray(just_above, dtype).astype("f4").tolist() == steps[1:].tolist()


@pytest.mark.parametrize("name", [name for name in dir(ml_dtypes) if name.startswith("float8")])
def test_asarray_negative_to_float8_keeps_sign_or_raises(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    if ml_dtypes.finfo(dtype).min < 0:
        assert tc.asarray([-1.0, 2], dtype).astype("f4").tolist() == [-1, 2]
    else:
        with pytest.raises(tc.ConversionError, match=r"value\[0\]: -1.0 does not fit"):
            tc.asarray([-1.0, 2], dtype)
