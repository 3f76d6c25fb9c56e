"""The live view: the whole screen, redrawn when a node has answered or a key is pressed."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from slurmkit.cli.output import to_text
from slurmkit.cli.top_view import PROCESSES, View
from slurmkit.usage.live.collect import Collector
from slurmkit.usage.live.report import TopReport

MOST_PROCESSES = 4  # of each step, until "a" is pressed
MOST_MAPS = 8  # with more nodes, the table comes alone until "m" is pressed
MOST_NOTES = 3
_KEY = re.compile(r"\x1b[\[O][0-9;]*.|.", re.S)
_LINES = {"j": 1, "k": -1, "\x1b[B": 1, "\x1b[A": -1, "\x1bOB": 1, "\x1bOA": -1}
_PAGES = {" ": 1, "b": -1, "\x1b[6~": 1, "\x1b[5~": -1}
_HELP = "q quit  j/k/space/b scroll  d detail  a all processes  m map"


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    """The file descriptors to wait on for keys."""
    if not sys.stdin or not sys.stdin.isatty():
        yield []
        return
    saved = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


class Screen:
    def __init__(self, view: View) -> None:
        self.view, self.top, self.detail = view, 0, PROCESSES
        self.all_processes = self.flip_maps = False

    def press(self, key: str, page: int) -> None:
        self.top += _LINES.get(key, 0) + _PAGES.get(key, 0) * page
        if key == "d":
            self.detail = (self.detail - 1) % (PROCESSES + 1)
        elif key == "a":
            self.all_processes = not self.all_processes
        elif key == "m":
            self.flip_maps = not self.flip_maps

    def draw(self, report: TopReport, width: int, height: int) -> Group:
        notes = [Text(to_text(note), "yellow") for note in report.notes[:MOST_NOTES]]
        if report.notes[MOST_NOTES:]:
            notes.append(Text(f"and {len(report.notes) - MOST_NOTES} more notes; --once prints them all", "yellow"))
        most = None if self.all_processes else MOST_PROCESSES
        room = max(height - len(notes) - 2, 1)
        lines = self.view.lines(report, width, self.detail, most, (len(report.nodes) <= MOST_MAPS) != self.flip_maps)
        body = list(itertools.islice(lines, max(self.top, 0) + room + 1))  # a cluster has far more than fit
        self.top = max(min(self.top, len(body) - room), 0)
        position = "  (more below)" if len(body) > self.top + room else ""
        body = (body[self.top :] + [Text()] * room)[:room]
        shown = [*body, *notes, self.view.legend(), Text(_HELP + position, "dim")]
        for line in shown:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*shown)


def show_live(collector: Collector, console: Console, view: View) -> None:
    screen, report, reported_at, drawn_at_size = Screen(view), collector.report(), 0.0, None
    with _single_keys() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            # In a large cluster some node always has news, and after a job has ended none has.
            if time.monotonic() - reported_at > (1 if collector.results.changed.is_set() else 5):
                collector.results.changed.clear()
                report, reported_at, drawn_at_size = collector.report(), time.monotonic(), None
            if drawn_at_size != console.size:
                drawn_at_size = console.size
                live.update(screen.draw(report, *drawn_at_size), refresh=True)
            if select.select(keyboard, [], [], 0.1)[0]:
                keys = _KEY.findall(os.read(0, 1024).decode(errors="replace"))
                if not keys or "q" in keys:
                    return
                for key in keys:
                    screen.press(key, console.height - 4)
                drawn_at_size = None
