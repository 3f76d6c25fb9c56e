"""Uneven tasks on worker jobs, a combining step, then a second phase. Prints what happened, as JSON.

python tail.py WORKERS TASKS LONG_TASKS LINGER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import slurmkit

workers, tasks, long_tasks, linger = map(int, sys.argv[1:])
NAME = f"tail{os.getpid()}"


def wait_until(condition):
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.25)


def queue():
    return set(subprocess.check_output(["squeue", "-h", "-r", "-n", NAME, "-o", "%i"], text=True).split())


def work(item, folder, meeting):
    """Tasks wait for each other, so that the pool must reach its full size however slow the machine is."""
    job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    (folder / meeting / job).touch()
    wait_until(lambda: len(os.listdir(folder / meeting)) >= (workers if meeting == "first" else long_tasks + 2))
    time.sleep(item % 5 * 0.3)
    if meeting == "first" and item < long_tasks:
        wait_until((folder / "finish").exists)
    return item * item, job, time.time()


with (
    tempfile.TemporaryDirectory(dir=".") as name,
    slurmkit.Executor(workers, where="jobs", linger=linger, sbatch=["-J", NAME]) as pool,
):
    folder = Path(name).resolve()
    for meeting in ("first", "second"):
        (folder / meeting).mkdir()
    futures = [pool.submit(work, item, folder, "first") for item in range(tasks)]
    wait_until(lambda: len(os.listdir(folder / "first")) >= workers)
    jobs, left_at = set(os.listdir(folder / "first")), {}

    def only_long_tasks_are_left():
        queued = queue()
        left_at.update(dict.fromkeys(jobs - queued - left_at.keys(), time.time()))
        return len(queued) == long_tasks and all(future.done() for future in futures[long_tasks:])

    wait_until(only_long_tasks_are_left)
    still_running = sum(future.running() for future in futures)
    (folder / "finish").touch()
    results = [future.result() for future in futures]
    last_task = {job: ended for _, job, ended in sorted(results, key=lambda result: result[2])}
    second = [pool.submit(work, item, folder, "second") for item in range(long_tasks + 2)]
    new_jobs = {future.result()[1] for future in second} - jobs

report = {
    "jobs": len(jobs),
    "still_running": still_running,
    "idle_seconds": sorted(round(left - last_task[job], 2) for job, left in left_at.items()),
    "total": sum(square for square, _, _ in results),
    "new_jobs": len(new_jobs),
    "retries": pool.summary().retries,
}
wait_until(lambda: not queue())
print(json.dumps(report))
