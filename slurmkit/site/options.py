"""The command lines of sbatch, salloc and srun, read as their getopt reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

# Each name may be followed by its short letter. Together they cover Slurm 20.11 to 26.05.
_FLAGS = """async bell consolidate-segments contiguous disable-status:X exact external help:h hold:H ignore-pbs
    interactive label:l multi-prog no-allocate:Z no-bell no-requeue no-shell overcommit:O oversubscribe:s parsable
    preserve-env:E quiet:Q quit-on-interrupt reboot spread-job spread-segments stepmgr test-only unbuffered:u usage
    use-min-nodes verbose:v version:V wait-for-children whole"""
_VALUE_OPTIONAL = """bcast compress exclusive external-launcher get-user-env immediate:I kill-command kill-on-bad-exit:K
    nice no-kill:k oom-kill-step overlap propagate pty requeue resv-ports send-libs x11"""
_VALUE_NEEDED = """accel-bind account:A acctg-freq array:a batch bb bbf bcast-exclude begin:b chdir:D cluster
    cluster-constraint clusters:M comment constraint:C container container-id container-type core-spec:S
    cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task:c deadline delay-boot dependency:d
    distribution:m epilog error:e exclude:x export export-file extra extra-node-info:B gid gpu-bind gpu-freq gpus:G
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags het-group hint ignore-signals input:i job-name:J jobid
    kill-on-invalid-dep licenses:L mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update
    mincpus mpi msg-timeout network nodefile:F nodelist:w nodes:N ntasks:n ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode output:o pack-group partition:p power prefer priority
    profile prolog qos:q relative:r reservation resources segment signal slurmd-debug sockets-per-node switches
    task-epilog task-prolog tasks-per-node thread-spec threads:T threads-per-core time:t time-min tmp treewidth
    tres-bind tres-per-task uid wait:W wait-all-nodes wckey wrap"""

_ALL = [word.partition(":") for word in f"{_FLAGS} {_VALUE_OPTIONAL} {_VALUE_NEEDED}".split()]
NAMES = frozenset(name for name, _, _ in _ALL)
_BY_LETTER = {letter: name for name, _, letter in _ALL if letter}
_NEEDS_VALUE = frozenset(word.partition(":")[0] for word in _VALUE_NEEDED.split())
_MAY_HAVE_VALUE = frozenset(word.partition(":")[0] for word in _VALUE_OPTIONAL.split())

SET = "set"  # how a flag reads in Lua
# What a job exports, and srun then takes as its own option.
STEP_VARIABLES = {
    name: f"SLURM_{name.upper().replace('-', '_')}"
    for name in """cpus-per-gpu cpus-per-task exact exclusive gpus gpus-per-node gpus-per-socket gpus-per-task gres
    mem-per-cpu mem-per-gpu ntasks ntasks-per-gpu ntasks-per-node overlap threads-per-core tres-per-task""".split()
} | {"jobid": "SLURM_JOB_ID", "nodes": "SLURM_JOB_NUM_NODES", "mem": "SLURM_MEM_PER_NODE"}


@dataclass
class CommandLine:
    """One component of a command line."""

    command: str
    options: dict[str, str] = field(default_factory=dict)
    argv: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """Options that are a SPANK plugin's, or mistakes."""


def _long_name(typed: str) -> str | None:
    matches = [typed] if typed in NAMES else [name for name in NAMES if name.startswith(typed)]
    return matches[0] if len(matches) == 1 else None


def _needs_value(command: str, name: str) -> bool:
    return name in _NEEDS_VALUE and (command, name) != ("sbatch", "wait")


def _take_option(line: CommandLine, word: str, rest: list[str]) -> None:
    def following() -> str:
        return rest.pop(0) if rest else ""

    if word.startswith("--"):
        typed, equals, value = word[2:].partition("=")
        if not (name := _long_name(typed)):
            line.unknown.append(word)
        else:
            line.options[name] = value if equals else following() if _needs_value(line.command, name) else SET
        return
    for at, letter in enumerate(word[1:], start=2):
        if not (name := _BY_LETTER.get(letter)):
            line.unknown.append(word)
            return
        if _needs_value(line.command, name):
            line.options[name] = word[at:] or following()
            return
        if name in _MAY_HAVE_VALUE:
            line.options[name] = word[at:] or SET
            return
        line.options[name] = SET


def parse(command: str, words: Sequence[str]) -> list[CommandLine]:
    """The components of `command WORDS`. There is more than one for a heterogeneous job or step."""
    components, rest = [CommandLine(command)], list(words)
    while rest:
        word, line = rest.pop(0), components[-1]
        if word == ":" and (command == "srun" or not line.argv):
            components.append(CommandLine(command))
        elif line.argv or not word.startswith("-") or word == "-":
            line.argv.append(word)
        elif word == "--":
            line.argv += [rest.pop(0)] if rest else []
        else:
            _take_option(line, word, rest)
    return components
