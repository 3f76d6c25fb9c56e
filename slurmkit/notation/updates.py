"""`scontrol update` of a job, as the sbatch options that it changes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted

OPTION_OF_KEY = {
    "Account": "account",
    "Comment": "comment",
    "CPUsPerTask": "cpus-per-task",
    "Dependency": "dependency",
    "ExcNodeList": "exclude",
    "Features": "constraint",
    "Gres": "gres",
    "JobName": "job-name",
    "Licenses": "licenses",
    "MailType": "mail-type",
    "MailUser": "mail-user",
    "MinCPUsNode": "mincpus",
    "MinMemoryCPU": "mem-per-cpu",
    "MinMemoryNode": "mem",
    "MinTmpDiskNode": "tmp",
    "Name": "job-name",
    "Nice": "nice",
    "NumNodes": "nodes",
    "NumTasks": "ntasks",
    "Partition": "partition",
    "Prefer": "prefer",
    "QOS": "qos",
    "ReqNodeList": "nodelist",
    "ReservationName": "reservation",
    "StdErr": "error",
    "StdOut": "output",
    "TasksPerNode": "ntasks-per-node",
    "TimeLimit": "time",
    "TimeMin": "time-min",
    "WCKey": "wckey",
    "WorkDir": "chdir",
}
_BY_LOWER_CASE = {key.lower(): option for key, option in OPTION_OF_KEY.items()}


def is_update(words: Sequence[str]) -> bool:
    return len(words) > 1 and os.path.basename(words[0]) == "scontrol" and words[1] == "update"


def options_of_update(words: Sequence[str]) -> dict[str, str]:
    """Return the options that a command such as `scontrol update JobId=1 QOS=long` changes."""
    options = {}
    for word in words[2:]:
        key, has_value, value = word.partition("=")
        if has_value and key.lower() in _BY_LOWER_CASE:
            options[_BY_LOWER_CASE[key.lower()]] = value
        elif key.lower() not in ("job", "jobid") and (has_value or not word[:1].isdigit()):
            raise BadValueError(
                f"cannot tell what {quoted(word)} changes; give KEY=VALUE of {', '.join(OPTION_OF_KEY)}"
            )
    return options


def update_words(options: dict[str, str]) -> list[str]:
    """Return the command that changes these options of a job."""
    key_of = {option: key for key, option in reversed(OPTION_OF_KEY.items())}
    return ["scontrol", "update", "JobId=ID", *(f"{key_of.get(name, name)}={value}" for name, value in options.items())]
