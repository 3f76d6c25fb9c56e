"""What `slurmkit usage` prints: bars for one job, and a table for many."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta

from slurmkit.cli.output import UNKNOWN, describe_gpu, print_lines, print_table, size_cell
from slurmkit.model.advice import MOST_REMARKS
from slurmkit.notation.sizes import format_bytes
from slurmkit.notation.times import format_duration
from slurmkit.slurm.clusters import describe
from slurmkit.usage.totals.report import ALL_CONDITIONS, CGROUP, Group, Totals

BAR_WIDTH = 20
MOST_ROWS = 20
WIDEST_TEXT = 100


def _duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(timedelta(seconds=seconds))


def _cpus(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count:.2f}"


def wrapped(sentences: Sequence[str]) -> Iterator[str]:
    width = min(shutil.get_terminal_size().columns, WIDEST_TEXT) if sys.stdout.isatty() else sys.maxsize
    for sentence in sentences:
        yield from textwrap.wrap(sentence, width, subsequent_indent="  ", break_on_hyphens=False)


def bar_cells(share: float, width: int = BAR_WIDTH) -> str:
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    return (full * min(round(width * share), width)).ljust(width, empty)


def _bar(label: str, used: float | None, granted: float | None, words: str) -> str:
    if used is None or not granted:
        return f"{label:<7} {'':<{BAR_WIDTH}} {UNKNOWN:>4}  {words}"
    return f"{label:<7} {bar_cells(used / granted)} {used / granted:>4.0%}  {words}"


def _of(used: float | None, granted: float | None, form: Callable[..., str], granted_form: Callable[..., str]) -> str:
    return ("unknown" if used is None else form(used)) + (f" of {granted_form(granted)}" if granted else "")


def _bars(job: Totals) -> Iterator[str]:
    cpus = _of(job.busy_cpus, job.cpus, _cpus, str) + ("" if job.busy_cpus is None else " on average")
    if job.cpu_is_lower_bound:
        yield _bar("CPUs", None, None, f"at least {cpus}; no cgroup counts the steps that have ended")
    else:
        yield _bar("CPUs", job.busy_cpus, job.cpus, cpus)
    memory = _of(job.peak_memory_bytes, job.memory_bytes, format_bytes, format_bytes)
    if job.peak_memory_bytes is not None:
        memory += " at its peak" + (", on the fullest node" if job.nodes > 1 else "")
    yield _bar("memory", job.peak_memory_bytes, job.memory_bytes, memory)
    time = _of(job.elapsed_seconds, job.time_limit_seconds, _duration, _duration)
    if job.state and job.elapsed_seconds is not None and not job.time_limit_seconds:
        time += ", with no limit"
    yield _bar("time", job.elapsed_seconds, job.time_limit_seconds, time)
    for gpu in job.gpu_use[:MOST_ROWS]:
        yield _bar("GPU now", gpu.utilization_percent, 100, describe_gpu(gpu))
    if (percent := job.peak_gpu_utilization_percent) is not None:
        yield _bar("GPUs", percent, 100, f"{percent / 100 * (job.gpus or 0):.2f} of {job.gpus} at their busiest")
    elif job.gpus and not job.gpu_use:
        yield _bar("GPUs", None, None, f"unknown of {job.gpus}")


def _request(heading: str, options: Mapping[str, str]) -> list[str]:
    return [heading, *(f"  #SBATCH --{name}={value}" for name, value in options.items())] if options else []


def _remarks(report: Totals | Group, verbose: bool) -> Iterator[str]:
    """Yield the conditions of the request, as comments that can be pasted with it, and then the other remarks."""
    yield from (f"  # {note}" for note in report.notes if note in ALL_CONDITIONS)
    notes = [note for note in report.notes if note not in ALL_CONDITIONS]
    yield from wrapped([*notes, *report.details] if verbose else notes[:MOST_REMARKS])


def _methods(job: Totals) -> Iterator[str]:
    labels = {"cpu": "CPU time", "gpu": "GPUs", "memory": "Memory"}
    return wrapped([f"{label}: {job.measured[part]}" for part, label in labels.items() if part in job.measured])


def _print_nodes(job: Totals) -> None:
    fullest = sorted(job.by_node, key=lambda node: -(node.peak_memory_bytes or 0))[:MOST_ROWS]
    rows = [
        (n.node, _duration(n.cpu_seconds), n.cpus, size_cell(n.peak_memory_bytes), size_cell(n.memory_bytes))
        for n in fullest
    ]
    print()
    print_table(("NODE", ">CPU TIME", ">CPUS", ">PEAK", ">MEMORY"), rows)


def print_job(job: Totals, verbose: bool = False) -> None:
    advice = [*_request("Next time, ask for:", job.suggest), *_remarks(job, verbose)]
    figures = [*_bars(job), *(_methods(job) if verbose else ())]
    nodes = f"{job.nodes} nodes" if job.nodes > 1 else "1 node"
    if job.source == CGROUP and not sys.stdout.isatty():
        # In a job's output it has the form of the plugin's report, which `why` tells from the program's own words.
        lines = [f"Job {job.job_id} used {nodes} for {_duration(job.elapsed_seconds)}.", *advice, "It used:"]
        print_lines(["", *(f"slurmkit: {line}" for line in [*lines, *(f"  {figure}" for figure in figures)])])
        return
    facts = [f"Job {job.display_id}" + (f" ({job.name})" if job.name else ""), *filter(None, [job.state])]
    facts[0] += f" on cluster {job.cluster}" if job.cluster else ""
    if not job.nodes:
        where = f"-M {job.cluster} " if job.cluster else ""
        story = f". {job.notes[0]}" if job.notes else ", has not run."
        print_lines([f"{', '.join(facts)}{story} `slurmkit why {where}{job.job_id}` says why."])
        return
    print_lines([", ".join(facts) + (f", on {nodes}" if job.nodes > 1 else ""), *advice, "", *figures])
    if len(job.by_node) > 1:
        _print_nodes(job)


def _notable(jobs: Sequence[Totals]) -> list[Totals]:
    """Pick some jobs that did not complete, and those that used the most memory and time, in their own order."""
    chosen = [job for job in jobs if job.state != "COMPLETED" and job.nodes][: MOST_ROWS // 2]
    by_memory = sorted(jobs, key=lambda job: -(job.peak_memory_bytes or 0))
    by_time = sorted(jobs, key=lambda job: -(job.elapsed_seconds or 0))
    chosen += [job for pair in zip(by_memory[:MOST_ROWS], by_time) for job in pair]
    ids = list(dict.fromkeys(map(id, chosen)))[:MOST_ROWS]
    return [job for job in jobs if id(job) in ids]


def _job_row(job: Totals) -> tuple[object, ...]:
    memory = size_cell(job.peak_memory_bytes), size_cell(job.memory_bytes)
    time = _duration(job.elapsed_seconds), _duration(job.time_limit_seconds) if job.time_limit_seconds else "none"
    return job.display_id, job.state, _cpus(job.busy_cpus), job.cpus, *memory, *time, job.gpus, job.name


def _spread_rows(group: Group) -> Iterator[tuple[object, ...]]:
    forms: dict[str, tuple[str, Callable[..., str]]] = {
        "busy_cpus": ("busy CPUs", _cpus),
        "peak_memory_bytes": ("peak memory", lambda size: size_cell(size and round(size))),
        "elapsed_seconds": ("time", _duration),
    }
    for key, (label, form) in forms.items():
        count, *values = group.spread[key] or (0, None, None, None)
        yield label, *map(form, values), f"{count:,}"


def print_group(group: Group, show_all: bool, verbose: bool = False) -> None:
    has_failures = group.suggest != group.suggest_for_completed or any(job.state != "COMPLETED" for job in group.jobs)
    lines = _request("One request for them all:" if has_failures else "This would have fitted them all:", group.suggest)
    if group.suggest_for_completed != group.suggest:
        lines += _request("This would have fitted those that completed:", group.suggest_for_completed)
    lines += _remarks(group, verbose)
    print_lines([*lines, ""] if lines else [])
    shown = group.jobs if show_all or len(group.jobs) <= 2 * MOST_ROWS else _notable(group.jobs)
    headings = "JOB STATE >BUSY >CPUS >PEAK >MEMORY >TIME >LIMIT >GPUS NAME".split()
    if any(job.cluster for job in group.jobs):
        print_table(["CLUSTER", *headings], ((describe([job.cluster]), *_job_row(job)) for job in shown))
    else:
        print_table(headings, map(_job_row, shown))
    if len(shown) < len(group.jobs):
        print(f"These are the {len(shown)} that stand out. --all lists all {len(group.jobs):,}.")
    print_lines(["", ", ".join(f"{count:,} {state}" for state, count in group.states.items())])
    print_table(("", ">LEAST", ">MEDIAN", ">MOST", ">KNOWN FOR"), _spread_rows(group))
    if verbose:
        print_lines(_methods(max(group.jobs, key=lambda job: (job.peak_memory_bytes is not None, len(job.measured)))))
