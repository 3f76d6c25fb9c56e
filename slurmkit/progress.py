"""The progress bars of the pool and of the commands: one for a terminal, and one for a notebook."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any


class ProgressBar:
    """One line on stderr, which must be a terminal. It leaves nothing behind."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,  # rich would move it to stderr
            redirect_stderr=False,
        )
        self._row = self._bar.add_task("", total=None)

    def show(self, done: int, total: int | None, note: str) -> None:
        with suppress(OSError):
            self._bar.update(self._row, completed=done, total=total, description=note, refresh=True)
            self._bar.start()
            self._bar.console.show_cursor()  # it would stay hidden if this process were killed

    def hide(self) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(getattr(ipython, "get_ipython", lambda: None)(), "kernel")


class NotebookBar:
    """A bar in the output of the cell that is running when it is first shown. It needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown = ""

    def show(self, done: int, total: int | None, note: str) -> None:
        import html
        import importlib

        if (text := f"{done}/{total} {note}") == self._shown:
            return
        self._shown, bar = text, f'<progress value="{done}" max="{total}"></progress> {html.escape(text)}'
        forms = {"text/html": bar, "text/plain": text}
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = importlib.import_module("IPython.display").display(forms, raw=True, display_id=True)
        if done == total:
            self._handle = None  # later work gets a bar in its own cell

    def hide(self) -> None:
        """Do nothing, since what is printed does not run into this bar."""
