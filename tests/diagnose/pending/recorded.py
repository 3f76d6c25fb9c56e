"""Asking `why` in this process about a job of the lab's, so that Slurm's answers can be recorded and replayed."""

import dataclasses
import sys
from datetime import datetime, timezone
from types import SimpleNamespace

from slurmkit.diagnose.requeue.from_logs import ALWAYS
from slurmkit.diagnose.why import explain_on_cluster
from slurmkit.slurm.conf import ClusterSettings
from tests.slurm import captures

# The verdicts on ended and running jobs also read files and processes.
PENDING_KINDS = "held begin_time dependency limit partition licenses unavailable_nodes reservation resources priority"


def verdict_of(monkeypatch, job_id, answer, seconds):
    """`answer` stands in for Slurm's commands, which were run as user1 at that time."""
    captures.answer_commands(monkeypatch, answer)
    now, settings = datetime.fromtimestamp(seconds, timezone.utc), ClusterSettings()
    monkeypatch.setattr("slurmkit.slurm.conf.find_conf_dir", lambda: None)
    monkeypatch.setattr("slurmkit.diagnose.cluster.settings_of", lambda _: settings)
    monkeypatch.setattr("slurmkit.diagnose.logs.discovery._log_paths", lambda _: [])
    monkeypatch.setattr("slurmkit.diagnose.cluster.datetime", SimpleNamespace(now=lambda _: now))
    monkeypatch.setattr("slurmkit.diagnose.cluster.os", SimpleNamespace(geteuid=lambda: 1000))
    monkeypatch.setattr("slurmkit.diagnose.cluster._groups_of", lambda user: {user})
    monkeypatch.setenv("SLURMKIT_PYSLURM", "0")
    return dataclasses.asdict(explain_on_cluster(job_id, None, ALWAYS, lambda *_: None, sys.executable).verdict)
