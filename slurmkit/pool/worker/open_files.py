"""Keeping a worker from emptying or deleting files, as it runs the top-level code of a module again."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from slurmkit.escaping import printable
from slurmkit.pool.wire.pickler import is_installed_file, is_own_file
from slurmkit.pool.worker.file_guard import REMOVES, FileGuard
from slurmkit.pool.worker.script import EditedError

_DELETING = ("os.remove", "shutil.rmtree")
_STARTING = ("os.system", "subprocess.Popen")
_MOVING = ("os.rename", "os.truncate")
_SQLITE_DELETE, _SQLITE_DROP_TABLE = 9, 11
_EVENTS = frozenset({"open", "os.mkdir", *_DELETING, *_STARTING, *_MOVING})
_WRAPPERS = ("os", "pathlib", "shutil", "subprocess")  # through which the user's code makes those calls
_CACHE = re.compile(r"(^|/)(\.[^./]|torchinductor|[^/]*cache)[^/]*/", re.IGNORECASE)
_BESIDE_A_DATABASE = re.compile("-(wal|shm|journal)$")

_open_in_the_driver: set[str] = set()
_made_by_imports: set[str] = set()
_exiting: list[dict[str, Any]] = []  # the module whose exit handler is running
_checked: set[str] = set()  # the paths of Python's latest call, which is about to reach the C library
_databases: set[str] = set()  # that SQLite's authorizer guards


class OpenFileError(EditedError):
    """It is no OSError, which a module might answer by deleting the file or choosing another."""


def protect(open_files: list[str], has_own_modules: bool) -> None:
    """Refuse from now on to let an import or a log handler destroy a file. A task's own code may do so."""
    _open_in_the_driver.update(open_files)
    if open_files or has_own_modules:
        _install_hook()


@functools.cache
def _install_hook() -> None:
    _guard_imports()
    _guard_exit_handlers()
    _guard_sqlite()
    sys.addaudithook(_refuse_loss)  # it cannot be removed, and slows calls such as id()


@functools.cache
def _guard() -> FileGuard:
    return FileGuard(_check_c_call)


def _guard_imports() -> None:
    plain, guard = SourceFileLoader.exec_module, _guard()

    @functools.wraps(plain)
    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        try:
            with guard.watching() if is_own_file(str(getattr(module, "__file__", ""))) else nullcontext():
                plain(loader, module)
        except OpenFileError as refusal:
            _ExitHandler(_finalize, {"__name__": module.__name__, "__file__": module.__file__})(module, refusal)
            raise

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def _finalize(module: ModuleType, refusal: BaseException | None) -> None:
    """Drop what a refused import has made. A shelf would try its step again as it is collected, with no guard."""
    import traceback

    while refusal:
        traceback.clear_frames(refusal.__traceback__)
        refusal = refusal.__context__
    vars(module).update(dict.fromkeys(name for name in vars(module) if not name.startswith("__")))
    gc.collect()


def _guard_exit_handlers() -> None:
    register: Any = atexit.register

    @functools.wraps(register)
    def register_guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        caller = sys._getframe(1)
        is_of_an_import = _is_the_users(caller.f_globals) and _module_being_imported(caller)
        register(_ExitHandler(function, caller.f_globals) if is_of_an_import else function, *args, **kwargs)
        return function

    atexit.register = register_guarded


class _ExitHandler:
    """One that an import has registered, and that is guarded as the import was."""

    def __init__(self, function: Callable[..., Any], module: dict[str, Any]) -> None:
        self._function, self._module = function, module

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _exiting.append(self._module)
        try:
            with _guard().watching():
                self._function(*args, **kwargs)
        except OpenFileError as error:
            sys.stderr.write(f"slurmkit: an exit handler was stopped, as {error}\n")
        finally:
            _exiting.clear()

    def __eq__(self, other: object) -> bool:  # for atexit.unregister
        return other == self._function

    __hash__ = None  # type: ignore[assignment]


def _guard_sqlite() -> None:
    """SQLite writes in C, so its own authorizer has to refuse."""
    with suppress(ImportError):
        import sqlite3

        connect = sqlite3.connect

        @functools.wraps(connect)
        def connect_guarded(*args: Any, **kwargs: Any) -> Any:
            is_guarded = args and isinstance(args[0], (str, os.PathLike)) and _module_being_imported(sys._getframe())
            has_rows = is_guarded and _has_others_data(os.path.realpath(args[0]))
            _databases.update([os.path.realpath(args[0])] if is_guarded else ())
            connection = connect(*args, **kwargs)
            if has_rows:
                connection.set_authorizer(functools.partial(_authorize, args[0]))
            return connection

        sqlite3.connect = sqlite3.dbapi2.connect = connect_guarded


def _authorize(path: str, action: int, _table: object, _column: object, database: object, _trigger: object) -> int:
    """Return SQLite's 1 to deny a statement, and 0 to allow it."""
    if action not in (_SQLITE_DELETE, _SQLITE_DROP_TABLE) or database != "main":
        return 0
    module = _module_being_imported(sys._getframe())
    if is_refused := _is_the_users(module):
        _refusal(_cause(module), "delete rows of", path)  # which the guard raises when the import ends
    return int(is_refused)


def _is_the_users(module: dict[str, Any]) -> bool:
    return is_own_file(str(module.get("__file__")))


def _cause(module: dict[str, Any]) -> str:
    return f"{'the end of' if _exiting else 'importing'} {module.get('__name__')}"


def _refuse_loss(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not isinstance(args[0], (str, bytes, os.PathLike)):
        return
    paths = list(map(os.fsdecode, args[: 2 if event == "os.rename" else 1]))
    _checked.clear()
    if event in _STARTING or event in _MOVING or (event == "open" and str(args[1]).startswith("r") and "+" in args[1]):
        _check_users_call(event, args, sys._getframe(1))
    elif event == "open" and not args[2] & (os.O_TRUNC | os.O_CREAT):
        return
    elif event != "os.remove" or args[1] == -1:  # or it is inside a folder that rmtree was allowed to delete
        verb = "delete" if event in _DELETING else "empty" if event == "open" and args[2] & os.O_TRUNC else ""
        _check_path(paths[0], verb, sys._getframe(1))
    _checked.update(map(os.path.basename, paths))


def _check_path(path: str, verb: str, caller: FrameType) -> None:
    """Check a call that may make this path, and that deletes or empties it if `verb` says so."""
    module, is_for_a_log = _module_being_imported(caller), caller.f_globals.get("__name__") == "logging"
    if not module and not is_for_a_log:
        return
    is_the_users, link = _is_the_users(module), os.path.abspath(path)
    if verb == "delete" and is_the_users and os.path.islink(link) and not _is_a_librarys_own(link):
        raise _refusal(_cause(module), verb, link)
    if not os.path.exists(path := os.path.realpath(path)):
        _made_by_imports.add(path)
        return
    would_lose = verb == "delete" or (verb and os.path.isfile(path))  # tempfile opens a folder's name
    if would_lose and (path in _open_in_the_driver or (is_the_users and _has_others_data(path))):
        cause = _cause(module) if module else "a log handler"
        raise _refusal(cause, verb, path, ", or open it with mode 'a'" if verb == "empty" else "")


def _check_c_call(path: str, flags: int, caller: FrameType) -> None:
    if (name := os.path.basename(path)) in _checked:
        _checked.discard(name)
        return
    if not _is_the_users(module := _module_being_imported(caller)):
        return
    if (path := os.path.realpath(path)).endswith("-journal") and flags != REMOVES and flags & os.O_CREAT:
        _check_change_of_database(_cause(module), path, caller)  # SQLite makes that file for nothing else
    elif _is_a_librarys_own(path):
        return
    elif flags == REMOVES:
        _refuse_data(_cause(module), [path])
    elif flags & os.O_EXCL:
        _made_by_imports.update([] if _has_others_data(path) else [path])
        if name.startswith(".tmp") and os.path.dirname(path) != os.path.realpath(os.environ.get("TMPDIR", "/tmp")):
            # Rust's tempfile renames it by a bare system call, which the guard cannot see.
            raise _refusal(_cause(module), "replace a file in", os.path.dirname(path))
    else:
        _check_path(path, "empty" if flags & os.O_TRUNC else "", caller)
        if not flags & os.O_APPEND:
            _warn_of_writing(_cause(module), path)


def _check_change_of_database(cause: str, journal: str, caller: FrameType) -> None:
    """A library may keep its own records there, so only the user's statement is refused."""
    _made_by_imports.add(journal)
    if _has_others_data(database := journal.removesuffix("-journal")):
        if _is_the_users(caller.f_globals):
            raise _refusal(cause, "change", database)
        _warn_of_writing(cause, database)


def _is_a_librarys_own(path: str) -> bool:
    """Whether it is in a cache, a hidden folder or a package, or is SQLite's."""
    is_cached = _CACHE.search(os.path.relpath(path)) or is_installed_file(path) or path.startswith(("/proc/", "/sys/"))
    return bool(is_cached or _BESIDE_A_DATABASE.sub("", path) in _databases) and path not in _open_in_the_driver


def _refusal(cause: str, verb: str, path: str, further_fix: str = "") -> OpenFileError:
    refusal = OpenFileError(
        f"{cause} in a worker would {verb} {path}, with what the driver or a task has put there. "
        f"Do that in a function that only the driver calls{further_fix}"
    )
    _guard().note_refusal(refusal)
    return refusal


def _check_users_call(event: str, args: tuple[Any, ...], caller: FrameType) -> None:
    """Check a rename, a program or a file opened with r+. Of a library's, only a rename outside its caches counts."""
    while caller.f_back and str(caller.f_globals.get("__name__")).partition(".")[0] in _WRAPPERS:
        caller = caller.f_back
    if not _is_the_users(module := _module_being_imported(caller)):
        return
    cause, is_the_users = _cause(module), _is_the_users(caller.f_globals)
    if event in _MOVING:
        paths = [os.path.realpath(os.fsdecode(path)) for path in args[: 2 if event == "os.rename" else 1]]
        _refuse_data(cause, [path for path in paths if is_the_users or not _is_a_librarys_own(path)])
    elif not is_the_users:
        return
    elif event == "open":
        _warn_of_writing(cause, os.path.realpath(os.fsdecode(args[0])))
    elif event == "os.system":
        _check_program(cause, os.fsdecode(args[0]), "")
    else:
        words = [args[1]] if isinstance(args[1], (str, bytes, os.PathLike)) else args[1]
        _check_program(cause, list(map(os.fsdecode, words)), os.fsdecode(args[2] or ""))


def _check_program(cause: str, command: str | list[str], folder: str) -> None:
    from slurmkit.pool.worker.commands import destroyed_by, only_reads, simple_commands

    unknown = []
    for words in simple_commands(command):
        folder = os.path.join(folder, words[-1]) if words[0] == "cd" else folder
        _refuse_data(cause, destroyed_by(words, folder))
        unknown += [] if only_reads(words) else [" ".join(words)]
    if unknown:
        _warn(f"{cause} in a worker runs `{printable(unknown[0])}` again")


def _warn_of_writing(cause: str, path: str) -> None:
    if os.path.isfile(path) and _has_others_data(path):
        _warn(f"{cause} in a worker opens {printable(path)} for writing again")


def _warn(what: str) -> None:
    sys.stderr.write(
        f"slurmkit: {what}, which may undo what the driver or a task has written. "
        "Do that in a function that only the driver calls\n"
    )


def _refuse_data(cause: str, paths: list[str]) -> None:
    for path in map(os.path.realpath, paths):
        if path in _open_in_the_driver or _has_others_data(path):
            raise _refusal(cause, "remove or replace", path)


def _has_others_data(path: str) -> bool:
    if path in _made_by_imports or os.path.dirname(path) in _made_by_imports:
        return False
    return bool(os.listdir(path)) if os.path.isdir(path) else os.path.isfile(path) and os.path.getsize(path) > 0


def _module_being_imported(frame: FrameType) -> dict[str, Any]:
    """Return the globals of the innermost module whose import has led to this frame or its thread. It may be empty."""
    module = _importing_in(frame) or _importing_in(_guard().starting_frame())
    return module or (_exiting[0] if _exiting else {})


def _importing_in(frame: FrameType | None) -> dict[str, Any]:
    while frame and (caller := frame.f_back):
        if frame.f_code.co_name == "<module>" and caller.f_code.co_name == "_call_with_frames_removed":
            return frame.f_globals
        frame = caller
    return {}
