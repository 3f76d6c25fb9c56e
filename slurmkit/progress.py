"""The progress bar of the pool and of the commands."""

from __future__ import annotations

from contextlib import suppress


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
