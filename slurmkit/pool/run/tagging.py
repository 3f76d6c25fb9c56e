"""`--tag`: passing on a command's output with a mark before each line."""

from __future__ import annotations

import os
import selectors
import subprocess
import threading

LOOK_SECONDS = 0.05  # between looks at whether the shell has ended, while something else holds its pipes
PIPE_BYTES = 1 << 20  # one read of this empties a pipe


class Tagger:
    """For one stream. Nothing is held back, so nothing is lost if the worker is killed."""

    def __init__(self, tag: bytes) -> None:
        self._tag, self._starts_a_line = tag, True

    def add(self, data: bytes) -> bytes:
        tagged = (self._tag if self._starts_a_line else b"") + data[:-1].replace(b"\n", b"\n" + self._tag) + data[-1:]
        self._starts_a_line = data.endswith(b"\n")
        return tagged

    def end_line(self) -> bytes:
        return b"" if self._starts_a_line else self.add(b"\n")


def _write(descriptor: int, data: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)


def _relay(pipes: selectors.BaseSelector, seconds: float | None) -> None:
    for key, _ in pipes.select(seconds):
        descriptor, tagger = key.data
        if data := os.read(key.fd, PIPE_BYTES):
            _write(descriptor, tagger.add(data))
        else:
            _write(descriptor, tagger.end_line())
            pipes.unregister(key.fileobj)
            key.fileobj.close()  # type: ignore[union-attr]


def _relay_the_rest(pipes: selectors.BaseSelector) -> None:
    with pipes:
        while pipes.get_map():
            _relay(pipes, None)


def relay_tagged(shell: subprocess.Popen[bytes], tag: bytes) -> int:
    """Returns its exit status."""
    pipes = selectors.DefaultSelector()
    for descriptor, pipe in ((1, shell.stdout), (2, shell.stderr)):
        if pipe:
            pipes.register(pipe, selectors.EVENT_READ, (descriptor, Tagger(tag)))
    while pipes.get_map() and shell.poll() is None:
        _relay(pipes, LOOK_SECONDS)
    _relay(pipes, 0)
    for key in pipes.get_map().values():
        _write(key.data[0], key.data[1].end_line())
    # The line may have left a program in the background.
    threading.Thread(target=_relay_the_rest, args=(pipes,), daemon=True).start()
    return shell.wait()
