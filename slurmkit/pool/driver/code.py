"""What the driver's code reaches by name, whose code it is, and which values cannot change."""

from __future__ import annotations

import datetime
import dis
import enum
import functools
import itertools
import logging
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.wire.functions import ABSENT, cell_contents, wrapped_by
from slurmkit.pool.wire.pickler import is_importable, is_own_file, is_sent_by_value
from slurmkit.pool.wire.values import ATOMIC

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
IN_A_QUERY = re.compile(r"(?<!\w)@([^\W\d]\w*)")  # pandas looks up @name
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CELL_STORES = ("STORE_DEREF", "DELETE_DEREF")
_TARGETS = ("UNPACK_", "STORE_FAST", "STORE_DEREF")
_CHAINING = ("SWAP", "COPY", "DUP_TOP", "ROT_THREE")  # in `a is b is c`
_PREPARATIONS = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP")
_LOOKUPS = frozenset({"globals", "eval", "exec", "getattr", "hasattr"})
_READERS_OF_ALL = frozenset({"vars", "__dict__", "attrgetter", "getmembers"})
_CONSTANT_TYPES = (type, ModuleType, CodeType, range, enum.Enum, logging.Logger, re.Pattern, pathlib.PurePath)
_CONSTANT_TYPES += (datetime.date, datetime.timedelta, MethodDescriptorType)  # type: ignore[assignment]
_lengths: dict[int, int] = {}  # so that equal lengths are one object

# A way to look something up, as `get(key, ABSENT)`, and the very object that it gave.
Probe = tuple[Callable[[Any, Any], Any], Any, Any]


class Names(NamedTuple):
    """Of some code, with the functions inside it."""

    globals: frozenset[str] = frozenset()
    every: frozenset[str] = frozenset()  # attributes too
    imports: frozenset[str] = frozenset()
    passed: frozenset[str] = frozenset()  # that it uses for more than to get at an attribute
    compared: frozenset[str] = frozenset()  # with `is`
    compares_items: bool = False  # with `is`, as the variable of a loop or by a subscript
    compares_ids: bool = False
    sets_a_cell: bool = False
    computes_globals: bool = False  # as `globals()[name]` and `eval(text)` do
    computes_attributes: bool = False  # as `getattr(settings, name)` and `vars(settings)` do
    calls_hash: bool = False  # other than in a `__hash__`


NO_NAMES = Names()


def joined(several: Iterable[Names]) -> Names:
    fields = zip(NO_NAMES, *several)
    return Names._make(any(each) if type(each[0]) is bool else frozenset().union(*each) for each in fields)


def steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the code's instructions.

    From Python 3.13, one instruction can load or store two locals. Here those are two.
    """
    for step in dis.get_instructions(code):
        if len(halves := re.findall(r"(?:LOAD|STORE)_FAST", step.opname)) == 2:
            yield from (step._replace(opname=half, argval=name) for half, name in zip(halves, step.argval))
        elif step.opname != "EXTENDED_ARG":
            yield step


def _is_literal(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these steps begin with a whole argument or key that is a quoted name."""
    kinds = [step.opname for step in steps[:3]]
    after = kinds[2:] if kinds[1:2] == ["LOAD_CONST"] else kinds[1:2]
    return kinds[:1] == ["LOAD_CONST"] and not any(kind.startswith(("LOAD_", "JUMP", "POP_JUMP")) for kind in after)


def _has_its_own_globals(function: dis.Instruction, rest: Sequence[dis.Instruction]) -> bool:
    """Whether it is a call such as `eval(formula, {"x": x})`. One with `globals()` counts by that."""
    call = next((step for step in rest if step.opname.startswith("CALL")), None)
    before = rest[: rest.index(call)] if call else []
    return function.argval in ("eval", "exec") and any("_MAP" in step.opname for step in before)


def _computed_calls(steps: list[dis.Instruction]) -> Iterator[str]:
    """Name the built-in functions that the code gives a name which it computes."""
    steps = [step for step in steps if step.opname not in _PREPARATIONS]
    for at, step in enumerate(steps):
        if step.opname not in _GLOBAL_OPERATIONS or step.argval not in _LOOKUPS:
            continue
        rest = steps[at + (1 if step.argval in ("eval", "exec") else 2) : at + 12]  # past the object, or the call
        if step.argval == "globals" and rest[0].opname == "CONTAINS_OP":
            rest = steps[max(at - 1, 0) : at]
        elif (step.argval == "globals" and rest[0].argval == "update") or _has_its_own_globals(step, rest):
            continue
        if not _is_literal(list(itertools.dropwhile(lambda step: step.opname in ATTRIBUTE_LOADS, rest))):
            yield step.argval


def _operands_of_is(steps: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """Yield the last instructions of the two sides of each `is`, unless one side is such as None."""
    for at in (at for at, step in enumerate(steps) if step.opname == "IS_OP" and steps[at - 1].opname != "LOAD_CONST"):
        earlier = [step for step in reversed(steps[max(at - 12, 0) : at]) if step.opname not in _CHAINING]
        before = itertools.dropwhile(lambda step: step.opname in ATTRIBUTE_LOADS, earlier)
        yield [earlier[0], *itertools.islice(before, 1, 2)]


def _is_an_item(operand: dis.Instruction, steps: list[dis.Instruction]) -> bool:
    """Whether it is a subscript, or the variable of a loop."""
    after_loops = (steps[at + 1 : at + 5] for at, step in enumerate(steps) if step.opname == "FOR_ITER")
    targets = (itertools.takewhile(lambda step: step.opname.startswith(_TARGETS), each) for each in after_loops)
    is_a_local = operand.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    is_a_target = is_a_local and any(step.argval == operand.argval for each in targets for step in each)
    return is_a_target or operand.opname.startswith("BINARY_")


def _compares_ids(steps: list[dis.Instruction]) -> bool:
    """Whether it has `node.key == id(node)` or `id(node) == node.key`."""
    calls = (at for at, step in enumerate(steps) if step.opname in _GLOBAL_OPERATIONS and step.argval == "id")
    skipped = (*_PREPARATIONS, *ATTRIBUTE_LOADS)
    after = ([step.opname for step in steps[at + 1 : at + 12] if step.opname not in skipped][2:4] for at in calls)
    return any("COMPARE_OP" in kinds for kinds in after)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = list(steps_of(code))
    pairs, named = list(_operands_of_is(steps)), (*_GLOBAL_OPERATIONS, "LOAD_ATTR")
    unnamed = [step for pair in pairs if all(step.opname not in named for step in pair) for step in pair]
    used = {step.argval for step in steps if step.opname in _GLOBAL_OPERATIONS}
    text = " ".join(constant for constant in code.co_consts if isinstance(constant, str))
    computed = set[str]() if used.isdisjoint(_LOOKUPS) else set(_computed_calls(steps))
    calls_hash = "hash" in used and code.co_name != "__hash__"
    if not used.isdisjoint(("eval", "exec", "globals")) or "eval" in code.co_names:
        used.update(re.findall(r"[^\W\d]\w*", text))
    if "query" in code.co_names:
        used.update(IN_A_QUERY.findall(text))
    # For `getattr(settings, "rate")` and `"{0.rate}".format(settings)`.
    quoted = re.findall(r"(?<=\.)\w+(?=[}:!.\[])", text) + [word for word in code.co_consts if isinstance(word, str)]
    own = Names(
        globals=frozenset(used),
        every=frozenset((*code.co_names, *filter(str.isidentifier, quoted))),
        imports=frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        passed=frozenset(
            step.argval
            for step, after in zip(steps, steps[1:])
            if step.opname in named and (after.opname not in ATTRIBUTE_LOADS or after.argval == "__dict__")
        ),
        compared=frozenset(step.argval for pair in pairs for step in pair if step.opname in named),
        compares_items=any(_is_an_item(step, steps) for step in unnamed),
        compares_ids="id" in used and _compares_ids(steps),
        sets_a_cell=any(step.opname in _CELL_STORES and step.argval in code.co_freevars for step in steps),
        computes_globals=not computed.isdisjoint(("eval", "exec", "globals")),
        computes_attributes=bool({"getattr", "hasattr"} & computed or _READERS_OF_ALL.intersection(code.co_names)),
        calls_hash=calls_hash,
    )
    return joined([own, *(names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))])


def is_own(module: object) -> bool:
    """Whether it is a module of the user's project that a worker imports, and not an installed library."""
    if type(module) is not ModuleType:
        return False
    name, path = module.__name__, vars(module).get("__file__")
    is_imported = sys.modules.get(name) is module and not is_sent_by_value(name)
    return is_imported and name.partition(".")[0] != "slurmkit" and isinstance(path, str) and is_own_file(path)


def is_users(variables: dict[str, Any]) -> bool:
    """Whether these are the globals of the script, or of one of the user's own modules."""
    name = variables.get("__name__")
    return name == "__main__" or (isinstance(name, str) and is_own(sys.modules.get(name)))


def module_of(function: FunctionType) -> ModuleType | None:
    """The module whose globals it has, unless that travels by value."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) and not is_sent_by_value(name) else None
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def is_singledispatch(function: FunctionType) -> bool:
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def _length(mapping: Any, _key: object, _absent: object) -> int:
    return _lengths.setdefault(len(mapping), len(mapping))


def probe_length(mapping: Any, probes: list[Probe]) -> None:
    probes.append((functools.partial(_length, mapping), None, _length(mapping, None, None)))


def probe_items(mapping: Any, probes: list[Probe]) -> None:
    probe_length(mapping, probes)
    probes += [(mapping.get, key, value) for key, value in list(mapping.items())]


def still_hold(probes: list[Probe]) -> bool:
    for get, key, found in probes:  # noqa: SIM110 (twice as fast as `all`)
        if get(key, ABSENT) is not found:
            return False
    return True


def _function_cannot_change(function: FunctionType, probes: list[Probe], outer: tuple[Any, ...]) -> bool:
    if is_singledispatch(function):
        return False
    get = functools.partial(getattr, function)
    probes += [(get, name, get(name)) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    held = [*(function.__defaults__ or ())]
    for mapping in (vars(function), function.__kwdefaults__):
        if mapping is not None:
            probe_items(mapping, probes)
            held += mapping.values()
    for cell in function.__closure__ or ():
        held.append(cell_contents(cell))
        probes.append((functools.partial(cell_contents, cell), None, held[-1]))
    if function.__closure__ and names_in(function.__code__).sets_a_cell:
        return False
    return all(cannot_change(each, probes, (*outer, function)) for each in held)


def cannot_change(value: Any, probes: list[Probe], outer: tuple[Any, ...] = ()) -> bool:
    """Whether no call can change it. Adds `probes` that show if the driver assigns to any of its parts."""
    kind = type(value)
    if kind in ATOMIC or issubclass(kind, _CONSTANT_TYPES):
        return True
    if kind is FunctionType:
        return is_importable(value) or (value not in outer and _function_cannot_change(value, probes, outer))
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, (ModuleType, type))
    if kind.__module__ == "numpy":
        numpy = sys.modules["numpy"]
        return issubclass(kind, (numpy.ufunc, numpy.number, numpy.bool_))
    if kind is functools.partial and not vars(value) and not outer:  # an inner one may be a key in some global
        outer = (value,)
        probe_items(value.keywords, probes)
        held: Any = (value.func, *value.args, *value.keywords.values())
    elif (held := value if kind in (tuple, frozenset) else wrapped_by(value)) is None:
        return False
    return ATOMIC.issuperset(map(type, held)) or all(cannot_change(each, probes, outer) for each in held)
