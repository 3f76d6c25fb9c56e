"""A job that waits for others: which job holds it up, and how to go on."""

from __future__ import annotations

from datetime import timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended.exit_codes import describe_end
from slurmkit.diagnose.pending.dependency_chain import Chain, Dependency, Link, is_failure, parse_dependencies
from slurmkit.diagnose.pending.reasons import family_of
from slurmkit.diagnose.pending.wording import short_name, update, waits
from slurmkit.diagnose.verdict import Verdict
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import ON_NODES, parse_exit_code
from slurmkit.slurm.squeue import QueuedJob

_CONDITIONS = {
    "after": "to start",
    "afterany": "to end",
    "afterok": "to succeed",
    "aftercorr": "to succeed",
    "afternotok": "to fail",
    "afterburstbuffer": "to end and to stage its files out",
    "singleton": "to end, as it has the same name (singleton)",
}


def _state_in_words(job: QueuedJob) -> str:
    if job.state == "PENDING":
        return (
            "is held"
            if family_of(job.reason) == "held"
            else f"is pending too{f' ({job.reason})' if job.reason else ''}"
        )
    if job.state in ON_NODES:
        return f"is {job.state.lower()}"
    return describe_end(job.state, parse_exit_code(job.exit_code))


def _name_of(link: Link) -> str:
    return short_name(link.job) if link.job else link.dependency.job


def _needs(link: Link) -> str:
    dependency = link.dependency
    other = f"job {_name_of(link)}" if _name_of(link) else "an earlier job"
    if dependency.is_array:
        which = {"afternotok": "a task", "aftercorr": "the matching task"}.get(dependency.kind, "every task")
        other = f"{which} of array {dependency.job}"
    condition = _CONDITIONS.get(dependency.kind, f"({dependency.kind})")
    if dependency.delay_minutes:
        condition = f"to have started {words.span(timedelta(minutes=dependency.delay_minutes))} before it"
    elif dependency.is_array and dependency.kind == "afternotok":
        condition += ", and all to end"
    return f"needs {other} {condition}"


def _with_accounting(link: Link, cluster: Cluster) -> Link:
    """The controller soon forgets a job that has ended, such as a task that failed in an array that still runs."""
    dependency = link.dependency
    may_hide_a_failure = dependency.is_array and dependency.kind == "afterok" and not dependency.has_failed
    if not dependency.job or (link.job and not may_hide_a_failure):
        return link
    last_runs = list({run.name: run for run in cluster.accounting(dependency.job)}.values())
    failed = [run for run in last_runs if is_failure(run.state)]
    if not (failed or (last_runs and not link.job)):
        return link
    run = (failed or last_runs)[0]
    job = QueuedJob(run.name, state=run.state, exit_code=":".join(map(str, run.exit_code)))
    return Link(dependency._replace(has_failed=dependency.has_failed or bool(failed and may_hide_a_failure)), job)


def _ways_on(name: str, dependencies: str, failed: Dependency) -> list[str]:
    """For the job that depends on the one that failed. Its other dependencies stay."""
    others = [str(one) for one in parse_dependencies(dependencies) if (one.kind, one.job) != failed[:2]]
    separator = "?" if "?" in dependencies else ","
    with_new = update(name, f"Dependency={separator.join([*others, f'{failed.kind}:NEW_ID'])}")
    kept = [] if separator == "?" else others
    if failed.is_array and failed.kind == "afterok":  # its other tasks may still run
        kept = [*kept, f"afterany:{failed.job}"]
    without = update(name, f"Dependency={','.join(kept)}")
    return [
        f"Submit that job again, and point job {name} at the new one: {with_new}.",
        f"To go on without it: {without}.",
    ]


def judge_dependency(job: JobDetails, cluster: Cluster) -> Verdict:
    fields = ("job_id", "user", "state", "reason", "partition", "dependency", "exit_code", "job_name")
    chain = Chain(cluster.queue("all", *fields))
    start = chain.find(str(job.job.job_id)) or QueuedJob(job.name, state="PENDING")
    start = start if start.dependency else start._replace(dependency=job.fields.get("Dependency", ""))
    path = chain.follow(start)
    never = True if job.reason == "DependencyNeverSatisfied" else chain.outlooks[start]
    if not path:
        return waits(job, "dependency", "of a dependency that Slurm no longer shows", never)
    last = path[-1] = _with_accounting(path[-1], cluster)
    waiting = [start, *(link.job for link in path[:-1] if link.job)]
    if last.dependency.has_failed and not any("?" in one.dependency for one in waiting):
        never = True

    because = f"it {_needs(path[0])}"
    if len(path) == 2:
        because += f", which {_needs(last)}"
    elif len(path) > 2:
        because += f". At the end of that chain, job {short_name(waiting[-1])} {_needs(last)}"
    if last.job:
        because += f". Job {_name_of(last)} {_state_in_words(last.job)}"
    elif last.dependency.has_failed:
        because += ", and that did not happen"
    outlook = {True: "", False: "It can start after that.", None: "Whether waiting helps depends on that job."}[never]
    verdict = waits(job, "dependency", because, never, outlook)
    verdict.evidence = [f"Its dependency is {start.dependency}."]
    if len(path) > 2:
        names = [job.name, *map(_name_of, path)]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        verdict.evidence.append(f"The chain is {' -> '.join(shown)}.")
    if not last.job:
        verdict.evidence += ["That job is not in sight.", *cluster.say_if_jobs_are_hidden()]
    elif never is not False or last.job.state == "PENDING":
        verdict.next_steps.append(f"`slurmkit why {_name_of(last).partition('_[')[0]}` says more about that job.")
    if never and last.dependency.has_failed:
        stuck = job.name if len(path) == 1 else short_name(waiting[-1])
        verdict.next_steps += _ways_on(stuck, waiting[-1].dependency, last.dependency)
    return verdict
