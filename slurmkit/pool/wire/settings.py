"""Settings of a process or a library that change what code computes, which workers take from the driver."""

from __future__ import annotations

import contextvars
import functools
import importlib
import operator
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from slurmkit.pool.wire.values import ATOMIC

_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
_PRINT_OPTIONS = ("precision", "threshold", "edgeitems", "linewidth", "suppress", "floatmode")
_IGNORED = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)  # by default
_FIRST_FILTERS = tuple(warnings.filters)
_last_umask = [0o077]


class Setting(NamedTuple):
    """Both functions are given the module. A worker imports it only for a value other than the default."""

    module: str
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _read_umask(_: object) -> int:
    """Read the umask.

    It can only be read by setting it. Setting the last one leaves other threads no moment with another.
    """
    if (mask := os.umask(_last_umask[0])) != _last_umask[0]:
        os.umask(mask)
        _last_umask[0] = mask
    return mask


def _read_decimal(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    traps = None if context.traps == decimal.DefaultContext.traps else context.traps.copy()
    return context.prec, context.rounding, context.Emin, context.Emax, traps


def _write_decimal(decimal: Any, values: tuple[Any, ...]) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding, context.Emin, context.Emax, traps = values
    context.traps = traps or decimal.DefaultContext.traps.copy()


@functools.cache
def _locale_names(locale: Any, _all_categories: str) -> tuple[str, ...]:
    return tuple(locale.setlocale(getattr(locale, category)) for category in _LOCALE_CATEGORIES)


def _read_locale(locale: Any) -> tuple[str, ...]:
    return _locale_names(locale, locale.setlocale(locale.LC_ALL))


def _write_locale(locale: Any, names: tuple[str, ...]) -> None:
    for category, name in zip(_LOCALE_CATEGORIES, names):
        try:
            locale.setlocale(getattr(locale, category), name)
        except locale.Error:
            raise OSError(f"the driver has set the locale {name}, which this node lacks") from None


def _read_filters(warnings: Any) -> list[tuple[Any, ...]] | None:
    return _filters_to_send(tuple(warnings.filters))


@functools.lru_cache(maxsize=8)
def _filters_to_send(filters: tuple[Any, ...]) -> list[tuple[Any, ...]] | None:
    """Name the filters' categories. Returns None if the filters are only such as Python and imports add."""
    if not any(
        action == "error" or (action == "ignore" and not text and kind not in _IGNORED)
        for action, text, kind, *_ in filters
    ):
        return None
    return [(*each[:2], (each[2].__module__, each[2].__qualname__), *each[3:]) for each in filters]


class _ByName(type):
    """Makes a class stand for the category of warnings that has its name, which may not be imported yet."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any((base.__module__, base.__qualname__) == (cls.__module__, cls.__name__) for base in other.__mro__)


def _write_filters(warnings: Any, filters: list[tuple[Any, ...]] | None) -> None:
    kept: list[Any] = list(_FIRST_FILTERS) if filters is None else []
    for action, text, (module, name), *place in filters or ():
        kept.append((action, text, _ByName(name, (Warning,), {"__module__": module}), *place))
    warnings.resetwarnings()  # which also forgets the warnings that have been shown
    warnings.filters[:] = kept


class _Pickled(NamedTuple):
    """An option's value that plain pickle may refuse, such as a lambda that formats numbers."""

    data: bytes


@functools.lru_cache(maxsize=1)
def _pandas_options(config: Any, _count: int) -> list[tuple[str, dict[str, Any], str, Any]]:
    """List each option's name, the table and key where its value is, and its default."""
    options = []
    for name, option in config._registered_options.items():
        *groups, key = name.split(".")
        options.append((name, functools.reduce(operator.getitem, groups, config._global_config), key, option.defval))
    return options


def _read_pandas(pandas: Any) -> dict[str, Any]:
    """Read the options that are not the defaults. `get_option` is slow, and would warn of old ones."""
    options = _pandas_options(config := pandas._config.config, len(config._registered_options))
    changed = {name: table[key] for name, table, key, default in options if table[key] is not default}
    for name, value in changed.items():
        if type(value) not in ATOMIC:
            changed[name] = _Pickled(importlib.import_module("cloudpickle").dumps(value))
    return changed


def _write_pandas(pandas: Any, options: dict[str, Any]) -> None:
    own, known = _read_pandas(pandas), pandas._config.config._registered_options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver has been told of an old option
        for name in own.keys() - options.keys():
            pandas.reset_option(name)
        for name, value in options.items() - own.items():
            if name in known:  # another package's is there only once that is imported
                pandas.set_option(name, pickle.loads(value.data) if type(value) is _Pickled else value)


def _read_sklearn(sklearn: Any) -> dict[str, Any]:
    return dict(sklearn.get_config().items() - sklearn._config._global_config.items())


def _write_sklearn(sklearn: Any, options: dict[str, Any]) -> None:
    sklearn.set_config(**{name: sklearn._config._global_config[name] for name in _read_sklearn(sklearn)} | options)


def _read_printing(numpy: Any) -> tuple[Any, ...]:
    options = numpy.get_printoptions()
    return tuple(options[name] for name in _PRINT_OPTIONS)


SETTINGS = {
    "umask": Setting("os", None, _read_umask, lambda os, mask: os.umask(mask)),
    "time zone": Setting("time", None, lambda time: (time.timezone, time.tzname), lambda time, _: time.tzset()),
    "recursion limit": Setting(
        "sys", 1000, lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit)
    ),
    "digits": Setting(
        "sys", 4300, lambda sys: sys.get_int_max_str_digits(), lambda sys, most: sys.set_int_max_str_digits(most)
    ),
    "csv": Setting("_csv", 131072, lambda csv: csv.field_size_limit(), lambda csv, most: csv.field_size_limit(most)),
    "warnings": Setting("warnings", None, _read_filters, _write_filters),
    "locale": Setting("_locale", ("C",) * 4, _read_locale, _write_locale),
    "decimal": Setting("decimal", (28, "ROUND_HALF_EVEN", -999999, 999999, None), _read_decimal, _write_decimal),
    "mpmath": Setting(
        "mpmath", 53, lambda mpmath: mpmath.mp.prec, lambda mpmath, bits: setattr(mpmath.mp, "prec", bits)
    ),
    "numpy": Setting(
        "numpy",
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy: numpy.geterr(),
        lambda numpy, actions: numpy.seterr(**actions),
    ),
    "numpy's text": Setting(
        "numpy",
        (8, 1000, 3, 75, False, "maxprec"),
        _read_printing,
        lambda numpy, values: numpy.set_printoptions(**dict(zip(_PRINT_OPTIONS, values))),
    ),
    "pandas": Setting("pandas", {}, _read_pandas, _write_pandas),
    "scikit-learn": Setting("sklearn", {}, _read_sklearn, _write_sklearn),
    "torch's type": Setting(
        "torch",
        "torch.float32",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.partition(".")[2])),
    ),
    "torch's gradients": Setting(
        "torch", True, lambda torch: torch.is_grad_enabled(), lambda torch, is_on: torch.set_grad_enabled(is_on)
    ),
    "jax": Setting(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, is_on: jax.config.update("jax_enable_x64", is_on),
    ),
}
_PER_THREAD = ("numpy", "scikit-learn", "torch's gradients")  # the others are a process's, or in context variables
# Where libraries keep some of these, and their functions that change them.
HOLDERS = ("pandas._config", "pandas.options", "sklearn._config")
SETTERS = frozenset(
    """pandas.set_option pandas.reset_option pandas.option_context pandas.set_eng_float_format
    numpy.seterr numpy.errstate numpy.printoptions numpy.set_printoptions
    sklearn.set_config sklearn.config_context torch.set_default_dtype torch.set_grad_enabled
    torch.autograd.grad_mode.no_grad torch.autograd.grad_mode.enable_grad
    torch.autograd.grad_mode.set_grad_enabled""".split()
)


class SettingsReader:
    def __init__(self) -> None:
        self._modules = 0
        self._names: list[str] = []
        self._readers: list[tuple[Callable[[Any], Any], Any]] = []
        self._changed: set[str] = set()  # that have ever had another value than the default

    def read(self) -> list[Any]:
        """The values for the modules that are imported. Use them only to compare, and for `to_send`."""
        if len(sys.modules) != self._modules:
            self._find_modules()
        return [read(module) for read, module in self._readers]

    def _find_modules(self) -> None:
        self._modules, self._names, self._readers = len(sys.modules), [], []
        for name, setting in SETTINGS.items():
            try:
                setting.read(module := sys.modules[setting.module])
            except Exception:  # it is not imported, or not yet whole, or is the user's own module of that name
                continue
            self._names.append(name)
            self._readers.append((setting.read, module))

    def to_send(self, values: list[Any]) -> dict[str, Any]:
        """Return by name the settings that a worker may not have by itself."""
        named = dict(zip(self._names, values))
        self._changed.update(name for name, value in named.items() if value != SETTINGS[name].default)
        return {name: value for name, value in named.items() if name in self._changed}


def read_setting(name: str) -> Any:
    setting = SETTINGS[name]
    return setting.read(importlib.import_module(setting.module))


def write_setting(name: str, value: Any) -> None:
    setting = SETTINGS[name]
    setting.write(importlib.import_module(setting.module), value)


def _read_per_thread() -> dict[str, Any]:
    values = {}
    for name in _PER_THREAD:
        with suppress(Exception):  # as in `SettingsReader`
            values[name] = SETTINGS[name].read(sys.modules[SETTINGS[name].module])
    return values


class ThreadSettings:
    """The context variables and per-thread settings of the thread that makes it, for work that another carries on."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._context, self._values = contextvars.copy_context(), _read_per_thread()

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work` under these settings, and keep its changes to them for the next call."""
        if threading.get_ident() == self._thread:
            return self._run_and_keep(work)
        return self._context.copy().run(self._run_elsewhere, work)

    def _run_and_keep(self, work: Callable[[], Any]) -> Any:
        result = work()
        self._context, self._values = contextvars.copy_context(), _read_per_thread()
        return result

    def _run_elsewhere(self, work: Callable[[], Any]) -> Any:
        own = _read_per_thread()
        _write_changed(self._values)
        try:
            return self._run_and_keep(work)
        finally:
            _write_changed(own)


def _write_changed(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value != read_setting(name):
            write_setting(name, value)
