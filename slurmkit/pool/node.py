"""The program of a worker job or step: it starts a group of workers and connects them to the driver."""

from __future__ import annotations

import json
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from slurmkit.context import here
from slurmkit.notation.srun_variables import variables_of
from slurmkit.pool.messages import Death
from slurmkit.pool.placements.cleanup import clean_up
from slurmkit.pool.process import DESCRIPTORS, WorkerProcess, allow_descriptors
from slurmkit.pool.share import worker_environment
from slurmkit.pool.spawn import PlainProcess
from slurmkit.sizing.memory import memory_share

SETTINGS = "settings.json"
SIGNAL_SECONDS = 1.0
LOST = "The connection to the driver was lost."
# srun would apply these, which describe our step, to a step that a task starts.
_OF_OUR_STEP = tuple(variables_of("cpu-bind", "distribution", "mpi", "tres-per-task"))


def _start(process: WorkerProcess) -> None:
    if failed := process.start():
        sys.stderr.buffer.write(process.close().stderr)
        sys.stderr.write(f"{failed.cause}\n")
        sys.stderr.flush()
        os._exit(1)


def _clean_up_after_the_driver(folder: Path, address: str, port: int) -> None:
    """A driver that ran in a job takes its cleanup process with it when that job ends."""
    time.sleep(2 * SIGNAL_SECONDS)  # the interchange listens for a second after saying goodbye
    try:
        socket.create_connection((address, port), timeout=SIGNAL_SECONDS).close()
    except ConnectionRefusedError:
        with suppress(OSError):
            (folder / SETTINGS).unlink()  # which only one group can do
            clean_up(folder, pauses=(0,))
    except OSError:
        pass  # the driver may be well, and only we cut off


def run_job(folder: str) -> None:
    run_group(folder, f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}", "1")


def run_group(folder: str, name: str, most_workers: str) -> None:
    began = time.monotonic() - time.process_time()
    try:
        settings = json.loads(Path(folder, SETTINGS).read_text())
    except OSError as error:
        sys.exit(f"{error}\nEither the driver has ended, or SLURMKIT_POOL_DIR must name a directory that nodes share.")
    os.environ.update(settings["variables"])
    workers, memory_bytes = int(most_workers), settings["memory_bytes"]
    if memory_bytes:
        workers = max(min(workers, memory_share(here()) // memory_bytes), 1)
    environment = worker_environment(workers, settings["threads"], memory_bytes)
    environment |= {name: None for name in os.environ if name.startswith(_OF_OUR_STEP)}
    environment["SLURM_CPUS_PER_TASK"] = str(settings["threads"])
    allow_descriptors(workers * DESCRIPTORS)
    processes = [WorkerProcess(environment, PlainProcess) for _ in range(workers)]
    starters = [threading.Thread(target=_start, args=(process,)) for process in processes]
    for starter in starters:
        starter.start()
    from slurmkit.pool.htex import serve_group  # slow, so the workers start meanwhile

    for starter in starters:
        starter.join()

    def greet() -> dict[str, object]:
        end = here().job.number("SLURM_JOB_END_TIME")
        return {
            "seconds_left": end - time.time() if end else None,
            "workers": workers,
            "node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            "cpus": here().job.number("SLURM_CPUS_ON_NODE") or workers * settings["threads"],
            "age_seconds": time.monotonic() - began,  # clocks differ between nodes
        }

    def answer(message: bytes) -> bytes:
        worker, request = pickle.loads(message)
        reply = processes[worker].exchange(request)
        if isinstance(reply.outcome, Death) and reply.outcome.status == -signal.SIGTERM:
            time.sleep(SIGNAL_SECONDS)  # if Slurm is ending the job we are next, and the retry must not come here
        return pickle.dumps(reply)

    contact = settings["contact"]
    try:
        serve_group(contact, name, workers, greet, answer)
        problem = LOST
    except ConnectionError:
        problem = (
            f"Cannot reach the driver at {contact['address']}, port {contact['port']}. "
            "Pass address= with one of its addresses that this node can reach, and check for a firewall."
        )
    except BaseException as error:
        problem = repr(error)
    sys.stderr.write(f"{problem}\n")
    sys.stderr.flush()
    for process in processes:
        process.kill()
    if problem == LOST:
        _clean_up_after_the_driver(Path(folder), contact["address"], contact["port"])
    os._exit(1)  # a normal exit would wait for ZeroMQ's sockets
