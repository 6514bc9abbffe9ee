"""Observation of a running body: which state it reads, and whether it does anything else."""

import abc
import builtins
import enum
import gc
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from tensorconv.tensors import is_tensor
from tensorconv.tensors.graphs import SymbolicTensor
from tensorconv.tracing import checks, purity
from tensorconv.tracing.arguments import ArgumentCopies
from tensorconv.tracing.bytecode import (
    Action,
    Site,
    find_sites,
    get_line,
    is_handler_start,
    is_subscript,
    is_within_call,
)
from tensorconv.tracing.check_list import Location, UncacheableError
from tensorconv.tracing.guard_builder import GuardBuilder
from tensorconv.tracing.monitoring import Listener, instrument_code

MAX_INSTRUCTION_COUNT = 500_000

# These call the user's own flatten and conversion functions, which may read any state. The rest of
# the package calls array libraries, the callbacks of `observe`, and kernels with declared effects.
_USER_CALLBACK_MODULES = tuple(
    f"{purity.PACKAGE}.{name}" for name in ("nest", "tree", "conversion", "batching", "tracing")
)
_STORES = Action.STORE_GLOBAL, Action.STORE_CELL, Action.STORE_ATTRIBUTE, Action.STORE_ITEM


class TraceAbort(BaseException):
    """Unwinds a body that runs on traced values. `except Exception` does not catch it."""


def make_change_error(label: str, location: Location | None = None) -> UncacheableError:
    """Return the error for a body that changes the state named `label`."""
    return UncacheableError(f"changes {label}, which a replay would not do", location)


def _get_builtins(namespace: dict[str, Any]) -> Any:
    found = namespace.get("__builtins__", builtins)
    return found if isinstance(found, dict) else vars(found)


def _get_module_name(frame: FrameType) -> Any:
    return frame.f_globals.get("__name__")


class Observer(Listener):
    """Extends a guard with each name that the code of a thread is about to read.

    It requires nothing of that code, which suits the compilers of `specialize`.

    Attributes:
        codes: The observed code objects, by `id`.
        error: Why the observation ended early.
    """

    requires_purity = False

    def __init__(self, is_observed: Callable[[Any], bool], roots: Sequence[Any]) -> None:
        self.builder = GuardBuilder(is_observed, self.requires_purity)
        self.codes: dict[int, CodeType] = {}
        self.error: UncacheableError | None = None
        self._is_observed, self._roots = is_observed, roots
        self._sites: dict[int, dict[int, Site]] = {}  # Those that have not executed yet.
        self._globals: dict[int, dict[str, Any]] = {}

    def fail(self, error: Exception) -> None:
        """End the observation, and let the code run on at full speed."""
        if not isinstance(error, UncacheableError):
            error = UncacheableError(f"uses state that raises {error!r} when it is read")
        self.error = UncacheableError(error.reason, error.location or self.builder.location)
        self.stop()

    def handle_start(self, code: CodeType, frame: FrameType) -> None:
        try:
            if self._is_observed(_get_module_name(frame)):
                self._start_code(code, frame, self.builder.start_code(code))
            else:
                self._start_library_code(code, frame)
        except Exception as error:
            self.fail(error)

    def handle_instruction(self, code: CodeType, offset: int) -> None:
        if (sites := self._sites.get(id(code))) and (site := sites.pop(offset, None)):
            self.builder.location = code.co_filename, get_line(code, offset)
            try:
                self._handle_site(site, sites, sys._getframe(2).f_globals)
            except Exception as error:
                self.fail(error)

    def guard_unexecuted_code(self, skipped_code: CodeType | None) -> None:
        """Guard all that unobserved code can have read, as Numba reads a function's globals."""
        self.builder.add_all_attributes()
        pending = [(code, self._globals[key]) for key, code in self.codes.items()]
        seen = {id(skipped_code)}
        while True:
            functions = self.builder.list_unstarted_functions()
            pending += [(one.__code__, one.__globals__) for one in functions]
            if not (pending := [pair for pair in pending if id(pair[0]) not in seen]):
                return
            code, namespace = pending.pop()
            seen.add(id(code))
            if self._is_observed(namespace.get("__name__")):
                self.builder.start_code(code)
                pending += [(one, namespace) for one in code.co_consts if type(one) is CodeType]
                sites = find_sites(code, False).copy()
                while sites:
                    self._handle_site(sites.pop(next(iter(sites))), sites, namespace)

    def _start_library_code(self, code: CodeType, frame: FrameType) -> None:
        self.builder.has_unobserved_code |= not purity.is_trusted_module(_get_module_name(frame))

    def _start_code(self, code: CodeType, frame: FrameType, is_reached: bool) -> None:
        if id(code) not in self.codes:
            self.codes[id(code)] = code
            instrument_code(code)
        # Functions with other globals can share a code object.
        if self._globals.get(id(code)) is not frame.f_globals:
            self._globals[id(code)] = frame.f_globals
            self._sites[id(code)] = find_sites(code, self.requires_purity).copy()

    def _handle_site(self, site: Site, sites: dict[int, Site], namespace: dict[str, Any]) -> None:
        builder, (action, argument, attributes) = self.builder, site
        match action:
            case Action.LOAD_GLOBAL | Action.STORE_GLOBAL:
                count = builder.add_global(namespace, argument, [a for _, a in attributes])
                for offset, _ in attributes[:count]:
                    sites.pop(offset, None)
                if argument not in namespace and argument != "print":
                    builder.add_global(_get_builtins(namespace), argument, ())
            case Action.LOAD_CELL | Action.STORE_CELL:
                builder.add_cell_name(argument)
            case Action.LOAD_ATTRIBUTE | Action.STORE_ATTRIBUTE:
                builder.add_attribute_name(argument, action is Action.STORE_ATTRIBUTE)
                if argument in purity.REFLECTIVE_ATTRIBUTES:
                    builder.add_all_attributes()
            case Action.MATCH_CLASS:
                builder.add_all_attributes()
            case Action.IMPORT:
                self._guard_import(argument, namespace.get("__package__"))

    def _guard_import(self, name: str, package: Any) -> None:
        if name.startswith(".") and not package:
            return  # The import raises.
        name = importlib.util.resolve_name(name, package)
        for module_name in purity.get_package(name), name:
            self.builder.add_global(sys.modules, module_name, ())


class PurityObserver(Observer):
    """Also ends at the first step that a replay could not reproduce.

    Attributes:
        path: One number for each instruction that was executed.
        has_output: Whether the code printed, logged or warned.
        output_calls: By the `id` of a code object, the offsets of the calls that did so.
        compares_booleans: Whether the code tested `is True` or `is False`.
        iterates_by_index: Whether a `__getitem__` had a caller that may catch its `IndexError`.
        loggers: The loggers that handled a record.
    """

    requires_purity = True

    def __init__(
        self, roots: Sequence[Any], copies: ArgumentCopies, is_traced_run: bool = False
    ) -> None:
        super().__init__(lambda module_name: not purity.is_trusted_module(module_name), roots)
        self.path: list[int] = []
        self.has_output = self.iterates_by_index = False
        self.loggers: set[Any] = set()
        self._copies, self._is_traced_run = copies, is_traced_run
        self._mutation_location: Location | None = None
        self._nested_codes: set[int] = set()
        self.output_calls: defaultdict[int, set[int]] = defaultdict(set)
        self.compares_booleans = self._guards_abc_registry = self._formats_arrays = False
        self._checked_calls: set[tuple[int, int]] = set()
        self._library_call_count = 0
        self._output_step = -1  # The length of `path` at the last call of `print`.
        self._may_have_changed_state = self._restores_collection = False

    def start(self) -> None:
        super().start()
        # The finalizers of unrelated garbage would look like calls that the body makes.
        self._restores_collection = gc.isenabled()
        gc.disable()

    def stop(self) -> None:
        super().stop()
        if self._restores_collection:
            self._restores_collection = False
            gc.enable()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self._is_traced_run:
            raise TraceAbort

    def guard_print_options(self) -> None:
        """Guard NumPy's print options if the code made text of an array, other than as output."""
        if self._formats_arrays and not self.has_output:
            self.builder.add_query(lambda: repr(np.get_printoptions()), "NumPy's print options")

    def count_steps(self) -> int:
        """Return the number of instructions and of library functions that have started."""
        return len(self.path) + self._library_call_count

    def check_state(self, location: Location | None = None) -> None:
        """Raise `UncacheableError` if state or a container among the arguments has changed."""
        if (index := self.builder.find_change(self._roots)) is not None:
            location = location or self.builder.locations[index]
            raise make_change_error(self.builder.get_label(index), location)
        if edits := self._copies.find_edits():
            raise make_change_error(edits[0].node.label, location or self._mutation_location)

    def handle_instruction(self, code: CodeType, offset: int) -> None:
        if (sites := self._sites.get(id(code))) is None:
            return
        self.path.append(id(code) + offset)
        try:
            if self._may_have_changed_state:
                self._may_have_changed_state = False
                self.check_state(self.builder.location)
            if (site := sites.pop(offset, None)) is not None:
                self.builder.location = code.co_filename, get_line(code, offset)
                self._handle_site(site, sites, sys._getframe(2).f_globals)
            if self.count_steps() > MAX_INSTRUCTION_COUNT:
                reason = "runs so many instructions that its trace would not pay"
                raise UncacheableError(reason, (code.co_filename, get_line(code, offset)))
        except Exception as error:
            self.fail(error)

    def handle_call(self, code: CodeType, function: Any, first_argument: Any) -> None:
        if id(code) not in self.codes:
            return
        frame = sys._getframe(2)
        try:
            self._check_call(code, frame.f_lasti, function, first_argument)
        except Exception as error:
            self.builder.location = code.co_filename, frame.f_lineno
            self.fail(error)

    def _check_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> None:
        module_name, _ = purity.get_library_name(function) or (None, None)
        if function is builtins.print or purity.get_package(module_name) in purity.OUTPUT_PACKAGES:
            self.has_output = True
            self.output_calls[id(code)].add(offset)
            if function is builtins.print:
                self._output_step = len(self.path) + 1
                self.builder.add_attribute_name("write")  # Of a `file` that is the user's object.
            return
        if self._is_traced_run and (reason := _find_class_test(code, function, argument)):
            raise UncacheableError(reason)
        if type(argument) is str and argument in ("now", "today"):
            raise UncacheableError(f"may read the clock with {argument!r}")
        register = self.builder.registers.get(id(argument))
        is_shared = register is not None or self._copies.get_container_label(argument) is not None
        if type(function) is type(list.append):
            if argument is sys.stdout or argument is sys.stderr:
                raise UncacheableError(f"calls {function.__name__} on a standard stream")
            if is_shared and function.__name__ in purity.MUTATING_METHODS:
                label = self._copies.get_container_label(argument)
                raise make_change_error(label or self.builder.get_label(register or 0))
        is_instance = register is not None and self._is_observed(type(argument).__module__)
        if (
            purity.get_package(module_name) == "numpy"
            and is_instance
            and purity.is_python_class(type(argument))
        ):
            self.builder.add_all_attributes()  # NumPy looks for `shape`, `dtype` and its methods.
        # A library function may write to state, by `out` for example, and another revert that.
        is_new_site = (id(code), offset) not in self._checked_calls
        if module_name and is_new_site and (is_shared or self.builder.arrays):
            self._checked_calls.add((id(code), offset))
            self.builder.location = code.co_filename, get_line(code, offset)
            self._may_have_changed_state = True

    def _start_library_code(self, code: CodeType, frame: FrameType) -> None:
        self._library_call_count += 1
        caller, module_name = frame.f_back, _get_module_name(frame)
        is_direct = caller is not None and id(caller.f_code) in self.codes
        if is_direct and module_name == "abc" and not self._guards_abc_registry:
            self._guards_abc_registry = True
            self.builder.add_query(abc.get_cache_token, "the registry of an abstract class")
        self._formats_arrays |= module_name == "numpy._core.arrayprint"
        if purity.get_package(module_name) not in purity.OUTPUT_PACKAGES:
            return
        self.has_output = True
        if code.co_qualname == "Logger.handle":
            self.loggers.add(frame.f_locals["self"])
        is_logging = is_direct and module_name == "logging"
        if is_logging and code.co_name not in purity.OUTPUT_FUNCTIONS:
            raise UncacheableError(f"calls logging's {code.co_qualname}, which is not output")

    def _start_code(self, code: CodeType, frame: FrameType, is_reached: bool) -> None:
        if id(code) not in self.codes:
            if not is_reached and id(code) not in self._nested_codes:
                if self._is_library_internal(frame):
                    return
                reason = f"calls {code.co_qualname}, whose state cannot be guarded"
                raise UncacheableError(reason)
            if code.co_name == "__exit__":
                reason = "uses a context manager, whose exit a replay would not run"
                raise UncacheableError(reason)
            self._nested_codes.update(id(c) for c in code.co_consts if type(c) is CodeType)
        if code.co_name == "__getitem__" and (caller := frame.f_back) is not None:
            is_direct = id(caller.f_code) in self.codes
            self.iterates_by_index |= not (
                is_direct and is_subscript(caller.f_code, caller.f_lasti)
            )
        super()._start_code(code, frame, is_reached)

    def _is_library_internal(self, frame: FrameType) -> bool:
        """Tell whether a frame only produces output, or trusted code that the body called."""
        if len(self.path) + 1 == self._output_step:
            return True
        is_stdlib, caller = purity.is_stdlib_module(_get_module_name(frame)), frame.f_back
        while caller is not None and id(caller.f_code) not in self.codes:
            module_name = _get_module_name(caller)
            if purity.get_package(module_name) in purity.OUTPUT_PACKAGES:
                return True
            if purity.get_package(module_name) == purity.PACKAGE:
                return is_stdlib or not module_name.startswith(_USER_CALLBACK_MODULES)
            if is_stdlib and purity.is_trusted_module(module_name):
                return True
            caller = caller.f_back
        return False

    def _handle_site(self, site: Site, sites: dict[int, Site], namespace: dict[str, Any]) -> None:
        action, argument, _ = site
        self.compares_booleans |= action is Action.COMPARE_BOOLEAN
        if action is Action.REJECT:
            raise UncacheableError(argument)
        if action is Action.LOAD_ATTRIBUTE and argument in purity.IMPURE_ATTRIBUTES:
            raise UncacheableError(f"uses the attribute {argument}, which is not known to be pure")
        if action is Action.COMPARE_IDENTITY and not _has_guarded_identity(argument, namespace):
            raise UncacheableError("compares the identities of two objects, which no key holds")
        if action is Action.LOAD_ATTRIBUTE and argument in purity.MUTATING_METHODS:
            self._mutation_location = self.builder.location
        super()._handle_site(site, sites, namespace)
        # A change that the body later reverts is visible only directly after the store.
        self._may_have_changed_state = action in _STORES


def _has_guarded_identity(names: tuple[str, ...] | None, namespace: dict[str, Any]) -> bool:
    """Tell whether the global expression `names` is an object that guards compare by address."""
    if names is None:
        return False
    value = namespace.get(names[0], _get_builtins(namespace).get(names[0], checks.ABSENT))
    for name in names[1:]:
        if not issubclass(type(value), type | ModuleType):
            return False
        value = checks.get_namespace(value).get(name, checks.ABSENT)
    is_singleton = isinstance(value, enum.Enum) or purity.get_library_name(value) is not None
    return value is not checks.ABSENT and (is_singleton or purity.compares_by_identity(type(value)))


def _find_class_test(code: CodeType, function: Any, value: Any) -> str | None:
    """Return a reason if `function(value, ...)`, in `code`, could reveal that `value` is traced."""
    if not issubclass(cls := type(value), SymbolicTensor):
        return None
    if cls is SymbolicTensor:  # Without a real value, it does not imitate the class of one.
        tests = type, dir, getattr, hasattr, isinstance, np.iterable, np.isscalar, is_tensor
        is_test = any(function is test for test in tests)
    elif function is getattr or function is hasattr:
        # The event omits the name, so every string in `code` counts as a candidate.
        names = [name for name in code.co_consts if type(name) is str]
        is_test = not names or any(hasattr(cls, n) != hasattr(value.__class__, n) for n in names)
    else:
        is_test = function is type or function is dir
    return "tests the class of an array" if is_test else None


class PathVerifier(Listener):
    """Aborts a traced run as soon as it leaves the path that the plain run took.

    Every instruction on that path is known to have no side effect.
    """

    def __init__(self, observer: PurityObserver, graph: Any) -> None:
        self._output_calls, self._graph = observer.output_calls, graph
        self._last_instruction: tuple[CodeType, int] | None = None
        self.error: UncacheableError | None = None
        self._codes, self._expected_steps = observer.codes, iter(observer.path)
        self._unwinding_code: CodeType | None = None

    def start(self) -> None:
        super().start()
        for code in self._codes.values():
            instrument_code(code)

    def is_complete(self) -> bool:
        """Tell whether the whole path was executed."""
        return self._unwinding_code is None and next(self._expected_steps, None) is None

    def handle_instruction(self, code: CodeType, offset: int) -> None:
        if id(code) not in self._codes:
            return
        if getattr(self._graph, "was_formatted", False):
            # The text is a placeholder, so it may only go directly into an output call.
            last = self._last_instruction
            if last is not None and is_within_call(*last, self._output_calls[id(last[0])]):
                self._graph.was_formatted = False
            elif not is_handler_start(code, offset) and self._unwinding_code is None:
                self._abort_run("converts the values of an array to text")
        self._last_instruction = code, offset
        if self._unwinding_code is None and next(self._expected_steps, None) == id(code) + offset:
            return
        # A second exception inside a handler would corrupt `sys.exception()`. The path has no try
        # statement, so the handler only cleans up and raises again.
        if is_handler_start(code, offset):
            self._unwinding_code = code
        elif code is not self._unwinding_code:
            self._abort_run("takes another branch on traced values than on real ones")

    def handle_call(self, code: CodeType, function: Any, first_argument: Any) -> None:
        if id(code) in self._codes and (reason := _find_class_test(code, function, first_argument)):
            self._abort_run(reason)

    def _abort_run(self, reason: str) -> None:
        frame = sys._getframe(3)
        self.error = UncacheableError(reason, (frame.f_code.co_filename, frame.f_lineno))
        self.stop()
        raise TraceAbort
