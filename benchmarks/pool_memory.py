"""The memory that a pool takes while idle, and to move 100 MB each way: python benchmarks/pool_memory.py WHERE"""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import slurmkit

SIZE = 100_000_000


def status_bytes(process, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


def both_sides(worker_pid, where):
    """The driver's side has every process that it started but the worker. The other has the worker and its agent."""
    driver, worker = psutil.Process(), psutil.Process(worker_pid)
    above = [process for process in worker.parents() if "python" in process.name()] if where != "local" else []
    below = [
        process for process in driver.children(recursive=True) if process != worker and "srun" not in process.name()
    ]
    return {"driver's side": [driver, *below], "worker's side": [worker, *above]}


def held_bytes(processes):
    """What they hold now, with the node's copies of arguments. Those are files, which are in no process's peak."""
    files = {}
    for link in (link for process in processes for link in Path(f"/proc/{process.pid}/fd").iterdir()):
        with suppress(OSError):
            if "slurmkit-block" in os.readlink(link):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(status_bytes(process, "RssAnon") for process in processes) + sum(files.values())


def held_growth(sides, work):
    """The most that each side is seen to hold at once while it works, less what it had before."""
    samples = {name: [held_bytes(side)] for name, side in sides.items()}
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not working.done():
            for name, side in sides.items():
                samples[name].append(held_bytes(side))
            time.sleep(0.005)
    assert working.result() == SIZE
    return {name: max(values) - values[0] for name, values in samples.items()}


def growth(sides, work):
    """In units of SIZE, the larger of `held_growth` and the sum of what each process's peak has gained."""
    before = {}
    for process in (process for side in sides.values() for process in side):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before[process] = status_bytes(process, "VmRSS")
    held = held_growth(sides, work)
    return {
        name: max(held[name], sum(status_bytes(process, "VmHWM") - before[process] for process in side)) / SIZE
        for name, side in sides.items()
    }


def hold(data):
    """For long enough that a sample sees it."""
    time.sleep(0.2)
    return len(data)


def main(where):
    figures = {}
    works = {
        "argument": lambda pool, kind: pool.submit(hold, kind(b"x") * SIZE).result(),
        "result": lambda pool, kind: len(pool.submit(lambda: kind(b"x") * SIZE).result()),
    }
    for what, work in works.items():
        for kind in (bytes, bytearray):  # the second stands for an array, which may change while it travels
            with slurmkit.Executor(1, where=where) as pool:
                sides = both_sides(pool.submit(os.getpid).result(), where)
                own = {
                    name: [process.memory_full_info().uss / 2**20 for process in side] for name, side in sides.items()
                }
                figures["MiB of an idle worker"] = own["worker's side"][0]
                figures["MiB beside the worker"] = sum(own["worker's side"][1:])
                figures["MiB beside the driver"] = sum(own["driver's side"][1:])
                for side, times in growth(sides, lambda: work(pool, kind)).items():  # noqa: B023
                    figures[f"times a {kind.__name__} {what}, {side}"] = times
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
