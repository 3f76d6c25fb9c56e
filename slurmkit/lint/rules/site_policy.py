"""What the site's filter, or the one that slurmkit would install, makes of a script's job and its steps."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from slurmkit.findings import Finding
from slurmkit.lint.catalog import ERROR, NOTE, WARNING, HasPosition, finding
from slurmkit.lint.parse.script import JobScript, SrunCall
from slurmkit.model.step_request import count
from slurmkit.notation.options import TASK_COUNT_OPTIONS
from slurmkit.site.config.rules import built_in_rules
from slurmkit.site.job_shape import predict_batch_variables
from slurmkit.site.simulator import Outcome, Simulator, Submission
from slurmkit.site.users import current_user

_IN_BACKGROUND = {"/proc/self/status": "SigIgn:\t0000000000000006\n"}
_TASK_COUNTS = {*TASK_COUNT_OPTIONS, "multi-prog"}
# The directive that each of the filter's warnings is about.
_ABOUT = {"cpus_without_ntasks": "cpus-per-task", "gres_none_with_gpus": "gres", "mem_per_gpu": "mem-per-gpu"}


class FilteredJob(NamedTuple):
    """The job and its steps have the options that the filter adds, if it is installed."""

    findings: list[Finding]
    job: dict[str, str]
    steps: list[SrunCall]
    environ: dict[str, str]
    """What the steps inherit."""
    is_refused: bool


def _placed(outcome: Outcome, found: Finding, place: HasPosition) -> Finding:
    level = ERROR if found.kind in outcome.refused_by else WARNING
    return replace(found, line=place.line, column=place.column, level=level)


def _refusal_by_own_filter(outcome: Outcome, place: HasPosition) -> Iterator[Finding]:
    if outcome.refused and not outcome.refused_by:
        said = outcome.messages[-1] if outcome.messages else "it gives no reason"
        yield finding("site_refusal", place, f"the site's filter refuses this: {said}", None)


def _job_findings(outcome: Outcome, script: JobScript) -> Iterator[Finding]:
    for found in outcome.findings:
        placed = _placed(outcome, found, script.place_of(_ABOUT.get(found.kind, "")))
        if found.kind != "cpus_without_ntasks" or placed.level == ERROR:
            yield placed
        # The filter cannot see the script's body. Here, a script with no bare srun is known to be safe.
        elif any(not _TASK_COUNTS & set(step.options) for step in script.steps):
            # A core of several threads holds as many tasks of one CPU. A larger task is multiplied only on whole nodes.
            is_sure = count(script.job, "cpus-per-task") == 1 or "exclusive" in script.job
            yield placed if is_sure else replace(placed, level=NOTE)
    yield from _refusal_by_own_filter(outcome, script.place_of())


class Policy:
    def __init__(self, simulator: Simulator, *, installed: bool) -> None:
        self._simulator, self._installed = simulator, installed
        self._submitter = Submission((), user=current_user(), directory=os.path.abspath("."))

    def apply(self, script: JobScript, refused_lines: set[int | None]) -> FilteredJob:
        lines = enumerate(script.text.split("\n"), start=1)
        text = "\n".join("#" if number in refused_lines else line for number, line in lines)
        outcome = self._simulator.submit(replace(self._submitter, words=["sbatch", "script"], script=text))
        findings, is_refused = list(_job_findings(outcome, script)), outcome.refused
        if text != script.text:  # a site's rule may have missed an option of a line that was left out
            built_in = {rule.name for rule in built_in_rules()}
            findings = [found for found in findings if found.kind in built_in]
        job = script.job | outcome.added[0] if self._installed else script.job
        environ = predict_batch_variables(job, script.release)
        environ |= {name: value for name, value in script.variables.items() if name.startswith(("SLURM", "SRUN"))}
        steps = []
        for step in script.steps:
            files = _IN_BACKGROUND if step.command.scope.in_background else {}
            submission = replace(self._submitter, words=step.command.words, environ=environ, files=files)
            outcome = self._simulator.submit(submission)
            # `blocked_step` knows which steps really meet, so it replaces the filter's guess.
            kept = (one for one in outcome.findings if one.kind != "blocking_helper" or one.kind in outcome.refused_by)
            findings += [_placed(outcome, one, step.command) for one in kept]
            findings += _refusal_by_own_filter(outcome, step.command)
            steps.append(step._replace(options={**step.options, **outcome.added[0]}) if self._installed else step)
        return FilteredJob(findings, job, steps, environ, is_refused)
