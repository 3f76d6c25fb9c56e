"""How a job was submitted, as far as Slurm still knows: its script, --signal, output and request for memory."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.model.advice import REMARKS, Measurement, may_lower, suggest
from slurmkit.model.job import Job
from slurmkit.notation.directives import as_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.warning_signal import parse_warning_signal
from slurmkit.slurm import sacct
from slurmkit.slurm.batch_script import batch_script
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import settings_of
from slurmkit.slurm.controller import connect, parts_on
from slurmkit.usage.totals.report import (
    CGROUP,
    SHELLS_SIGNAL,
    SITES_SIGNAL,
    SRUNS_REQUEST,
    TIME_MIN,
    UNREAD_SCRIPT,
    Measured,
)

ANSWER_SECONDS = 5.0
MOST_SUBMISSIONS = 10  # that are looked up, as each costs some requests
_SIGNAL = re.compile(r"(?:^| )--si(?:g|gn|gna|gnal)?[= ]['\"]?([^ '\"-]+)")
_HAS_NO_SCRIPT = re.compile(r"^\S*(srun|salloc)( |$)")
_HAS_NO_DIRECTIVES = re.compile(rf"{_HAS_NO_SCRIPT.pattern}| --wrap[= ]")
_NAMES_A_SHARE = re.compile(r"\s(?:--mem|--cpus-per|-c)\S*")
# Slurm's own, none of which sets a signal. Slurm gives job_submit.lua no field for one.
_SUBMIT_PLUGINS_WITHOUT_SIGNAL = frozenset(
    ["", *"(null) none all_partitions cray_aries defaults logging lua partition pbs require_timelimit throttle".split()]
)
_LOADS_MORE = re.compile(r"""\b(?:require|dofile|loadfile) *[(\\"']""")
_SET_IN_FILTER = re.compile(r"""["']((?:[RB]+:)?\w+@\d+)\\?["']""")


def signal_lead(submit_line: str, script: str, variable: str, release: Release) -> int | None:
    """Return the longest lead that any of these names, 0 if the job has none, and None if that cannot be told.

    `variable` is SBATCH_SIGNAL. Each is empty if it is not known.
    """
    words = [submit_line, *as_command_line(script, release), f"--signal={variable}"]
    if signals := list(filter(None, map(parse_warning_signal, _SIGNAL.findall(" ".join(words))))):
        return max(signal.lead_seconds for signal in signals)
    return 0 if submit_line and (script or _HAS_NO_DIRECTIVES.search(submit_line)) else None


def needs_its_time_limit(options: str) -> bool:
    """Tell whether a command line has --signal or --time-min, with which a job may use any time that it is given."""
    return "--" in options and bool(_SIGNAL.search(options) or "--time-" in options)


def lead_of_filter(lua: str | None) -> int | None:
    """Return the longest lead that a site's filter can add, 0 if it adds none, and None if that cannot be told."""
    if lua is None or _LOADS_MORE.search(lua):
        return None
    if "signal" not in lua:
        return 0
    signals = filter(None, map(parse_warning_signal, _SET_IN_FILTER.findall(lua)))
    return max((signal.lead_seconds for signal in signals), default=None)


def may_add_signal(submit_plugins: str | None) -> bool:
    """Tell whether JobSubmitPlugins, which is None if unknown, may have a plugin that gives a job a --signal."""
    if submit_plugins is None:
        return True
    return (
        not {name.strip().removeprefix("job_submit/") for name in submit_plugins.split(",")}
        <= _SUBMIT_PLUGINS_WITHOUT_SIGNAL
    )


def may_size_its_steps(script: str, job: Job) -> bool:
    """Tell whether an srun may name its own memory or CPUs. One that the script does not show may name anything."""
    lines = [line for line in script.replace("\\\n", " ").split("\n") if not line.lstrip().startswith("#")]
    if sruns := [line.partition("srun")[2] for line in lines if "srun" in line]:
        return any(map(_NAMES_A_SHARE.search, sruns))
    return any(step.is_numbered for step in job.steps) and any(step.step == "batch" for step in job.steps)


def _submit_line(job: Job, release: Release) -> str:
    if release.accounting_keeps_submit_line:
        with suppress(SlurmkitError):
            accounting = sacct.Accounting(release, ["submit_line"], (), job.cluster, ANSWER_SECONDS)
            return next((one.submit_line for one in accounting.jobs([str(job.job_id)]) if one.submit_line), "")
    return ""


class _Submission(NamedTuple):
    script: str
    signal_seconds: int | None
    conditions: list[str]


def _read_submission(job: Job, release: Release, *, is_inside: bool) -> _Submission:
    """Slurm shows no job's --signal, so read all that can have given it one."""
    line = _submit_line(job, release)
    script = "" if _HAS_NO_SCRIPT.search(line) else batch_script(job, may_be_stored=bool(line))
    own = signal_lead(line, script, os.environ.get("SBATCH_SIGNAL", ""), release)
    settings = settings_of(job.cluster)
    sites = lead_of_filter(settings.cli_filter())
    # A filter may fill the option in or replace it. A lead that is known counts, whatever else is not.
    lead = max(own or 0, sites or 0) or own
    has_its_variables = is_inside and os.environ.get("SLURM_EXPORT_ENV", "ALL").upper().startswith("ALL")
    holds = {
        UNREAD_SCRIPT: not (script or _HAS_NO_SCRIPT.search(line)),
        # The variable wins over a directive, and the command line over both.
        SHELLS_SIGNAL: own is not None and not (has_its_variables or _SIGNAL.search(line)),
        TIME_MIN: "--time-min" in f"{line} {script}",
        REMARKS["unknown_signal"]: own is None and lead is not None,  # with no lead, the advice has it already
        SITES_SIGNAL: sites is None or may_add_signal(settings.get("JobSubmitPlugins")),
        SRUNS_REQUEST: may_size_its_steps(script, job),
    }
    return _Submission(script, lead, [condition for condition, does_hold in holds.items() if does_hold])


def _in_controller(job: Job, job_id: str) -> dict[int, Job]:
    with suppress(SlurmkitError):
        parts = parts_on(connect(job.cluster, ANSWER_SECONDS), job_id, layouts=False, details=True)
        return {part.job_id: part for part in parts if part.user_id == job.user_id}
    return {}


def with_memory_request(measured: Measurement, current: Job) -> Measurement:
    """Add what the controller knows and accounting does not: whether it asked for memory by the node or by the CPU."""
    request = current.requested
    if request.mib_per_gpu or measured.memory_is_divided:
        return measured
    if request.mib_per_cpu:
        return measured._replace(memory_is_divided=request.tasks != 1, mib_per_cpu=request.mib_per_cpu)
    return measured._replace(memory_is_per_cpu=not request.mib_per_node)


def _release() -> Release | None:
    with suppress(SlurmkitError):
        return installed_release()
    return None


def _needs_lookup(run: Measurement | None) -> bool:
    return run is not None and (may_lower(run) or "unknown_signal" in suggest(run).remarks)


def with_submissions(jobs: Sequence[Measured]) -> list[Measured]:
    """Add each job's script and --signal, and the controller's record where that says more than accounting's."""
    submissions: dict[tuple[str | None, int], list[tuple[int, Job]]] = {}
    for at, job in enumerate(jobs):
        if record := job.job or job.recorded:
            submissions.setdefault((record.cluster, record.leading_id), []).append((at, record))
    wanted = [key for key, parts in submissions.items() if any(_needs_lookup(jobs[at].run) for at, _ in parts)]
    checked, is_alone = [job._replace(conditions=[UNREAD_SCRIPT]) for job in jobs], len(jobs) == 1
    if not wanted or not (release := _release()):
        return checked
    for key in sorted(wanted, key=lambda key: key[1])[-MOST_SUBMISSIONS:]:
        # The id of one task is also that of its array, for which sacct would read them all again.
        first, record = min(submissions[key], key=lambda part: part[1].job_id == part[1].leading_id)
        script, lead, conditions = _read_submission(record, release, is_inside=jobs[first].totals.source == CGROUP)
        current = {}
        if not jobs[first].job and (is_alone or not release.accounting_keeps_output_paths):
            current = _in_controller(record, record.display_id if is_alone else str(record.leading_id))
        for at, part in submissions[key]:
            job, known = jobs[at], current.get(part.job_id)
            if job.run:
                measured = with_memory_request(job.run, known) if known and is_alone else job.run
                # On 20.11, a requeue in the second of the submission leaves accounting no record of the first run.
                restarted = measured.restarted or bool(known and known.restarts)
                run = measured._replace(signal_seconds=lead, restarted=restarted)
                checked[at] = job._replace(run=run, job=job.job or known, script=script, conditions=conditions)
    return checked
