"""A job that waits for others: following its dependencies to the job that holds up the rest, and how to go on."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import update
from slurmkit.diagnose.ended.exit_codes import describe_end
from slurmkit.diagnose.pending.wait import Wait, hopelessness
from slurmkit.model.job import ON_NODES, WAITING, Job
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.notation.cpulist import format_cpu_list

_ITEM = re.compile(
    r"(?P<kind>[a-z]+)(?::(?P<job>\d{1,10}(?:_\d{1,10})?)(?P<array>_\*)?(?:\+(?P<delay>\d{1,9}))?)?(?:\((?P<state>\w+)\))?"
)
_CONDITIONS = {
    "after": "to start",
    "afterany": "to end",
    "afterok": "to succeed",
    "aftercorr": "to succeed",
    "afternotok": "to fail",
    "afterburstbuffer": "to end and to stage its files out",
    "singleton": "to end, as it has the same name (singleton)",
}


class Dependency(NamedTuple):
    kind: str
    job: str  # empty for singleton
    has_failed: bool
    is_array: bool = False
    delay_minutes: int = 0

    def __str__(self) -> str:
        """Write it as --dependency takes it."""
        delay = f"+{self.delay_minutes}" if self.delay_minutes else ""
        return f"{self.kind}:{self.job}{delay}" if self.job else self.kind


def parse_dependencies(text: str) -> list[Dependency]:
    """Read the dependencies that are not yet met: `afterok:12(failed),afterany:13_*(unfulfilled)`."""
    items = filter(None, map(_ITEM.fullmatch, re.split(r"[,?]", text)))
    return [
        Dependency(
            item["kind"], item["job"] or "", item["state"] == "failed", bool(item["array"]), int(item["delay"] or 0)
        )
        for item in items
    ]


class ChainLink(NamedTuple):
    """One dependency, and the job that decides it. That is None if it is not in the queue."""

    dependency: Dependency
    job: Job | None


class Chain:
    """Follows dependencies through the queue."""

    def __init__(self, queue: Sequence[Job]) -> None:
        self._by_id: dict[str, list[Job]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], Job] = {}
        for job in queue:
            for key in {job.display_id, str(job.job_id), str(job.leading_id)}:
                self._by_id[key].append(job)
            if job.state == "PENDING" or job.state in ON_NODES:
                self._by_name.setdefault((job.user, job.name), job)
        self._deciding: dict[Dependency, ChainLink] = {}
        self.outlooks: dict[Job, bool | None] = {}
        """never_starts, for each job that has been followed."""
        self.decisive: dict[Job, ChainLink] = {}

    def find(self, job_id: str) -> Job | None:
        return next((job for job in self._by_id[job_id] if str(job.job_id) == job_id), None)

    def failed_tasks(self, array: str) -> list[int]:
        return [task for job in self._by_id[array] if is_failure(job.state) for task in job.task_ids]

    def _link(self, dependency: Dependency) -> ChainLink:
        """The dependency with the job that decides it. For an array, that is a task that shows why."""
        waiting_together = (job for job in self._by_id[dependency.job.partition("_")[0]] if job.waiting_tasks)
        parts = self._by_id[dependency.job] or list(waiting_together)
        unfinished = [job for job in parts if job.state in WAITING | ON_NODES]
        failed = [job for job in parts if is_failure(job.state)]
        # Slurm gives up on an array only when all its tasks have ended, although one failure is enough.
        if dependency.kind == "afterok" and dependency.is_array and failed:
            dependency = dependency._replace(has_failed=True)
        if dependency.has_failed and dependency.kind != "afternotok":
            return ChainLink(dependency, next(iter(failed), None))
        return ChainLink(
            dependency, next(iter(sorted(unfinished, key=lambda job: job.state != "PENDING") or parts), None)
        )

    def links(self, job: Job) -> list[ChainLink]:
        links = []
        for dependency in parse_dependencies(job.dependency) if job.state == "PENDING" else []:
            if dependency.kind == "singleton":
                first = self._by_name.get((job.user, job.name))
                links.append(ChainLink(dependency, None if first is job else first))
                continue
            if dependency not in self._deciding:
                self._deciding[dependency] = self._link(dependency)
            links.append(self._deciding[dependency])
        return links

    def _outlook_of(self, link: ChainLink) -> bool | None:
        if link.dependency.has_failed:
            return True
        return self.outlooks.get(link.job) if link.job else None

    def _decide(self, job: Job, links: list[ChainLink]) -> None:
        if not links:
            self.outlooks[job] = _own_outlook(job)
            return
        by_hope = sorted(links, key=lambda link: hopelessness(self._outlook_of(link)))
        # With ?, one dependency is enough.
        worst = self._outlook_of(by_hope[0] if "?" in job.dependency else by_hope[-1])
        alike = [link for link in links if self._outlook_of(link) is worst]
        # Where all are needed, a failure is the worst. Where one is enough, any other is still a way out.
        self.decisive[job] = min(alike, key=lambda link: link.dependency.has_failed == ("?" in job.dependency))
        self.outlooks[job] = True if not worst and job.why.family == "held" else worst

    def follow(self, start: Job) -> list[ChainLink]:
        """Return the links from `start` to the job that holds up the rest. A chain can be too long for recursion."""
        stack, seen = [(start, False)], set()
        while stack:
            job, is_ready = stack.pop()
            if is_ready:
                self._decide(job, self.links(job))
            elif job not in seen:
                seen.add(job)
                stack += [(job, True), *((link.job, False) for link in self.links(job) if link.job)]
        path: list[ChainLink] = []
        current: Job | None = start
        while current and (link := self.decisive.pop(current, None)):
            path.append(link)
            current = None if link.dependency.has_failed else link.job
        return path


def is_failure(state: str) -> bool:
    return state not in WAITING | ON_NODES | {"COMPLETED", "REQUEUED"}


def _own_outlook(job: Job) -> bool | None:
    if job.state != "PENDING":
        return False
    family = job.why.family
    if family == "held" or (job.why.is_lasting and "," not in job.partition):
        return True
    return False if family in ("priority", "resources", "begin_time", "licenses", "array_limit") else None


def _state_in_words(job: Job) -> str:
    if job.state == "PENDING":
        if job.why.family == "held":
            return "is held"
        return f"is pending too ({job.why.text})" if job.reason else "is pending too"
    if job.state in ON_NODES:
        return f"is {job.state.lower()}"
    return describe_end(job.state, job.exit_code)


def _name_of(link: ChainLink) -> str:
    return link.job.display_id if link.job else link.dependency.job


def _needs(link: ChainLink) -> str:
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


def _with_accounting(link: ChainLink, cluster: Cluster) -> ChainLink:
    """The controller soon forgets a job that has ended, such as a task that failed in an array that still runs."""
    dependency = link.dependency
    may_hide_a_failure = dependency.is_array and dependency.kind == "afterok" and not dependency.has_failed
    if not dependency.job or (link.job and not may_hide_a_failure):
        return link
    last_runs = cluster.accounting(dependency.job)
    failed = [run for run in last_runs if is_failure(run.state)]
    if not (failed or (last_runs and not link.job)):
        return link
    job = replace((failed or last_runs)[0], reason=None)  # accounting has the last that it waited for
    return ChainLink(dependency._replace(has_failed=dependency.has_failed or bool(failed and may_hide_a_failure)), job)


def _ways_on(name: str, dependencies: str, failed: Dependency) -> list[NextStep]:
    """Suggest how the job that depends on the one that failed can go on. Its other dependencies stay."""
    others = [str(one) for one in parse_dependencies(dependencies) if (one.kind, one.job) != failed[:2]]
    separator = "?" if "?" in dependencies else ","
    new = f"{failed.kind}:NEW_ID"
    again = Next.DEPEND_ON_NEW(job=name, command=update(name, f"Dependency={separator.join([*others, new])}"))
    kept = [] if separator == "?" else others
    if failed.kind == "afternotok":
        again = Next.CANCEL_UNNEEDED(job=name)
    if failed.is_array and failed.kind in ("afterok", "aftercorr"):
        both = ",".join([*kept, f"afterany:{failed.job}", new])
        again = Next.DEPEND_ON_RERUN(array=failed.job, job=name, command=update(name, f"Dependency={both}"))
    if failed.is_array and failed.kind == "afterok":  # its other tasks may still run
        kept = [*kept, f"afterany:{failed.job}"]
    without = update(name, f"Dependency={','.join(kept)}")
    return [again, Next.DROP_DEPENDENCY(command=without)]


def judge_dependency(job: Job, cluster: Cluster) -> Wait:
    fields = ("user", "state", "reason", "partition", "dependency", "exit_code", "name")
    chain = Chain(cluster.queue(["all"], *fields))
    start = chain.find(str(job.job_id)) or job
    start = start if start.dependency else replace(start, dependency=job.dependency)
    path = chain.follow(start)
    never = True if job.why.text == "DependencyNeverSatisfied" else chain.outlooks[start]
    if not path:
        return Wait("dependency", "of a dependency that Slurm no longer shows", never)
    last = path[-1] = _with_accounting(path[-1], cluster)
    waiting = [start, *(link.job for link in path[:-1] if link.job)]
    if last.dependency.has_failed and not any("?" in one.dependency for one in waiting):
        never = True

    because = f"it {_needs(path[0])}"
    if len(path) == 2:
        because += f", which {_needs(last)}"
    elif len(path) > 2:
        because += f". At the end of that chain, job {waiting[-1].display_id} {_needs(last)}"
    if last.job:
        because += f". Job {_name_of(last)} {_state_in_words(last.job)}"
        needs_all = last.dependency.is_array and last.dependency.kind == "afterok"
        if needs_all and len(tasks := chain.failed_tasks(last.dependency.job)) > 1:
            because += f". At least tasks {format_cpu_list(tasks)} have failed"
    elif last.dependency.has_failed:
        because += ", and that did not happen"
    outlook = {True: "", False: "It can start after that.", None: "Whether waiting helps depends on that job."}[never]
    verdict = Wait("dependency", because, never, outlook)
    verdict.evidence = [f"Its dependency is {start.dependency}."]
    if len(path) > 2:
        names = [job.display_id, *map(_name_of, path)]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        verdict.evidence.append(f"The chain is {' -> '.join(shown)}.")
    if not last.job:
        verdict.evidence += ["That job is not in sight.", *cluster.say_if_jobs_are_hidden()]
    elif never is not False or last.job.state == "PENDING":
        verdict.next_steps.append(Next.ASK_ABOUT_OTHER(job=_name_of(last).partition("_[")[0]))
    if never and last.dependency.has_failed:
        stuck = job.display_id if len(path) == 1 else waiting[-1].display_id
        verdict.next_steps += _ways_on(stuck, waiting[-1].dependency, last.dependency)
    return verdict
