"""A cluster's settings: reading slurm.conf and plugstack.conf, whose Include lines follow different rules."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.notation.releases import Release
from slurmkit.notation.slurm_conf import DEEPEST_INCLUDE, USUAL_DIRECTORIES, conf_lines
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS, Controller
from slurmkit.textfile import read_text

NO_ROOT = Path("/")
_PLUGIN_DIRECTORIES = ("lib*/slurm", "lib*/slurm-wlm", "lib/*/slurm-wlm")
_FILTERS_THAT_SET_NOTHING = {"", "(null)", "none", "syslog"}
_INCLUDE = re.compile(r"include\s+(\S+)", re.I)
_OF_ONE_PART = re.compile(r"(?:Partition|Node)Name\s*=", re.I)  # some of its keys are also the cluster's
_SETTING = re.compile(r'(?:^|\s)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


def find_conf_dir(root: Path = NO_ROOT) -> Path | None:
    if root == NO_ROOT and (conf := os.environ.get("SLURM_CONF")):
        return Path(conf).parent
    usual = (under_root(root, Path(name)) for name in USUAL_DIRECTORIES)
    return next((directory for directory in usual if (directory / "slurm.conf").exists()), None)


def has_slurms_plugins(directory: Path) -> bool:
    return any(directory.glob("select_*.so"))


def under_root(root: Path, path: Path) -> Path:
    """Where an absolute path lies in a staging directory. One that is in there already stays as it is."""
    return path if path.is_relative_to(root) or not path.is_absolute() else root / path.relative_to("/")


def plugstack_lines(path: Path, root: Path = NO_ROOT, depth: int = 0) -> Iterator[str]:
    """Yield the lines of plugstack.conf.

    Here an Include is a pattern, and starts at the directory of the file that it stands in.
    """
    if depth > DEEPEST_INCLUDE or not path.is_file():
        return
    for line in conf_lines(read_text(path)):
        if include := _INCLUDE.match(line):
            start = root if include[1].startswith("/") else path.parent
            for name in sorted(glob.glob(os.path.join(glob.escape(str(start)), include[1].lstrip("/")))):
                yield from plugstack_lines(Path(name), root, depth + 1)
        else:
            yield line


class SlurmConf:
    """The settings of the slurm.conf in a directory, with the files that it includes.

    `root` is a staging directory that stands for / of the machines that will get the files.
    """

    def __init__(self, conf_dir: Path, root: Path = NO_ROOT) -> None:
        self.directory, self.root, self.is_staged = conf_dir, root, root != NO_ROOT
        named = Path(os.environ.get("SLURM_CONF", ""))
        self.path = named if named.name and named.parent.resolve() == conf_dir.resolve() else conf_dir / "slurm.conf"
        self.unread: list[Path] = []  # missing or unreadable, or we cannot tell whether Slurm reads it
        self.controller = Controller(timeout=BRIEF_TIMEOUT_SECONDS, slurm_conf=self.path)
        self._values: dict[str, str] = {}
        self._read(self.path, ())

    @property
    def is_whole(self) -> bool:
        return not self.unread

    def on_disk(self, path: str | Path) -> Path:
        """A path that the configuration gives. A relative one starts at its directory."""
        return self.directory / under_root(self.root, Path(path))

    def once_deployed(self, path: Path) -> Path:
        path = path.absolute()
        return NO_ROOT / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def _read(self, path: Path, including: tuple[Path, ...]) -> None:
        is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
        if not is_readable or path in including or len(including) > DEEPEST_INCLUDE:
            self.unread.append(path)
            return
        for line in conf_lines(read_text(path)):
            if include := _INCLUDE.match(line):
                self._read(self._included(include[1], path), (*including, path))
            elif not _OF_ONE_PART.match(line):
                self._values |= {key.lower(): quoted or plain for key, quoted, plain in _SETTING.findall(line)}

    def _included(self, name: str, including: Path) -> Path:
        name = name.replace("%c", self._values.get("clustername", "%c").lower())
        from_top, from_here = self.on_disk(name), including.parent / under_root(self.root, Path(name))
        if from_top == from_here or not os.path.exists(from_here):
            return from_top
        if not os.path.exists(from_top):
            return from_here  # Slurm does not start without the file, so this must be a release that looks here
        if not self.installed_release:
            self.unread.append(from_here)
        return (
            from_top if not self.installed_release or self.installed_release.include_starts_at_slurm_conf else from_here
        )

    @functools.cached_property
    def installed_release(self) -> Release | None:
        """The release of the commands on PATH, if there are any."""
        try:
            return installed_release()
        except SlurmCommandError:
            return None

    @functools.cached_property
    def controller_answers(self) -> bool:
        # Without the file, scontrol would search the network for a controller.
        return not self.is_staged and self.path.is_file() and self.controller.is_up()

    @functools.cached_property
    def _running(self) -> dict[str, str]:
        if self.controller_answers:
            with contextlib.suppress(SlurmCommandError):
                return self.controller.config()
        return {}

    def running_value(self, key: str) -> str | None:
        """What the controller started with, which a configless cluster also gives its nodes. None if it is silent."""
        return self._running.get(key.lower())

    def written_value(self, key: str) -> str | None:
        """The value in the files, which is empty if they do not set it. None if one that is unread may."""
        return self._values.get(key.lower(), "" if self.is_whole else None)

    def value(self, key: str) -> str:
        """The value in the files, or else the controller's. Empty if neither has the key."""
        written = self.written_value(key)
        return self.running_value(key) or "" if written is None else written

    @property
    def filter_path(self) -> Path:
        moved = re.search(r"cli_filter_lua_path=([^,]+)", self.value("CliFilterParameters"), re.I)
        return self.on_disk(moved[1] if moved else "cli_filter.lua")

    def plugin_directories(self, release: Release) -> list[Path]:
        """Where that release has its plugins on this machine. Empty if that cannot be told."""
        if named := self.value("PluginDir"):
            return [self.on_disk(name) for name in named.split(":") if name]
        if not (srun := shutil.which("srun")) or self.installed_release != release:
            return []
        # The default is compiled in. The controller's comes last, since it may run another release.
        prefix = Path(srun).resolve().parents[1]
        found = [path for pattern in _PLUGIN_DIRECTORIES for path in prefix.glob(pattern) if has_slurms_plugins(path)]
        if not found:
            found = [Path(name) for name in (self.running_value("PluginDir") or "").split(":") if name]
        return [self.on_disk(path) for path in found]


class ClusterSettings:
    """The settings of a running cluster, from this machine's slurm.conf where that tells, and else its controller."""

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = cluster

    @functools.cached_property
    def _conf(self) -> SlurmConf | None:
        directory = None if self._cluster else find_conf_dir()
        return SlurmConf(directory) if directory else None

    @functools.cached_property
    def _running(self) -> dict[str, str]:
        with contextlib.suppress(SlurmCommandError):
            return Controller(self._cluster, BRIEF_TIMEOUT_SECONDS).config()
        return {}

    def get(self, key: str, *, may_ask_controller: bool = True) -> str | None:
        """The value, which is empty if it is not set. None if that cannot be told."""
        written = self._conf.written_value(key) if self._conf else None
        if written is None and may_ask_controller and self._running:
            return self._running.get(key.lower(), "")
        return written

    def in_force(self, key: str) -> str | None:
        """The value, or else Slurm's default, which only the controller can tell, as it differs by release."""
        return self.get(key) or self._running.get(key.lower())

    def cli_filter(self) -> str | None:
        """The Lua that can change each submission, which is empty if none can. None if that cannot be told."""
        if (plugins := self.get("CliFilterPlugins")) is None:
            return None
        names = {name.strip().removeprefix("cli_filter/") for name in plugins.split(",")} - _FILTERS_THAT_SET_NOTHING
        if not names:
            return ""
        if names == {"lua"} and self._conf:
            with contextlib.suppress(OSError, SlurmkitError):
                return read_text(self._conf.filter_path)
        return None


@functools.cache
def settings_of(cluster: str | None) -> ClusterSettings:
    """Return a cluster's settings, which are read once. None is this machine's own cluster."""
    return ClusterSettings(cluster)
