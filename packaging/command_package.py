"""The package of the `slurmkit` command, with its own environment, its man pages and its completion."""

from __future__ import annotations

import gzip
import importlib.util
import platform
import re
import shutil
import sys
import venv
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete
from click_man.core import generate_man_page

from formats import Package, output_of
from slurmkit.cli.group import group

HOME = Path("/usr/lib/slurmkit")
# With -I, a PYTHONPATH or PYTHONHOME from one of the user's modules cannot break the command.
_LAUNCHER = f"#!{HOME}/bin/python -I\nfrom slurmkit.cli import main\n\nmain()\n"
_COMPLETIONS = {
    "/usr/share/bash-completion/completions/slurmkit": BashComplete,
    "/usr/share/fish/vendor_completions.d/slurmkit.fish": FishComplete,
    "/usr/share/zsh/site-functions/_slurmkit": ZshComplete,
    "/usr/share/zsh/vendor-completions/_slurmkit": ZshComplete,  # where Debian's zsh looks
}


def man_pages(
    command: click.Command, name: str, parent: click.Context | None, version: str
) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of the page of a command, and of each command below it."""
    context = click.Context(command, parent, name)
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            if (below := command.get_command(context, word)) and not below.hidden:
                command.add_command(below, word)  # click-man does not see a command that is loaded on demand
                yield from man_pages(below, word, context, version)
    command.short_help = command.get_short_help_str(sys.maxsize)
    # click marks a paragraph that must keep its lines with \b, and roff with .nf and .fi.
    page = re.sub(r"\x08\n(.*?)(?=\n\.[PS][PH]|\n\Z)", r".nf\n\1\n.fi", generate_man_page(context, version), flags=re.S)
    yield context.command_path.replace(" ", "-"), page


def _add_environment(package: Package, wheel: Path, python: Path) -> None:
    folder = package.under_root(HOME)
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", folder / "bin/python")
    output_of(*pip, "install", "--no-compile", f"{wheel}[cluster,gpu]")
    # Without compiled files, each user's command would compile the modules again.
    compiling = ("-qq", "-j0", "--invalidation-mode=unchecked-hash", "-s", package.root, "-p", "/")
    output_of(python, "-I", "-m", "compileall", *compiling, folder / "lib")
    # These name the place where they were built.
    shutil.rmtree(folder / "bin")
    for path in folder.glob("lib/*/site-packages/*.dist-info/direct_url.json"):
        path.unlink()
    package.add(HOME / "pyvenv.cfg", f"home = {python.parent}\ninclude-system-site-packages = false\n".encode())
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(python)


def stage(root: Path, version: str, revision: str, wheel: Path) -> Package:
    if not importlib.util.find_spec("slurmkit.host._native"):
        raise click.ClickException("the C extension did not compile; install gcc and Python's headers")
    python, glibc = Path(sys.executable).resolve(), platform.libc_ver()[1]  # by which pip chooses wheels
    needs = {"deb": [f"libc6 (>= {glibc})"], "rpm": [f"glibc >= {glibc}"]}
    summary, licence = "What Slurm really gave you, and help with using it", "MIT, and those of its dependencies"
    package = Package("slurmkit", version, revision, summary, root, HOME, needs, licence)
    if python.parent == Path("/usr/bin"):
        package.needs["deb"].append(python.name)
        package.needs["rpm"].append(str(python))
    else:
        package.notes.append(f"every machine needs {python}, which the package cannot depend on")
    _add_environment(package, wheel, python)
    package.add("/usr/bin/slurmkit", _LAUNCHER.encode()).chmod(0o755)
    for name, page in man_pages(group, "slurmkit", None, package.version):
        package.add(f"/usr/share/man/man1/{name}.1.gz", gzip.compress(page.encode(), mtime=0))
    for path, shell in _COMPLETIONS.items():
        package.add(path, shell(group, {}, "slurmkit", "_SLURMKIT_COMPLETE").source().encode())
    return package
