"""The values that sbatch takes for each option, by release. tests/cluster/test_lint_errors.py holds it to real Slurm.

Only the form is judged. Whether a partition, a feature or a kind of GPU exists is the site's affair.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from slurmkit.notation import value_syntax as syntax
from slurmkit.notation.releases import Release
from slurmkit.notation.times import is_duration
from slurmkit.notation.value_syntax import each, integer, matching


class Form(NamedTuple):
    fits: Callable[[str], bool]
    example: str
    words: tuple[str, ...] = ()
    """Those that a value is made of, to suggest in place of a misspelt one."""


def _one_of(words: str) -> Form:
    return Form(matching(words.replace(" ", "|")), words.split()[0], tuple(words.split()))


def _list_of(words: str) -> Form:
    one = _one_of(words)
    return one._replace(fits=each(one.fits))


def _or_empty(form: Form) -> Form:
    return form._replace(fits=lambda text: not text or form.fits(text))


def _signal(names: str) -> Form:
    return Form(functools.partial(syntax.is_signal, names=names.split()), "B:USR1@60", tuple(names.split()))


COUNTS = """cpus-per-task ntasks cpus-per-gpu cores-per-socket sockets-per-node threads-per-core ntasks-per-core
    ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres mincpus thread-spec"""
SIZES = "mem mem-per-cpu mem-per-gpu tmp"
DURATIONS = "time time-min delay-boot"
MAIL_TYPES = tuple(
    """END FAIL BEGIN ALL NONE REQUEUE ARRAY_TASKS INVALID_DEPEND STAGE_OUT TIME_LIMIT TIME_LIMIT_90 TIME_LIMIT_80
    TIME_LIMIT_50""".split()
)
_GPU_COUNTS = "gpus gpus-per-node gpus-per-socket gpus-per-task"
_SIGNALS = "HUP INT QUIT ABRT KILL ALRM TERM USR1 USR2 URG CONT STOP TSTP TTIN TTOU XCPU"
_BINDING = "enforce-binding disable-binding"
_SHARING = "user mcs exclusive oversubscribe"
_HINTS = ("nomultithread", "multithread", "compute_bound", "memory_bound")
_PROFILES = ("task", "energy", "lustre", "network", "all", "none")
_DEPENDENCIES = ("afterok", "afterany", "afternotok", "after", "aftercorr", "afterburstbuffer", "singleton")
_DISTRIBUTIONS = ("block", "cyclic", "fcyclic", "plane", "arbitrary", "pack", "nopack")
_MEMORY_BINDINGS = "local none rank prefer quiet verbose"
_LIMITS = "ALL|NONE|STACK|MEMLOCK|(RLIMIT_)?(AS|CORE|CPU|DATA|FSIZE|MEMLOCK|NOFILE|NPROC|RSS|STACK)"
_SPEEDS = ("low", "medium", "high", "performance")
_INT_MAX = 2**31 - 1

# Each row is: options, the first release that it is for, the first that it is not for, and the form.
# The first row that applies counts. An option with no row takes any text.
_ROWS: list[tuple[str, str | None, str | None, Form]] = [
    (COUNTS, None, "23.02", Form(integer(1), "4")),
    (COUNTS, None, None, Form(integer(1, _INT_MAX - 1), "4")),
    ("core-spec resv-ports", None, None, Form(integer(0, may_be_empty=True), "1")),
    ("wait-all-nodes oom-kill-step", None, None, Form(integer(0, 1, may_be_empty=True), "1")),
    ("segment", None, None, Form(integer(0, 65534, may_be_empty=True), "2")),
    ("nice", None, None, Form(syntax.is_nice, "100")),
    ("priority", None, None, Form(syntax.is_priority, "100")),
    ("switches", None, None, Form(syntax.is_switches, "1@60")),
    (SIZES, None, None, Form(matching(r"\s*(\+?\d{1,18}|-0+)([KMGT]B?)?"), "4G")),
    (DURATIONS, None, None, Form(is_duration, "2:00:00")),
    ("begin deadline", None, None, Form(syntax.is_moment, "now+2hours")),
    ("nodes", None, "23.02", Form(syntax.is_node_range, "2")),
    ("nodes", None, None, Form(syntax.is_node_range_or_list, "2")),
    ("extra-node-info", None, None, Form(syntax.is_sockets_cores_threads, "2:8:1")),
    ("array", None, None, Form(syntax.is_array, "1-10%4")),
    ("dependency", None, None, Form(syntax.is_dependency, "afterok:1234", _DEPENDENCIES)),
    ("gres", "22.05", "23.02", Form(syntax.without_fraction(syntax.gres(":")), "gpu:2")),
    (_GPU_COUNTS, "22.05", "23.02", Form(syntax.without_fraction(syntax.gpu_count(":")), "2")),
    ("gres", None, "23.02", Form(syntax.gres(":"), "gpu:2")),
    ("gres", None, None, Form(syntax.gres(":="), "gpu:2")),
    ("gpus-per-task", "23.11", None, Form(matching(".*"), "1")),
    (_GPU_COUNTS, None, "23.02", Form(syntax.gpu_count(":"), "2")),
    (_GPU_COUNTS, None, None, Form(syntax.gpu_count(":="), "2")),
    ("tres-per-task", None, None, Form(each(syntax.is_tres_of_a_task), "cpu=4")),
    ("nodelist exclude", None, None, Form(syntax.is_node_list, "node[01-04]")),
    ("mail-type", None, None, Form(functools.partial(syntax.has_any, words=MAIL_TYPES), "END,FAIL", MAIL_TYPES)),
    ("profile", None, None, Form(matching(f".*({'|'.join(_PROFILES)}).*"), "task", _PROFILES)),
    ("acctg-freq", None, None, Form(each(matching(r"(.*(energy|task|filesystem|network)=)?\s*\+?\d.*")), "task=30")),
    ("signal", None, "23.11", _signal(_SIGNALS)),
    ("signal", None, None, _signal(f"{_SIGNALS} CHLD PIPE")),
    ("distribution", None, "21.08", Form(syntax.is_loose_distribution, "block:cyclic", _DISTRIBUTIONS)),
    ("distribution", None, None, Form(syntax.is_distribution, "block:cyclic", _DISTRIBUTIONS)),
    ("mem-bind", None, "25.11", Form(syntax.memory_binding("|sort|nosort"), "local", tuple(_MEMORY_BINDINGS.split()))),
    ("mem-bind", None, None, Form(syntax.memory_binding(""), "local", tuple(_MEMORY_BINDINGS.split()))),
    ("mem-update", None, None, Form(syntax.is_memory_update, "10@5")),
    ("hint", None, None, Form(syntax.hints(_HINTS), "nomultithread", _HINTS)),
    (
        "cpu-freq",
        None,
        "23.11",
        Form(functools.partial(syntax.is_cpu_frequency, after_number="[^-:]*"), "high", _SPEEDS),
    ),
    ("cpu-freq", None, None, Form(syntax.is_cpu_frequency, "high", _SPEEDS)),
    ("gpu-freq", None, None, Form(syntax.is_gpu_frequency, "high", ("low", "medium", "high", "highm1", "memory"))),
    ("gpu-bind", None, "21.08", Form(syntax.gpu_binding("closest"), "closest", ("closest",))),
    ("gpu-bind", None, "23.02", Form(syntax.gpu_binding("[cn].*|per_task:.*"), "closest", ("closest", "none"))),
    ("gpu-bind", None, None, Form(syntax.is_gres_binding, "closest", ("closest", "none"))),
    ("tres-bind", None, None, Form(syntax.is_tres_binding, "gres/gpu:closest")),
    ("gres-flags", None, "23.11", _one_of(_BINDING)),
    ("gres-flags", None, None, _list_of(f"{_BINDING} multiple-tasks-per-sharing one-task-per-sharing")),
    ("exclusive", None, "24.05", _or_empty(_one_of(_SHARING))),
    ("exclusive", None, "26.05", _or_empty(_one_of(f"{_SHARING} topo"))),
    ("exclusive", None, None, _or_empty(_one_of(f"{_SHARING} topo allocation"))),
    ("propagate", None, None, Form(each(matching(_LIMITS)), "STACK", tuple(_LIMITS.split("|")[:4]))),
    ("requeue", None, None, Form(matching("(expedite)?"), "expedite")),
    ("open-mode", None, None, Form(matching("[at].*"), "append", ("append", "truncate"))),
    ("no-kill", None, None, _one_of("off no set")),
    ("kill-on-invalid-dep", None, None, _one_of("yes no")),
    ("get-user-env", None, None, Form(matching(r"(\s*[-+]?\d+)?([sl].*)?"), "10L")),
]

# These are judged once all options are read, so a later value hides a bad one.
JUDGED_LAST = frozenset(
    f"array dependency gres {_GPU_COUNTS} tres-per-task nodelist exclude hint acctg-freq tres-bind propagate".split()
)


@functools.cache
def form_of(option: str, release: Release) -> Form | None:
    for options, since, before, form in _ROWS:
        if option in options.split() and release.is_within(since, before):
            return form
    return None


def is_valid(option: str, value: str, release: Release) -> bool:
    form = form_of(option, release)
    return not form or form.fits(value)


def leading_number(value: str) -> int | None:
    """The count in a valid value, or the least of a range."""
    match = re.match(r"\s*\+?(\d{1,9})(?=$|[-,])", value, re.A)
    return int(match[1]) if match else None
