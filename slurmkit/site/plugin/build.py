"""Compiling the SPANK plugin. Slurm loads a plugin only into the release that it was built for."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from slurmkit.context.thread_variables import COUNT_OPTIONS, CPU_COUNTS, ON_REQUEST
from slurmkit.escaping import printable
from slurmkit.model import advice
from slurmkit.notation.launchers import RANK_LAUNCHERS
from slurmkit.notation.releases import Release
from slurmkit.notation.times import NO_LIMIT_SECONDS
from slurmkit.notation.warning_signal import DEFAULT_LEAD_SECONDS
from slurmkit.site import SOURCES, PolicyError
from slurmkit.site.plugin.crashes import crash_definitions
from slurmkit.sizing.task_variables import MIN_PYTHON_CPU_COUNT

NAME = "slurmkit-spank.so"
STAMP = re.compile(rb"slurmkit-spank slurm=(\d\d\.\d\d) source=(\w+)")
_READER = ("counters.c", "limits.c", "mounts.c", "text.c", "counters.h", "mounts.h", "reader.h", "text.h")
_RULE_NUMBERS = """SHORTEST_RUN_SECONDS MEMORY_PERCENT SPARE_MIB CPU_PERCENT TIME_PERCENT WORST_TIME_PERCENT
    TIGHT_PERCENT FULL_PERCENT IDLE_MILLICPUS POSSIBLE_PERCENT MOST_REMARKS EARLY_SIGNAL_SECONDS""".split()
# The report's thread may outlive Slurm's use of the plugin, so its code must stay loaded.
_LINKING = ("-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-Wl,-z,nodelete")


def _sources() -> list[Path]:
    return [*sorted((SOURCES / "c_ext/spank").glob("*.[ch]")), *(SOURCES / "c_ext/reader" / name for name in _READER)]


def definitions(release: Release) -> list[str]:
    """Return the compiler's -D options, for what the C code would otherwise repeat."""
    return [
        f'-DRANK_LAUNCHERS="{",".join(RANK_LAUNCHERS)}"',
        f'-DCPU_COUNTS="{",".join(CPU_COUNTS)}"',
        f'-DON_REQUEST="{",".join(map(",".join, ON_REQUEST.values()))}"',
        f'-DCOUNT_OPTIONS="{",".join(map("=".join, COUNT_OPTIONS.items()))}"',
        f"-DEXACT_STEP_SHARES_CORES={int(release.exact_step_shares_cores)}",
        f"-DMIN_PYTHON_CPU_COUNT={MIN_PYTHON_CPU_COUNT}",
        f"-DDEFAULT_LEAD_SECONDS={DEFAULT_LEAD_SECONDS}",
        f"-DNO_LIMIT_SECONDS={NO_LIMIT_SECONDS}",
        *(f"-D{name}={getattr(advice, name)}" for name in _RULE_NUMBERS),
        *(f'-DREMARK_{name.upper()}="{sentence}"' for name, sentence in advice.REMARKS.items()),
        *crash_definitions(),
    ]


def digest(release: Release) -> str:
    parts = [*(path.read_bytes() for path in _sources()), *map(str.encode, definitions(release))]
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
            *("-std=gnu11", "-O2", *_LINKING, f"-I{SOURCES / 'c_ext/reader'}"),
            f'-DSLURMKIT_STAMP="slurmkit-spank slurm={release} source={digest(release)}"',
            *definitions(release),
            *(str(path) for path in _sources() if path.suffix == ".c"),
            *("-o", f"{folder}/{NAME}"),
        )
        return Path(folder, NAME).read_bytes()
