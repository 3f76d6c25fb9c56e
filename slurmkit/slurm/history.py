"""A job's runs and restarts. Free text is always asked for last, so that it cannot pass for another field."""

from __future__ import annotations

import contextlib
import glob
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from slurmkit.errors import SlurmkitError
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.slurm import conf
from slurmkit.slurm.commands import TIMEOUT_SECONDS, run

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")


@dataclass(frozen=True)
class Status:
    job_id: int
    state: str
    restarts: int
    batch_host: str | None = None
    sluid: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Run:
    """One of sacct's records."""

    job_id: int
    state: str
    start: str | None
    end: str | None
    nodes: list[str]
    work_dir: str
    line: int
    text: str


def seconds_later(time: str, seconds: int) -> str:
    return (datetime.fromisoformat(time) + timedelta(seconds=seconds)).isoformat()


def status(job: str, *, with_sluid: bool = False, timeout: float = TIMEOUT_SECONDS) -> Status | None:
    """One call to the controller. `job` is 12, 10_3 or 10+2."""
    fields = ["JobID", "State", "RestartCnt", "BatchHost", *["Sluid"] * with_sluid, "Reason"]
    columns = ",".join(f"{name}:100|" for name in fields)
    printed = run(["squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}"], timeout=timeout)
    for line in printed.splitlines():
        row = dict(zip(fields, (cell.strip() for cell in line.split("|"))))
        # The id of an array or of a heterogeneous job lists all its parts.
        if (
            row.get("RestartCnt", "").isdigit()
            and row["JobID"].isdigit()
            and (row["JobID"] == job or not job.isdigit())
        ):
            host = row.get("BatchHost") if row.get("BatchHost") not in ("n/a", "(null)", "") else None
            sluid = row["Sluid"] if re.fullmatch(r"s\w{13}", row.get("Sluid", "")) else None
            return Status(int(row["JobID"]), row["State"], int(row["RestartCnt"]), host, sluid, row.get("Reason", ""))
    return None


def output_path(job_id: int) -> str | None:
    with contextlib.suppress(SlurmkitError):
        for record in run(["scontrol", "show", "job", str(job_id)]).split("\n\n"):
            if record.startswith(f"JobId={job_id} ") and (paths := re.findall(r"^ +StdOut=(.+)$", record, re.M)):
                return str(paths[-1])
    return None


def runs(job: str) -> list[Run]:
    """Oldest first."""
    fields = "--format=JobIDRaw,JobID,State,ExitCode,Start,End,NodeList,WorkDir"
    printed = run(["sacct", "--duplicates", "--allocations", "--noheader", "--parsable2", f"--jobs={job}", fields])
    found = []
    for number, line in enumerate(printed.splitlines(), start=1):
        cells = line.split("|", 7)
        if len(cells) == 8 and cells[0].isdigit() and job in cells[:2]:
            start, end = (cell if _TIME.fullmatch(cell) else None for cell in cells[4:6])
            nodes = [] if cells[6].startswith("None") else expand_hostlist(cells[6])
            state = cells[2].partition(" ")[0]
            found.append(Run(int(cells[0]), state, start, end, nodes, cells[7], number, "|".join(cells[:7])))
    return sorted(found, key=lambda one: (one.end or "~", one.start or "~"))


def log_paths() -> list[str]:
    """The daemons' logs on this machine, rotated ones included."""
    keys = ("SlurmctldLogFile", "SlurmdLogFile")
    settings = [conf.slurm_setting(directory, key) for key in keys if (directory := conf.find_conf_dir())]
    if not any(settings):
        with contextlib.suppress(SlurmkitError):
            settings = re.findall(rf"^(?:{'|'.join(keys)}) += (/\S+)", run(["scontrol", "show", "config"]), re.M)
    patterns = [re.sub("%[nh]", "*", glob.escape(setting)) for setting in settings if setting]
    return sorted({path for pattern in patterns for end in ("", "[.-]*") for path in glob.glob(pattern + end)})
