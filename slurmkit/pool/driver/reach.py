"""Finding the globals, classes and modules that some tasks reach by name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from types import ModuleType

from slurmkit.pool.driver import code
from slurmkit.pool.driver.compared import Constant, items_of
from slurmkit.pool.driver.entries import Entry, is_the_users
from slurmkit.pool.driver.library_writes import LibraryChange, LibraryState
from slurmkit.pool.driver.pickler import Namespace, Pickling, Uses
from slurmkit.pool.driver.places import is_a_librarys
from slurmkit.pool.driver.statements import follow
from slurmkit.pool.driver.unimported import imported_by, with_their_imports
from slurmkit.pool.wire.messages import IMPORTED, SCOPE

_IMPORTERS = frozenset({"import_module", "__import__", "__main__"})
# These may import whatever their data names, the second kind in the packages that follow.
_FINDERS = frozenset({"locate", "resolve_name", "instantiate", "read_pickle", "exec_module", "run_path", "run_module"})
_LOADERS = frozenset({"load", "loads", "load_all", "unsafe_load", "full_load", "decode", "Unpickler"})
_WITH_LOADERS = frozenset({"pickle", "cloudpickle", "dill", "joblib", "jsonpickle", "torch", "yaml", "ruamel"})


def _own_imports(uses: Uses) -> Iterator[ModuleType]:
    """The user's modules that some code imports inside a function."""
    package = uses.namespace.variables.get("__package__")
    for name in uses.names.imports:
        for candidate in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if code.is_own(sys.modules.get(candidate)):
                yield sys.modules[candidate]


def _every_name(namespace: Namespace) -> list[str]:
    """List a namespace's variables, less those that Python or IPython keeps for itself."""
    shell = getattr(namespace.variables.get("get_ipython"), "__self__", None)
    hidden = getattr(shell, "user_ns_hidden", ())
    names = {**namespace.variables, **namespace.entries}  # a worker may still have one that the driver has deleted
    return [name for name in names if name and not (name.startswith("__") or name in hidden)]


def _module_in(entry: Entry) -> ModuleType | None:
    value = entry.reading.values.get(entry.name) if entry.reading else None
    return value if isinstance(value, ModuleType) else None


class Reach:
    """All that some pickles lead to, as it is now.

    `read` is called with each entry, and whether it is only a guess. `in_queries` are the names that the driver's text
    has after an @, which pandas looks up. `in_libraries` is what the driver may have changed there, and `written`
    has the other names that it may have changed.
    """

    def __init__(
        self,
        start: Iterable[Hashable],
        pickling: Pickling,
        read: Callable[[Entry, bool], None],
        in_queries: Set[str],
        in_libraries: Set[LibraryChange],
        written: Set[str],
    ) -> None:
        self._pickling, self._read, self._in_queries = pickling, read, in_queries
        self.entries: dict[Entry, None] = {}  # in the order in which they were reached
        self.guesses: set[Entry] = set()  # that only a computed name or a library's code could reach
        self.namespaces: set[Namespace] = set()
        self.open_namespaces: set[Namespace] = set()  # in which the code may look up any name
        self.modules: set[ModuleType] = set()
        self.submodules: set[str] = set()
        self.subclasses: dict[type, list[type]] = {}  # if the code asks for any
        self.in_libraries: dict[LibraryState, Entry] = {}
        self.probes: list[code.Probe] = []
        states = {each for each in in_libraries if isinstance(each, LibraryState)}
        self.unsent: list[LibraryChange] = sorted(in_libraries - states)
        self.uses: list[Uses] = []
        self.names = code.NO_NAMES  # of all that code together
        self._waiting, self._visited = list(start), set[Hashable]()
        self._loose = {item for item in self._waiting if isinstance(item, ModuleType)}  # held other than by a name
        self._is_guessing = False
        self._unimported: dict[str, code.Names] = {}  # of each module that only a worker would import
        self._follow()
        named = {each for each in states if each.must_be_named and each.name in self.names.every}
        self._follow_libraries(named.union(self._named_patches()))
        self._is_guessing, self.sure_names = True, self.names
        self._follow_libraries(each for each in states if not each.must_be_named)
        if self._finds_code_by_data():
            self._follow_written(written)
        while opened := set(self._computed()) - self.open_namespaces:
            self.open_namespaces |= opened
            for namespace in opened:
                for name in _every_name(namespace):
                    self._add(namespace, name)
            self._follow()

    def packages(self) -> set[str]:
        """Name the packages that the code has or imports a part of."""
        values = (it for entry in self.entries if entry.reading for it in entry.reading.values.values())
        owners = (getattr(it if callable(it) else type(it), "__module__", "") for it in values)
        modules = (*(module.__name__ for module in self.modules), *self.names.imports, *map(str, owners))
        return {name.partition(".")[0] for name in modules}

    def may_import_own_modules(self) -> bool:
        """Whether a worker may import a module of the user's, perhaps one that the driver has not imported."""
        is_reached = any(each.kind == IMPORTED and not each.is_a_librarys for each in self.namespaces)
        return is_reached or self._finds_code_by_data() or not self.names.imports <= sys.modules.keys()

    def _finds_code_by_data(self) -> bool:
        every = self.names.every
        may_load = not _LOADERS.isdisjoint(every) and not _WITH_LOADERS.isdisjoint(self.packages())
        return may_load or self.imports_by_name() or not _FINDERS.isdisjoint(every)

    def _follow_written(self, written: Set[str]) -> None:
        """Add the data that the driver has changed in the user's modules, which code out of sight may read."""
        for module in filter(code.is_own, list(sys.modules.values())):
            for name in written & vars(module).keys():
                if not (
                    name.startswith("__") or callable(value := vars(module)[name]) or isinstance(value, ModuleType)
                ):
                    self._add(self._pickling.imported(module), name)
        self._follow()

    def _read_unimported(self, uses: Uses) -> None:
        """Follow the code of the user's modules that only a worker imports, as far as those that the driver has."""
        named = set(imported_by(uses.names, uses.namespace.variables.get("__package__")))
        for name, _, names in with_their_imports(named - sys.modules.keys() - self._unimported.keys(), "", True):
            if (module := sys.modules.get(name)) and code.is_own(module):
                self._waiting.append(module)
                self._loose.add(module)
            elif names is not code.NO_NAMES:
                self._unimported[name] = names

    def compared(self) -> Iterator[Constant]:
        """Yield the values that the code may compare with `is`."""
        names = self.names
        iterated = {name for uses in self.uses if uses.names.compares_items for name in uses.names.every}
        for entry in self.entries if names.compared or iterated else ():
            for name, value in entry.named_values().items():
                yield from [Constant(value)] if name in names.compared else ()
                yield from map(Constant, items_of(value)) if name in iterated else ()
        for module in filter(is_a_librarys, self.modules):
            for name in names.compared & vars(module).keys():
                yield Constant(vars(module)[name], f"{module.__name__}.{name}")

    def _add(self, namespace: Namespace, name: str) -> None:
        if not (entry := namespace.entries.get(name)):
            entry = namespace.entries[name] = Entry(namespace, name)
        if entry not in self.entries:
            self.entries[entry] = None
            if self._is_guessing:
                self.guesses.add(entry)
            self._read(entry, self._is_guessing)
            further = [item for each in (entry.pickle, entry.reading) if each for item in each.reach]
            self._waiting += [namespace, *further]
            if not _module_in(entry):
                self._loose.update(item for item in further if isinstance(item, ModuleType))

    def _visit(self, item: Hashable) -> None:
        self._visited.add(item)
        if isinstance(item, Uses):
            self.uses.append(item)
            self._loose.update(imported := list(_own_imports(item)))
            self._waiting += [item.namespace, *imported]
            if item.names.imports:
                self._read_unimported(item)
            is_queried = not item.names.every.isdisjoint(("query", "eval"))
            for name in item.names.globals | self._in_queries if is_queried else item.names.globals:
                if item.namespace.kind == SCOPE or not name.startswith("__"):
                    self._add(item.namespace, name)
        elif isinstance(item, Namespace):
            self.namespaces.add(item)
            self._waiting += item.made.reach
            if item.kind != SCOPE and not isinstance(item.value, ModuleType) and not item.is_a_librarys:
                self._add(item, "")
        elif isinstance(item, ModuleType):
            self.modules.add(item)
            self._waiting += [self._pickling.imported(item)] if code.is_own(item) else ()

    def _named_patches(self) -> Iterator[LibraryState]:
        """Yield the functions of libraries that the code names, and that the user has replaced in whatever way."""
        for module in filter(is_a_librarys, self.modules):
            for name in self.names.every & vars(module).keys():
                if callable(value := vars(module)[name]):
                    self.probes.append((vars(module).get, name, value))
                    yield from [LibraryState(module.__name__, (), name)] if is_the_users(value) else ()

    def _follow_libraries(self, states: Iterable[LibraryState]) -> None:
        for state in sorted(states):
            self._add_library_state(state)
        self._follow()

    def _add_library_state(self, state: LibraryState) -> None:
        if (owner := follow(sys.modules.get(state.module), state.path)) is not None:
            namespace = self._pickling.in_a_library(owner, state.module, ".".join(state.path))
            if state.is_in_place:
                namespace.in_place[state.name] = True
            self._add(namespace, state.name)
            entry = self.in_libraries[state] = namespace.entries[state.name]
            if not entry.pickle:
                self.unsent.append(state)

    def _follow(self) -> None:
        while self._waiting:
            while self._waiting:
                if (item := self._waiting.pop()) not in self._visited:
                    self._visit(item)
            self.names = code.joined([*(uses.names for uses in self.uses), *self._unimported.values()])
            self._follow_attributes()
            if "__subclasses__" in self.names.every:
                self._follow_subclasses()

    def imports_by_name(self) -> bool:
        return not _IMPORTERS.isdisjoint(self.names.every) or self.names.every >= {"sys", "modules"}

    def _follow_attributes(self) -> None:
        """Code that has a module and names one of its attributes may use that attribute."""
        if self.imports_by_name():
            self.modules.update(own := list(filter(code.is_own, list(sys.modules.values()))))
            self._loose.update(own)
        if self._may_have_main():
            main = self._pickling.scope(vars(sys.modules["__main__"]))
            for name in self.names.every & main.variables.keys():
                self._add(main, name)
        for module in self.modules:
            for name in self.names.every & vars(module).keys():
                if inner := sys.modules.get(f"{module.__name__}.{name}"):
                    self.submodules.add(f"{module.__name__}.{name}")
                    self._waiting += [] if inner in self._visited else [inner]
                if code.is_own(module) and not name.startswith("__"):
                    self._add(self._pickling.imported(module), name)
            if "__getattr__" in vars(module) and code.is_own(module):
                self._add(self._pickling.imported(module), "__getattr__")

    def _may_have_main(self) -> bool:
        may_import_it = self.imports_by_name() and not self.names.every.isdisjoint(("__main__", "__name__"))
        return may_import_it or sys.modules["__main__"] in self.modules

    def _follow_subclasses(self) -> None:
        for namespace in list(self.namespaces):
            if isinstance(namespace.value, type):
                self.subclasses[namespace.value] = type.__subclasses__(namespace.value)
                self._waiting += self._pickling.dump(self.subclasses[namespace.value]).reach - self._visited

    def _computed(self) -> Iterator[Namespace]:
        """Yield the namespaces in which the code may look up a name that it computes."""
        yield from (uses.namespace for uses in self.uses if uses.names.computes_globals)
        if self.names.computes_attributes:
            passed = {_module_in(entry) for entry in self.entries if entry.name in self.names.passed}
            yield from map(self._pickling.imported, filter(code.is_own, self._loose | passed))
            if self._may_have_main():
                yield self._pickling.scope(vars(sys.modules["__main__"]))
