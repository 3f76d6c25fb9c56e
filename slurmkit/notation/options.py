"""The options of sbatch, salloc and srun in each release, and their command lines, read as their getopt reads them.

tests/cluster/test_options.py holds the table to real Slurm.
"""

from __future__ import annotations

import enum
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.notation.releases import RELEASES, Release

# Each row is: commands, the first release that has the options, the first that lacks them, and the options.
# `c|name` has a short letter. `name=` needs a value. `name[=]` may have one, but only attached to it.
_ALL = "sbatch salloc srun"
ROWS = [
    (
        _ALL,
        None,
        None,
        """A|account= acctg-freq= bb= bbf= b|begin= D|chdir= cluster= cluster-constraint= M|clusters= comment=
        C|constraint= contiguous S|core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c|cpus-per-task= deadline=
        delay-boot= d|dependency= m|distribution= x|exclude= exclusive[=] B|extra-node-info= gpu-bind= gpu-freq=
        G|gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h|help hint= H|hold J|job-name=
        L|licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network=
        nice[=] k|no-kill[=] F|nodefile= w|nodelist= N|nodes= n|ntasks= ntasks-per-core= ntasks-per-gpu=
        ntasks-per-node= ntasks-per-socket= ntasks-per-tres= O|overcommit s|oversubscribe p|partition= priority=
        profile= q|qos= Q|quiet reboot reservation= signal= sockets-per-node= spread-job switches= tasks-per-node=
        thread-spec= threads-per-core= t|time= time-min= tmp= usage use-min-nodes v|verbose V|version wckey=""",
    ),
    (_ALL, None, "24.05", "power="),
    (_ALL, "21.08", None, "container= context="),
    (_ALL, "22.05", None, "prefer="),
    (_ALL, "23.02", None, "autocomplete= container-id= extra= tres-per-task="),
    (_ALL, "23.11", None, "tres-bind="),
    (_ALL, "24.05", None, "resv-ports[=] segment= stepmgr"),
    (_ALL, "24.11", None, "oom-kill-step[=]"),
    (_ALL, "25.11", None, "consolidate-segments resources= spread-segments"),
    (_ALL, "26.05", None, "container-type= mem-update="),
    ("sbatch salloc", None, None, "wait-all-nodes="),
    ("sbatch srun", None, None, "e|error= export= i|input= open-mode= o|output= propagate[=] test-only"),
    ("salloc srun", None, None, "I|immediate[=]"),
    ("salloc srun", None, "23.02", "gid= uid="),
    ("sbatch", None, None, "a|array= batch= export-file= gid= ignore-pbs kill-on-invalid-dep= no-requeue parsable"),
    ("sbatch", None, None, "uid= W|wait wrap="),
    ("sbatch", None, "25.05", "get-user-env[=]"),
    ("sbatch", "25.05", None, "external get-user-env"),
    ("sbatch", None, "25.11", "requeue"),
    ("sbatch", "25.11", None, "requeue[=]"),
    ("salloc", None, None, "bell K|kill-command[=] no-bell no-shell"),
    ("salloc", None, "24.11", "get-user-env[=]"),
    (
        "srun",
        None,
        None,
        """accel-bind= bcast[=] compress[=] cpu-bind= cpu_bind= debugger-test X|disable-status epilog= exact
        het-group= interactive jobid= K|kill-on-bad-exit[=] l|label mpi= msg-timeout= multi-prog Z|no-allocate
        pack-group= E|preserve-env prolog= quit-on-interrupt r|relative= resv-ports[=] slurmd-debug= task-epilog=
        task-prolog= T|threads= u|unbuffered W|wait= whole""",
    ),
    ("srun", "21.08", None, "bcast-exclude= send-libs[=]"),
    ("srun", None, "22.05", "overlap"),
    ("srun", "22.05", None, "overlap[=]"),
    ("srun", None, "23.02", "pty"),
    ("srun", "23.02", None, "pty[=]"),
    ("srun", "23.11", None, "treewidth="),
    ("srun", "23.11", "24.05", "external-launcher"),
    ("srun", "24.05", None, "external-launcher[=]"),
    ("srun", "25.05", None, "wait-for-children"),
    ("srun", "26.05", None, "async ignore-signals= parsable"),
]

# Older names that Slurm still takes.
ALIASES = {
    "cluster": "clusters",
    "cpu_bind": "cpu-bind",
    "pack-group": "het-group",
    "tasks-per-node": "ntasks-per-node",
}

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
TASK_COUNT_OPTIONS = ("ntasks", "ntasks-per-node", "ntasks-per-core", "ntasks-per-socket", "ntasks-per-gpu")
# Some release refuses any two options of a group together, or drops one of them.
CONFLICTS = [
    MEMORY_OPTIONS,
    ("cpus-per-task", "cpus-per-gpu", "tres-per-task"),
    ("hint", "threads-per-core", "ntasks-per-core", "extra-node-info", "cpu-bind"),
    ("exclusive", "oversubscribe", "overlap"),
    ("requeue", "no-requeue"),
]

# In a heterogeneous job, each component starts without these. It keeps any other option from the component before.
RESET_FOR_EACH_COMPONENT = frozenset(
    """accel-bind bb bcast bcast-exclude compress consolidate-segments constraint contiguous core-spec cores-per-socket
    cpu-bind cpu-freq cpus-per-gpu cpus-per-task distribution exclusive extra-node-info gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint ignore-signals licenses mail-type mail-user
    mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket ntasks-per-tres overcommit oversubscribe partition power relative resources
    resv-ports segment send-libs sockets-per-node spread-job spread-segments switches thread-spec threads-per-core tmp
    tres-bind tres-per-task use-min-nodes""".split()
)


COMMANDS = ("sbatch", "salloc", "srun")
SET = "set"  # the value of an option that was given none, as Slurm shows it to Lua


class Option(NamedTuple):
    name: str
    letter: str
    needs_value: bool
    takes_value: bool


class Fault(enum.Enum):
    UNKNOWN = enum.auto()
    AMBIGUOUS = enum.auto()
    NEEDS_VALUE = enum.auto()
    TAKES_NO_VALUE = enum.auto()


class OptionUse(NamedTuple):
    """One option, as it was given."""

    typed: str  # such as --cpus or -c
    option: Option | None
    value: str | None = None
    takes_next_word: bool = False
    fault: Fault | None = None


@dataclass
class CommandLine:
    """One component of a command line."""

    command: str
    options: dict[str, str] = field(default_factory=dict)
    """By their long names."""
    argv: list[str] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)
    """Words that are a SPANK plugin's options, or that Slurm refuses."""


@functools.cache
def options_of(command: str, release: Release) -> Mapping[str, Option]:
    """Return a command's options, by every long name that it takes."""
    found = {}
    for commands, since, before, words in ROWS:
        if command in commands.split() and release.is_within(since, before):
            for word in words.split():
                letter, _, name = word.rstrip("[=]").rpartition("|")
                found[name] = Option(ALIASES.get(name, name), letter, word.endswith("="), "=" in word)
    return found


@functools.cache
def all_option_names() -> frozenset[str]:
    """Return the long options of every command, in every release."""
    return frozenset(name for command in COMMANDS for release in RELEASES for name in options_of(command, release))


def spellings(*names: str) -> list[str]:
    """Return these options with their older names, which Slurm shows to Lua as options of their own."""
    return [*names, *(alias for alias, name in ALIASES.items() if name in names)]


def long_matches(typed: str, known: Mapping[str, Option]) -> list[str]:
    """Return the names that `--typed` can mean. Any beginning of a name will do, if no other name begins so."""
    return [typed] if typed in known else [name for name in known if name.startswith(typed)]


def _with_next_word(typed: str, option: Option, following: str | None) -> OptionUse:
    if following is None:
        return OptionUse(typed, option, fault=Fault.NEEDS_VALUE)
    return OptionUse(typed, option, following, takes_next_word=True)


def _read_long_option(word: str, following: str | None, known: Mapping[str, Option]) -> OptionUse:
    typed, equals, value = word.partition("=")
    matches = long_matches(typed[2:], known)
    if len(matches) != 1:
        return OptionUse(typed, None, fault=Fault.AMBIGUOUS if matches else Fault.UNKNOWN)
    option = known[matches[0]]
    if equals:
        return OptionUse(typed, option, value, fault=None if option.takes_value else Fault.TAKES_NO_VALUE)
    return _with_next_word(typed, option, following) if option.needs_value else OptionUse(typed, option)


def _read_letters(word: str, following: str | None, known: Mapping[str, Option]) -> list[OptionUse]:
    """Read bundled letters, such as -Hn4. The first letter that takes a value takes the rest of the word."""
    uses: list[OptionUse] = []
    for end, letter in enumerate(word[1:], start=2):
        typed, option = f"-{letter}", next((option for option in known.values() if option.letter == letter), None)
        if not option:
            return [*uses, OptionUse(typed, None, fault=Fault.UNKNOWN)]
        if option.takes_value and end < len(word):
            return [*uses, OptionUse(typed, option, word[end:])]
        uses.append(_with_next_word(typed, option, following) if option.needs_value else OptionUse(typed, option))
    return uses


def read_option(word: str, following: str | None, known: Mapping[str, Option]) -> list[OptionUse]:
    """Return the options in one word that starts with a dash. Only the last can have a fault, or take the next word."""
    if word.startswith("--"):
        return [_read_long_option(word, following, known)]
    return _read_letters(word, following, known)


def _plain_option(word: str, known: Mapping[str, Option]) -> str | None:
    """Return the option of a word such as --mem=4G. Most are so, and `replay` reads millions."""
    typed, equals, _ = word.partition("=")
    option = known.get(typed[2:]) if equals and typed.startswith("--") else None
    return option.name if option and option.takes_value else None


def parse_command_line(
    command: str, words: Sequence[str], release: Release, *, unknown_takes_value: bool = False
) -> list[CommandLine]:
    """Parse `command WORDS` into its components. There is more than one for a heterogeneous job or step.

    Nothing tells whether a SPANK plugin's `--option` takes the next word; `unknown_takes_value` assumes so.
    """
    known, components, rest = options_of(command, release), [CommandLine(command)], deque(words)
    while rest:
        word, line = rest.popleft(), components[-1]
        if word == ":" and (command == "srun" or not line.argv):
            components.append(CommandLine(command))
        elif line.argv or not word.startswith("-") or word == "-":
            line.argv.append(word)
        elif plain := _plain_option(word, known):
            line.options[plain] = word.partition("=")[2]
        elif word == "--":
            if rest:
                line.argv.append(rest.popleft())
        else:
            for use in read_option(word, rest[0] if rest else None, known):
                if use.option and not use.fault:
                    line.options[use.option.name] = SET if use.value is None else use.value
            if use.fault:
                line.not_understood.append(word)
            may_have_value = use.fault and word.startswith("--") and "=" not in word
            if use.takes_next_word or (unknown_takes_value and may_have_value and rest and rest[0][:1] != "-"):
                rest.popleft()
    return components


def as_word(name: str, value: str) -> str:
    """Return the word that gives an option this value."""
    return f"--{name}" if value == SET or name == value == "exclusive" else f"--{name}={value}"
