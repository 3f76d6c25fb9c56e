"""The next step for a message in a job's output, where the cluster or the job's files show more than its words do."""

from __future__ import annotations

import functools
import os
import re
import shlex
from contextlib import suppress
from itertools import islice

from slurmkit.diagnose import words
from slurmkit.diagnose.ended import exit_codes
from slurmkit.diagnose.ended.ending import Ending
from slurmkit.diagnose.ended.reasons import with_reason
from slurmkit.model.failure_messages import Message
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.notation.sizes import MIB

# As numpy, R, PyTorch, Rust and Java's runtime give it. All count in powers of 1024.
_SIZE = re.compile(r"alloc\D{1,30}?(\d{1,30}(?:\.\d{0,9})?(?:e\+\d\d?)?) ?(?:([KMGTPE])i?B\b|bytes)", re.I)
_OF_PYTHON = re.compile(r"No module named '?(\w+(?:\.\w+)*)")
_OF_PERL = re.compile(r"Can't locate (\w+(?:/\w+)*\.p[lm]) in @INC")
_MOST_ENTRIES = 200  # of a directory


def refused_mib(message: Message) -> int | None:
    """Return the size of the one allocation that the message says was refused."""
    if with_reason(message).failure.step is not Next.RAISE_HEAP or not (found := _SIZE.search(message.whole)):
        return None
    return int(float(found[1]) * 1024 ** "BKMGTPE".index((found[2] or "B").upper())) // MIB


def _for_allocation(mib: int, ending: Ending) -> NextStep:
    largest, most = ending.ceiling.mib_of_largest_node, ending.ceiling.mib_per_node
    if largest and mib > largest:
        return Next.MEND_SIZE(largest=words.memory(largest))
    return Next.LARGER_NODES() if most and mib > most else Next.RAISE_HEAP()


def _entries(directory: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as entries:
        return sorted(islice(entries, _MOST_ENTRIES), key=lambda entry: entry.name)
    return []


def _is_code(path: str) -> bool:
    """Tell a file, or a package, from a directory of logs that is named after the library which wrote them."""
    return os.path.isfile(path) or any(entry.name.endswith(".py") for entry in _entries(path))


@functools.lru_cache(maxsize=256)  # the tasks of an array fail alike, and `_submission` tells them from later jobs
def _own_file(directory: str, names: tuple[str, ...], _submission: int) -> tuple[str, str] | None:
    """Look in the directory, just below it and just above it. Return the place that has a name, and the path."""
    below = (entry.path for entry in _entries(directory) if not entry.name.startswith("."))
    places = (directory, *below, os.path.dirname(directory))
    paths = ((place, os.path.join(place, name)) for place in places for name in names)
    return next(((place, path) for place, path in paths if _is_code(path)), None)


def _for_package(line: str, ending: Ending) -> NextStep:
    if line.endswith("is not a package"):
        return Next.CHECK_NAME()
    names: tuple[str, ...] = ()
    if module := _OF_PYTHON.search(line):
        stem = module[1].replace(".", "/")
        variable, names = "PYTHONPATH", (f"{stem}.py", stem)
    elif module := _OF_PERL.search(line):
        variable, names = "PERL5LIB", (module[1],)
    job = ending.job
    if not (names and job.directory and (own := _own_file(job.directory, names, job.leading_id))):
        return Next.ACTIVATE()
    return Next.SEARCH_OWN_FILES(path=own[1], command=f"`export {variable}={shlex.quote(own[0])}:${variable}`")


def step_for(message: Message, ending: Ending) -> NextStep | None:
    if not (step := message.failure.step):
        return exit_codes.step_for_signal(message.signal)
    if mib := refused_mib(message):
        return _for_allocation(mib, ending)
    return _for_package(message.whole, ending) if step is Next.ACTIVATE else step()
