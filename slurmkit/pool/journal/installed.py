"""Code that tasks use and the driver cannot look into: installed packages, and modules that only tasks import."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

import xxhash

from slurmkit.pool.driver.unimported import is_in_the_project, spec_of, with_their_imports
from slurmkit.pool.wire.file_states import digest_of_file
from slurmkit.pool.wire.pickler import is_installed_file, is_own_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _digest(text: str) -> int:
    return xxhash.xxh3_128_intdigest(ascii(text).encode())


@functools.cache
def _distributions_of_packages() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions()) if sys.version_info >= (3, 10) else {}


@functools.cache
def release_of(package: str) -> int | None:
    """Digest an installed package's version. One that came from a folder or a repository counts by its files."""
    if package == "slurmkit" or not (spec := spec_of(package)) or not is_installed_file(str(spec.origin)):
        return None
    found = [*importlib.metadata.distributions(name=package)][:1]
    for distribution in found or map(importlib.metadata.distribution, _distributions_of_packages().get(package, ())):
        record = (distribution.read_text("RECORD") or "") if distribution.read_text("direct_url.json") else ""
        files = sorted(row for row in record.splitlines() if row.startswith(package) and ".dist-info/" not in row)
        return _digest(" ".join([distribution.version, *files]))
    return None


def compiled_modules(modules: Iterable[ModuleType]) -> dict[str, int]:
    """Digest those that are the project's own extension modules."""
    specs = (spec for module in modules if (spec := getattr(module, "__spec__", None)))
    compiled = (spec for spec in specs if isinstance(spec.loader, ExtensionFileLoader) and is_in_the_project(spec))
    return {spec.name: digest_of_file(str(spec.origin)) or 0 for spec in compiled}


def _parse(path: str) -> ast.Module:
    try:
        return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):  # the worker's import will say why
        return ast.parse("")


def digest_of_source(path: str) -> int:
    return _digest(ast.dump(_parse(path)))


def digest_of_top_level(module: ModuleType) -> int:
    """Digest the statements that make a module's globals, for one whose value cannot be read."""
    statements = _parse(str(module.__file__)).body
    return _digest(" ".join(ast.dump(each) for each in statements if not isinstance(each, _DEFINITIONS)))


def every_own_module(folders: Iterable[str], prefix: str = "") -> Iterator[str]:
    """Name the modules that a computed name could import. The script is left out."""
    script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", ""))
    for each in pkgutil.iter_modules([folder for folder in folders if is_own_file(os.path.join(folder, "_.py"))]):
        if (spec := spec_of(prefix + each.name)) and os.path.abspath(str(spec.origin)) != script:
            yield spec.name
            yield from every_own_module(spec.submodule_search_locations or (), f"{spec.name}.")


def has_own_source(name: str) -> bool:
    return bool((spec := spec_of(name)) and is_in_the_project(spec))


def digests_of_sources(modules: Iterable[str], folder: str = "") -> dict[str, int]:
    """Digest the source of these modules, and of all the user's modules that they import. `folder` comes first."""
    digests = {}
    for name, spec, _ in with_their_imports(modules, folder):
        if not is_in_the_project(spec):
            digests[name] = release_of(name) if "." not in name else None
        elif is_own_file(str(spec.origin)):
            digests[name] = digest_of_source(str(spec.origin))
        elif spec.has_location:
            digests[name] = digest_of_file(str(spec.origin))
    return {name: digest for name, digest in digests.items() if digest is not None}
