"""What runs on another node, through srun or ssh. It does not contact the controller.

python -m slurmkit.usage.live.probe NODE once|follow SECONDS
python -m slurmkit.usage.live.probe NODE sruns JOB_ID PID...

NODE is "-" in a step, where Slurm says which node this is. Messages are framed, since srun mixes the lines of its
tasks and cuts long ones, and a login may print a banner.
"""

from __future__ import annotations

import json
import os
import re
import select
import sys
import time
from typing import NamedTuple

from slurmkit.escaping import printable
from slurmkit.host import Host
from slurmkit.host.cgroup_paths import step_of_cgroup
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import NEWEST, Release
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from slurmkit.usage.live.measurements import encode
from slurmkit.usage.live.window import watch

PIECE = 700  # srun keeps a line whole up to 1,024 bytes
_LINE = re.compile(r"slurmkit-probe (\S+) ([+.])(.*)\|$")


def frame(node: str, message: str) -> bytes:
    """Cut a message into lines that srun keeps whole. `message` is ASCII on one line."""
    starts = range(0, len(message), PIECE)
    lines = (f"slurmkit-probe {node} {'.' if at == starts[-1] else '+'}{message[at : at + PIECE]}|\n" for at in starts)
    return "".join(lines).encode()


class Unframer:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}
        self._other: list[str] = []

    def feed(self, line: bytes) -> tuple[str, str] | None:
        """Take one line, and return the node and the message if it completes one."""
        text = line.decode(errors="replace").strip()
        if not (found := _LINE.search(text)):
            # srun's last words are that a task exited, which must not crowd out the task's reason.
            if text and not (self._other and "Exited with exit code" in text):
                self._other = [*self._other, printable(text)[:200]][-2:]
            return None
        self._pieces.setdefault(found[1], []).append(found[3])
        return (found[1], "".join(self._pieces.pop(found[1]))) if found[2] == "." else None

    def complaint(self) -> str:
        """The last lines that were no part of a message."""
        return "; ".join(self._other)


class Srun(NamedTuple):
    argv: list[str]
    variables: dict[str, str] | None  # those that srun reads; None for another user's

    def options(self, release: Release) -> dict[str, str]:
        """Parse its options.

        srun accepted them, so one that we do not know is a plugin's, and most of those take a value.
        """
        return parse_command_line("srun", self.argv[1:], release, unknown_takes_value=True)[0].options


def read_srun(host: Host, pid: int, job_id: int, *, same_host: bool) -> Srun | None:
    """The process `pid` here, if it is an srun of that job. Another host's PID may be any process on this one."""
    argv = host.read(f"/proc/{pid}/cmdline").removesuffix("\0").split("\0")
    if os.path.basename(argv[0]) != "srun":
        return None
    environment = host.environment(pid)
    variables = {name: value for name, value in environment.items() if name in OPTION_OF_VARIABLE}
    srun = Srun(argv, variables if environment else None)
    named = srun.options(NEWEST).get("jobid") or environment.get("SLURM_JOB_ID")
    held_by = step_of_cgroup(host.read(f"/proc/{pid}/cgroup").encode(errors="replace"))
    return srun if same_host or str(job_id) in (named, held_by and held_by[0]) else None


def _viewer_has_gone(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0]) and not os.read(0, 4096)


def main(node: str, mode: str, *arguments: str) -> None:
    own_step, host = node == "-", Host()
    node = os.environ["SLURMD_NODENAME"] if own_step else node
    if mode == "sruns":
        job_id, *pids = map(int, arguments)
        messages = iter([json.dumps([read_srun(host, pid, job_id, same_host=True) for pid in pids])])
    else:
        stopped = _viewer_has_gone if mode == "follow" else time.sleep
        messages = map(encode, watch(host, float(arguments[0]), stopped, once=mode == "once", own_step=own_step))
    for message in messages:
        sys.stdout.buffer.write(frame(node, message))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
