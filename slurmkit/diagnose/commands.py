"""The commands that a next step offers, between backquotes, and quoted so that a shell takes each name as it is."""

from __future__ import annotations

import shlex
from datetime import timedelta

from slurmkit.model.job import Job
from slurmkit.notation.times import format_duration


def typed(*argv: str) -> str:
    return f"`{shlex.join(argv)}`"


def release(name: str) -> str:
    return typed("scontrol", "release", name)


def update(name: str, setting: str) -> str:
    return typed("scontrol", "update", f"JobId={name}", setting)


def shorten(job: Job, minutes: int) -> str:
    return update(job.display_id, f"TimeLimit={format_duration(timedelta(minutes=minutes))}")


def show_node(node: str) -> str:
    return typed("scontrol", "show", "node", node)


def resume(node: str) -> str:
    return typed("scontrol", "update", f"nodename={node}", "state=resume")
