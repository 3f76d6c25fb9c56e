"""Reading users' default accounts and QOS with sacctmgr."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.slurm.commands import run
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

USUAL_QOS = "normal"


class QosChoice(NamedTuple):
    """The QOS that an association allows."""

    allowed: list[str]
    default: str

    @property
    def without_option(self) -> str:
        """What a job gets if it names none."""
        return self.default or (self.allowed[0] if len(self.allowed) == 1 else USUAL_QOS)


def _show(*words: str) -> list[list[str]]:
    printed = run(["sacctmgr", "--noheader", "--parsable2", "show", *words], timeout=3 * BRIEF_TIMEOUT_SECONDS)
    return [line.split("|") for line in printed.splitlines()]


def default_account(user: str) -> str | None:
    return next((row[0] for row in _show("user", f"name={user}", "format=DefaultAccount") if row[0]), None)


def qos_choices(*conditions: str) -> list[QosChoice]:
    """Read the users' associations, or those that meet conditions such as "user=NAME"."""
    rows = _show("assoc", *conditions, "format=User,QOS,DefaultQOS")
    return [QosChoice(row[1].split(","), row[2]) for row in rows if len(row) == 3 and row[0]]
