"""Asking the controller which job_submit.lua it has loaded."""

from __future__ import annotations

import re

from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.site.filters.kinds import JOB_SUBMIT
from slurmkit.site.filters.render import PROBE
from slurmkit.slurm.commands import run_on_text
from slurmkit.slurm.conf import SlurmConf
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

_FROM_THE_CONTROLLER = re.compile(r"allocation failure: (?!Unable to contact|Socket timed out)|Job \d+ to start at")


def loaded_digest(conf: SlurmConf) -> str | None:
    """Return the digest of the controller's file. It is empty for any other Lua, and None if that cannot be told."""
    if not JOB_SUBMIT.is_among(conf.running_value(JOB_SUBMIT.setting) or ""):
        return None
    words = ["sbatch", "--test-only", f"--comment={PROBE}"]
    try:
        said = run_on_text(words, b"#!/bin/sh\n", {"SLURM_CONF": str(conf.path)}, BRIEF_TIMEOUT_SECONDS)
    except SlurmCommandError as error:
        said = error.stderr
    if found := re.search(rf"{PROBE} ([\w-]+)", said):
        return found[1]
    return "" if _FROM_THE_CONTROLLER.search(said) else None


def why_not_in_force(digest: str, conf: SlurmConf) -> Finding | None:
    """Find why the controller does not run the file whose digest begins in this way."""
    running = conf.running_value(JOB_SUBMIT.setting)
    if running is not None and not JOB_SUBMIT.is_among(running) and not JOB_SUBMIT.line_to_add(conf):
        message = f"the controller still runs without lua in {JOB_SUBMIT.setting}, so it enforces no rule"
        return Finding("not_enabled", message, "restart slurmctld")
    if (loaded := loaded_digest(conf)) is None or loaded.startswith(digest):
        return None
    return Finding(
        "not_loaded",
        f"the controller runs {'another policy' if loaded else 'another job_submit.lua'}, so these rules do not hold",
        "run slurmkit policy install on the controller's machine; if you have done so, restart slurmctld",
    )
