"""An Ending from the controller's record or accounting's, and from the files that those name."""

from __future__ import annotations

import os
from dataclasses import replace
from datetime import datetime

from slurmkit.diagnose.ended.ending import Ending, logged_state
from slurmkit.diagnose.ended.output import MOST_BYTES, read_output, why_not_writable
from slurmkit.notation.file_patterns import expand_file_pattern
from slurmkit.notation.job_ids import leading_id
from slurmkit.notation.releases import Release
from slurmkit.notation.tres import mib_per_node
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.sacct import AccountingRecord

_NO_TASK = 4294967294  # what %a stands for outside an array
_STATE_OF_REASON = {"TimeLimit": "TIMEOUT", "OutOfMemory": "OUT_OF_MEMORY", "NonZeroExitCode": "FAILED"}


def _paths(ending: Ending, job_name: str, work_dir: str, patterns: tuple[str, str]) -> list[str]:
    """Accounting keeps the patterns, and older releases of scontrol expand only some."""
    task = ending.name.partition("_")[2]
    values = {
        "A": leading_id(ending.name),
        "a": int(task) if task.isdigit() else _NO_TASK,
        "j": ending.job_id,
        "J": ending.job_id,
        "N": ending.nodes[0] if ending.nodes else "",
        "n": 0,
        "s": "batch",
        "t": 0,
        "u": ending.user,
        "x": job_name,
    }
    stdout, stderr = patterns
    paths = []
    for pattern in filter(None, (stderr, stdout or ("slurm-%A_%a.out" if task else "slurm-%j.out"))):
        as_given = os.path.join(work_dir, pattern)
        paths.append(
            as_given if os.path.exists(as_given) else os.path.join(work_dir, expand_file_pattern(pattern, values))
        )
    return list(dict.fromkeys(paths))


def _from_accounting(run: AccountingRecord) -> Ending:
    ending = Ending(
        name=run.name,
        job_id=run.job_id,
        state=run.state,
        exit_code=run.exit_code,
        steps_exit_code=run.steps_exit_code,
        status_may_lack_128=True,
        reason=run.reason if run.reason == "DependencyNeverSatisfied" and not run.nodes else "",
        user=run.user,
        user_id=run.user_id,
        cancelled_by=run.cancelled_by,
        has_started=bool(run.nodes),
        elapsed=run.elapsed,
        end=datetime.fromisoformat(run.end).timestamp() if run.end else None,
        time_limit=run.time_limit,
        nodes=run.nodes,
        failed_node=run.failed_node,
        mib_per_node=mib_per_node(run.tres),
        steps=run.steps,
    )
    if any(step.step == "batch" for step in run.steps):
        paths = _paths(ending, run.job_name, run.work_dir, run.output_patterns)
        # Before 24.05 the path is not on record, so Slurm's default counts only if that file is there.
        ending.paths = paths if run.output_patterns[0] else list(filter(os.path.exists, paths))
    return ending


def _from_controller(details: JobDetails, run: AccountingRecord | None) -> Ending:
    """Accounting adds the steps and who cancelled the job. It can be a few seconds behind."""
    job, fields = details.job, details.fields
    ending = replace(
        _from_accounting(run) if run else Ending(details.name, job.job_id, job.state),
        name=details.name,
        state=job.state,
        exit_code=details.exit_code("ExitCode"),
        status_may_lack_128=False,
        reason=details.reason,
        user=job.user,
        user_id=job.user_id,
        has_started=bool(job.nodes or job.batch_host),
        elapsed=details.duration("RunTime"),
        end=job.end_time.timestamp() if job.end_time else None,
        time_limit=job.time_limit,
        nodes=job.nodes or ([job.batch_host] if job.batch_host else []),
        mib_per_node=mib_per_node(details.granted_tres),
        mib_per_cpu=details.mib("MinMemoryCPU") or None,
        input_path=fields.get("StdIn", os.devnull),
    )
    ending.steps_exit_code = max(details.exit_code("DerivedExitCode"), ending.steps_exit_code)
    ending.failed_node = fields.get("FailedNode", ending.failed_node)
    if details.number("BatchFlag") and ending.has_started:
        patterns = fields.get("StdOut", ""), fields.get("StdErr", "")
        ending.paths = _paths(ending, job.name, fields.get("WorkDir", ""), patterns)
    if job.state == "COMPLETING" and run and run.end:
        ending.state = run.state
    return ending


def ending_of(details: JobDetails | None, run: AccountingRecord | None) -> Ending:
    if details:
        return _from_controller(details, run)
    assert run
    return _from_accounting(run)


def add_output(ending: Ending, release: Release | None, most_bytes: int = MOST_BYTES) -> None:
    ending.may_hide_unopened_output = bool(release and release.unopened_output_is_exit_status_1)
    ending.status_may_lack_128 &= bool(release and release.sacct_drops_128_from_status)
    ending.output = read_output(ending.paths, ending.job_id, ending.user_id, most_bytes)
    if ending.output:
        logged = {event.record.message.partition("error: ")[2] for event in ending.events}
        ending.events += [e for e in ending.output.events if e.record.message.partition("error: ")[2] not in logged]
    problems = ((path, why) for path in reversed(ending.paths) if (why := why_not_writable(path, ending.user_id)))
    ending.not_writable = next(problems, None)
    if not ending.not_writable and not os.path.exists(ending.input_path):
        ending.not_writable = ending.input_path, "that file, its --input, does not exist"
    if ending.state == "COMPLETING":  # which hides the state that it will have
        by_code = "FAILED" if any(ending.exit_code) else "COMPLETING"
        ending.state = _STATE_OF_REASON.get(ending.reason) or logged_state(ending.events) or by_code
