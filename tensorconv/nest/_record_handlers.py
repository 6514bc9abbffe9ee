"""Handlers for the record classes of other libraries, which are found by name and not imported."""

import copy
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np

from tensorconv._array_types import get_qualified_names, is_array
from tensorconv.errors import StructureError, describe
from tensorconv.nest._attributes import get_attributes, get_slot_names, set_attributes
from tensorconv.nest._handlers import (
    CONCATENATING,
    MAPPING,
    NAMESPACE,
    OTHER_AXIS,
    RECORDS,
    STACKING,
    UNSTACKING,
    KeyedHandler,
    NodeHandler,
)
from tensorconv.nest._reconstruction import FROM_ITEMS, ReconstructionSpec, create_uninitialized


class NamespaceHandler(KeyedHandler):
    """`types.SimpleNamespace`, whose attributes are the children."""

    read_items = vars  # type: ignore[assignment]
    ignored_attributes = None

    def __init__(self) -> None:
        super().__init__(NAMESPACE)

    def reconstruct(self, cls: type, spec: None, items: dict[Any, Any]) -> Any:
        container = create_uninitialized(cls)
        vars(container).update(items)
        return container


class LazyRowHandler(KeyedHandler):
    """The rows and batches that `datasets` passes to a mapped function, rebuilt as dicts."""

    ignored_attributes = None

    def reconstruct(self, cls: type, spec: None, items: dict[Any, Any]) -> Any:
        return items


class DuplicateKeyError(StructureError):
    """A container has two children with one key. The traversal that reads it adds the path."""


class SqliteRowHandler(LazyRowHandler):
    """`sqlite3.Row`, read by column name and rebuilt as a dict."""

    def read_items(self, container: Any) -> dict[str, Any]:
        names = container.keys()
        items = dict(zip(names, container, strict=True))
        if len(items) != len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise DuplicateKeyError(
                f"a sqlite3.Row has more than one column named {describe(duplicate)}; "
                "rename the columns with AS",
                (),
            )
        return items


class TransformersHandler(KeyedHandler):
    """`BatchEncoding` and `BatchFeature`.

    The argument of a spec is the library's own attributes, and an iterator over the `_encodings`
    of each rebuilt container. Encodings index into unpadded rows, so a new batch gets none.
    """

    read_items = operator.attrgetter("data")  # type: ignore[assignment]
    ignored_attributes: tuple[str, ...]

    def __init__(self, cls: type, attribute_names: tuple[str, ...]) -> None:
        super().__init__()
        self.ignored_attributes = ("data", *attribute_names)
        self.has_slots = bool(get_slot_names(cls))

    def create_spec(self, container: Any, mode: int) -> ReconstructionSpec:
        attributes = get_attributes(container)
        state = {name: attributes.pop(name, None) for name in self.ignored_attributes}
        columns = state.pop("data").values()
        row_encodings = None
        if (encodings := state.get("_encodings")) and mode & (
            STACKING | CONCATENATING | UNSTACKING
        ):
            state.update(_encodings=None, _n_sequences=None)
            row_counts = {len(column) for column in columns if _has_rows(column)}
            if mode & UNSTACKING and not mode & OTHER_AXIS and row_counts == {len(encodings)}:
                row_encodings = iter(list(encodings))
        return FROM_ITEMS, (state, row_encodings), attributes, {}

    def reconstruct(self, cls: type, spec: ReconstructionSpec, items: dict[Any, Any]) -> Any:
        _, (state, row_encodings), attributes, _ = spec
        container = create_uninitialized(cls)
        vars(container).update(data=items, **state)
        if row_encodings is not None and (encoding := next(row_encodings, None)) is not None:
            vars(container).update(_encodings=[encoding], _n_sequences=encoding.n_sequences)
        if attributes:
            set_attributes(container, attributes)
        return container


def _has_rows(column: object) -> bool:
    return isinstance(column, Sized) and getattr(column, "ndim", 1) > 0


class PydanticHandler(KeyedHandler):
    """Pydantic models. The children are the fields and the extras, and no validator runs."""

    def __init__(self, cls: Any) -> None:
        super().__init__(NAMESPACE)
        self.has_slots = True
        self.ignored_attributes = () if cls.__private_attributes__ else None

    def read_items(self, container: Any) -> Any:
        items, fields = vars(container), type(container).__pydantic_fields__
        if items.keys() != fields.keys():  # `__dict__` also holds cached properties.
            items = {name: value for name, value in items.items() if name in fields}
        return items | extras if (extras := container.__pydantic_extra__) else items

    def create_spec(self, container: Any, mode: int) -> ReconstructionSpec:
        # A field of a batch is set if any row sets it, so a batch marks all of them.
        is_batch = mode & (STACKING | CONCATENATING)
        fields_set = frozenset(
            self.read_items(container) if is_batch else container.model_fields_set
        )
        return FROM_ITEMS, fields_set, dict(container.__pydantic_private__ or {}), {}

    def reconstruct(self, cls: Any, spec: ReconstructionSpec, items: dict[Any, Any]) -> Any:
        _, fields_set, private, _ = spec
        extras = {name: items.pop(name) for name in list(items) if name not in cls.model_fields}
        allows_extras = extras or cls.model_config.get("extra") == "allow"
        container = create_uninitialized(cls)
        container.__setstate__(
            {
                "__dict__": items,
                "__pydantic_fields_set__": set(fields_set),
                "__pydantic_extra__": extras if allows_extras else None,
                "__pydantic_private__": dict(private) if cls.__private_attributes__ else None,
            }
        )
        return container


class MsgspecHandler(NodeHandler):
    """msgspec structs. The argument of a spec is an instance whose fields are `None`.

    Copying that instance is the only way to create one without running `__post_init__`.
    """

    form = "fields"
    fields: tuple[str, ...]

    def __init__(self, cls: Any) -> None:
        super().__init__()
        self.fields = cls.__struct_fields__

    def flatten(self, container: Any) -> tuple[Iterable[Any], Any]:
        return sys.modules["msgspec"].structs.astuple(container), None

    def create_template(self, container: Any, mode: int) -> ReconstructionSpec:
        prototype = self._replace_fields(container, itertools.repeat(None))
        attributes = get_attributes(container).items()
        return FROM_ITEMS, prototype, {k: v for k, v in attributes if k not in self.fields}, {}

    def rebuild(self, cls: type, metadata: Any, template: Any, children: list[Any]) -> Any:
        container = self._replace_fields(template[1], children)
        set_attributes(container, template[2])
        return container

    def _replace_fields(self, source: Any, values: Iterable[Any]) -> Any:
        container, set_field = copy.copy(source), sys.modules["msgspec"].structs.force_setattr
        for name, value in zip(self.fields, values, strict=False):
            set_field(container, name, value)
        return container


class TensorDictHandler(KeyedHandler):
    """TensorDicts and tensorclasses. Iterating over one yields its rows, so `keys()` is used.

    The rebuilt batch size is the leading sizes that the children share. The argument of a spec is
    its maximum rank, its value if no child has a shape, the dimension names, the device, and the
    keys of the constants. The attributes are the source's names, on which records must agree.
    """

    has_slots = True

    def __init__(self, kind: int, mode: int) -> None:
        super().__init__(kind)
        self._is_record = bool(mode & RECORDS)

    def read_items(self, container: Any) -> dict[str, Any]:
        items = self._read_entries(container)
        for key, value in items.items():
            if _is_constant(value) and (not self._is_record or value.data is None):
                items[key] = value.data
            elif getattr(type(value), "_is_non_tensor", False):
                items[key] = value.tolist()  # In a record, a constant has one value per row.
        return items

    def _read_entries(self, container: Any) -> dict[str, Any]:
        tensordict = container._tensordict if self.kind == NAMESPACE else container
        return {key: tensordict.get(key) for key in tensordict.keys()}  # noqa: SIM118

    def create_spec(self, container: Any, mode: int) -> ReconstructionSpec:
        batch_size, names = tuple(container.batch_size), tuple(container.names)
        attributes = {"names": names} if any(names) else {}
        rank, constant_keys = len(batch_size), []
        if mode & STACKING:
            rank, batch_size, names = rank + 1, (), (None, *names)
        elif mode & UNSTACKING:
            rank, batch_size, names = max(rank - 1, 0), batch_size[1:], names[1:]
        elif mode & CONCATENATING:
            batch_size = ()
        elif self._is_record:
            entries = self._read_entries(container).items()
            constant_keys = [key for key, value in entries if _is_constant(value)]
        if mode & OTHER_AXIS and mode & (STACKING | UNSTACKING):
            batch_size, names = (), ()
        return (
            FROM_ITEMS,
            (rank, batch_size, names, container.device, constant_keys),
            attributes,
            {},
        )

    def reconstruct(self, cls: Any, spec: ReconstructionSpec, items: dict[Any, Any]) -> Any:
        library, torch = sys.modules["tensordict"], sys.modules["torch"]
        rank, batch_size, names, device, constant_keys = spec[1]
        shapes, tensors = [], {}
        for key, value in items.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "OSTU":
                value = items[key] = value.tolist()
            if library.is_tensor_collection(value):
                tensors[key] = value
                shapes += [] if value.is_empty() else [value.shape]
            elif is_array(value):
                # The public function, since conversion depends on this package.
                convert = importlib.import_module("tensorconv").convert
                tensors[key] = value if torch.is_tensor(value) else convert(value, to="torch")
                shapes.append(tensors[key].shape)
            elif type(value) is list:
                shapes.append(_get_list_shape(value))
        if shapes:
            axes = itertools.islice(zip(*shapes, strict=False), rank)
            common_axes = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, axes)
            batch_size = tuple(sizes[0] for sizes in common_axes)
        if any(tensor.device != device for tensor in tensors.values()):
            device = None
        result = library.TensorDict(batch_size=batch_size, device=device)
        for key, value in items.items():
            if key in tensors:
                result.set(key, tensors[key])
            elif type(value) is list and batch_size and key not in constant_keys:
                result.set(key, _stack_non_tensors(value, len(batch_size)))
            else:
                for _ in batch_size if type(value) is list else ():
                    value = value[0] if value else None
                result.set_non_tensor(key, value)  # `set` would round a float to float32.
        if any(names := names[: len(batch_size)]):
            result.names = names
        return cls.from_tensordict(result) if self.kind == NAMESPACE else result


def _is_constant(entry: object) -> bool:
    """Return whether a TensorDict entry is one non-tensor value for all rows."""
    return isinstance(entry, sys.modules["tensordict"].NonTensorDataBase)


def _get_list_shape(values: list[Any]) -> tuple[int, ...]:
    """Return the lengths of the leading levels at which nested lists are rectangular."""
    shape, level = [], [values]
    while all(type(row) is list for row in level) and len(lengths := set(map(len, level))) == 1:
        shape.append(lengths.pop())
        level = [item for row in level for item in row]
    return tuple(shape)


def _stack_non_tensors(values: Any, rank: int) -> Any:
    """Return the `NonTensorStack` of the first `rank` levels of nested lists."""
    library = sys.modules["tensordict"]
    if rank == 0:
        return library.NonTensorData(values)
    return library.NonTensorStack(*[_stack_non_tensors(value, rank - 1) for value in values])


# The classes that are nodes of these kinds in `RECORDS` mode only, by package and class name.
_RECORD_HANDLERS: dict[tuple[str, str], Callable[[type], NodeHandler | None]] = {
    ("types", "SimpleNamespace"): lambda cls: None if get_slot_names(cls) else NamespaceHandler(),
    ("sqlite3", "Row"): lambda cls: SqliteRowHandler(),
    ("datasets", "LazyDict"): lambda cls: LazyRowHandler(),
    ("transformers", "BatchEncoding"): lambda cls: TransformersHandler(
        cls, ("_encodings", "_n_sequences")
    ),
    ("transformers", "BatchFeature"): lambda cls: TransformersHandler(
        cls, ("skip_tensor_conversion",)
    ),
    ("pydantic", "BaseModel"): lambda cls: (
        PydanticHandler(cls) if hasattr(cls, "__pydantic_fields__") else None
    ),
    ("msgspec", "Struct"): MsgspecHandler,
}


def find_library_handler(cls: type, mode: int) -> NodeHandler | None:
    """Return the handler for `cls` in `mode` if it derives from a known library class."""
    if getattr(cls, "_is_tensorclass", False) is True:
        return TensorDictHandler(NAMESPACE, mode)
    for name in get_qualified_names(cls):
        if name == ("tensordict", "TensorDictBase"):
            return TensorDictHandler(MAPPING, mode)
        if mode & RECORDS and name in _RECORD_HANDLERS:
            return _RECORD_HANDLERS[name](cls)
    return None
