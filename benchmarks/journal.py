"""The pool's journal beside joblib.Memory and executorlib's cache: python -m benchmarks.journal [WORD...]

Each figure is of a whole script in a new process, in a temporary folder. With words, only the parts whose names have
one of them. Exits 1 if a goal is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import slurmkit
from benchmarks.goals import report
from benchmarks.spread import spread

TASKS, WORKERS = 100_000, slurmkit.workers()
EXECUTORLIB_TASKS = 1000  # its time for more is in proportion at best, and would be most of an hour
SCRIPT = """import json, os, resource, time
def square(x): return x * x
def nap(x): return time.sleep(0.01)
def large(x): return bytes([x]) * 100_000_000
if __name__ == "__main__":
    {imports}
    began, items = time.perf_counter(), range({count})
    {body}
    print(json.dumps([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))
"""
CHECK = "assert results == [x * x for x in items]"
OURS = "from slurmkit import Executor", "with Executor({workers}, journal={journal!r}) as pool: "
WAYS = {
    "map": (OURS[0], OURS[1] + "results = list(pool.map(square, items))"),
    "submit": (OURS[0], OURS[1] + "results = [each.result() for each in [pool.submit(square, x) for x in items]]"),
    "joblib.Memory": (
        "import joblib",
        "cached = joblib.Memory({journal!r}, verbose=0).cache(square); results = [cached(x) for x in items]",
    ),
    "executorlib": (
        "from executorlib import SingleNodeExecutor",
        "with SingleNodeExecutor(max_workers={workers}, block_allocation=True, cache_directory={journal!r}) as pool: "
        "results = list(pool.map(square, items))",
    ),
}


def measure(folder, imports, body, count, journal="journal"):
    """Return the seconds and the driver's peak in MB."""
    with open(f"{folder}/script.py", "w") as file:
        file.write(SCRIPT.format(imports=imports, count=count, body=body.format(workers=WORKERS, journal=journal)))
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def write_and_resume(way, count):
    imports, body = WAYS[way]
    with tempfile.TemporaryDirectory() as folder:
        return [measure(folder, imports, f"{body}\n    {CHECK}" if count <= TASKS else body, count) for _ in range(2)]


def small_tasks():
    print(f"| {TASKS} small tasks | Writing, s | Resuming, s |\n|---|---|---|")
    seconds = {}
    for way in WAYS:
        count = EXECUTORLIB_TASKS if way == "executorlib" else TASKS
        seconds[way] = [each[0] * TASKS / count for each in write_and_resume(way, count)]
        print(f"| {way} | {seconds[way][0]:.2f} | {seconds[way][1]:.2f} |")
    return [
        (f"{what} by {way}, beside the best peer", seconds[way][at] / best, 0.1)
        for at, what in enumerate(("writing", "resuming"))
        for best in [min(seconds["joblib.Memory"][at], seconds["executorlib"][at])]
        for way in ("map", "submit")
    ]


def tasks_of_ten_milliseconds():
    ratios = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            body = OURS[1] + "list(pool.map(nap, items))"
            plain, journaled = (measure(folder, OURS[0], body, 1000, journal)[0] for journal in (None, "journal"))
            ratios.append(journaled / plain)
    return [("1000 tasks of 10 ms, beside no journal", statistics.median(ratios), 1.1)]


def a_million_tasks():
    tenth, whole = write_and_resume("map", TASKS), write_and_resume("map", 10 * TASKS)
    return [
        ("MB to resume a million tasks", whole[1][1], 300),
        ("writing a million, beside a tenth of them", whole[0][0] / tenth[0][0], 10),
        ("resuming a million, beside a tenth of them", whole[1][0] / tenth[1][0], 10),
    ]


def large_results(count=10):
    rows = []
    for _ in range(7):
        with tempfile.TemporaryDirectory() as folder:
            data, began = os.urandom(1000) * 100_000, time.perf_counter()
            with tempfile.TemporaryFile(dir=folder) as file:
                file.writelines([data] * count)
                os.fsync(file.fileno())
                disk = time.perf_counter() - began
            body = OURS[1] + "sum(map(len, pool.map(large, items)))"
            rows.append((disk, *(measure(folder, OURS[0], body, count, journal)[0] for journal in (None, "journal"))))
    for name, seconds in zip(("writing and syncing as much", "the pool with no journal", "with one"), zip(*rows)):
        print(f"{count} results of 100 MB, {name}: {spread(seconds)} s")
    added = statistics.median((journaled - plain) / disk for disk, plain, journaled in rows)
    return [("the time that storing results of 100 MB adds, beside writing as much", added, 2)]


def main(words):
    parts = (small_tasks, tasks_of_ten_milliseconds, a_million_tasks, large_results)
    chosen = [part for part in parts if not words or any(word in part.__name__ for word in words)]
    return report(*(goal for part in chosen for goal in part()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
