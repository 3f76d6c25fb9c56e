"""Unpickling tasks in a worker. A map's items share one copy of what they have in common, while none changes it."""

from __future__ import annotations

import bisect
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from slurmkit.pool.signals import keep_handlers
from slurmkit.pool.wire.arrays import is_array, whole_of
from slurmkit.pool.wire.blocks import ReceivedBlocks, TaskPickle
from slurmkit.pool.wire.messages import EACH, Calls, PackedInitializer, PackedScript, Page, Registration
from slurmkit.pool.wire.values import shared_objects
from slurmkit.pool.worker import loans, open_files, script
from slurmkit.pool.worker.digests import digest_of
from slurmkit.pool.worker.generators import Watched, collecting
from slurmkit.pool.worker.loans import Loans
from slurmkit.pool.worker.surroundings import WorkerSurroundings

RELOAD_SHARE = 0.1  # of an item's time. If loading its function takes less, each item simply gets a new copy.


class Loader:
    def __init__(self) -> None:
        self.surroundings = WorkerSurroundings()
        self.generators: list[Watched] = []  # in the globals of the current script
        self.loans: Loans | None = None  # of the last submitted call
        self._script_number = 0
        self._registrations: list[Registration] = []
        self._registered: object = None  # what those and the modules were, the last time
        self._initializers: set[int] = set()
        self._constant: tuple[TaskPickle, Any] = b"", None  # the last function that cannot change
        self._shared: SharedFunction | None = None

    @contextmanager
    def importing(self) -> Iterator[None]:
        """What a module sets up as it is imported is for every task, since it will not do so again."""
        modules = len(sys.modules)
        try:
            yield
        finally:
            if len(sys.modules) != modules:
                self._after_import()

    def _after_import(self) -> None:
        script.register_imported(self._registrations)
        self._keep_changes()
        self.surroundings.set_settings_again()

    def _keep_changes(self) -> None:
        keep_handlers()
        self.surroundings.keep_changes()

    def _apply(self, given: PackedScript, blocks: ReceivedBlocks) -> None:
        self._script_number, self._constant = 0, (b"", None)
        open_files.protect(given.open_files, given.has_own_modules)
        self.surroundings.enter(given.surroundings)
        with self.importing():
            self.generators = script.apply(given, blocks)
            self._registrations = given.registrations
            if (now := (given.registrations, given.surroundings.reloads, len(sys.modules))) != self._registered:
                self._registered = now
                script.register_imported(given.registrations)

    def initialize(self, initializer: PackedInitializer, blocks: ReceivedBlocks) -> None:
        self._apply(initializer.script, blocks)
        with self.importing():
            stream = blocks.open(initializer.call)
            function, (args, kwargs) = stream.load(), stream.load()
        function(*args, **kwargs)
        loans.end()
        self._initializers.add(initializer.number)
        self._keep_changes()
        self.surroundings.keep_settings()
        script.keep_for_every_task(initializer.script)
        for generator in self.generators:
            generator.take_draw()

    def is_ready_for(self, calls: Calls) -> bool:
        is_initialized = not calls.initializer or calls.initializer.number in self._initializers
        return calls.script_number == self._script_number and is_initialized and self.surroundings.is_entered

    def prepare(self, calls: Calls, blocks: ReceivedBlocks) -> None:
        """Give this process the globals and surroundings of these calls."""
        if calls.initializer and calls.initializer.number not in self._initializers:
            self.initialize(calls.initializer, blocks)
        if not self.is_ready_for(calls):
            self._apply(pickle.loads(calls.script) if isinstance(calls.script, bytes) else calls.script, blocks)
            self._script_number = calls.script_number

    def discard_if_changed(self, lent: Loans | None) -> bool:
        """Returns whether a task has changed an argument that it borrowed. Then `prepare` must follow."""
        if has_changed := lent is not None and lent.drop_if_changed():
            self._script_number = 0
        return has_changed

    def constant_function(self, pickled: TaskPickle, blocks: ReceivedBlocks) -> Any:
        if pickled != self._constant[0]:
            with self.importing():
                self._constant = pickled, blocks.load(pickled)
        return self._constant[1]

    def load_call(self, calls: Calls, pickled: TaskPickle, blocks: ReceivedBlocks) -> tuple[list[Any], list[Watched]]:
        """A submitted task as a list of one callable, and the random generators that its function carries."""
        self._shared, modules, generators = None, len(sys.modules), []
        loans.end()
        if calls.function_number:
            with collecting() as generators:
                stream = blocks.open(pickled)
                function, (args, kwargs) = stream.load(), stream.load()
        else:
            function, (args, kwargs) = self.constant_function(calls.function, blocks), blocks.load(pickled)
        if len(sys.modules) != modules:  # as `importing` does, which is too slow for here
            self._after_import()
        self.loans = loans.take()
        return [lambda: function(*args, **kwargs)], generators  # Python 3.14's partial would skip a subclass's __call__

    def shared_function(self, calls: Calls, blocks: ReceivedBlocks) -> SharedFunction:
        """Load a map's function. One that can change is kept for its map's next batch."""
        if not calls.function_number:
            self._shared = None
            loans.end()
            return SharedFunction(calls, lambda: self.constant_function(calls.function, blocks))

        def load() -> Any:
            with self.importing():
                stream = blocks.open(calls.function)
                function, script.lendable[loans.FUNCTION] = stream.load(), stream.load()
                return function

        if not self._shared or self._shared.numbers != (calls.function_number, calls.script_number):
            self._shared = None  # its memory first
            loans.end()
            self._shared = SharedFunction(calls, load)
        self._shared.load = load
        self._shared.get()  # its items may borrow from it
        return self._shared


class SharedFunction:
    """The function of a map."""

    def __init__(self, calls: Calls, load: Callable[[], Any]) -> None:
        self.numbers, self.load = (calls.function_number, calls.script_number), load
        self.stretch = 1  # with which its next batch begins
        self.generators: list[Watched] = []
        self.loans: Loans | None = None
        self._can_change, self._has_changed, self._is_shared = bool(calls.function_number), False, True
        self._function: Any = None
        self._digest: int | None = None
        self._load_seconds = 0.0
        self.get()

    def get(self) -> Any:
        if self._function is None:
            began = time.perf_counter()
            with collecting() as self.generators:
                self._function = self.load()
            self._load_seconds = time.perf_counter() - began
            self.loans = loans.take()
            self._digest = digest_of(self._function) if self._can_change and self._is_shared else None
        return self._function

    @property
    def is_loaded(self) -> bool:
        return self._function is not None

    def discard_if_changed(self, has_lender_gone: bool) -> bool:
        """Returns whether tasks may have seen each other's changes."""
        is_stale = has_lender_gone and self.loans is not None
        if not self._can_change or (not is_stale and self._digest and self._digest == digest_of(self._function)):
            return False
        self._function, self._has_changed = None, self._has_changed or self._is_shared
        was_shared, self._is_shared = self._is_shared, False
        return was_shared

    def share_again(self) -> None:
        """Forget its change, which may only have been to an item that it had lent."""
        self._has_changed, self._is_shared = False, True
        if self._can_change:
            self._function = None

    def choose_sharing(self, item_seconds: float) -> bool:
        """Whether the next items share one copy."""
        if self._can_change:
            self._is_shared = not self._has_changed and self._load_seconds > RELOAD_SHARE * item_seconds
            if not self._is_shared:
                self._digest = None
        return self._is_shared


def _is_hashable(items: list[Any]) -> bool:
    """Tell whether the items can be hashed. Of Python's own types, only those that cannot change are."""
    try:
        hash(tuple(items))
    except TypeError:
        return False
    return True


class SharedItems:
    """A batch's items. It takes from `pages` as far as the first item that cannot be loaded.

    Once a task has changed what it borrowed, the items are loaded again and each task's changes are undone in place.
    After any other change, or one that was not wholly undone, each item is loaded by itself.
    """

    def __init__(self, pages: deque[Page], loader: Loader, blocks: ReceivedBlocks) -> None:
        self._blocks = blocks
        self._pages: list[Page] = []
        self._firsts: list[int] = []
        self._items: list[Any] = []
        self.error: BaseException | None = None
        self.unloaded = 0  # the items after these that have that error
        with loader.importing():
            while pages and not self.error:
                self._add(pages.popleft())
        self.length = len(self._items)
        self.is_undoing = self._has_changed = False
        self._watch()

    def _watch(self) -> None:
        may_share = any(layout == EACH for *_, layout in self._pages) or not _is_hashable(self._items)
        self._shared = shared_objects(self._items) if self.length > 1 and may_share else []
        self.loans = loans.take(self._items)
        if self.loans:  # it watches the views, which may be far smaller than their owner
            owners = self.loans.owners()
            self._shared = [each for each in self._shared if not (is_array(each) and id(whole_of(each)) in owners)]
        self._digest = digest_of(self._shared) if self._shared else None
        self.is_watched = bool(self._shared or self.loans)

    def _add(self, page: Page) -> None:
        _, start, stop, _ = page
        self._pages.append(page)
        self._firsts.append(len(self._items))
        try:
            self._load(page, self._items)
        except BaseException as error:
            self.error, self.unloaded = error, stop - start - (len(self._items) - self._firsts[-1])

    def _load(self, page: Page, items: list[Any]) -> None:
        pickled, start, stop, layout = page
        if layout != EACH:
            loaded = self._blocks.load(pickled)
            items += loaded if stop - start == len(loaded) else loaded[start:stop]
            return
        load = self._blocks.open(pickled).load
        for _ in range(start):
            load()
        for _ in range(start, stop):
            items.append(load())

    @property
    def must_load(self) -> bool:
        return self.is_undoing and not self._items

    def load_again(self) -> None:
        items: list[Any] = []
        for page, first in zip(self._pages, self._firsts):
            pickled, start, stop, layout = page
            self._load((pickled, start, min(stop, start + self.length - first), layout), items)
        self._items = items
        self._watch()
        if self.loans:
            self.loans.cover_lenders()

    def get(self, indexes: range) -> Sequence[Any]:
        """Return the items at these indexes. Once a task has changed what they share, they are taken one at a time."""
        if self._items:
            return self._items[indexes.start : indexes.stop]
        at = bisect.bisect_right(self._firsts, indexes.start) - 1
        pickled, start, _, layout = self._pages[at]
        start += indexes.start - self._firsts[at]
        item: list[Any] = []
        self._load((pickled, start, start + 1, layout), item)
        self.loans = loans.take(item)
        return item

    def discard_if_changed(self, has_changed: bool, is_borrowed: bool) -> bool:
        """Discard the items if they have changed. `is_borrowed` says that the change was to what they had borrowed."""
        if not has_changed and (not self._shared or (self._digest and self._digest == digest_of(self._shared))):
            return False
        is_first = is_borrowed and not self._has_changed
        self.is_undoing = is_first and self.loans is not None and self.loans.are_slow_to_load()
        self._items, self._shared, self._has_changed = [], [], True
        return True
