"""Construction of a guard, one name at a time, just before the body first reads that name."""

import enum
import inspect
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorconv.errors import type_name
from tensorconv.signatures import _binding
from tensorconv.signatures.ops import Op
from tensorconv.tensors.base import Operand
from tensorconv.tensors.eager import as_array
from tensorconv.tracing import checks, purity
from tensorconv.tracing.check_list import CheckList, UncacheableError
from tensorconv.tracing.checks import ABSENT, Check, get_namespace
from tensorconv.tracing.tokens import is_bound_method, is_host_array

MAX_CHECK_COUNT = 10_000
MAX_SNAPSHOT_BYTES = 1 << 25

# The library methods of these packages read no attribute that can change.
_MIXIN_PACKAGES = frozenset(["abc", "typing", "numbers", "enum", "_collections_abc"])
_IMMUTABLE_CLASS_NAMES = "TensorShape", "TensorSpec", "TreeDef", "Pad", "OpImplementation"
_ARRAY_READERS = {name: operator.attrgetter(name) for name in ("base", "flags")}
_VARIABLE_SLOTS = frozenset(["_handle", "_lock", "_value"])
_DTYPE_ATTRIBUTES = "dtype", "__numpy_dtype__"  # NumPy reads them from an object given as `dtype`.


class _Holder(NamedTuple):
    """An object whose attributes are guarded as the body names them."""

    register: int
    value: Any
    slots: dict[str, Any]


def _is_dunder(name: object) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")


class GuardBuilder(CheckList):
    """The checks of all the state that the observed code can have read so far.

    Attributes:
        is_observed: Tells, from the name of a module, whether its code is observed.
        has_unobserved_code: Whether anything was reached that purity would have ruled out.
    """

    def __init__(self, is_observed: Callable[[Any], bool], requires_purity: bool) -> None:
        super().__init__(MAX_CHECK_COUNT if requires_purity else sys.maxsize)
        self.is_observed, self._requires_purity = is_observed, requires_purity
        self.snapshot_bytes = 0
        self.has_unobserved_code = False
        self._visited: set[int] = set()
        self._pending: deque[int] = deque()
        self._holders: list[_Holder] = []
        self._attribute_names: dict[str, bool] = {}  # True if the body assigns the attribute.
        self._guards_all_attributes = False
        self._cell_names: set[str] = set()
        self._started_codes: set[int] = set()
        self._started_functions: list[int] = []
        # By the `id` of a code object that has not started yet.
        self._functions: defaultdict[int, list[int]] = defaultdict(list)
        self._special_methods: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)

    def add_roots(self, roots: Sequence[Any], labels: Sequence[str]) -> None:
        """Guard the objects among the arguments. Root `i` becomes register `i`."""
        for index, (root, label) in enumerate(zip(roots, labels, strict=True)):
            self._pending.append(self._append_check(Check(checks.ROOT, index, None), root, label))
        self._visit_pending()

    def add_constant(self, value: Any, label: str) -> None:
        """Guard the state of `value`, to which the guard keeps a reference."""
        if id(value) not in self.registers:
            self._pending.append(self._append_check(Check(checks.CONSTANT, 0, value), value, label))
            self._visit_pending()

    def add_global(self, namespace: dict[str, Any], name: str, attributes: Sequence[str]) -> int:
        """Guard `namespace[name]`, and return how many of `attributes` were looked up in modules.

        For `np.linalg.inv` that is two, and no other attribute of those modules is guarded.
        """
        key = checks.CONSTANT, id(namespace), None
        if key not in self._known_reads:
            self._known_reads[key] = self._append_check(Check(key[0], 0, namespace), namespace, "")
        register, count = self._add_read(checks.ITEM, self._known_reads[key], name, name), 0
        for attribute in attributes:
            module = self.values[register]
            if not issubclass(type(module), types.ModuleType):
                break
            if purity.is_trusted_module(module.__name__):
                getattr(module, attribute, None)  # NumPy imports its subpackages on first use.
            if attribute not in get_namespace(module):
                break
            self._pin_value(register)
            register = self._add_read(checks.ATTRIBUTE, register, attribute, f".{attribute}")
            count += 1
        self._pending.append(register)
        self._visit_pending()
        return count

    def add_attribute_name(self, name: str, is_assigned: bool = False) -> None:
        """Guard the attribute `name` of every object that is reached, now or later."""
        if self._attribute_names.get(name) not in (True, is_assigned):
            self._attribute_names[name] = is_assigned
            for holder in self._holders:
                self._guard_attribute(holder, name, is_assigned)
            self._visit_pending()

    def has_attribute_name(self, name: str) -> bool:
        """Tell whether the observed code has used the attribute `name` of anything."""
        return name in self._attribute_names

    def add_all_attributes(self) -> None:
        """Guard every attribute of every object, for code that computes attribute names."""
        self._enable_all_attributes()
        self._visit_pending()

    def add_cell_name(self, name: str) -> None:
        """Guard the closure variable `name` of every function that has started."""
        if name not in self._cell_names:
            self._cell_names.add(name)
            for register in self._started_functions:
                self._guard_cells(register)
            self._visit_pending()

    def start_code(self, code: types.CodeType) -> bool:
        """Guard the functions that have `code`, and tell whether any of them was reached."""
        key = id(code)
        if key not in self._functions and key not in self._special_methods:
            return key in self._started_codes
        self._started_codes.add(key)
        for register, name in self._special_methods.pop(key, ()):
            self._enqueue_read(checks.ATTRIBUTE, register, name, f".{name}")
        for register in self._functions.pop(key, ()):
            self._guard_function(register)
        self._visit_pending()
        return True

    def list_unstarted_functions(self) -> list[types.FunctionType]:
        """Return the functions that were reached and have not run."""
        return [self.values[i] for registers in self._functions.values() for i in registers]

    def _enqueue_read(self, read: int, source: int, argument: Any = None, suffix: str = "") -> None:
        self._pending.append(self._add_read(read, source, argument, suffix))

    def _reject_value(self, register: int, reason: str) -> None:
        if self._requires_purity:
            raise UncacheableError(f"uses {self.get_label(register)}, {reason}")
        self.has_unobserved_code = True

    def _visit_pending(self) -> None:
        while self._pending:
            if (register := self._pending.popleft()) not in self._visited:
                self._visited.add(register)
                self._visit_value(register, self.values[register])

    def _visit_value(self, register: int, value: Any) -> None:
        cls = type(value)
        if value is ABSENT or purity.is_immutable(value):
            self._set_test(register, checks.EQUAL, checks.copy_if_structured(value))
        elif self.registers.setdefault(id(value), register) != register:
            # Registers are filled in order, so the later check refers to the earlier one.
            first, second = sorted([register, self.registers[id(value)]])
            if second == register:
                self._set_test(register, checks.SAME, first)
            else:
                self._pin_value(register)
        elif cls in (list, tuple) or (cls is dict and all(type(k) in (str, int) for k in value)):
            self._pin_value(self._add_read(checks.CLASS, register))
            self._guard_items(register)
        elif cls is np.ndarray:
            self._pin_value(register)
            self._guard_array(register)
            self._add_holder(register, _ARRAY_READERS)
        elif (library_name := purity.get_library_name(value)) is not None:
            self._visit_library_callable(register, *library_name)
        elif cls is types.FunctionType:
            self._pin_value(register)
            self._add_holder(register)
            if id(value.__code__) in self._started_codes:
                self._guard_function(register)
            else:
                self._functions[id(value.__code__)].append(register)
        elif issubclass(cls, type):
            self._visit_class(register, value)
        elif issubclass(cls, types.ModuleType):
            self._pin_value(register)
            self._add_holder(register)
        elif cls in purity.STATELESS_TYPES or value is sys.stdout or value is sys.stderr:
            self._pin_value(register)
        elif purity.is_logger(value):
            self._pin_value(register)
            self._add_holder(register)
        elif not self._visit_tensorconv_object(register, value):
            self._visit_instance(register, value)

    def _guard_items(self, register: int) -> None:
        items = self.values[register].copy() if type(self.values[register]) is dict else None
        if items is not None:
            self._set_test(register, checks.KEYS, tuple(items))
            for key in items:
                self._enqueue_read(checks.ITEM, register, key, f"[{key!r}]")
            return
        length = len(self.values[register])
        self._set_test(register, checks.LENGTH, length)
        is_anonymous = self.checks[register].read == checks.APPLY
        for index in range(length):
            self._enqueue_read(checks.INDEX, register, index, "" if is_anonymous else f"[{index}]")

    def _guard_array(self, register: int) -> None:
        if (array := self.values[register]) is ABSENT:
            return  # A sparse array or a JAX key has no bytes to compare.
        self.snapshot_bytes += array.nbytes
        if self.snapshot_bytes > MAX_SNAPSHOT_BYTES:
            self._reject_value(register, "which is so large that checking it would not pay")
        if array.dtype.hasobject:
            self._reject_value(register, "an array of Python objects")
            self._guard_items(self._add_read(checks.APPLY, register, _list_elements))
            return
        self.arrays[register] = array
        self._set_test(
            self._add_read(checks.SELF, register), checks.ARRAY, checks.take_snapshot(array)
        )

    def _visit_library_callable(self, register: int, module_name: str, name: str) -> None:
        value = self.values[register]
        self._pin_value(register)
        if not purity.is_pure(value, module_name, name):
            self._reject_value(register, "which is not known to be pure")
        elif purity.is_reflective(module_name, name):
            self._enable_all_attributes()
        if type(value) is types.FunctionType and "__wrapped__" in vars(value):
            self._enqueue_read(checks.ATTRIBUTE, register, "__wrapped__")
        if purity.accepts_attributes(value):
            self._add_holder(register, {})

    def _visit_tensorconv_object(self, register: int, value: Any) -> bool:
        cls = type(value)
        if is_bound_method(value) and purity.get_package(cls.__module__) == purity.PACKAGE:
            self._pin_value(self._add_read(checks.CLASS, register))
            self._enqueue_read(checks.FIELD, register, "__func__")
            self._enqueue_read(checks.FIELD, register, "__self__")
        elif issubclass(cls, _binding.FunctionWrapper | Op):
            self._pin_value(register)
            self._add_holder(register)
            self._enqueue_read(
                checks.FIELD, register, "_implementation" if cls is Op else "__wrapped__"
            )
        elif issubclass(cls, Operand) and not hasattr(value, "graph"):
            self._pin_value(register)
            if purity.get_package(cls.__module__) != purity.PACKAGE:
                self._enqueue_read(checks.CLASS, register)
                self._add_holder(register, _list_slots(cls, _VARIABLE_SLOTS))
        elif cls.__name__ in _IMMUTABLE_CLASS_NAMES and purity.is_trusted_module(cls.__module__):
            self._pin_value(register)
        else:
            return False
        return True

    def _visit_class(self, register: int, cls: type) -> None:
        self._pin_value(register)
        self.suffixes[register] = cls.__name__
        if not self.is_observed(cls.__module__):
            return
        namespace = get_namespace(cls).copy()
        self._set_test(self._add_read(checks.NAMESPACE, register), checks.KEYS, tuple(namespace))
        self._add_holder(register)
        for name, member in namespace.items():
            if not _is_dunder(name):
                continue
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if (
                type(function) is types.FunctionType
                and id(function.__code__) not in self._started_codes
            ):
                self._special_methods[id(function.__code__)].append((register, name))
            elif callable(function) or type(member) is property:
                self._enqueue_read(checks.ATTRIBUTE, register, name, f".{name}")
        if issubclass(cls, enum.Enum) and self.checks[register].read != checks.CLASS:
            self._enqueue_read(checks.ATTRIBUTE, register, "_member_map_")
        if any(self.is_observed(b.__module__) and purity.is_python_class(b) for b in cls.__bases__):
            self._enqueue_read(checks.FIELD, register, "__bases__")
        if self.is_observed(type(cls).__module__) and type(cls) is not type:
            self._enqueue_read(checks.CLASS, register)

    def _visit_instance(self, register: int, value: Any) -> None:
        cls = type(value)
        native_bases = purity.list_native_bases(cls)
        library_bases = [
            base.__module__
            for base in cls.__mro__
            if base not in native_bases and not self.is_observed(base.__module__)
        ]
        is_foreign = any(
            not (purity.is_stdlib_module(name) or name.startswith("numpy"))
            for name in library_bases
        )
        exposes_memory = "__array_interface__" in get_namespace(value)
        if (
            not purity.is_guardable(cls)
            or exposes_memory
            or (is_foreign and not issubclass(cls, tuple))
        ):
            self._reject_value(register, f"a {type_name(value)}, whose state cannot be guarded")
            self._pin_value(register)
            if checks.apply_reader(value, is_host_array) is True:
                self._guard_array(self._add_read(checks.APPLY, register, _convert_to_array))
            if not self.is_observed(cls.__module__):
                return
        # An object that is compared by its contents may be replaced by an equal one.
        if native_bases == [object] and purity.compares_by_identity(cls):
            self._set_test(register, checks.IDENTITY, id(value))
            # Without a weak reference it may be freed: the other checks verify its successor.
            self.pins += [value] if cls.__weakrefoffset__ else []
        class_register = self._add_read(checks.CLASS, register)
        if cls in native_bases:
            self._pin_value(class_register)
        else:
            self._pending.append(class_register)
        for base in native_bases:
            for name in purity.NATIVE_FIELDS.get(base, ()):
                self._enqueue_read(checks.FIELD, register, name)
        if reader := next(filter(None, map(purity.NATIVE_READERS.get, native_bases)), None):
            self._guard_items(self._add_read(checks.APPLY, register, reader))
        if cls is np.vectorize:
            for name in "pyfunc", "otypes", "excluded", "signature":
                self._enqueue_read(checks.ATTRIBUTE, register, name)
            return
        holder = self._add_holder(register)
        if issubclass(cls, enum.Enum):
            if not purity.is_immutable(value._value_):
                self._guard_attribute(holder, "_value_")
        elif cls is types.SimpleNamespace or any(
            name not in _MIXIN_PACKAGES and name != "collections.abc" for name in library_bases
        ):
            self._guard_all_attributes(holder)  # Unobserved methods can read any of them.

    def _guard_function(self, register: int) -> None:
        function = self.values[register]
        self._pin_value(self._add_read(checks.CODE, register, None, ".__code__"))
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._enqueue_read(checks.FIELD, register, name, f".{name}")
        self._started_functions.append(register)
        self._guard_cells(register)

    def _guard_cells(self, register: int) -> None:
        for index, name in enumerate(self.values[register].__code__.co_freevars):
            if name in self._cell_names:
                self._enqueue_read(checks.CELL, register, index, name)

    def _add_holder(self, register: int, slots: dict[str, Any] | None = None) -> _Holder:
        value = self.values[register]
        slots = _list_slots(type(value)) if slots is None else slots
        self._holders.append(holder := _Holder(register, value, slots))
        for name in _DTYPE_ATTRIBUTES:
            if name in slots or issubclass(type(inspect.getattr_static(value, name, 0)), np.dtype):
                self._guard_attribute(holder, name)
        for name, is_assigned in self._attribute_names.items():
            self._guard_attribute(holder, name, is_assigned)
        if self._guards_all_attributes:
            self._guard_all_attributes(holder)
        return holder

    def _guard_attribute(self, holder: _Holder, name: str, is_assigned: bool = False) -> None:
        register, value, slots = holder
        is_library = purity.get_library_name(value) is not None
        if is_library and not is_assigned and not _is_public_data(value, name):
            return
        if name in slots:
            self._enqueue_read(checks.APPLY, register, slots[name], f".{name}")
        elif name in ("__name__", "__qualname__", "__doc__") and type(value) in (
            type,
            types.FunctionType,
        ):
            self._enqueue_read(checks.FIELD, register, name, f".{name}")
        elif name in get_namespace(value) or (
            # The absence matters if a later assignment would shadow what the lookup finds now.
            type(value).__dictoffset__
            and not _is_dunder(name)
            and (is_assigned or _has_fallback_lookup(value, name))
        ):
            self._enqueue_read(checks.ATTRIBUTE, register, name, f".{name}")

    def _enable_all_attributes(self) -> None:
        if not self._guards_all_attributes:
            self._guards_all_attributes = True
            for holder in self._holders:
                self._guard_all_attributes(holder)

    def _guard_all_attributes(self, holder: _Holder) -> None:
        register, value, slots = holder
        if purity.is_logger(value) or type(value) is np.ndarray:
            return
        names = tuple(get_namespace(value))
        if type(value).__dictoffset__:
            self._set_test(self._add_read(checks.NAMESPACE, register), checks.KEYS, names)
        # tensorconv's callables, enums and ABCs keep their internals under private names.
        hides_private = issubclass(type(value), _binding.FunctionWrapper | Op | enum.EnumType)
        for name in (*names, *slots):
            is_internal = name == "_abc_impl" or (hides_private and str(name).startswith("_"))
            if not _is_dunder(name) and not is_internal:
                self._guard_attribute(holder, name)


def _list_slots(cls: type, excluded: Collection[str] = ()) -> dict[str, Any]:
    """Return a reader for each slot of the instances of `cls`."""
    return {
        name: member.__get__
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and name not in excluded
    }


def _is_public_data(value: Any, name: str) -> bool:
    """Tell whether `value` has a public attribute `name` that is not a method or a descriptor."""
    member = get_namespace(value).get(name, ABSENT)
    return not (str(name).startswith("_") or callable(member) or hasattr(type(member), "__get__"))


def _has_fallback_lookup(value: Any, name: str) -> bool:
    if issubclass(type(value), types.ModuleType):
        return "__getattr__" in get_namespace(value)
    return any(name in vars(base) or "__getattr__" in vars(base) for base in type(value).__mro__)


def _list_elements(array: Any) -> list[Any]:
    return [array.shape, *array.ravel().tolist()]


def _convert_to_array(value: Any) -> Any:
    return np.asarray(as_array(value.detach() if getattr(value, "requires_grad", False) else value))
