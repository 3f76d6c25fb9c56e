"""Warn this job once its two tasks run, and print how often the driver's handler and each task's ran.

python warned.py WHERE HOW [HANDLER], where HOW is scancel's options, or `timed` for the job's own --signal.
HANDLER says how the driver handles the signal: before, after, asyncio, none, or thread for a pool made in one.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from behaviour import count_run, wait_until

import slurmkit
from slurmkit.context import BATCH, here
from slurmkit.pool.signals import handles


def has_signal_step(job):
    """Whether its shell is ready for signals."""
    for process in psutil.process_iter(["cmdline"]):
        if " ".join(process.info["cmdline"] or ()).startswith("sh -c trap 'echo slurmkit-signal "):
            try:
                status = Path(f"/proc/{process.pid}/status").read_text()
                if process.environ().get("SLURM_JOB_ID") == job and handles(status, signal.SIGUSR1):
                    return True
            except (OSError, psutil.Error):
                pass
    return False


def train(index, folder):
    caught = []
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(count_run(folder / f"caught-{index}")))
    count_run(folder / f"began-{index}")
    wait_until((folder / "done").exists, 300)
    return len(caught)


def warn(pool, where, how):
    job = os.environ["SLURM_JOB_ID"]
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        futures = [pool.submit(train, index, folder) for index in range(2)]
        wait_until(lambda: len(list(folder.glob("began-*"))) == 2)
        if where != "allocation" and here().context == BATCH:
            wait_until(lambda: has_signal_step(job))
        timed = ["scontrol", "update", f"JobId={job}", "TimeLimit=5"]
        command = timed if how == "timed" else ["scancel", "--signal=USR1", *how.split(), job]
        subprocess.run(command, check=True, start_new_session=True)
        wait_until(lambda: len(list(folder.glob("caught-*"))) == 2)
        time.sleep(3)  # for an echo to show
        (folder / "done").touch()
        return [future.result() for future in futures]


def main(where, how, handler="before"):
    caught = []

    def handle(*_):
        caught.append(1)

    async def warn_beside_a_loop(pool):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, handle)
        return await asyncio.to_thread(warn, pool, where, how)

    def run():
        with slurmkit.Executor(2, where=where) as pool:
            if handler == "after":
                signal.signal(signal.SIGUSR1, handle)
            tasks = asyncio.run(warn_beside_a_loop(pool)) if handler == "asyncio" else warn(pool, where, how)
        print("driver", len(caught), "tasks", *tasks)

    if handler in ("before", "thread"):
        signal.signal(signal.SIGUSR1, handle)
    if handler == "thread":
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    else:
        run()


if __name__ == "__main__":
    main(*sys.argv[1:])
