"""A report as lines of text: each node's map, above a table of jobs, steps and processes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from slurmkit.cli.cpu_map import PLAIN_SHADES, SHADES, Badge, badge, draw_map
from slurmkit.cli.output import UNKNOWN, column_widths, describe_gpu, fit_cell, size_cell, to_text
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.usage.live.measurements import ProcessUsage
from slurmkit.usage.live.report import JobRow, NodeRow, TopReport, user_name

JOBS, STEPS, PROCESSES = range(3)  # how much the table shows
_HEADINGS = ("JOB/STEP/PID", "NODE", "USER", "NAME", "LINUX CPUS", "SLURM IDS", "BUSY", "THR", "RSS")
_JOB_HEADINGS = ("PEAK", "MEM", "PARTITION", "ACCOUNT")  # of jobs alone, and left out from the right for lack of room
_NODE, _NAME, _NUMBERS = 1, 3, range(6, 11)
_NARROWEST = {2: 8, 3: 8, 4: 11, 5: 9, 1: 8}  # the columns that may be cut


class Row(NamedTuple):
    cells: Sequence[str]  # one cell is a remark that spans the table
    style: str = ""
    mark: Badge | None = None


def _busy(cpus: float | None) -> str:
    return UNKNOWN if cpus is None else f"{cpus:.1f}"


def _process_lines(processes: Sequence[ProcessUsage], most: int | None, with_user: bool = False) -> Iterator[Row]:
    ordered = sorted(processes, key=lambda process: (-(process.busy_cpus or 0), process.pid))
    shown = ordered if most is None or len(ordered) <= most + 1 else ordered[:most]
    for p in shown:
        names = f"      {p.pid}", "", user_name(p.user_id) if with_user else "", p.name
        numbers = _busy(p.busy_cpus), str(p.threads), size_cell(p.rss_bytes)
        yield Row([*names, format_cpu_list(p.last_cpus), "", *numbers], "dim")
    if len(shown) < len(ordered):
        yield Row([f"      and {len(ordered) - len(shown)} more"], "dim")


def _job_lines(row: JobRow, mark: Badge, detail: int, most: int | None) -> Iterator[Row]:
    hidden = "processes" in row.unknown
    cpus = ("" if row.cpus_from == "cpuset" else "~") + format_cpu_list(row.cpus) if row.cpus else UNKNOWN
    names = f"{mark.letter} {row.job_id or row.sluid}", row.node, row.user or UNKNOWN, row.name or UNKNOWN
    threads = UNKNOWN if hidden else str(sum(process.threads for process in row.processes))
    numbers = _busy(row.busy_cpus), threads, size_cell(row.rss_bytes)
    more = size_cell(row.peak_memory_bytes), size_cell(row.memory_bytes), row.partition or UNKNOWN, row.account or ""
    yield Row([*names, cpus, format_cpu_list(row.slurm_cpu_ids) or UNKNOWN, *numbers, *more], "", mark)
    for finding in row.findings:
        yield Row([f"  ! {finding.kind}: {finding.message}"], "bold yellow")
    if row.state not in ("RUNNING", None):
        yield Row([f"  the job is {row.state}"], "italic")
    if hidden:
        yield Row(["  its processes are hidden from you"], "italic")
    for gpu in row.gpus:
        yield Row([f"    {describe_gpu(gpu)}"])
    for step in row.steps if detail >= STEPS else ():
        processes = [process for process in row.processes if process.step == step.step]
        totals = [UNKNOWN] * 3
        if len(processes) == len(step.pids):
            busy, count, rss = map(sum, zip(*((p.busy_cpus or 0, p.threads, p.rss_bytes) for p in processes)))
            totals = [_busy(busy), str(count), size_cell(rss)]
        yield Row([f"    .{step.step or UNKNOWN}", "", "", "", format_cpu_list(step.cpus), "", *totals])
        if detail >= PROCESSES:
            yield from _process_lines(processes, most)


def _fit(lines: list[Row], width: int, columns: list[int]) -> Iterator[Text]:
    """Lay the table out in `width`. To make it fit, the last columns go, then the gaps narrow, then names are cut."""
    lines = [line._replace(cells=[to_text(cell) for cell in line.cells]) for line in lines]
    widest = column_widths(line.cells for line in lines if len(line.cells) > 1)
    widths = {column: widest[column] for column in columns}
    while columns[-1] >= len(_HEADINGS) and sum(widths.values()) + len(columns) - 1 > width:
        del widths[columns.pop()]
    gap = 2 if sum(widths.values()) + 2 * len(columns) <= width else 1
    while sum(widths.values()) + gap * (len(columns) - 1) > width:
        spare, column = max((widths[c] - least, c) for c, least in _NARROWEST.items() if c in widths)
        if spare <= 0:
            break
        widths[column] -= 1
    for cells, style, mark in lines:
        text = Text(cells[0] if len(cells) == 1 else "", style)
        for column in (c for c in columns if max(c, 1) < len(cells)):
            if column:
                text.append(" " * gap)
            cell = fit_cell(cells[column], widths[column], column in _NUMBERS)
            text.append(cell, f"bold {mark.style}" if mark and column in (0, _NAME) else "")
        yield text


class View:
    """The drawing of reports. It keeps each job's letter and colour from one refresh to the next."""

    def __init__(self, unicode: bool) -> None:
        self.shades = SHADES if unicode else PLAIN_SHADES
        self._numbers: dict[object, int] = {}

    def _badges(self, rows: Sequence[JobRow]) -> list[tuple[JobRow, Badge]]:
        keys = [row.job_id or row.sluid for row in rows]
        self._numbers = {key: self._numbers[key] for key in keys if key in self._numbers}
        unused = iter(sorted(set(range(len(keys))) - set(self._numbers.values())))
        for key in keys:
            if key not in self._numbers:
                self._numbers[key] = next(unused)
        return [(row, badge(self._numbers[key])) for row, key in zip(rows, keys)]

    def _node(self, node: NodeRow, jobs: list[tuple[JobRow, Badge]], width: int) -> Iterator[Text]:
        count, busy = sum(len(core) for socket in node.sockets for core in socket), sum(node.load.values())
        held = len({cpu for row, _ in jobs for cpu in row.cpus})
        facts = f"  {count} CPUs, {held} in these jobs, {busy:.1f} busy over {node.window_seconds:.0f} s"
        yield Text.assemble((to_text(node.node), "bold"), facts)
        yield from draw_map(node, jobs, width, self.shades)

    def legend(self) -> Text:
        return Text(f"map: Linux CPU, job, load {self.shades}   ~ not held by a cpuset   ? unknown", "dim")

    def lines(self, report: TopReport, width: int, detail: int, most: int | None, maps: bool = True) -> Iterator[Text]:
        """Yield the report's lines. `most` limits the processes shown of each step."""
        jobs = self._badges(report.jobs)
        on_node: dict[str, list[tuple[JobRow, Badge]]] = {}
        for row, mark in jobs:
            on_node.setdefault(row.node, []).append((row, mark))
        for node in report.nodes if maps else ():
            yield from self._node(node, on_node.get(node.node, []), width)
        table = [line for row, mark in jobs for line in _job_lines(row, mark, detail, most)]
        # Several slurmds on one machine all see the same processes outside.
        for outside, node in {tuple(p.pid for p in n.outside): n for n in reversed(report.nodes) if n.outside}.items():
            table.append(Row([f"  {len(outside)} busy on {node.node} outside any job"], "italic"))
            table += _process_lines(node.outside, most, with_user=True) if detail >= PROCESSES else ()
        if maps:
            yield Text()
        if not jobs and report.nodes:
            yield Text("No jobs here." if report.complete else "No job can be seen from here.")
        if table:
            headings = (*_HEADINGS, *_JOB_HEADINGS)
            columns = [c for c in range(len(headings)) if c != _NODE or len(report.nodes) > 1]
            yield from _fit([Row(headings, "bold reverse"), *table], width, columns)
