"""The verdict from a running cluster: the controller first, then accounting, and the logs where they can be read."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterator, Sequence
from signal import SIGTERM

from slurmkit.diagnose import words
from slurmkit.diagnose.ceilings import largest_node, longest_time, most_memory
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended.batch_script import BatchScript
from slurmkit.diagnose.ended.causes import find_memory_kill
from slurmkit.diagnose.ended.ending import Ceiling, Ending, add_output, ending_of
from slurmkit.diagnose.ended.exit_codes import KILLED_IN_SHELL
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.ended.output import MOST_BYTES, is_full
from slurmkit.diagnose.ended.remedies import refused_mib
from slurmkit.diagnose.idle import add_idleness
from slurmkit.diagnose.logged import add_logs
from slurmkit.diagnose.pending.judge import judge_heterogeneous, judge_pending, kind_of
from slurmkit.diagnose.pending.wait import is_foreseeable
from slurmkit.diagnose.requeue.from_logs import LoggedJob
from slurmkit.diagnose.task_groups import Tasks, judge_tasks
from slurmkit.diagnose.verdict import Verdict
from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import RUNNING, WAITING, Job, main_part
from slurmkit.model.next_steps import Next
from slurmkit.notation.cpulist import format_cpu_list

_PAUSED = {
    "CONFIGURING": "has its nodes, {nodes}, and waits for them to boot or for the site's prolog. It goes on by itself.",
    "SUSPENDED": "is suspended on {nodes}. After preemption or gang scheduling it goes on by itself, and after "
    "`scontrol suspend` an admin must resume it.",
    "STOPPED": "was stopped on {nodes} by SIGSTOP, and keeps its nodes.",
}
_BYTES_OF_ALL_OUTPUTS, _LEAST_BYTES = 128 << 20, 16 << 10


def _blocked_step(job: Job, cluster: Cluster, python: str) -> Verdict | None:
    steps = cluster.controller.steps(job, details=True)
    if all(step.step for step in steps):
        return None
    from slurmkit.diagnose.steps import inspect_steps  # slow to import

    with_layout = (one for one in cluster.controller.jobs(job.display_id) if one.job_id == job.job_id)
    waiting = inspect_steps(next(with_layout, job), steps, python, most_hosts=1).waiting
    if not waiting:
        return None
    first = next((srun for srun in waiting if srun.short_of), waiting[0])
    sruns = "an srun in it waits" if len(waiting) == 1 else f"{len(waiting):,} sruns in it wait"
    cause = f"The likely cause is that {first.cause}" if first.short_of else f"The cause is {first.cause}"
    commands = [
        f"The srun with PID {srun.srun_pid} on {srun.srun_host} waits"
        + (f": {shlex.join(srun.command)}" if srun.command else ".")
        for srun in waiting
    ]
    next_steps = [Next.SHOW_STEPS(job=job.display_id)]
    if first.short_of and first.fix:
        next_steps.insert(0, Next.UNBLOCK_STEP(options=first.fix))
    elif not first.command:
        next_steps = [Next.SHOW_STEPS_THERE(job=job.display_id, node=first.srun_host, user=job.user)]
    return Verdict(
        "blocked_step",
        f"Job {job.display_id} is running, but {sruns} for its step to start. {cause}.",
        evidence=words.first_few(commands, "srun"),
        next_steps=next_steps,
    )


def judge_running(job: Job, cluster: Cluster, python: str) -> Verdict:
    """The verdict on a job that holds its nodes. `python` is the one that has slurmkit on the job's nodes."""
    nodes = words.listed(job.nodes)
    evidence = [f"It started at {words.moment(job.start_time, cluster.now)}."] if job.start_time else []
    if job.end_time and is_foreseeable(job.end_time, cluster.now) and job.state == "RUNNING":
        evidence.append(f"Its time limit ends at {words.moment(job.end_time, cluster.now)}.")
    if job.state in _PAUSED:
        steps = [Next.CONTINUE(job=job.display_id)] if job.state == "STOPPED" else []
        return Verdict("running", f"Job {job.display_id} {_PAUSED[job.state].format(nodes=nodes)}", evidence, steps)
    summary = f"Job {job.display_id} is running on {nodes}."
    if job.why.text == "Prolog":
        return Verdict("running", f"{summary} Its script starts when the site's prolog has ended.", evidence)
    try:
        if blocked := _blocked_step(job, cluster, python):
            blocked.evidence += evidence
            return blocked
        summary += " No srun in it is waiting."
    except SlurmCommandError as error:
        evidence.append(f"Its steps could not be read ({error}).")
    verdict = Verdict("running", summary, evidence, [Next.SHOW_USE(job=job.display_id)])
    add_idleness(verdict, job, cluster, python)
    return verdict


def _unfinished_tasks(parts: Sequence[Job], cluster: Cluster, python: str) -> list[Tasks]:
    """Group the tasks that wait or run. Only one group is looked into, as that takes all of a question's requests."""
    alike: dict[tuple[str, str], list[Job]] = {}
    for part in sorted(parts, key=lambda part: (part.state in RUNNING, -len(part.task_ids), part.task_ids)):
        if part.state in WAITING | RUNNING:
            alike.setdefault((part.state, part.why.text), []).append(part)
    groups: list[Tasks] = []
    for (state, reason), (first, *others) in alike.items():
        if state in RUNNING and groups:
            verdict = Verdict("running", f"Job {first.display_id} is {state.lower()}.")
        elif state in RUNNING:
            verdict = judge_running(first, cluster, python)
        elif groups:
            verdict = Verdict(kind_of(first.why), f"Job {first.display_id} waits ({reason}).")
        else:
            verdict = judge_pending(first, parts, cluster)
        groups.append(Tasks([task for part in (first, *others) for task in part.task_ids], state, verdict, reason))
    return groups


def _judge_within_limits(ending: Ending, cluster: Cluster, known: dict[bool, Ceiling]) -> Verdict:
    """Judge the ending. If it needs more time or memory, first find out how much the site allows.

    `known` has the ceilings of the other tasks of its array, by whether they ran out of time.
    """
    job, is_late = ending.job, ending.job.state == "TIMEOUT"
    if is_late or find_memory_kill(ending) or any(map(refused_mib, ending.messages)):
        if is_late not in known:
            known[is_late] = (
                Ceiling(longest_time(job, cluster))
                if is_late
                else Ceiling(None, most_memory(job, cluster), largest_node(cluster))
            )
        ending.ceiling = known[is_late]
    if is_late:
        ending.sampling = cluster.sampling
    return judge_ended(ending)


def with_outputs(endings: Sequence[Ending], cluster: Cluster) -> Iterator[Ending]:
    """Read each one's output in turn. The more there are, the less of each is read."""
    most_bytes = min(max(_BYTES_OF_ALL_OUTPUTS // (len(endings) or 1), _LEAST_BYTES), MOST_BYTES)
    has_no_room = functools.cache(is_full)  # a parallel file system asks each of its servers
    for ending in endings:
        add_output(ending, cluster.release, most_bytes, has_no_room)
        yield ending
        ending.output = None


def _finished_tasks(parts: Sequence[Job], recorded: Sequence[Job], cluster: Cluster) -> list[Tasks]:
    if not recorded and any(map(_may_hide_a_step, parts)):
        parts = cluster.with_steps_exit_codes(parts)
    by_id = {job.job_id: job for job in recorded}
    in_queue = {task for part in parts for task in part.task_ids}
    finished = [
        (part.task_ids, ending_of(part, by_id.get(part.job_id)))
        for part in parts
        if part.state not in WAITING | RUNNING
    ]
    # Accounting's record of the tasks that never started may still name some that did.
    ranges_first = sorted(recorded, key=lambda job: not job.waiting_tasks)
    job_of_task = {task: job for job in ranges_first for task in job.task_ids if task not in in_queue}
    tasks_of_job: dict[Job, list[int]] = {}
    for task, job in job_of_task.items():
        if job.state not in WAITING | RUNNING:
            tasks_of_job.setdefault(job, []).append(task)
    for job, tasks in tasks_of_job.items():
        exact = job.changed(waiting_tasks=format_cpu_list(tasks)) if job.waiting_tasks else job
        finished.append((tasks, ending_of(None, exact)))
    are_apart = len({tuple(ending.paths) for _, ending in finished if ending.paths}) > 1
    completed = next((ending.job for _, ending in finished if ending.job.state == "COMPLETED"), None)
    script = None
    if completed:
        script = BatchScript(cluster.script(next(iter(parts), completed), is_in_queue=bool(parts)), completed)
    for _, ending in finished:
        ending.is_apart, ending.script = are_apart, script
    ceilings: dict[bool, Ceiling] = {}
    endings = with_outputs([ending for _, ending in finished], cluster)
    return [
        Tasks(ids, ending.job.state, _judge_within_limits(ending, cluster, ceilings), ending.job.exit_code)
        for (ids, _), ending in zip(finished, endings)
    ]


def judge_array(
    array: str, parts: Sequence[Job], recorded: Sequence[Job], cluster: Cluster, python: str
) -> tuple[str, Verdict] | None:
    """The array's state and verdict. None if only accounting shows it, and says that its tasks wait or run."""
    tasks = _unfinished_tasks(parts, cluster, python) + _finished_tasks(parts, recorded, cluster)
    if not any(one.ids for one in tasks):
        return None
    throttles = (job.array_throttle for job in (*parts, *recorded))
    state, verdict = judge_tasks(array, tasks, next(filter(None, throttles), None))
    verdict.evidence.append("Slurm keeps no record of waiting tasks that were cancelled apart from the rest.")
    if not recorded:
        verdict.evidence.append("With no accounting, tasks that ended over some minutes ago (MinJobAge) are left out.")
    return state, verdict


def _judge_end(part: Job | None, recorded: Job | None, logged: LoggedJob | None, cluster: Cluster) -> Verdict:
    ending = ending_of(part, recorded)
    add_output(ending, cluster.release)
    if logged:
        add_logs(ending, logged)
    # After a memory kill the verdict is clear, and the requests are needed for the site's limits.
    if not recorded and _may_hide_a_step(ending.job) and not find_memory_kill(ending):
        (ending.job,) = cluster.with_steps_exit_codes([ending.job])
    job = ending.job
    if job.state == "COMPLETED" and ending.has_script and not find_memory_kill(ending):
        ending.script = BatchScript(cluster.script(job, is_in_queue=bool(part)), job)
    # Of a job that the controller has forgotten, a node's present state says nothing.
    may_be_a_prolog = job.state == "CANCELLED" and ending.left_no_output
    if part and job.nodes and (job.state in ("NODE_FAIL", "BOOT_FAIL") or may_be_a_prolog):
        nodes = (cluster.nodes[name] for name in job.nodes if name in cluster.nodes)
        ending.node_reasons = {node.name: node.reason for node in nodes if node.trouble}
    verdict = _judge_within_limits(ending, cluster, {})
    code = ":".join(map(str, job.exit_code))
    place = f" on {words.listed(job.nodes)}" if job.nodes else ""
    verdict.evidence.append(f"Slurm shows it as {(part or job).state}{place}, with ExitCode={code}.")
    return verdict


def _only_in_accounting(job: Job, cluster: Cluster) -> Verdict:
    summary = f"Accounting shows job {job.display_id} as {job.state}, but the controller does not show it."
    gap = cluster.gaps.get("controller's record")
    return Verdict("unknown", summary, [gap] if gap else cluster.say_if_jobs_are_hidden())


def _may_hide_a_step(job: Job) -> bool:
    """Whether its own exit code leaves open that a step failed, or that Slurm stopped one."""
    return job.state == "COMPLETED" or (job.state == "FAILED" and job.exit_code.status == KILLED_IN_SHELL + SIGTERM)


def is_array(job_id: str, parts: Sequence[Job]) -> bool:
    """Whether the id is that of a whole array."""
    return any(str(part.array_job_id) == job_id for part in parts)


def judge_on_cluster(
    job_id: str, parts: Sequence[Job], recorded: Sequence[Job], logged: LoggedJob | None, cluster: Cluster, python: str
) -> tuple[str, Verdict]:
    """The state and the verdict. `parts` are the controller's records and `recorded` accounting's; one has the job."""
    if is_array(job_id, parts or recorded) and (of_array := judge_array(job_id, parts, recorded, cluster, python)):
        return of_array
    part = main_part(parts, job_id)
    if part and part.state in WAITING:
        judge = judge_heterogeneous if part.het_job_id else judge_pending
        return part.state, judge(part, parts, cluster)
    if part and part.state in RUNNING:
        return part.state, judge_running(part, cluster, python)
    own = [job for job in recorded if str(job.job_id) == (str(part.job_id) if part else job_id)]
    if part:
        return part.state, _judge_end(part, own[-1] if own else None, logged, cluster)
    job = (own or recorded)[-1]
    if job.state in WAITING | RUNNING | {"REQUEUED"}:
        return job.state, _only_in_accounting(job, cluster)
    return job.state, _judge_end(None, job, logged, cluster)
