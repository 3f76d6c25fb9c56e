"""What the author of a misspelt option or value probably meant."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterator

from slurmkit.notation.options import options_of
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import format_duration, parse_spoken_duration
from slurmkit.notation.values import DURATIONS, SIZES, form_of

DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
# Words from other schedulers and from plain English, which no likeness of letters would find.
_OPTION_MEANT = {
    "walltime": "time",
    "runtime": "time",
    "timelimit": "time",
    "time-limit": "time",
    "memory": "mem",
    "ram": "mem",
    "mem-per-node": "mem",
    "queue": "partition",
    "name": "job-name",
    "project": "account",
    "workdir": "chdir",
    "share": "oversubscribe",
    "email": "mail-user",
    "mail": "mail-user",
    "stdout": "output",
    "stderr": "error",
    "cpu": "cpus-per-task",
    "cpus": "cpus-per-task",
    "ncpus": "cpus-per-task",
    "cpus-per-node": "mincpus",
    "mem-per-task": "mem-per-cpu",
    "mem-per-core": "mem-per-cpu",
    "gpu": "gpus",
    "node": "nodes",
    "ntask": "ntasks",
    "ppn": "ntasks-per-node",
}
_WORD_MEANT = {"finish": "END", "done": "END", "complete": "END", "start": "BEGIN", "abort": "FAIL", "error": "FAIL"}
_LONGEST_WORD = 200


def closest(word: str, choices: Collection[str], likeness: float = 0.7) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:_LONGEST_WORD].lower(), by_lower_case, n=1, cutoff=likeness)
    return by_lower_case[matches[0]] if matches else None


def option_meant(name: str, command: str, release: Release, likeness: float = 0.7) -> str | None:
    plain = name.lower().replace("_", "-").strip("-")
    return _OPTION_MEANT.get(plain) or closest(plain, options_of(command, release), likeness)


def _size_meant(value: str) -> str | None:
    number = re.sub(r"(?<=\d)[, ](?=\d{3}(?!\d))", "", value).replace(",", ".")  # 16,000 but also 1,5
    size = parse_slurm_memory(re.sub(r"(?i)(?<=[KMGT])[a-z]+$", "", number))
    if not size:
        return None
    mib = math.ceil(size / MIB)
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


def _with_right_words(value: str, words: Collection[str]) -> str:
    def right_word(match: re.Match[str]) -> str:
        return _WORD_MEANT.get(match[0].lower()) or closest(match[0], words, 0.6) or match[0]

    return re.sub(r"[A-Za-z][\w-]+", right_word, value)


def _guesses(option: str, value: str, words: Collection[str]) -> Iterator[str | None]:
    yield (value := value.strip(f"=,;.:<>[](){{}} {CURLY_QUOTES}"))
    if option in DURATIONS.split():
        yield re.sub(r"^(\d+)[: ](?=\d+:\d+:\d+$)", r"\1-", value)
        if duration := parse_spoken_duration(value):
            yield format_duration(duration)
    if option in SIZES.split():
        yield _size_meant(value)
    if option == "gres":
        yield f"gpu:{value}" if value.isdigit() else re.sub("[ :]+", ":", value)
    if option == "signal":
        yield re.sub(r"[:@](\d+)s?$", r"@\1", value)
    yield re.sub(r"\.\.+|(?<=\d):(?=\d+$)", "-", value) if option in ("array", "nodes") else None
    yield re.sub(r"\.0*$", "", value)
    yield _with_right_words(re.sub("[;|+ ]+", ",", value), words)
    yield _with_right_words(re.sub("[= ]+", ":", value), words)


def value_meant(option: str, value: str, release: Release) -> str | None:
    form = form_of(option, release)
    if not form or len(value) > _LONGEST_WORD:
        return None
    return next((guess for guess in _guesses(option, value, form.words) if guess and form.fits(guess)), None)
