"""What the recorder must know about NumPy's functions and methods, which it looks up by name.

A function that is not listed still replays. Its result only counts as depending on the values, so
that a body which reads the result's shape or dtype is not cached.
"""

import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class Variability(enum.IntEnum):
    """What may differ, besides the elements, between calls with the same shapes and dtypes."""

    NONE = 0
    SHAPE = 1
    DTYPE = 2  # And the shape.


def parse_names(text: str) -> frozenset[str]:
    """Return the names in `text`, which white space separates."""
    return frozenset(text.split())


_ALL = 1 << 30
_DATA_COUNTS = {
    """arange zeros ones empty eye identity tri indices hanning hamming blackman bartlett kaiser
    fftfreq rfftfreq""": 0,
    """all any sum prod mean max min amax amin ptp var std median average argmax argmin nansum
    nanprod nanmean nanmax nanmin nanvar nanstd nanmedian nanargmax nanargmin count_nonzero cumsum
    cumprod nancumsum nancumprod cumulative_sum cumulative_prod reduce accumulate trace diagonal
    diag diagflat tril triu sort argsort sort_complex lexsort reshape ravel flatten transpose
    matrix_transpose swapaxes moveaxis rollaxis expand_dims squeeze broadcast_to flip fliplr flipud
    rot90 tile repeat resize pad delete concatenate stack hstack vstack dstack column_stack block
    split array_split hsplit vsplit dsplit unstack sliding_window_view array asarray asanyarray
    ascontiguousarray asfortranarray copy astype view zeros_like ones_like empty_like real imag T mT
    conj conjugate angle round around fix diff ediff1d unwrap i0 sinc nan_to_num iscomplex isreal
    isposinf isneginf vander polyder polyint packbits unpackbits histogram item
    copy_exactly copy_readonly
    cholesky cond det slogdet inv pinv eigh eigvalsh qr svd svdvals norm matrix_norm vector_norm
    matrix_rank multi_dot tensorinv matrix_power fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2
    irfft2 rfftn irfftn hfft ihfft fftshift ifftshift""": 1,
    """full_like dot vdot inner outer cross kron tensordot vecdot matmul solve tensorsolve take
    take_along_axis choose roll append partition argpartition searchsorted digitize convolve
    correlate cov corrcoef percentile quantile nanpercentile nanquantile linspace logspace geomspace
    polyval polyadd polysub isin reduceat""": 2,
    "trapezoid fill fill_diagonal copyto": 3,
    """where clip isclose allclose array_equal select interp einsum gradient meshgrid full
    broadcast_arrays atleast_1d atleast_2d atleast_3d""": _ALL,
}
DATA_ARGUMENT_COUNTS = {name: n for names, n in _DATA_COUNTS.items() for name in names.split()}
"""How many leading arguments only supply elements. Any other argument may determine a shape."""
if np.lib.NumpyVersion(np.__version__) >= "2.5.0":  # Before, real eigenvalues had a real dtype.
    DATA_ARGUMENT_COUNTS |= {"eig": 1, "eigvals": 1}

DATA_KEYWORDS = parse_names(
    """out where initial weights mean prepend append min max a_min a_max fill_value
    constant_values left right x dx rtol atol"""
)
VALUE_DEPENDENT_SHAPES = parse_names(
    """nonzero flatnonzero argwhere compress extract unique unique_all unique_counts
    unique_inverse unique_values intersect1d union1d setdiff1d setxor1d bincount trim_zeros
    insert lstsq polyfit"""
)
METADATA_FUNCTIONS = parse_names(
    """shape ndim size result_type can_cast common_type iscomplexobj isrealobj
    diag_indices_from tril_indices_from triu_indices_from"""
)
WRITERS = parse_names("""setitem copyto fill fill_diagonal place put put_along_axis putmask at""")
"""They write to their first argument. So do the methods `sort` and `partition`."""

_MAY_RETURN_FIRST = """array asarray asanyarray ascontiguousarray asfortranarray astype reshape
    ravel squeeze real conj conjugate"""
RETURNED_OPERAND_COUNTS = dict.fromkeys(_MAY_RETURN_FIRST.split(), 1) | dict.fromkeys(
    ["atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays"], _ALL
)
"""How many leading operands a function may return, or copy, in part depending on their strides."""

OVERWRITING_FUNCTIONS = parse_names(
    """median percentile quantile nanmedian nanpercentile nanquantile"""
)
"""They have an option to reorder their first argument."""

_OPERATOR_MODULES = frozenset([operator.add.__module__, "builtins", "math"])


def get_name(kernel: Any) -> str:
    """Return the name of `kernel`, which is the type of its operation in a graph."""
    return str(getattr(kernel, "__name__", type(kernel).__name__)).strip("_")


def is_elementwise(kernel: Any) -> bool:
    """Return whether `kernel` is a ufunc, a Python operator or a function of `math`."""
    return type(kernel) is np.ufunc or getattr(kernel, "__module__", "") in _OPERATOR_MODULES


def list_targets(writes_first: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arrays in `out`, and with `writes_first` the first argument."""
    out = kwargs.get("out")
    targets = list(out) if type(out) is tuple else [out]
    if writes_first:
        targets += args[:1] or [kwargs.get(key) for key in ("dst", "a", "arr")]
    return [array for array in targets if array is not None and array is not ...]


def find_targets(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arrays that a call is known to write before it runs."""
    name = get_name(kernel)
    is_sorting_method = name in ("sort", "partition") and kernel is not getattr(np, name)
    may_overwrite = name in OVERWRITING_FUNCTIONS and (
        bool(kwargs.get("overwrite_input")) or any(value is True for value in args)
    )
    return list_targets(name in WRITERS or is_sorting_method or may_overwrite, args, kwargs)
