"""Reading slurm.conf and plugstack.conf, whose Include lines follow different rules."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from slurmkit.errors import SlurmCommandError
from slurmkit.slurm import scontrol
from slurmkit.slurm.commands import installed_release
from slurmkit.textfile import read_text

DEEPEST_INCLUDE = 16
_USUAL_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_INCLUDE = re.compile(r"include\s+(\S+)", re.I)
_SETTING = re.compile(r'(?:^|\s)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


def find_conf_dir() -> Path | None:
    if conf := os.environ.get("SLURM_CONF"):
        return Path(conf).parent
    return next((Path(name) for name in _USUAL_DIRECTORIES if Path(name, "slurm.conf").exists()), None)


def _lines(path: Path) -> list[str]:
    """Without comments, and with continued lines joined."""
    text = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", read_text(path)))
    return [line.strip() for line in text.split("\n") if line.strip()]


def plugstack_lines(path: Path, depth: int = 0) -> Iterator[str]:
    """Here an Include is a pattern, and starts at the directory of the file that it stands in."""
    if depth > DEEPEST_INCLUDE or not path.is_file():
        return
    for line in _lines(path):
        if include := _INCLUDE.match(line):
            for name in sorted(glob.glob(os.path.join(glob.escape(str(path.parent)), include[1]))):
                yield from plugstack_lines(Path(name), depth + 1)
        else:
            yield line


class SlurmConf:
    """The settings of the slurm.conf in a directory, with the files that it includes."""

    def __init__(self, conf_dir: Path) -> None:
        self.directory = conf_dir
        named = Path(os.environ.get("SLURM_CONF", ""))
        self.path = named if named.name and named.parent.resolve() == conf_dir.resolve() else conf_dir / "slurm.conf"
        self.unread: list[Path] = []  # missing or unreadable, or we cannot tell whether Slurm reads it
        self._values: dict[str, str] = {}
        self._read(self.path, ())

    @property
    def is_whole(self) -> bool:
        return not self.unread

    def _read(self, path: Path, including: tuple[Path, ...]) -> None:
        is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
        if not is_readable or path in including or len(including) > DEEPEST_INCLUDE:
            self.unread.append(path)
            return
        for line in _lines(path):
            if include := _INCLUDE.match(line):
                self._read(self._included(include[1], path), (*including, path))
            else:
                self._values |= {key.lower(): quoted or plain for key, quoted, plain in _SETTING.findall(line)}

    def _included(self, name: str, including: Path) -> Path:
        name = name.replace("%c", self._values.get("clustername", "%c").lower())
        from_top, from_here = self.path.parent / name, including.parent / name
        if from_top == from_here or not os.path.exists(from_here):
            return from_top
        if not os.path.exists(from_top):
            return from_here  # Slurm does not start without the file, so this must be a release that looks here
        try:
            return from_top if installed_release().include_starts_at_slurm_conf else from_here
        except SlurmCommandError:
            self.unread.append(from_here)
            return from_top

    @functools.cached_property
    def _running(self) -> dict[str, str]:
        if self.path.is_file():  # without it, scontrol would search the network for a controller
            with contextlib.suppress(SlurmCommandError):
                return scontrol.running_config(self.path)
        return {}

    def running_value(self, key: str) -> str | None:
        """What the controller started with, which a configless cluster also gives its nodes. None if it is silent."""
        return self._running.get(key.lower())

    def value(self, key: str) -> str:
        """From the files, or from the controller if they could not all be read. Empty if neither has the key."""
        if key.lower() in self._values or self.is_whole:
            return self._values.get(key.lower(), "")
        return self.running_value(key) or ""
