"""The values that sbatch takes for each option, by release. That is more than its manual shows.

Only the form is judged. Whether a partition, a feature or a kind of GPU exists is the site's affair.
tests/cluster/test_lint_errors.py holds this to real Slurm.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from slurmkit.notation.releases import Release
from slurmkit.notation.times import is_duration

Predicate = Callable[[str], bool]


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.A | re.I | re.S)


def matching(pattern: str) -> Predicate:
    return lambda text: bool(_match(pattern, text))


def each(test: Predicate, separator: str = ",") -> Predicate:
    """Make a test of each item of a list. Slurm skips the empty items of a list."""
    return lambda text: all(test(item) for item in text.split(separator) if item)


def _number(text: str) -> int | None:
    """Read a number as C's strtol does, if nothing is left over."""
    match = _match(r"\s*([-+]?\d{1,30})", text)
    return int(match[1]) if match else None


def integer(least: float, most: float = math.inf, *, may_be_empty: bool = False) -> Predicate:
    def test(text: str) -> bool:
        number = _number(text)
        return (may_be_empty and not text) if number is None else least <= number <= most

    return test


def _leading_integer(text: str) -> int:
    """Read a number as C's atoi does."""
    match = _match(r"\s*([-+]?\d{1,30}).*", text)
    return int(match[1]) if match else 0


def is_nice(text: str) -> bool:
    return abs(_leading_integer(text)) <= 2147483645


def is_priority(text: str) -> bool:
    return text.upper() == "TOP" or 0 <= _leading_integer(text) < 0xFFFFFFFE


def is_switches(text: str) -> bool:
    return integer(1)(text.partition("@")[0])


def has_any(text: str, words: Collection[str]) -> bool:
    return any(item.upper() in words for item in text.split(","))


_MINUTES = r":[0-5]\d(:[0-5]\d)?"
_MONTH, _DAY = r"(1[0-2]|0[1-9]|[1-9](?!\d))", r"(0[1-9]|[12]\d|3[01]|[1-9](?!\d))"
# Compiled on first use, since few scripts have --begin and every lint and policy command loads this module.
_PART_OF_MOMENT = rf"""(?aix)(?-i:[-\ \tT])|today|tomorrow|midnight|noon|elevenses|fika|teatime
    |now\s*($|[-+]\s*\d[\d\s]*($|(second|minute|hour|day|week)s?))
    |(1[0-2]|0?\d){_MINUTES}\s*[ap]m|(2[0-3]|[01]?\d){_MINUTES}
    |\d{{4}}-(1[0-2]|0[1-9])-{_DAY}
    |(?!\d\d?:|\d{{4}}-..-){_MONTH}[./]?{_DAY}[./]?(\d\d|(?!\d))"""


def is_moment(text: str) -> bool:
    if _match(r"uts\d{7,18}", text):
        return True
    pattern, position = re.compile(_PART_OF_MOMENT), 0
    while position < len(text) and (part := pattern.match(text, position)):
        position = part.end()
    return position == len(text) and bool(text.strip("- \tT"))


def _node_count(text: str) -> int | None:
    if not (match := _match(r"(\s*\+?\d{1,18})(k?)(m?)\s*|\s*", text)):
        return None
    return int(match[1] or 0) * (1024 if match[2] else 1) * (1024**2 if match[3] else 1)


def is_node_range(text: str) -> bool:
    first, _, last = text.partition("-")
    if text == f"{first}-":
        return False
    least, most = _node_count(first), _node_count(last)
    return least is not None and most is not None and (not most or least <= most)


def _is_range(text: str) -> bool:
    """Tell whether this is a range of a Slurm bitmap: 3, 1-8 or 1-8:2."""
    match = _match(r"\s*\+?(\d{1,18})(?:-\s*\+?(\d{1,18})(?::\s*\+?0*[1-9]\d*)?)?", text)
    return bool(match and int(match[1]) <= int(match[2] or match[1]))


def is_node_range_or_list(text: str) -> bool:
    if "," in text or ":" in text:
        return each(_is_range)(text) and not text.startswith(",")
    return is_node_range(text)


def is_sockets_cores_threads(text: str) -> bool:
    return all(_match(r"\*.*|(\s*\+?\d+)?[km]?(-\s*\+?0*[1-9]\d*[km]?(-.*)?)?", one) for one in text.split(":")[:3])


def is_array(text: str) -> bool:
    def is_item(item: str) -> bool:
        return _is_range(item.partition("%")[0].removeprefix("[").removesuffix("]"))

    return text == "-" or (each(is_item)(text) and (not text or bool(text.strip(","))))


def is_dependency(text: str) -> bool:
    job = r"\s*\+?\d+(_(\d+|\*))?(\+\d+)?(\(\w+\))?"
    kinds = "after|afterany|afterok|afternotok|aftercorr|afterburstbuffer|expand"
    is_item = matching(rf"singleton(\(\w+\))?|({kinds})(:{job})+|{job}|")
    return all(is_item(item) for item in re.split("[,?]", text))


_GRES_COUNT = r"\s*\+?\d+([KMGTP](i?B)?)?"


def gres(before_count: str) -> Predicate:
    """Make a test of a list of GRES.

    What is not a number may be the name of a kind of GPU. Slurm drops an item with a count of 0 unread.
    """
    name = r"(?![1-9]\d*$)[\w./+-]+"
    return each(matching(rf"(gres:)?{name}(:[^{before_count}]+)?([{before_count}]{_GRES_COUNT})?|.*:0"))


def gpu_count(before_count: str) -> Predicate:
    return each(matching(rf".*[:=]0|[^{before_count}]*([{before_count}]{_GRES_COUNT})?"))


def without_fraction(test: Predicate) -> Predicate:
    return lambda text: test(text) and not _match(r"(gpu:)?\d+\.\d+", text)


def is_tres_of_a_task(text: str) -> bool:
    """Tell whether this is an item of --tres-per-task. sbatch passes over a word that has no count."""
    return bool(_match(rf"cpu[:=]{_GRES_COUNT}|(gres|license).*|.*[:=]0|[^:=]+", text))


def names_file_or_feature(node_list: str) -> bool:
    """Tell whether a node list is really a file, which has a slash, or a feature, which has a brace."""
    return "/" in node_list or "{" in node_list


def is_node_list(text: str) -> bool:
    if names_file_or_feature(text):
        return True
    ranges = [item for group in re.findall(r"\[([^][]*)\]", text) for item in group.split(",")]
    is_closed = "[" not in re.sub(r"\[[^][]*\]", "", text)
    return is_closed and all(":" not in item and _is_range(item) for item in ranges)


def is_signal(text: str, names: Collection[str]) -> bool:
    match = _match(r"R?B?R?:?([^@]*)(?:@(.*))?", text)
    if not match or not integer(0, 65535, may_be_empty=True)(match[2] or ""):
        return False
    return bool(_number(match[1].rstrip())) or match[1].strip().upper().removeprefix("SIG") in names


_LEVELS = r"(block|cyclic|\*)(:+(block|f?cyclic|\*)){0,2}"


def is_distribution(text: str) -> bool:
    if text.lower().startswith("plane"):
        return integer(1)(text.partition("=")[2])
    return bool(_match(rf":*({_LEVELS}|arbitrary|hostfile|(no)?pack):*(,((no)?pack)?)?", text))


def is_loose_distribution(text: str) -> bool:
    """Judge --distribution as 20.11 does. One item that makes sense is enough, and so is the beginning of a word."""
    items = [item for item in text.lower().split(",") if item]
    words = ("block", "cyclic", "arbitrary", "hostfile", "pack", "nopack")
    is_word = any(word.startswith(item) for item in items for word in words)
    return is_word or is_distribution(text) or any(_match(f"{_LEVELS}:*|.*:.*:.*", item) for item in items[:1])


def memory_binding(more_words: str) -> Predicate:
    times = r"(\*0*[1-9]\d*)?"
    word = rf"p|prefer|q|quiet|v|verbose|no|none|rank|local{more_words}"
    lists = rf"map_?mem[^:=]*[:=](?=.)\d*{times}(,\d*{times})*|mask_?mem[^:=]*[:=](?=.)[\da-fx,*]*"
    is_item = matching(rf"{word}|({lists})([:=].*)?")
    return lambda text: all(map(is_item, re.split(r";|,(?!\d|[\da-fA-F]*(?:,|$))", text)))


def hints(words: Collection[str]) -> Predicate:
    return lambda text: all(item.lower() in words for item in re.split("[,;]", text))


def is_memory_update(text: str) -> bool:
    margin, _, delay = text.partition("@")
    return integer(1, 65535)(margin) and is_duration(delay) and bool(re.search("[1-9]", delay))


def is_cpu_frequency(text: str, after_number: str = "") -> bool:
    frequency, governor = rf"((lo|hi|med)[^-:]*|\s*\+?0*[1-9]\d*{after_number})", r"(co|perf|pow|user|onde|sche)[^:]*"
    is_upside_down = _match(r"hi[^-:]*-(lo|med).*|med[^-:]*-lo.*", text)
    return bool(_match(rf"{governor}|{frequency}(:user.*|-{frequency}(:{governor}.*)?)?", text)) and not is_upside_down


def is_gpu_frequency(text: str) -> bool:
    return bool(text) and each(matching(r"(?-i:verbose|(memory=)?(\d+|low|medium|high|highm1))"))(text)


def gpu_binding(words: str) -> Predicate:
    return matching(rf"(verbose,)?({words}|single:(?!-\d).*|map(_gpu)?:[\d,*]*|mask(_gpu)?:[\da-fx,*]*)")


is_gres_binding = gpu_binding(r"(closest|none).*|per_task:(?!-\d).*")


def is_tres_binding(text: str) -> bool:
    def is_item(item: str) -> bool:
        return item.startswith("gres/") and is_gres_binding(item.partition(":")[2])

    return each(is_item, "+")(text)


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
    return Form(functools.partial(is_signal, names=names.split()), "B:USR1@60", tuple(names.split()))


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
    ("nice", None, None, Form(is_nice, "100")),
    ("priority", None, None, Form(is_priority, "100")),
    ("switches", None, None, Form(is_switches, "1@60")),
    (SIZES, None, None, Form(matching(r"\s*(\+?\d{1,18}|-0+)([KMGT]B?)?"), "4G")),
    (DURATIONS, None, None, Form(is_duration, "2:00:00")),
    ("begin deadline", None, None, Form(is_moment, "now+2hours")),
    ("nodes", None, "23.02", Form(is_node_range, "2")),
    ("nodes", None, None, Form(is_node_range_or_list, "2")),
    ("extra-node-info", None, None, Form(is_sockets_cores_threads, "2:8:1")),
    ("array", None, None, Form(is_array, "1-10%4")),
    ("dependency", None, None, Form(is_dependency, "afterok:1234", _DEPENDENCIES)),
    ("gres", "22.05", "23.02", Form(without_fraction(gres(":")), "gpu:2")),
    (_GPU_COUNTS, "22.05", "23.02", Form(without_fraction(gpu_count(":")), "2")),
    ("gres", None, "23.02", Form(gres(":"), "gpu:2")),
    ("gres", None, None, Form(gres(":="), "gpu:2")),
    ("gpus-per-task", "23.11", None, Form(matching(".*"), "1")),
    (_GPU_COUNTS, None, "23.02", Form(gpu_count(":"), "2")),
    (_GPU_COUNTS, None, None, Form(gpu_count(":="), "2")),
    ("tres-per-task", None, None, Form(each(is_tres_of_a_task), "cpu=4")),
    ("nodelist exclude", None, None, Form(is_node_list, "node[01-04]")),
    ("mail-type", None, None, Form(functools.partial(has_any, words=MAIL_TYPES), "END,FAIL", MAIL_TYPES)),
    ("profile", None, None, Form(matching(f".*({'|'.join(_PROFILES)}).*"), "task", _PROFILES)),
    ("acctg-freq", None, None, Form(each(matching(r"(.*(energy|task|filesystem|network)=)?\s*\+?\d.*")), "task=30")),
    ("signal", None, "23.11", _signal(_SIGNALS)),
    ("signal", None, None, _signal(f"{_SIGNALS} CHLD PIPE")),
    ("distribution", None, "21.08", Form(is_loose_distribution, "block:cyclic", _DISTRIBUTIONS)),
    ("distribution", None, None, Form(is_distribution, "block:cyclic", _DISTRIBUTIONS)),
    ("mem-bind", None, "25.11", Form(memory_binding("|sort|nosort"), "local", tuple(_MEMORY_BINDINGS.split()))),
    ("mem-bind", None, None, Form(memory_binding(""), "local", tuple(_MEMORY_BINDINGS.split()))),
    ("mem-update", None, None, Form(is_memory_update, "10@5")),
    ("hint", None, None, Form(hints(_HINTS), "nomultithread", _HINTS)),
    (
        "cpu-freq",
        None,
        "23.11",
        Form(functools.partial(is_cpu_frequency, after_number="[^-:]*"), "high", _SPEEDS),
    ),
    ("cpu-freq", None, None, Form(is_cpu_frequency, "high", _SPEEDS)),
    ("gpu-freq", None, None, Form(is_gpu_frequency, "high", ("low", "medium", "high", "highm1", "memory"))),
    ("gpu-bind", None, "21.08", Form(gpu_binding("closest"), "closest", ("closest",))),
    ("gpu-bind", None, "23.02", Form(gpu_binding("[cn].*|per_task:.*"), "closest", ("closest", "none"))),
    ("gpu-bind", None, None, Form(is_gres_binding, "closest", ("closest", "none"))),
    ("tres-bind", None, None, Form(is_tres_binding, "gres/gpu:closest")),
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
    """Return the count in a valid value, or the least of a range."""
    match = re.match(r"\s*\+?(\d{1,9})(?=$|[-,])", value, re.A)
    return int(match[1]) if match else None
