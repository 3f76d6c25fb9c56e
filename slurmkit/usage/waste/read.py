"""Reading every run of a period from slurmdbd, a stretch of time at a time, and reporting on them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Optional

from slurmkit.errors import SlurmCommandError
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.job import MAY_RUN_AGAIN, Job
from slurmkit.model.resources import Partition
from slurmkit.notation.directives import as_command_line
from slurmkit.notation.releases import Release
from slurmkit.slurm import sacct
from slurmkit.slurm.clusters import require_known
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import settings_of
from slurmkit.slurm.controller import connect
from slurmkit.slurm.node_facts import NodeFacts, node_facts
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS
from slurmkit.usage.totals import accounting
from slurmkit.usage.totals.find import Measurer, needing_accounting
from slurmkit.usage.totals.submission import needs_its_time_limit
from slurmkit.usage.waste.habits import SimilarRuns, habits_of
from slurmkit.usage.waste.report import MOST_GROUPS, OTHER_NAMES, Tally, WasteReport
from slurmkit.usage.waste.runs import Capacity, hours_inside, use_of
from slurmkit.usage.waste.site_rules import site_rules

OF_A_JOB = """name user account partition nodes failed_node start_time elapsed time_limit requested granted
    submit_line""".split()
# sacct holds its whole answer in memory, at about 6 kB for each job and step.
JOBS_IN_A_STRETCH = 8000
SHORTEST_STRETCH, LONGEST_STRETCH = timedelta(minutes=5), timedelta(hours=6)
MOST_SCRIPTS = 1000
QUERIES_IF_EMPTY = 200  # a very long period may have longer stretches

OnProgress = Callable[[float, int], None]  # with the share of the period that has been read, and the jobs in it
_Record = tuple[int, Optional[datetime], Optional[datetime]]


def _record_of(run: Job) -> _Record:
    return run.job_id, run.submit_time, run.start_time


class Period:
    """The runs that held nodes between two moments, each once and with all its steps."""

    def __init__(self, reader: sacct.Accounting, choice: sacct.Choice, start: datetime, end: datetime) -> None:
        self._reader, self._choice, self.start, self.end = reader, choice, start, end
        self.read_until = start
        self._open: dict[_Record, Job] = {}  # the runs that go on after `read_until`, with their steps so far
        self._early: set[_Record] = set()  # those that began before the period
        self._interrupted: dict[int, Job] = {}  # of each job, the first run after which it may have run again

    def _with_earlier_run(self, run: Job) -> Job:
        first = self._interrupted.get(run.job_id)
        is_later = first and first.user_id == run.user_id and _record_of(first) != _record_of(run)
        return run.changed(earlier_runs=[first]) if is_later else run

    def _note_interruption(self, run: Job) -> None:
        known = {name: getattr(run, name) for name in ("job_id", "user_id", "submit_time", "start_time", "state")}
        self._interrupted.setdefault(run.job_id, Job.from_fields(known))

    def _ending(self, runs: Iterator[Job], start: datetime, until: datetime) -> Iterator[Job]:
        """Yield the runs that end in a stretch. sacct gives only the steps of that stretch, so the others are added."""
        for found in runs:
            if not found.nodes or not found.start_time or found.start_time >= until:
                continue
            reaches_period = not found.end_time or found.end_time > self.start
            if found.state in MAY_RUN_AGAIN and reaches_period:
                self._note_interruption(found)
            run, record = found, _record_of(found)
            if found.start_time < self.start:
                if reaches_period:
                    self._early.add(record)
                continue
            if found.start_time < start:
                if not (so_far := self._open.pop(record, None)):
                    continue
                run = found.changed(steps=list({step.step: step for step in (*so_far.steps, *found.steps)}.values()))
            if run.end_time and run.end_time < until:
                yield self._with_earlier_run(run)
            else:
                self._open[record] = run

    def _in_stretches(self) -> Iterator[Job]:
        length, longest = SHORTEST_STRETCH, max(LONGEST_STRETCH, (self.end - self.start) / QUERIES_IF_EMPTY)
        # slurmdbd works on the next stretch while this one is added up.
        with ThreadPoolExecutor(1) as ahead:

            def ask(start: datetime) -> tuple[datetime, Iterator[Job]]:
                return self._reader.runs_from(start, min(start + length, self.end), self._choice)

            coming = ahead.submit(ask, self.start)
            while (start := self.read_until) < self.end:
                (until, runs), count = coming.result(), -len(self._open)
                coming = ahead.submit(ask, until) if until < self.end else coming
                for run in self._ending(runs, start, until):
                    count += 1
                    yield run
                fitting = (until - start) * JOBS_IN_A_STRETCH / max(count + len(self._open), 1)
                length, self.read_until = max(min(fitting, 4 * length, longest), SHORTEST_STRETCH), until

    def __iter__(self) -> Iterator[Job]:
        yield from self._in_stretches()
        left = {*self._early, *self._open}  # which may have steps outside the period
        for run in self._reader.runs_of(sorted({job_id for job_id, _, _ in left}), self._choice):
            if (record := _record_of(run)) in left:
                left.remove(record)
                yield self._with_earlier_run(run)


def _read_defaults(cluster: str | None) -> ClusterDefaults:
    with suppress(SlurmCommandError):
        controller = connect(cluster, BRIEF_TIMEOUT_SECONDS)
        return ClusterDefaults.of(controller.config(), controller.partitions(), controller.nodes())
    return ClusterDefaults()


def _capacities(facts: Mapping[str, NodeFacts], partitions: Mapping[str, Partition]) -> Callable[..., Capacity | None]:
    """Return a function that tells what some nodes have, in a partition."""

    @functools.lru_cache(8192)
    def capacity(nodes: tuple[str, ...], partition: str) -> Capacity | None:
        if not all(node in facts and facts[node].cpus for node in nodes):
            return None
        known = [facts[node] for node in nodes]
        cpus, mib, gpus = sum(n.cpus for n in known), sum(n.mib for n in known), sum(n.gpus for n in known)
        return Capacity(cpus, mib / 1024, gpus, partitions.get(partition))

    return capacity


def _read_scripts(similar: Iterable[SimilarRuns], release: Release, cluster: str | None) -> None:
    """Look in the example's script for what must keep a time limit from being lowered."""
    having = [runs for runs in similar if runs.worst() and any(habits_of(runs, reads_gpus=False))]
    having = sorted(having, key=lambda runs: -runs.hours * runs.first.cpus.held)[:MOST_SCRIPTS]
    with suppress(SlurmCommandError):
        scripts = sacct.scripts([runs.example[0] for runs in having], cluster) if having else {}
        for runs in having:
            directives = as_command_line(scripts.get(runs.example_leader, ""), release)
            runs.keeps_time |= needs_its_time_limit(" ".join(directives))


def _notes(tally: Tally, report: WasteReport, cluster: str | None, *, is_for_all: bool) -> Iterator[str]:
    if is_for_all and os.geteuid() and "jobs" in (settings_of(cluster).get("PrivateData") or "").lower():
        yield "This site has PrivateData=jobs, so unless you are an operator or a coordinator, these are your own jobs."
    if report.total.cpu_hours and not report.total.cpu_hours_measured:
        yield "No job was measured. A job has figures once it has ended, if slurm.conf has a JobAcctGatherType."
    if tally.runaways:
        yield f"{tally.runaways:,} jobs count as running a day past their limit. See `sacctmgr show runawayjobs`."
    if report.total.gpu_hours is None:
        yield "Accounting does not record GPUs. Add gres/gpu to AccountingStorageTRES in slurm.conf."
    elif silent := sorted(tally.total.gpus.keys() - tally.partitions_reading_gpus()):
        yield f"No job shows any use of a GPU in {', '.join(silent)}. Slurm may not read it, so it is not measured."
    if tally.lacks_capacities:
        yield "The controller does not show some nodes, so no memory counts as wasted on those."
    if count := tally.runs_not_compared:
        yield f"There are too many different requests, so {count:,} runs count in the hours but not in the habits."
    if tally.has_other_names:
        yield f"After the first {MOST_GROUPS:,} names, the jobs are added up as {OTHER_NAMES}."


def report_waste(
    since: datetime, by: str, choice: sacct.Choice, name: str | None, cluster: str | None, on_progress: OnProgress
) -> WasteReport:
    """Report on the chosen jobs that have run since then."""
    release, facts = installed_release(), node_facts(None, cluster)
    require_known([cluster])
    start, end = (moment.astimezone(timezone.utc).replace(microsecond=0) for moment in (since, datetime.now()))
    period = Period(sacct.Accounting(release, OF_A_JOB, accounting.OF_A_STEP, cluster), choice, start, end)
    defaults = _read_defaults(cluster) if facts else ClusterDefaults()
    measurer, capacity = Measurer(release, cluster, lambda: facts), _capacities(facts, defaults.partitions)
    tally, seconds = Tally(by, records_gpus=measurer.sampling.records_gpus), (start.timestamp(), end.timestamp())
    with needing_accounting("a ranking", "an admin can set up slurmdbd"):
        for count, run in enumerate(period):
            if name in (None, run.name):
                hours = hours_inside(run, *seconds)
                tally.add(use_of(run, hours, capacity(run.nodes, run.partition), measurer.measure))
            if not count % 1000:
                on_progress((period.read_until - start) / (end - start), tally.total.jobs)
    if "job_script" in (settings_of(cluster).get("AccountingStoreFlags") or "").lower():
        _read_scripts(tally.similar, release, cluster)
    report = tally.finish(start, end)
    if not (choice.users or choice.accounts or name or tally.runs_not_compared):  # a default is for every job
        report.rules += site_rules(tally.similar, defaults)
    report.notes += _notes(tally, report, cluster, is_for_all=not choice.users)
    return report
