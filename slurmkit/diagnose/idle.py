"""A running job that has fallen silent, and does nothing on any of its nodes."""

from __future__ import annotations

import os
from datetime import timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended.ending import add_output, ending_of
from slurmkit.diagnose.ended.failure import add_errors_of_a_hang
from slurmkit.diagnose.verdict import Output, Verdict
from slurmkit.model.advice import SHORTEST_RUN_SECONDS
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next

WINDOW_SECONDS = 2
_ANSWER_SECONDS = 20


def _is_idle_now(job: Job, python: str) -> bool:
    """False unless the window covers every process on every node."""
    from slurmkit.host import Host  # these are slow to import
    from slurmkit.usage.live import findings
    from slurmkit.usage.live.measurements import NodeUsage
    from slurmkit.usage.live.sources import NodeResults, ProbeSettings, from_step, from_this_machine
    from slurmkit.usage.totals.on_nodes import job_on

    host, results, settings = Host(), NodeResults(), ProbeSettings(WINDOW_SECONDS, True, _ANSWER_SECONDS, python)
    if job.user_id == os.geteuid() and job.nodes != (host.short_hostname(),):
        from_step(results, job.nodes, settings, job)
    elif not job.cluster and job.nodes == (host.short_hostname(),):
        from_this_machine(results, job.nodes, settings, host)
    for node in job.nodes:
        usage = results.latest.get(node)
        used = job_on(node, job.job_id, usage) if isinstance(usage, NodeUsage) else None
        if not (isinstance(usage, NodeUsage) and used and findings.idle(used, WINDOW_SECONDS)):
            return False
        pids = {pid for pid, _ in used.pids}
        busy = (gpu for gpu in usage.gpus if (gpu.utilization_percent or 0) >= findings.IDLE_GPU_PERCENT)
        if any(not gpu.pids or pids.intersection(gpu.pids) for gpu in busy):
            return False
    return True


def add_idleness(verdict: Verdict, job: Job, cluster: Cluster, python: str) -> None:
    """Only a job that has printed nothing for a while is measured, as that takes seconds."""
    least = timedelta(seconds=SHORTEST_RUN_SECONDS)
    if not job.is_batch or not job.start_time or cluster.now - job.start_time < least:
        return
    add_output(ending := ending_of(job.changed(end_time=None), None), cluster.release)
    printed = max(job.start_time.timestamp(), (ending.output and ending.output.printed_by) or 0)
    silence = timedelta(seconds=cluster.now.timestamp() - printed)
    if silence < least or not _is_idle_now(job, python):
        return
    verdict.summary += (
        f" It is idle: in the last {WINDOW_SECONDS} s it used next to no CPU, and no GPU that could be read, and its "
        f"output has nothing new from the last {words.span(silence)}. Whether it hangs is not certain, since it may "
        "be meant to wait."
    )
    verdict.add_causes("idle")
    verdict.next_steps.insert(0, Next.FIND_THE_WAIT())
    add_errors_of_a_hang(verdict, ending)
    if ending.output and ending.last_lines:
        verdict.output = Output(ending.output.path, ending.last_lines)
