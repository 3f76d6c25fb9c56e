"""What Slurm's commands printed on each release, so that the readers and the step model are tested without root."""

import gzip
import json
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

from slurmkit.diagnose.steps import explain_steps
from slurmkit.notation.releases import Release
from slurmkit.slurm.scontrol_jobs import parse_jobs, parse_steps
from slurmkit.usage.live.probe import Srun
from tests.lint.linting import lint, script

FIXTURES = Path(__file__).parents[1] / "fixtures/slurm"
MARK = "@0123456789ab"


def load(version, name):
    return json.loads(gzip.decompress((FIXTURES / f"{version}-{name}.json.gz").read_bytes()))


def store(version, name, captured):
    text = json.dumps(captured, indent=1, sort_keys=True)
    (FIXTURES / f"{version}-{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def disagreements(version, pair):
    """How `steps` and `lint` differ from what Slurm did with the second of two steps. lint may be silent."""
    (job,) = parse_jobs(pair["scontrol_job"], MARK, dict)
    steps = parse_steps(pair["scontrol_steps"], MARK, job)
    (first,) = [step for step in steps if step.is_numbered]
    (second,) = parse_steps(WAITING, MARK, job)
    sruns = {
        (step.srun_host, step.srun_pid): Srun(["srun", *shlex.split(pair[name]), "program"], pair["environ"])
        for name, step in (("first", first), ("second", second))
    }
    (explained,) = explain_steps(job, [first, second], sruns, Release(version)).waiting
    found = []
    if pair["outcome"] != "fails" and bool(explained.short_of) != (pair["outcome"] == "waits"):
        found.append(f"steps says: {explained.cause}")
    if pair["outcome"] == "starts" and lint_says_blocked(version, pair):
        found.append("lint says that it waits")
    return [(pair["job"], pair["first"], pair["second"], pair["outcome"], fault) for fault in found]


def lint_says_blocked(version, pair):
    body = f"srun {pair['first']} a &\nsrun {pair['second']} b"
    return (4, "blocked_step") in lint(script(pair["job"], body), version)


WAITING = """StepId=1.TBD UserId=0 StartTime=Unknown TimeLimit=UNLIMITED
   State=PENDING Partition=batch NodeList=
   Nodes=0 CPUs=1 Tasks=1 Name=program Network=(null)
   TRES=(null)
   SrunHost:Pid=elsewhere:1
"""


def answer_commands(monkeypatch, answer):
    """Have `answer(line)` give the exit status, stdout and stderr of each command that slurmkit runs."""

    def start(argv, env, **pipes):
        variables = [f"SLURM_TIME_FORMAT={env['SLURM_TIME_FORMAT']}"] if "SLURM_TIME_FORMAT" in env else []
        status, stdout, stderr = answer(shlex.join(["env", *variables, *argv]))
        replay = 'printf %s "$1"; printf %s "$2" >&2; exit $3'
        return subprocess.Popen(["/bin/sh", "-c", replay, "sh", stdout, stderr, str(status)], **pipes)

    monkeypatch.setattr("slurmkit.slurm.commands.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start}))
    for reader in ("scontrol", "columns"):
        monkeypatch.setattr(f"slurmkit.slurm.{reader}.new_mark", lambda: MARK)
    monkeypatch.setattr("slurmkit.slurm.squeue.os", SimpleNamespace(getuid=lambda: 1000))
