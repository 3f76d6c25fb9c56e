"""The driver's globals, classes and functions in a worker.

What a task keeps in a global or on a class lasts until the driver changes something that it is used with. What an
initializer keeps lasts until the driver changes that very name.
"""

from __future__ import annotations

import abc
import atexit
import builtins
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.wire.blocks import ReceivedBlocks, TaskPickle
from slurmkit.pool.wire.databases import Database
from slurmkit.pool.wire.functions import ABSENT, functions_within
from slurmkit.pool.wire.messages import CLASS, ENUM, IMPORTED, SCOPE, Binding, PackedScript, Registration
from slurmkit.pool.wire.pickler import is_importable
from slurmkit.pool.wire.stand_ins import loads
from slurmkit.pool.wire.values import is_constant
from slurmkit.pool.wire.views import arrays_within
from slurmkit.pool.worker import generators
from slurmkit.pool.worker.digests import counterparts, pickles_alike
from slurmkit.pool.worker.libraries import overwrite

Key = tuple[int, str]  # a namespace's token, and a name in it
_Loaded = tuple[Binding, dict[str, Any], list[Any]]  # with its values, and what it has to lend


class EditedError(Exception):
    """A module or global of the user's cannot be made to be as the driver has it."""


class _Held(NamedTuple):
    binding: Binding
    load: object  # the same for the bindings that came in one pickle
    generators: list[generators.Watched]


class ScriptGlobals:
    """Globals whose functions travel by value, as the script's do."""

    def __init__(self, names: dict[str, Any]) -> None:
        is_main = names["__name__"] == "__main__" and _unused_main
        self.variables = _unused_main.pop() if is_main else {}
        self.variables.update(names, __builtins__=builtins)


_namespaces: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_scopes: dict[int, ScriptGlobals] = {}
_unused_main: list[dict[str, Any]] = []
_held: dict[Key, _Held] = {}
lendable: dict[Key, list[Any]] = {}  # the objects in each global that an argument may be, or be a view of
_replaced: dict[Key, tuple[dict[str, Any], Any, Any]] = {}  # a module's variables, its own value, and the driver's
_in_place: set[Key] = set()  # a library's objects, which its other modules may hold too
_initialized: set[Key] = set()
_spoiled: set[Key] = set()  # of those, the ones that a task has changed through its argument
_made: list[Any] = []  # the current script's namespaces, which must stay alive
_kept_alive: list[Any] = []  # those of initializers
_bare_attributes: dict[int, set[str]] = {}  # of each class that came by value, before it was filled
_functions: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()
_tokens: dict[int, int] = {}  # of the classes and functions that came by value, by their ids
_unmade: dict[int, tuple[int, bytes]] = {}  # namespaces, while a script is applied
_pending: dict[int, Callable[[], None]] = {}  # fills a class, when something that is being loaded needs it
_originals: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()  # of imported classes
_is_resetting = False


def offer_main_module() -> None:
    """Let this process's `__main__` hold the script's globals, where pickle looks for the script's classes."""
    sys.modules["__main__"] = ModuleType("__main__")
    _unused_main.append(vars(sys.modules["__main__"]))
    atexit.register(_forget_globals)  # before any task's, so it runs last


def _forget_globals() -> None:
    """The cycle collector could close a file that a task left open before it had flushed the file's buffer."""
    lendable.clear()
    for scope in _scopes.values():
        while scope.variables:
            scope.variables.popitem()


def token_of(value: object) -> int | None:
    """Return the token of a class or function that came from the driver."""
    return _tokens.get(id(value))


def drop(keys: Iterable[Key], has_changed: bool) -> None:
    """Have these globals loaded anew. That would undo an initializer's work, so one of its own is no longer used."""
    for key in keys:
        if key not in _initialized:
            _held.pop(key, None)
        elif has_changed:
            _spoiled.add(key)


def contents_of(keys: Iterable[Key]) -> list[Any]:
    """Return what these globals or classes hold now, with all that would be loaded anew along with them."""
    loads, contents = {_held[key].load for key in keys if key in _held}, []
    for token, name in (key for key, held in _held.items() if held.load in loads and key[0] in _namespaces):
        variables = _variables_of(_namespaces[token])
        names = [name] if name else [each for each in variables if not each.startswith(("__", "_abc_"))]
        contents += [each for each in map(variables.get, names) if name or not hasattr(type(each), "__get__")]
    return contents


def _register(value: object, token: int) -> None:
    _tokens[id(value)] = token
    weakref.finalize(value, _tokens.pop, id(value), None).atexit = False


# The pickles of tasks call the functions from here to `bind_class`.


def namespace(token: int) -> Any:
    if token in _unmade:
        _make_namespace(token)
    if fill := _pending.pop(token, None):
        fill()
    return _namespaces[token]


def _variables_of(owner: Any) -> dict[str, Any]:
    return owner.variables if isinstance(owner, ScriptGlobals) else getattr(owner, "__dict__", {})


def global_value(token: int, name: str) -> Any:
    return _variables_of(_namespaces[token])[name]


def _import_from(file: str, module: str) -> None:
    """Import a module. `file` is that of the module's top package. The driver's `sys.path` may no longer lead to it."""
    top = module.partition(".")[0]
    if getattr(sys.modules.get(top), "__file__", file) != file:  # the driver has put another in its place
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    if top not in sys.modules:
        folder = os.path.dirname(os.path.dirname(file) if file.endswith("__init__.py") else file)
        sys.path.insert(0, folder)
        try:
            imported(top)
        finally:
            sys.path.remove(folder)


def imported(module: str, qualified_name: str = "", file: str | None = None) -> Any:
    if file:
        _import_from(file, module)
    if module not in sys.modules:
        importlib.invalidate_caches()  # the driver may just have written the file
    return functools.reduce(getattr, filter(None, qualified_name.split(".")), importlib.import_module(module))


def make_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def make_function(code: CodeType, owner: Any, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, _variables_of(owner), closure=cells)


def fill_function(function: FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def constant_function(token: int, pickled: bytes) -> FunctionType:
    """Load a function that holds nothing that can change. It is one object here too, wherever it is met."""
    if (function := _functions.get(token)) is None:
        function = _functions[token] = loads(pickled)
        _register(function, token)
    elif _is_resetting and vars(function):
        function.__dict__ = vars(loads(pickled))
    return function


def make_cached(function: Callable[..., Any], parameters: dict[str, Any], _clears: int) -> Any:
    return functools.lru_cache(**parameters)(function)


def imported_cached(module: str, qualified_name: str, _clears: int) -> Any:
    function = imported(module, qualified_name)
    if _is_resetting:
        function.cache_clear()
    return function


def fill_cache(function: Any, result: tuple[Any]) -> None:
    """Fill the cache of a function of no arguments.

    A cache has no way in but a call, so its code is swapped for one.
    """
    inner, giving = function.__wrapped__, lambda value: value
    kept, inner.__code__, inner.__defaults__ = inner.__code__, giving.__code__, result
    try:
        function.cache_clear()
        function()
    finally:
        inner.__code__, inner.__defaults__ = kept, None


def make_cached_property(function: Callable[..., Any], name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


def register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def fill_in_place(token: int, name: str) -> None:
    _in_place.add((token, name))


def update_own(token: int, name: str, parts: dict[Any, Any], left: dict[Any, str]) -> Any:
    """Set parts of the worker's own object.

    `left` has the types of the parts that could not be sent. An object whose own differ is in another state.
    """
    own = global_value(token, name) if name else _namespaces[token]
    if type(own).__name__ == "ContextVar":
        own.set(parts[""])
        return own
    if type(parts.get("")) is Database:
        parts[""].replace(own)
        return own
    get: Callable[[Any], Any] = own.get if type(own) is dict else lambda key: getattr(own, key, None)
    if all(type(get(key)).__name__ == kind for key, kind in left.items()):
        for key, value in parts.items():
            if type(value) is Database and type(get(key)).__module__ == "sqlite3":
                value.replace(get(key))
            elif type(value) is Database:
                raise EditedError(f"{name}.{key} is a database in memory that only the driver has. Keep it in a file")
            elif name:
                (own if type(own) is dict else vars(own))[key] = value
            else:
                setattr(own, key, value)
    return own


def follow_driver(
    token: int, names: list[str], codes: dict[str, list[CodeType | None]], members: dict[str, Any]
) -> None:
    """Update a class or function that was imported here, perhaps from a file that was edited after the driver's import.

    The driver is about to set the attributes `names`. `codes` are for the others, and `members` are an enum's values.
    """
    owner = _namespaces[token]
    if isinstance(owner, type):
        _undo_patches(owner, names)
    for name, drivers in codes.items():
        functions = functions_within(vars(owner).get(name) if name else owner)
        for function, code in zip([each for each in functions if isinstance(each, FunctionType)], drivers):
            if code and (code.co_name, code.co_freevars) == (function.__code__.co_name, function.__code__.co_freevars):
                function.__code__ = code
    if any(getattr(owner.__members__.get(name), "value", None) != value for name, value in members.items()):
        raise EditedError(
            f"the enum {owner.__name__} has other values in its file than in the driver. "
            f"Undo the edit of {owner.__module__}, or reload that module"
        )


def _undo_patches(owner: type, names: list[str]) -> None:
    """Put back the attributes that the driver has set before, and now does not."""
    originals = _originals.setdefault(owner, {})
    for name in originals.keys() - set(names):
        if (original := originals.pop(name)) is not ABSENT:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
    for name in names:
        originals.setdefault(name, vars(owner).get(name, ABSENT))


def bind_class(token: int, attributes: dict[str, Any], replaces_all: bool) -> None:
    """A class's methods are bound as soon as they are loaded, since its other attributes may be its instances."""
    _pending.pop(token, None)
    owner = namespace(token)
    for name in vars(owner).keys() - _bare_attributes[token] - attributes.keys() if replaces_all else ():
        type.__delattr__(owner, name)
    for name, value in attributes.items():
        if name == "_abc_impl":
            for subclass in value:
                owner.register(subclass)
        elif name == "_abc_bases":
            for module, qualified_name, _ in value:
                with suppress(ImportError, AttributeError):  # then no task can ask about it
                    abc.ABCMeta.register(imported(module, qualified_name), owner)
        elif name == "_members_":
            for member, own in value.items():
                vars(owner[member]).update(own)
        else:
            setattr(owner, name, value)


def _make_namespace(token: int) -> None:
    kind, pickled = _unmade.pop(token)
    try:
        owner = _namespaces[token] = loads(pickled)
    except (ImportError, AttributeError):
        if kind != IMPORTED:
            raise
        _namespaces.pop(token, None)  # this is an error only if a task needs it
        return
    _made.append(owner)
    if kind == SCOPE:
        _scopes[token] = owner
    elif kind in (CLASS, ENUM):
        _bare_attributes.setdefault(token, set(vars(owner)))
        _register(owner, token)


def _is_stale(binding: Binding) -> bool:
    if not (held := _held.get(key := binding[:2])):
        return True
    return binding.changed != held.binding.changed or (binding != held.binding and key not in _initialized)


def _are_apart(bindings: list[Binding]) -> bool:
    """Whether they share an object in the driver, and would not here."""
    held = [_held.get(binding[:2]) for binding in bindings]
    return len(held) > 1 and any(held) and len({each and each.load for each in held}) > 1


def _bind(binding: Binding, values: dict[str, Any], kept: dict[int, Any]) -> None:
    owner = _namespaces[binding.namespace]
    if binding.namespace in _bare_attributes:
        bind_class(binding.namespace, values, replaces_all=False)
    elif not binding.name or type(owner) not in (ScriptGlobals, ModuleType):
        for name, value in values.items():
            # A library's class that refuses this has refused the driver too, so the value is the library's own.
            is_a_librarys_class = binding.name and isinstance(owner, type)
            with suppress(*(AttributeError, TypeError) if is_a_librarys_class else ()):
                setattr(owner, name, kept.get(id(value), value))
        if binding.name and not values and binding.name in _variables_of(owner) and binding.changed:
            delattr(owner, binding.name)
    elif values:
        variables, value = _variables_of(owner), kept.get(id(values[binding.name]), values[binding.name])
        own = variables.get(binding.name)
        if isinstance(owner, ModuleType) and callable(own) and is_importable(own) and own is not value:
            _replaced.setdefault(binding[:2], (variables, own, value))
        variables[binding.name] = sys.intern(value) if type(value) is str else value  # for a later task's `is`
    elif binding.changed or (binding[:2] in _held and binding[:2] not in _initialized):
        own = (variables := _variables_of(owner)).pop(binding.name, None)
        if isinstance(owner, ModuleType) and callable(own) and getattr(own, "__module__", None) == owner.__name__:
            _replaced.setdefault(binding[:2], (variables, own, ABSENT))


def _own_equals(loaded: list[_Loaded], imports: Container[int]) -> dict[int, Any]:
    """A module's own objects, by the ids of their copies. They stay if all are alike, as others may refer to them."""
    found: dict[int, Any] = {}
    for binding, values, objects in (each for each in loaded if each[0].namespace in imports):
        for name, copy in values.items():
            owner = _namespaces[binding.namespace]
            if not is_constant(copy) and type(copy) is not CodeType:
                own = _variables_of(owner).get(name, getattr(owner, name, None))
                if own is not copy and not pickles_alike(own, copy):
                    return {}
                inner = counterparts(own, copy) if own is not copy and any(it is not copy for it in objects) else {}
                if any(found.setdefault(key, it) is not it for key, it in {**inner, id(copy): own}.items()):
                    return {}
        if values and not found.keys() >= set(map(id, objects)):
            return {}
    return found


def _fill_own(loaded: list[_Loaded]) -> dict[int, Any]:
    """Give a library's own objects the contents of the driver's. Returns them by the ids of their copies."""
    found: dict[int, Any] = {}
    for binding, values, _ in (each for each in loaded if each[0][:2] in _in_place and each[1]):
        owner = _namespaces[binding.namespace]
        own, copy = getattr(owner, binding.name, None), values[binding.name]
        is_inherited = isinstance(owner, type) and binding.name not in vars(owner)
        if own is not copy and not is_inherited and overwrite(own, copy):
            found[id(copy)] = own
    return found


def _load(
    bindings: list[Binding], pickled: TaskPickle, stale: set[Binding], imports: Container[int], blocks: ReceivedBlocks
) -> None:
    """Bind those that are `stale`. `imports` has the tokens of the namespaces that this process imports."""
    global _is_resetting  # noqa: PLW0603
    for binding in bindings:
        _pending.pop(binding.namespace, None)
    was_resetting, _is_resetting = _is_resetting, any(binding[:2] in _held for binding in bindings)
    try:
        with generators.collecting() as watched:
            stream = blocks.open(pickled)
            payloads, lists = stream.load(), stream.load()
    except Exception as why:
        if isinstance(why, EditedError) or any(binding.namespace not in imports for binding in bindings):
            raise
        payloads = lists = []  # the modules keep what their import gave them
    finally:
        _is_resetting = was_resetting
    loaded = [each for each in zip(bindings, (values for _, values in payloads), lists) if each[0] in stale]
    kept = ({} if watched else _own_equals(loaded, imports)) or _fill_own(loaded)
    for binding, values, objects in loaded:
        _bind(binding, values, kept)
        lendable[binding[:2]] = [kept.get(id(each), each) for each in objects] if kept else objects
        _spoiled.discard(binding[:2])
        if binding.changed and binding[:2] in _held and binding.changed != _held[binding[:2]].binding.changed:
            _initialized.discard(binding[:2])
    load = object()
    for binding in bindings:
        _held[binding[:2]] = _Held(binding, load, watched)


def _make_namespaces(script: PackedScript) -> None:
    """An enum waits, since the values of its members may need other classes whole."""
    _made[:] = [_namespaces.get(token) for token in script.namespaces]
    for token, (kind, pickled) in script.namespaces.items():
        if kind == IMPORTED or token not in _namespaces:  # a reload replaces a module's classes and functions
            _unmade[token] = kind, pickled
            if kind != IMPORTED:
                _held.pop((token, ""), None)  # it may have been here before, and been collected
    for token, (kind, _) in list(_unmade.items()):
        if kind != ENUM and token in _unmade:
            _make_namespace(token)


def _holding_parts_of(stale: set[Binding], every: list[Binding]) -> Iterator[Binding]:
    """Yield the globals in which tasks have kept parts of those that are loaded anew, as in an index of a table."""
    parts = {id(each) for binding in stale for each in lendable.get(binding[:2], ())}
    for binding in every if parts else ():
        if binding not in stale and binding[:2] not in _initialized:
            seen: dict[int, object] = {}
            list(arrays_within(contents_of([binding[:2]]), seen))
            if not parts.isdisjoint(seen):
                yield binding


def _bind_all(script: PackedScript, blocks: ReceivedBlocks) -> list[Binding]:
    present = {token for token in script.namespaces if token in _namespaces or token in _unmade}
    bundles = [bundle for bundle in script.bundles if all(each.namespace in present for each in bundle[0])]
    every = [binding for bindings, _ in bundles for binding in bindings]
    stale = set(filter(_is_stale, every))
    if any(_are_apart(bindings) for bindings, _ in bundles):
        stale.update(binding for binding in every if binding[:2] not in _initialized)
    stale.update(list(_holding_parts_of(stale, every)))
    for bindings, _ in bundles:  # those that share an object are loaded together
        if not stale.isdisjoint(bindings):
            stale.update(binding for binding in bindings if binding[:2] not in _initialized)
    imports = {token for token, (kind, _) in script.namespaces.items() if kind == IMPORTED}
    done: set[Binding] = set()

    def load(bindings: list[Binding], pickled: TaskPickle) -> None:
        if bindings[0] not in done and not stale.isdisjoint(bindings):
            done.add(bindings[0])
            _load(bindings, pickled, stale, imports, blocks)

    for bindings, pickled in script.bundles[: script.early]:
        load(bindings, pickled)
    for bindings, pickled in script.bundles[script.early :]:
        if len(bindings) == 1 and bindings[0].namespace not in imports and not bindings[0].name:
            _pending[bindings[0].namespace] = functools.partial(load, bindings, pickled)
    for bindings, pickled in script.bundles[script.early :]:
        load(bindings, pickled)
    return every


def _put_back_replaced(script: PackedScript) -> None:
    """A pickle finds a module's function or class by its name, so a patch of it must not outlast the driver's."""
    bindings = (binding for bindings, _ in script.bundles for binding in bindings)
    for key in _replaced.keys() - _initialized - {binding[:2] for binding in bindings if not _is_stale(binding)}:
        variables, own, patch = _replaced.pop(key)
        if variables.get(key[1], ABSENT) is patch:
            variables[key[1]] = own
            _held.pop(key, None)


def apply(script: PackedScript, blocks: ReceivedBlocks) -> list[generators.Watched]:
    """Bring this process up to `script`. Returns the random generators in it."""
    try:
        _put_back_replaced(script)
        _make_namespaces(script)
        for module in script.modules:
            with suppress(ImportError):  # it is only a guess that the task needs it
                imported(module)
        bindings = _bind_all(script, blocks)
    finally:
        _unmade.clear()
        _pending.clear()
    if spoiled := _spoiled and [binding.name for binding in bindings if binding[:2] in _spoiled]:
        raise EditedError(
            f"an earlier task has changed an argument that is part of {spoiled[0] or 'a class'}, which the initializer "
            "uses, so that cannot be loaded again. Pass a copy to a task that changes its argument"
        )
    return list({each: None for binding in bindings for each in _held[binding[:2]].generators})


def register_imported(registrations: list[Registration]) -> None:
    """Repeat the registrations whose modules are imported here.

    A class of the user's own is reason to import the other.
    """
    for pair in registrations:
        present = [is_own for module, _, is_own in pair if module in sys.modules]
        if len(present) == len(pair) or any(present):
            with suppress(ImportError, AttributeError):  # its file has been edited or removed
                base, kind = (imported(module, name) for module, name, _ in pair)
                abc.ABCMeta.register(base, kind)


def keep_for_every_task(script: PackedScript) -> None:
    """Keep what an initializer has set, which was run with `script`."""
    _kept_alive.extend(_made)
    _initialized.update(binding[:2] for bindings, _ in script.bundles for binding in bindings)
    _initialized.update({(token, name) for token, scope in _scopes.items() for name in scope.variables} - _held.keys())
