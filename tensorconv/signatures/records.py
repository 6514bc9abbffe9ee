"""The records that `APIInfo` exposes. They refer to a parameter by its index."""

from typing import NamedTuple

from tensorconv.conversion.dtypes import DType


class Attribute(NamedTuple):
    """An attr. `index` is -1 if it is inferred, and `inferred_index` is -1 if it is not."""

    name: str
    type: str
    index: int  # type: ignore[assignment]
    inferred_index: int


class Input(NamedTuple):
    """An input."""

    index: int  # type: ignore[assignment]
    is_list: bool


class InputWithFixedDtype(NamedTuple):
    """An input whose spec names a dtype."""

    dtype: DType
    index: int  # type: ignore[assignment]
    is_list: bool


class InputsWithTypeAttr(NamedTuple):
    """The inputs that share a `type` attr. An empty `ok_dtypes` allows every dtype."""

    type_attr: str
    default_dtype: DType | None
    ok_dtypes: tuple[DType, ...]
    tensor_params: tuple[int, ...]
    tensor_list_params: tuple[int, ...]


class InputsWithTypeListAttr(NamedTuple):
    """The inputs that share a `list(type)` attr."""

    type_list_attr: str
    default_dtypes: tuple[DType, ...]
    ok_dtypes: tuple[DType, ...]
    tensor_list_params: tuple[int, ...]


class InputsWithNumberAttr(NamedTuple):
    """The inputs that share a length."""

    number_attr: str
    default_length: int | None
    tensor_list_params: tuple[int, ...]
