"""Drawing a report, on a node of 256 CPUs."""

import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from slurmkit.cli.top_view import JOBS, View
from slurmkit.usage.live.report import build_report
from tests.command import run_slurmkit
from tests.usage.machines import job, large_node, process, usage, working

Screen = pytest.importorskip("slurmkit.cli.top_live", reason="the live view needs termios").Screen


def draw(report, width, height, keys=""):
    screen, console = Screen(View(unicode=True)), Console(file=io.StringIO(), width=width)
    for key in keys:
        screen.press(key, height)
    console.print(screen.draw(report, width, height))
    return console.file.getvalue().split("\n")[:-1]


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_map_has_a_cell_for_each_cpu_under_its_jobs_letter(width):
    node, jobs = large_node()
    lines = [line.plain for line in View(unicode=True).lines(build_report({"n1": node}, jobs), width, JOBS, None)]
    picture = lines[1 : lines.index("")]
    cells = re.findall(r"([A-H ])([·░▒▓█])[·░▒▓█]?", "".join(picture))
    assert len(cells) == 256 and max(map(len, picture)) <= width
    assert [cells.count(cell) for cell in (("A", "█"), ("B", "▓"), ("C", "·"), (" ", "·"))] == [64, 32, 16, 38]


def test_both_kinds_of_cpu_number_are_labelled_and_whole_at_80_columns():
    node, jobs = large_node()
    shown = "\n".join(draw(build_report({"n1": node}, jobs), 80, 24))
    assert re.search(r"LINUX CPUS +SLURM IDS.*\nA 4100 .* 0-31,128-159 +0-63 ", shown)


def test_scrolling_stops_at_the_last_line():
    node, jobs = large_node()
    assert "9007" in draw(build_report({"n1": node}, jobs), 80, 24, keys=" " * 9)[-3]


@settings(max_examples=60)
@given(st.text(st.characters(exclude_categories=["Cs"]), max_size=50), st.integers(1, 220), st.integers(4, 40))
def test_any_name_stays_in_its_line_on_any_screen(name, width, height):
    report = build_report({"n1": usage(working(processes=[process(name=name)]))}, [job(name=name)])
    lines = draw(report, width, height)
    assert len(lines) == height and all(line.isprintable() for line in lines)


@pytest.mark.parametrize("command", ["top", "pid", "steps"])
def test_help_has_an_example(command):
    assert f"  slurmkit {command} " in run_slurmkit(command, "--help").stdout.partition("Example")[2]
