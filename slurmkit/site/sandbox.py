"""Between Python and Lua: values as Lua source, and a Lua in which a site's code can do no harm."""

from __future__ import annotations

import functools
import importlib
import math
import re
from collections.abc import Mapping
from typing import Any

from slurmkit.escaping import printable
from slurmkit.site import SOURCES, PolicyError

LUA_VERSIONS = ("51", "52", "53", "54")
_WORDS_OF_LUA = "and break do else elseif end false for function goto if in local nil not or repeat return then true"
_RESERVED = frozenset(f"{_WORDS_OF_LUA} until while".split())
_ESCAPES = {byte: f"\\{byte:03}" for byte in range(256) if not 32 <= byte < 127}
_ESCAPES |= {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\\n"}


class LuaError(PolicyError):
    """Lua code that does not compile, or that throws."""


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # not by the locale, which may be ASCII while a script is not


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


@functools.cache
def lua_source(name: str) -> str:
    return (SOURCES / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def lua_value(value: object, indent: str = "") -> str:
    """Write a value as Lua source, in ASCII. Text stays text, whatever is in it."""
    if isinstance(value, (bool, int, float)):
        return "math.huge" if value == math.inf else str(value).lower()
    if isinstance(value, (str, bytes)):
        data = to_bytes(value) if isinstance(value, str) else value
        return '"' + data.decode("latin-1").translate(_ESCAPES) + '"'
    if isinstance(value, dict):
        items = [f"{_lua_key(key)} = {lua_value(item, indent + '  ')}" for key, item in value.items()]
    else:
        assert isinstance(value, (list, tuple))
        items = [lua_value(item, indent + "  ") for item in value]
    if len(line := ", ".join(items)) < 100:
        return f"{{ {line} }}" if items else "{}"
    return "{\n" + "".join(f"{indent}  {item},\n" for item in items) + indent + "}"


def _lua_key(key: object) -> str:
    is_name = isinstance(key, str) and re.fullmatch(r"[a-z_]+", key) and key not in _RESERVED
    return str(key) if is_name else f"[{lua_value(key)}]"


def lua_code(source: str) -> str:
    """Quote source as a Lua string that can still be read in the installed file."""
    if not source.isascii() or "]==]" in source or not source.endswith("\n"):
        return lua_value(source)
    return f"[==[\n{source}]==]"


class Sandbox:
    """A Lua that writes no file and starts no process. Its variables and its files of /proc are the ones given."""

    def __init__(self, version: str = LUA_VERSIONS[0]) -> None:
        self.version = ".".join(version)
        self.environ: Mapping[str, str] = {}
        self.files: Mapping[str, str] = {}
        self.printed: list[bytes] = []
        self.lacked_something = False  # if so, an error may be the sandbox's fault and not the code's
        self._lupa: Any = importlib.import_module(f"lupa.lua{version}")
        self._runtime = self._lupa.LuaRuntime(
            encoding=None, register_eval=False, register_builtins=False, max_memory=256 << 20
        )
        self._compile = self._runtime.eval(b"function(...) return assert((loadstring or load)(...)) end")
        self.limit_time = self.run(lua_source("sandbox"), self._getenv, self._read, self.printed.append, self._lack)

    def _getenv(self, name: bytes) -> bytes | None:
        value = self.environ.get(to_text(name))
        return None if value is None else to_bytes(value)

    def _read(self, path: bytes) -> bytes | None:
        text = self.files.get(to_text(path))
        return None if text is None else to_bytes(text)

    def _lack(self) -> None:
        self.lacked_something = True

    def call(self, function: Any, *arguments: object) -> Any:
        try:
            return function(*arguments)
        except self._lupa.LuaError as error:
            cause = error.args[0] if error.args else "it ran out of memory"
            cause = to_text(cause) if isinstance(cause, bytes) else str(cause)
            cause = cause.partition("\nstack traceback:")[0].removeprefix('[string "<python>"]:1: ')
            raise LuaError(printable(cause)) from None

    def compile(self, source: str | bytes, name: str = "slurmkit") -> Any:
        return self.call(self._compile, to_bytes(source) if isinstance(source, str) else source, to_bytes(f"@{name}"))

    def run(self, source: str, *arguments: object) -> Any:
        return self.call(self.compile(source), *arguments)

    def table(self, items: Any) -> Any:
        return self._runtime.table_from(items)

    def to_python(self, value: Any, depth: int = 0) -> Any:
        """Convert a Lua value. A table with the keys 1 to n is a list, and so is an empty one. Any other is a dict."""
        if isinstance(value, bytes):
            return to_text(value)
        if self._lupa.lua_type(value) != "table" or depth > 8:
            return value
        items = {self.to_python(key, depth + 1): self.to_python(item, depth + 1) for key, item in value.items()}
        positions = range(1, len(items) + 1)
        return [items[position] for position in positions] if set(items) == set(positions) else items
