"""A job that waits for others: the chain of dependencies, down to the job that holds it up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended.exit_codes import describe_end
from slurmkit.diagnose.pending.reasons import family_of
from slurmkit.diagnose.pending.wording import BY_HOPE, short_name, update, waits
from slurmkit.diagnose.verdict import Verdict
from slurmkit.notation import whole_number
from slurmkit.notation.job_ids import leading_id
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.pending import is_lasting
from slurmkit.slurm.records import ON_NODES, parse_exit_code
from slurmkit.slurm.squeue import QueuedJob

_ITEM = re.compile(
    r"(?P<kind>[a-z]+)(?::(?P<job>\d{1,10}(?:_\d{1,10})?)(?:_\*)?(?P<delay>\+\d+)?)?(?:\((?P<state>\w+)\))?"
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


def parse_dependencies(text: str) -> list[Dependency]:
    """As Slurm shows those that are not yet met: `afterok:12(failed),afterany:13_*(unfulfilled)`."""
    items = filter(None, map(_ITEM.fullmatch, re.split(r"[,?]", text)))
    return [Dependency(item["kind"], item["job"] or "", item["state"] == "failed") for item in items]


class Link(NamedTuple):
    """One dependency, and the job that decides it. That is None if it is not in the queue."""

    dependency: Dependency
    job: QueuedJob | None


class Chain:
    """Follows dependencies through the queue."""

    def __init__(self, queue: Sequence[QueuedJob]) -> None:
        self._by_id: dict[str, list[QueuedJob]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], QueuedJob] = {}
        for job in queue:
            for key in {job.name, job.job_id, str(leading_id(job.name))}:
                self._by_id[key].append(job)
            if job.state == "PENDING" or job.state in ON_NODES:
                self._by_name.setdefault((job.user, job.job_name), job)
        self._deciding: dict[Dependency, QueuedJob | None] = {}
        self.outlooks: dict[QueuedJob, bool | None] = {}
        """never_starts, for each job that has been followed."""
        self.decisive: dict[QueuedJob, Link] = {}

    def find(self, job_id: str) -> QueuedJob | None:
        return next((job for job in self._by_id[job_id] if job.job_id == job_id), None)

    def _job_behind(self, dependency: Dependency) -> QueuedJob | None:
        """Of an array, a task that shows why."""
        parts = self._by_id[dependency.job] or [
            job for job in self._by_id[dependency.job.partition("_")[0]] if "[" in job.name
        ]
        unfinished = [job for job in parts if job.state == "PENDING" or job.state in ON_NODES]
        failed = [job for job in parts if job.state not in (*ON_NODES, "PENDING", "COMPLETED")]
        if dependency.has_failed and dependency.kind != "afternotok":
            return next(iter(failed), None)
        return next(iter(sorted(unfinished, key=lambda job: job.state != "PENDING") or parts), None)

    def links(self, job: QueuedJob) -> list[Link]:
        links = []
        for dependency in parse_dependencies(job.dependency) if job.state == "PENDING" else []:
            if dependency.kind == "singleton":
                first = self._by_name.get((job.user, job.job_name))
                links.append(Link(dependency, None if first is job else first))
                continue
            if dependency not in self._deciding:
                self._deciding[dependency] = self._job_behind(dependency)
            links.append(Link(dependency, self._deciding[dependency]))
        return links

    def _outlook_of(self, link: Link) -> bool | None:
        if link.dependency.has_failed:
            return True
        return self.outlooks.get(link.job) if link.job else None

    def _decide(self, job: QueuedJob, links: list[Link]) -> None:
        if not links:
            self.outlooks[job] = _own_outlook(job)
            return
        by_hope = sorted(links, key=lambda link: BY_HOPE.index(self._outlook_of(link)))
        # With ?, one dependency is enough.
        worst = self._outlook_of(by_hope[0] if "?" in job.dependency else by_hope[-1])
        self.decisive[job] = next(link for link in links if self._outlook_of(link) is worst)
        self.outlooks[job] = True if not worst and family_of(job.reason) == "held" else worst

    def follow(self, start: QueuedJob) -> list[Link]:
        """From `start` to the job that holds up the rest. There is no recursion, as a chain can be long."""
        stack, seen = [(start, False)], set()
        while stack:
            job, is_ready = stack.pop()
            if is_ready:
                self._decide(job, self.links(job))
            elif job not in seen:
                seen.add(job)
                stack += [(job, True), *((link.job, False) for link in self.links(job) if link.job)]
        path: list[Link] = []
        current: QueuedJob | None = start
        while current and (link := self.decisive.pop(current, None)):
            path.append(link)
            current = None if link.dependency.has_failed else link.job
        return path


def _own_outlook(job: QueuedJob) -> bool | None:
    if job.state != "PENDING":
        return False
    family = family_of(job.reason)
    if family == "held" or (is_lasting(job.reason) and "," not in job.partition):
        return True
    return False if family in ("priority", "resources", "begin_time", "licenses", "array_limit") else None


def _state_in_words(job: QueuedJob) -> str:
    if job.state == "PENDING":
        return "is held" if family_of(job.reason) == "held" else f"is pending too ({job.reason})"
    if job.state in ON_NODES:
        return f"is {job.state.lower()}"
    return describe_end(job.state, parse_exit_code(job.exit_code))


def _name_of(link: Link) -> str:
    return short_name(link.job) if link.job else link.dependency.job


def _needs(link: Link) -> str:
    other = f"job {_name_of(link)}" if _name_of(link) else "an earlier job"
    return f"needs {other} {_CONDITIONS.get(link.dependency.kind, f'({link.dependency.kind})')}"


def _from_accounting(job_id: str, cluster: Cluster) -> tuple[str, str] | None:
    """The name and the end of a job that the controller has forgotten. Of an array, a task that failed."""
    last_runs: Mapping[str, tuple[str, str]] = {
        run.name: (run.state, describe_end(run.state, run.exit_code)) for run in cluster.accounting(job_id)
    }
    ranked = sorted(last_runs.items(), key=lambda item: item[1][0] == "COMPLETED")
    return (ranked[0][0], ranked[0][1][1]) if ranked else None


def judge_dependency(job: JobDetails, cluster: Cluster) -> Verdict:
    fields = ("job_id", "user", "state", "reason", "partition", "dependency", "exit_code", "job_name")
    chain = Chain(cluster.queue("all", *fields))
    start = chain.find(str(job.job.job_id)) or QueuedJob(job.name, state="PENDING")
    start = start if start.dependency else start._replace(dependency=job.fields.get("Dependency", ""))
    path = chain.follow(start)
    never = True if job.reason == "DependencyNeverSatisfied" else chain.outlooks[start]
    if not path:
        return waits(job, "dependency", "of a dependency that Slurm no longer shows", never)

    last = path[-1]
    culprit, state = _name_of(last), _state_in_words(last.job) if last.job else ""
    if not last.job and whole_number(culprit.partition("_")[0]):
        culprit, state = _from_accounting(culprit, cluster) or (culprit, "")
    because = f"it {_needs(path[0])}"
    if len(path) > 1:
        through = f"through {words.counted(len(path) - 2, 'more job')} " if len(path) > 2 else ""
        because += f", which {through}{_needs(last)}"
    if state:
        because += f". Job {culprit} {state}"
    elif last.dependency.has_failed:
        because += f", and job {culprit} ended otherwise"
    outlook = {True: "", False: "It can start after that.", None: "Whether waiting helps depends on that job."}[never]
    verdict = waits(job, "dependency", because, never, outlook)
    verdict.evidence = [f"Its dependency is {start.dependency}."]
    if len(path) > 2:
        names = [job.name, *map(_name_of, path)]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        verdict.evidence.append(f"The chain is {' -> '.join(shown)}.")
    if not state:
        verdict.evidence += ["That job is not in the queue.", *cluster.say_if_hidden("jobs", "other users' jobs")]
    elif never is not False or (last.job and last.job.state == "PENDING"):
        verdict.next_steps.append(f"`slurmkit why {culprit.partition('_[')[0]}` says more about that job.")
    if never and last.dependency.has_failed:
        stuck = _name_of(path[-2]) if len(path) > 1 else job.name
        verdict.next_steps += [
            f"Submit that job again, and point job {stuck} at the new one: "
            f"{update(stuck, f'Dependency={last.dependency.kind}:NEW_ID')}.",
            f"To go on without it: {update(stuck, 'Dependency=')}.",
        ]
    return verdict
