"""The instructions of a code object that need a guard or rule out a replay."""

import dis
import enum
import functools
import itertools
from collections.abc import Collection
from types import CodeType
from typing import Any, NamedTuple


class Action(enum.Enum):
    """What the observer does before an instruction first executes."""

    LOAD_GLOBAL = enum.auto()
    STORE_GLOBAL = enum.auto()
    LOAD_CELL = enum.auto()
    STORE_CELL = enum.auto()
    LOAD_ATTRIBUTE = enum.auto()
    STORE_ATTRIBUTE = enum.auto()
    STORE_ITEM = enum.auto()
    MATCH_CLASS = enum.auto()
    IMPORT = enum.auto()
    COMPARE_IDENTITY = enum.auto()
    COMPARE_BOOLEAN = enum.auto()
    REJECT = enum.auto()


class Site(NamedTuple):
    """An instruction that has an `Action`.

    Attributes:
        argument: The name, the import or the reason that the action needs.
        attributes: For a global, the offset and name of each attribute that is looked up in it.
    """

    action: Action
    argument: Any = None
    attributes: tuple[tuple[int, str], ...] = ()


_ACTIONS = {
    "LOAD_NAME": Action.LOAD_GLOBAL,
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], Action.STORE_GLOBAL),
    "LOAD_DEREF": Action.LOAD_CELL,
    **dict.fromkeys(["STORE_DEREF", "DELETE_DEREF"], Action.STORE_CELL),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"], Action.LOAD_ATTRIBUTE),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], Action.STORE_ATTRIBUTE),
    **dict.fromkeys(["STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"], Action.STORE_ITEM),
    "MATCH_CLASS": Action.MATCH_CLASS,
}
_CONSTANT_LOADS = "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"
_SUBSCRIPT = next(
    one for one in dis.get_instructions(lambda a, b: a[b]) if one.opname == "BINARY_OP"
)
_IN_TRY = Site(Action.REJECT, "has a try statement, whose handlers a replay would not run")


def _list_exception_entries(code: CodeType) -> Any:
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]


def _find_try_offsets(code: CodeType, instructions: list[dis.Instruction]) -> set[int]:
    """Return the offsets that an `except` or `finally` clause protects."""
    handlers = {
        first.offset
        for first, second in itertools.pairwise(instructions)
        if first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
    }
    entries = _list_exception_entries(code)
    return {i for e in entries if e.target in handlers for i in range(e.start, e.end, 2)}


def _find_right_operand(previous: list[dis.Instruction]) -> tuple[str, ...] | None:
    """Return the names in the right operand of `is`, as in `("Mode", "FAST")`, if it is global."""
    names = []
    for instruction in reversed(previous[-8:]):
        names.append(instruction.argval)
        if instruction.opname == "LOAD_GLOBAL":
            return tuple(reversed(names))
        if instruction.opname != "LOAD_ATTR" or instruction.is_jump_target:
            break
    return None


def _make_site(code: CodeType, instructions: list[dis.Instruction], index: int) -> Site | None:
    instruction, previous = instructions[index], instructions[max(index - 8, 0) : index]
    name, argument = instruction.opname, instruction.argval
    if name == "LOAD_GLOBAL":
        # The low bit marks a load for a call. No event reports the calls that `map` makes.
        if argument == "type" and not (instruction.arg or 0) & 1:
            return Site(Action.REJECT, "passes on `type`, which could test the class of an array")
        lookups = itertools.takewhile(
            lambda one: one.opname == "LOAD_ATTR" and not one.is_jump_target,
            instructions[index + 1 : index + 8],
        )
        return Site(Action.LOAD_GLOBAL, argument, tuple((a.offset, a.argval) for a in lookups))
    if name.endswith("_DEREF") and argument not in code.co_freevars:
        return None
    if name in _ACTIONS:
        return Site(_ACTIONS[name], argument)
    if name == "BINARY_OP" and instruction.argrepr.endswith("="):
        return Site(Action.STORE_ITEM)
    if name == "IMPORT_NAME":
        return Site(Action.IMPORT, "." * previous[-2].argval + argument)
    if name == "IS_OP" and previous[-1].argrepr in ("True", "False"):
        return Site(Action.COMPARE_BOOLEAN)
    if name == "IS_OP" and previous[-1].opname not in _CONSTANT_LOADS:
        if previous[-1].argval == "__class__":
            return None
        return Site(Action.COMPARE_IDENTITY, _find_right_operand(previous))
    if name == "LOAD_BUILD_CLASS":
        return Site(Action.REJECT, "defines a class")
    return None


@functools.lru_cache(maxsize=1024)
def find_sites(code: CodeType, rejects_try: bool) -> dict[int, Site]:
    """Return the sites of `code` by offset. The caller must not modify the result."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    sites = {
        instruction.offset: site
        for index, instruction in enumerate(instructions)
        if (site := _make_site(code, instructions, index)) is not None
    }
    if rejects_try:
        sites |= dict.fromkeys(_find_try_offsets(code, instructions), _IN_TRY)
    return sites


def is_handler_start(code: CodeType, offset: int) -> bool:
    """Tell whether the instruction at `offset` is reached only by an exception."""
    return any(entry.target == offset for entry in _list_exception_entries(code))


def is_subscript(code: CodeType, offset: int) -> bool:
    """Tell whether the instruction at `offset` evaluates `a[b]`."""
    return tuple(code.co_code[offset : offset + 2]) == (_SUBSCRIPT.opcode, _SUBSCRIPT.arg)


def is_within_call(code: CodeType, offset: int, call_offsets: Collection[int]) -> bool:
    """Tell whether the instruction at `offset` is part of the source of one of some calls."""
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions()]
    start, end = spans[offset // 2]
    return None not in start + end and any(
        spans[call // 2][0] <= start and end <= spans[call // 2][1] for call in call_offsets
    )


def get_line(code: CodeType, offset: int) -> int:
    """Return the source line of the instruction at `offset`."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)
