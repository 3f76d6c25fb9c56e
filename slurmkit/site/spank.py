"""Building and registering the SPANK plugin. Slurm loads a plugin only into the release that it was built for."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from slurmkit.escaping import printable
from slurmkit.findings import Finding
from slurmkit.notation.launchers import RANK_LAUNCHERS
from slurmkit.notation.releases import Release
from slurmkit.site import SOURCES, PolicyError, files
from slurmkit.site.settings import Settings
from slurmkit.slurm.conf import SlurmConf, plugstack_lines
from slurmkit.textfile import read_bytes

NAME = "slurmkit-spank.so"
_READER = ("limits.c", "mounts.c", "text.c", "mounts.h", "reader.h", "text.h")
_OUR_LINE = re.compile(rf"[ \t]*(optional|required)[ \t]+(\S*{re.escape(NAME)})(?=\s|$).*")
_STAMP = re.compile(rb"slurmkit-spank slurm=(\d\d\.\d\d) source=(\w+)")


def _sources() -> list[Path]:
    return [*sorted((SOURCES / "c_ext/spank").glob("*.[ch]")), *(SOURCES / "c_ext/reader" / name for name in _READER)]


def _definitions(release: Release) -> list[str]:
    """What the C code would otherwise repeat."""
    return [
        f'-DRANK_LAUNCHERS="{",".join(RANK_LAUNCHERS)}"',
        f"-DEXACT_STEP_SHARES_CORES={int(release.exact_step_shares_cores)}",
    ]


def _digest(release: Release) -> str:
    parts = [*(path.read_bytes() for path in _sources()), *map(str.encode, _definitions(release))]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _compile(*arguments: str, stdin: str = "") -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Slurm under its own prefix has its headers beside its commands.
    srun = shutil.which("srun")
    beside = ["-idirafter", str(Path(srun).resolve().parents[1] / "include")] if srun else []
    argv = [*compiler, *shlex.split(os.environ.get("CFLAGS", "")), *beside, *arguments]
    try:
        done = subprocess.run(argv, input=stdin.encode(), capture_output=True, timeout=300, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PolicyError(f"cannot run the C compiler ({error}); install gcc, or set CC") from None
    said = "\n".join(map(printable, done.stderr.decode(errors="replace").splitlines()[:20]))
    if done.returncode and re.search(r"slurm/\w+\.h\b.*(No such|not found)", said):
        raise PolicyError("Slurm's headers are missing; install libslurm-dev or slurm-devel, or set CFLAGS=-I<dir>")
    if done.returncode:
        raise PolicyError(f"the plugin did not compile:\n{said}")
    return done.stdout.decode(errors="replace")


def build(release: Release) -> bytes:
    macros = _compile("-E", "-dM", "-xc", "-", stdin="#include <slurm/spank.h>\n#include <slurm/slurm.h>\n")
    number = re.search(r"define SLURM_VERSION_NUMBER (0x\w+)", macros)
    headers = "{}.{:02}".format(*divmod(int(number[1], 16) >> 8, 256)) if number else "unknown"
    if headers != release:
        raise PolicyError(f"Slurm is {release} but its headers are {headers}; install the matching ones, or set CFLAGS")
    with tempfile.TemporaryDirectory() as folder:
        _compile(
            *("-std=gnu11", "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{SOURCES / 'c_ext/reader'}"),
            f'-DSLURMKIT_STAMP="slurmkit-spank slurm={release} source={_digest(release)}"',
            *_definitions(release),
            *(str(path) for path in _sources() if path.suffix == ".c"),
            *("-o", f"{folder}/{NAME}"),
        )
        return Path(folder, NAME).read_bytes()


def _plugstack(conf: SlurmConf) -> Path:
    return conf.directory / (conf.value("PlugStackConfig") or "plugstack.conf")


def _registered(conf: SlurmConf) -> re.Match[str] | None:
    return next(filter(None, map(_OUR_LINE.fullmatch, plugstack_lines(_plugstack(conf)))), None)


def _register(conf: SlurmConf, line: str | None) -> list[str]:
    """Put `line` in place of ours, or take ours out. Every other byte of the file stays."""
    path = _plugstack(conf).resolve()
    old = os.fsdecode(read_bytes(path)) if path.exists() else ""
    lines = old.splitlines(keepends=True)
    ours = [index for index, text in enumerate(lines) if _OUR_LINE.match(text)]
    if not ours and (elsewhere := _registered(conf)):
        if elsewhere[0] == line:
            return []
        raise PolicyError(f"a file that {path} includes registers the plugin; take that line out and run this again")
    kept = [text if text.endswith("\n") else text + "\n" for index, text in enumerate(lines) if index not in ours]
    kept.insert(ours[0] if ours else len(kept), f"{line}\n" if line else "")
    if (new := "".join(kept)) == old or not (line or ours):
        return []
    done = [f"kept the previous {path.name} as {files.back_up(path)}"] if old else []
    files.replace(path, os.fsencode(new))
    return [*done, f"{'registered the plugin in' if line else 'took the plugin out of'} {path}"]


def install(settings: Settings, release: Release, conf: SlurmConf, plugin_dir: Path | None) -> list[str]:
    before = _registered(conf)
    plugin = (plugin_dir or (Path(before[2]).parent if before else conf.directory)).absolute() / NAME
    if re.search(r"[\s#]", str(plugin)):
        raise PolicyError(f"plugstack.conf cannot hold the path {plugin}; give a --plugin-dir with no space or #")
    lists = {"variables": settings.spank_variables, "thread_variables": settings.spank_thread_variables}
    arguments = [f"{key}={','.join(names)}" for key, names in lists.items() if names]
    files.replace(plugin, build(release))
    # As `optional`, a plugin that is missing or stale on some node fails no job there.
    return [
        f"built {plugin} for Slurm {release}",
        *_register(conf, " ".join(["optional", str(plugin), *arguments])),
    ]


def uninstall(conf: SlurmConf) -> list[str]:
    if not (line := _registered(conf)):
        return [f"the plugin is not in {_plugstack(conf)}; nothing changed"]
    done = _register(conf, None)
    Path(line[2]).unlink(missing_ok=True)
    return [*done, f"removed {line[2]}"]


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    again = "run slurmkit spank install, and copy the plugin to every node"
    if not (line := _registered(conf)):
        return [Finding("not_installed", f"the plugin is not in {_plugstack(conf)}", again)]
    plugin, problems = Path(line[2]), []
    if line[1] == "required":
        problems.append(Finding("required", "as `required`, a stale plugin would stop every job", "make it optional"))
    if not (stamp := _STAMP.search(read_bytes(plugin)) if plugin.exists() else None):
        problems.append(Finding("missing", f"{plugin} is missing or damaged on this machine", again))
    elif (built_for := stamp[1].decode()) != release:
        problems.append(Finding("wrong_version", f"{plugin} was built for Slurm {built_for}, not {release}", again))
    elif stamp[2].decode() != _digest(release):
        problems.append(Finding("out_of_date", f"{plugin} was built by another version of slurmkit", again))
    return problems
