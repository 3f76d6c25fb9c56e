"""Joining what was measured on nodes with what the controller says. These records are `slurmkit top --json`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from slurmkit.findings import Finding
from slurmkit.host.topology import Sockets, in_slurm_order
from slurmkit.host.users import login_name
from slurmkit.model.job import ON_NODES, Job, step_order
from slurmkit.usage.live import findings
from slurmkit.usage.live.gpus import GpuRow, gpus_of_job
from slurmkit.usage.live.measurements import JobUsage, NodeUsage, ProcessUsage


@dataclass
class StepRow:
    step: str | None
    cpus: list[int]
    pids: list[int]


@dataclass
class JobRow:
    """One job on one node."""

    job_id: int | None
    sluid: str | None
    name: str | None
    user: str | None
    state: str | None
    node: str
    cpus: list[int]
    cpus_from: str | None
    slurm_cpu_ids: list[int]
    pids: list[int]
    busy_cpus: float | None
    runnable_threads: int | None
    rss_bytes: int | None
    anonymous_bytes: int | None
    shared_bytes: int | None
    cache_bytes: int | None
    steps: list[StepRow]
    processes: list[ProcessUsage]
    unknown: list[str]  # the lists above that are empty or short only because we could not see
    account: str | None
    partition: str | None
    memory_bytes: int | None  # granted
    peak_memory_bytes: int | None
    gpus: list[GpuRow]
    mapped_bytes: int | None
    swap_bytes: int | None
    findings: list[Finding] = field(default_factory=list)


@dataclass
class NodeRow:
    node: str
    window_seconds: float
    sockets: Sockets
    load: dict[int, float]
    outside: list[ProcessUsage]


@dataclass
class TopReport:
    timestamp: str = field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))
    complete: bool = True
    unreachable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    nodes: list[NodeRow] = field(default_factory=list)
    jobs: list[JobRow] = field(default_factory=list)

    def remark(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def lacks(self, note: str) -> None:
        self.complete = False
        self.remark(note)


def user_name(user_id: int) -> str:
    return login_name(user_id) or str(user_id)


def linux_cpus(used: JobUsage, slurm_ids: Sequence[int], order: Sequence[int]) -> tuple[list[int], str | None]:
    """A job's Linux CPUs, and their source. `order` is empty if Slurm's ids do not describe this machine."""
    if used.cpuset:
        return list(used.cpuset), "cpuset"
    if slurm_ids and max(slurm_ids) < len(order):
        return sorted(order[slurm_id] for slurm_id in slurm_ids), "slurm_cpu_ids"
    allowed = sorted({cpu for affinity in used.task_affinities for cpu in affinity})
    return allowed, "affinity" if allowed else None


def _steps(used: JobUsage) -> list[StepRow]:
    cpusets, pids = dict(used.step_cpusets), {step: list[int]() for _, step in used.pids}
    for pid, step in used.pids:
        pids[step].append(pid)
    return [StepRow(step, list(cpusets.get(step or "", ())), pids[step]) for step in sorted(pids, key=step_order)]


def _row(
    node: str, job: Job | None, used: JobUsage, usage: NodeUsage, order: Sequence[int], gpus: int | None
) -> JobRow:
    layout = job.layout.get(node) if job else None
    slurm_ids = list(layout.slurm_cpu_ids) if layout else []
    cpus, source = linux_cpus(used, slurm_ids, order)
    unknown = {
        "cpus": not cpus,
        "slurm_cpu_ids": not slurm_ids,
        "pids": used.has_unlisted,
        "processes": used.has_hidden,
    }
    owner = None if job or used.user_id is None else user_name(used.user_id)
    memory = used.memory
    return JobRow(
        job_id=job.job_id if job else used.job_id,
        sluid=used.sluid or (job.sluid if job else None),
        name=job.name if job else None,
        user=job.user if job else owner,
        state=job.state if job else None,
        node=node,
        cpus=cpus,
        cpus_from=source,
        slurm_cpu_ids=slurm_ids,
        pids=[pid for pid, _ in used.pids],
        busy_cpus=used.busy_cpus,
        runnable_threads=used.runnable_threads,
        rss_bytes=None if used.has_hidden else sum(process.rss_bytes for process in used.processes),
        anonymous_bytes=memory.anonymous_bytes if memory else None,
        shared_bytes=memory.shared_bytes if memory else None,
        cache_bytes=memory.cache_bytes if memory else None,
        mapped_bytes=memory.mapped_bytes if memory else None,
        swap_bytes=memory.swap_bytes if memory else None,
        steps=_steps(used),
        processes=list(used.processes),
        unknown=[key for key, is_unknown in unknown.items() if is_unknown],
        account=job.account if job else None,
        partition=job.partition if job else None,
        memory_bytes=layout.memory_bytes or None if layout else None,
        peak_memory_bytes=memory.peak_bytes if memory else None,
        gpus=gpus_of_job(layout.gres, used, usage, gpus) if layout else [],
    )


def _ended_since(job: Job | None, since: float) -> bool:
    return bool(job and job.state not in ON_NODES and job.end_time and job.end_time.timestamp() + 1 >= since)


def _pair(
    node: str, usage: NodeUsage, known: Mapping[object, Job], here: list[Job]
) -> list[tuple[Job | None, JobUsage]]:
    """Pair the controller's record with the kernel's, for each job that either has on this node."""
    pairs: list[tuple[Job | None, JobUsage]] = []
    for used in usage.jobs:
        if used.node not in (node, None):
            continue
        job = known.get(used.sluid) or known.get(used.job_id)
        same_run = not (job and job.sluid and used.sluid) or job.sluid == used.sluid
        runs_here = job and same_run and job.state in ON_NODES and node in job.nodes
        # If the controller does not have it here, its processes were left behind, or the job is hidden from us.
        if runs_here or ((used.pids or used.has_unlisted) and not _ended_since(job, usage.since)):
            pairs.append((job, used))
    seen = {job.job_id for job, _ in pairs if job}
    nameless = any(used.job_id is None and not job for job, used in pairs)
    for job in here:
        if job.job_id not in seen:
            nothing = JobUsage(node, job.job_id)
            unmeasured = nothing._replace(busy_cpus=None, runnable_threads=None, steady=False)
            if not usage.sees_all_jobs or (nameless and not job.sluid):
                pairs.append((job, unmeasured._replace(has_hidden=True, has_unlisted=True)))
            else:
                began_since = not job.start_time or job.start_time.timestamp() + 1 > usage.since
                pairs.append((job, unmeasured if began_since else nothing))
    return pairs


def _judge(row: JobRow, used: JobUsage, usage: NodeUsage) -> list[Finding]:
    granted = len(row.slurm_cpu_ids or used.cpuset)
    is_running = row.state in ("RUNNING", None)
    found = (
        findings.idle(used, usage.seconds) if is_running else None,
        findings.underused(used, granted, row.memory_bytes) if is_running else None,
        findings.idle_gpu(used, row.gpus, usage.seconds) if is_running else None,
        findings.oversubscribed(used, granted, len(in_slurm_order(usage.sockets))),
        findings.stray(used, row.cpus) if row.cpus_from != "affinity" else None,
    )
    return [finding for finding in found if finding]


def _note_gaps(report: TopReport, rows: list[JobRow], usage: NodeUsage, node: str, asked: bool) -> None:
    if usage.strange_cgroups:
        report.lacks(f"{node}: unknown cgroup layout, so jobs may be missing: {usage.strange_cgroups[0]}")
    if any("processes" in row.unknown for row in rows):
        report.lacks("some processes are hidden from you, as by hidepid; root sees them all")
    if any(gpu.utilization_percent is None for row in rows for gpu in row.gpus):
        why = (
            "NVML does not show them to you, or which are the job's is not certain"
            if usage.gpus
            else "it needs the `gpu` extra and NVIDIA's driver"
        )
        report.remark(f"the use of some GPUs is unknown: {why}")
    if asked and any(row.state is None for row in rows):
        report.lacks("the controller does not show you some jobs, as under PrivateData; their Slurm ids are unknown")


def build_report(
    usages: Mapping[str, NodeUsage],
    jobs: Sequence[Job] | None,
    wanted: Sequence[str] = (),
    *,
    users: Sequence[str] = (),
    fresh: bool = True,
    slurms_gpus: Mapping[str, int] = {},
) -> TopReport:
    """Join the nodes' usage with the controller's jobs.

    `usages` is by node. `jobs` is None if the controller did not answer. `wanted` and `users` limit the rows. Unless
    `jobs` is `fresh`, a job that it lacks may only be new. `slurms_gpus` is how many GPUs Slurm schedules on each node.
    """
    report = TopReport()
    known: dict[object, Job] = {key: job for job in jobs or () for key in (job.job_id, job.sluid) if key}
    on_node: dict[str, list[Job]] = {}
    for holder in jobs or ():
        for node in holder.nodes if holder.state in ON_NODES - {"COMPLETING"} else ():
            on_node.setdefault(node, []).append(holder)
    measured: dict[int, dict[str, JobUsage]] = {}
    for node, usage in usages.items():
        here, order, rows = on_node.get(node, []), in_slurm_order(usage.sockets), []
        if any(i >= len(order) for job in here if node in job.layout for i in job.layout[node].slurm_cpu_ids):
            order = []  # slurm.conf claims other hardware
        for job, used in _pair(node, usage, known, here):
            if wanted and not any(job.answers_to(name) if job else name == str(used.job_id) for name in wanted):
                continue
            row = _row(node, job, used, usage, order, slurms_gpus.get(node))
            if users and row.user not in users:
                continue
            rows.append(row)
            row.findings = _judge(row, used, usage)
            if job and job.state == "RUNNING" and node in job.nodes:
                measured.setdefault(job.job_id, {})[node] = used
        _note_gaps(report, rows, usage, node, fresh and jobs is not None)
        report.jobs += rows
        report.nodes.append(NodeRow(node, usage.seconds, usage.sockets, dict(usage.load), usage.outside))
    if users and usages and not report.jobs:
        report.remark(f"{' or '.join(users)} has no job here that you can see")
    lonely = {job_id: findings.single_node(known[job_id], by_node) for job_id, by_node in measured.items()}
    for row in report.jobs:
        if finding := lonely.get(row.job_id or 0):
            row.findings.append(finding)
    report.jobs.sort(key=lambda row: (row.job_id is None, row.job_id))
    return report
