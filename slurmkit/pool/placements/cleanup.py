"""A small process that outlives the driver, to cancel its workers and delete its keys even after `kill -9`."""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slurmkit.errors import SlurmCommandError
from slurmkit.host.interpreter import python_command
from slurmkit.pool.agent.process import SIGNAL_SECONDS
from slurmkit.pool.placements.folder import cannot_write, make_folder
from slurmkit.pool.placements.worker_jobs import running_script
from slurmkit.pool.signals import survive_warning_signals
from slurmkit.pool.transport.dask_setup import Contact
from slurmkit.pool.transport.keys import KEY_FILE
from slurmkit.slurm import sbatch

SCRIPT = "worker.sh"
RETRY_SECONDS = (0, 2, 5, 15, 60, 120)


def cancel_jobs(folder: Path) -> None:
    """Cancel the pool's jobs.

    Jobs are found by their script, as the driver may not have heard the id of its last submission.
    """
    sbatch.cancel(running_script(folder / SCRIPT))


def _stop_sbatch(script: Path) -> None:
    """End an sbatch that is still retrying, which could succeed long after the driver has gone."""
    import psutil

    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == "sbatch" and str(script) in process.cmdline():
                process.kill()


class PoolFolder:
    """The pool's private directory, with its key, and the process that cleans up if the driver cannot."""

    def __init__(self) -> None:
        self.path = make_folder()
        self.are_workers_gone = True
        self._process = subprocess.Popen(
            python_command(__name__, "clean_up_after_driver", str(self.path), str(os.getpid())),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def write(self, name: str, data: bytes) -> None:
        try:
            (self.path / name).write_bytes(data)
        except OSError as error:
            raise cannot_write(self.path.parent, error) from None

    def close(self) -> None:
        """Delete the directory. Unless `are_workers_gone`, the process stays behind and goes on trying."""
        if self.are_workers_gone:
            shutil.rmtree(self.path, ignore_errors=True)
            self._process.kill()
            self._process.communicate()
        elif pipe := self._process.stdin:
            with suppress(OSError), pipe:
                pipe.write(b"\n")


def clean_up(folder: Path, pauses: Sequence[float] = RETRY_SECONDS) -> None:
    # Twice, for a submission that was on its way to the controller.
    sweeps = 2 if (folder / SCRIPT).exists() else 0
    shutil.rmtree(folder, ignore_errors=True)  # a worker that starts now finds no key, and ends
    for pause in pauses:
        if sweeps:
            time.sleep(pause)
            with suppress(SlurmCommandError):
                cancel_jobs(folder)
                sweeps -= 1
            _stop_sbatch(folder / SCRIPT)


def clean_up_from_a_node(contact: Contact) -> None:
    """Clean up if the driver has gone. One that ran in a job takes its cleanup process with it when that job ends."""
    try:
        socket.create_connection((contact.address, contact.port), timeout=SIGNAL_SECONDS).close()
    except ConnectionRefusedError:
        with suppress(OSError):
            Path(contact.folder, KEY_FILE).unlink()  # which only one node can do
            clean_up(Path(contact.folder), pauses=(0,))
    except OSError:
        pass  # the driver may be well, and only we cut off


def clean_up_after_driver(folder: str, driver_pid: str) -> None:
    survive_warning_signals(ignore=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm is ending the driver's own job
    with suppress(KeyboardInterrupt):
        while os.getppid() == int(driver_pid) and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    clean_up(Path(folder))
