"""What a pool must do in every placement. Each check takes a pool of two workers with one thread each.

pytest runs them locally. On a cluster, which has no pytest: python behaviour.py WHERE
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import io
import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import slurmkit

SCALE = 3


class Point:
    def __init__(self, x):
        self.x = x


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"at step {first}")
        self.second = second

    def throw(self):
        raise self


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class ExitsAsItLoads:
    def __reduce__(self):
        return sys.exit, (1,)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def count_run(path):
    """How many times this has been called with `path`."""
    with open(path, "a") as file:
        file.write("x")
        return file.tell()


def raised(action):
    try:
        action()
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")


def check_lambdas_globals_and_classes_travel(pool, folder):
    assert list(pool.map(lambda a, b: a * b * SCALE, [1, 2, 3], [4, 5])) == [12, 30]
    point = pool.submit(lambda point, fn: Point(point.x + fn), Point(1), fn=2).result()
    assert isinstance(point, Point) and point.x == 3
    assert list(pool.map(abs, [])) == []


def check_an_exception_has_its_remote_traceback_and_is_not_retried(pool, folder):
    def fails_remotely():
        count_run(folder / "runs")
        raise KeyError("é")

    error = pool.submit(fails_remotely).exception()
    assert type(error) is KeyError and error.args == ("é",)
    assert "in fails_remotely" in str(error.__cause__)
    assert (folder / "runs").read_text() == "x"
    error = pool.submit(NeedsTwo(1, 2).throw).exception()
    assert (type(error), str(error), error.second) == (NeedsTwo, "at step 1", 2)
    assert pool.submit(sys.exit, 3).exception().code == 3


def check_map_gives_every_result_before_a_failure(pool, folder):
    results = []
    error = raised(lambda: results.extend(pool.map(lambda x: 1 // (x - 3000), range(5000))))
    assert isinstance(error, ZeroDivisionError)
    assert results == [1 // (x - 3000) for x in range(3000)]


def check_what_cannot_travel_fails_alone(pool, folder):
    def raises(error):
        raise error()

    lock = threading.Lock()
    bad = [
        pool.submit(id, lock),
        pool.submit(id, Unloadable()),
        pool.submit(threading.Lock),
        pool.submit(Unloadable),
        pool.submit(ExitsAsItLoads),
        pool.submit(raises, lambda: ValueError(threading.Lock())),
        pool.submit(raises, lambda: ValueError(Unloadable())),
    ]
    good = pool.submit(abs, -1)
    assert [type(future.exception()) for future in bad] == [slurmkit.TransferError] * len(bad)
    assert good.result() == 1
    for function, item in (
        (str, lock),
        (str, Unloadable()),
        (lambda x: threading.Lock() if x is None else str(x), None),
    ):
        results = []
        mapped = pool.map(function, [*range(700), item, *range(700)])
        assert isinstance(raised(lambda: results.extend(mapped)), slurmkit.TransferError)  # noqa: B023
        assert results == list(map(str, range(700)))


def batch_of_this_task():
    """A handler that a task sets lasts until its batch ends."""
    if not hasattr(handler := signal.getsignal(signal.SIGURG), "batch"):
        handler = functools.partial(print)
        handler.batch = os.urandom(8)
        signal.signal(signal.SIGURG, handler)
    return handler.batch


def check_short_tasks_are_batched(pool, folder):
    results = list(pool.map(lambda item: (item, batch_of_this_task()), range(50_000)))
    assert [item for item, _ in results] == list(range(50_000))
    assert len({batch for _, batch in results}) < 500
    batches = pool.map(lambda _: batch_of_this_task(), range(7), chunksize=3)
    assert [len(list(chunk)) for _, chunk in itertools.groupby(batches)] == [3, 3, 1]


def check_long_tasks_among_short_ones_are_kept_apart(pool, folder):
    def meet(item):
        # Neighbours, and so in one batch; but neither can end until the other has begun.
        if item in (2000, 2001):
            count_run(folder / str(item))
            wait_until((folder / str(4001 - item)).exists)
        return item

    assert list(pool.map(meet, range(4000))) == list(range(4000))
    assert (folder / "2000").read_text() == (folder / "2001").read_text() == "x"


def check_printed_lines_arrive_whole_and_before_the_result(pool, folder):
    def chatter(item):
        for part in (f"<{item}", "é" * 40_000, ">\n"):
            sys.stdout.write(part)
            sys.stdout.flush()
        subprocess.run(f"echo child {item} >/dev/fd/2", shell=True, check=True)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        list(pool.map(chatter, range(20)))
        pool.submit(print, "no end", end="").result()
    assert sorted(out.getvalue().splitlines()) == sorted(["no end", *(f"<{n}{'é' * 40_000}>" for n in range(20))])
    assert sorted(err.getvalue().splitlines()) == sorted(f"child {n}" for n in range(20))


def check_a_running_task_is_heard(pool, folder):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        future = pool.submit(lambda: print("begun") or wait_until((folder / "heard").exists))
        wait_until(lambda: out.getvalue() == "begun\n")
    (folder / "heard").touch()
    assert future.result()


def check_cancel_timeouts_and_as_completed(pool, folder):
    busy = [pool.submit(wait_until, (folder / "go").exists) for _ in range(2)]
    wait_until(lambda: all(future.running() for future in busy))
    queued = pool.submit(count_run, folder / "ran")
    assert queued.cancel() and not busy[0].cancel()
    assert concurrent.futures.wait([queued], timeout=60).done == {queued}
    late = pool.map(count_run, [folder / "ran"], timeout=0.05)
    for action in (lambda: busy[0].result(0.05), lambda: next(late)):
        assert isinstance(raised(action), concurrent.futures.TimeoutError)
    (folder / "go").touch()
    assert set(concurrent.futures.as_completed(busy)) == set(busy)
    pool.submit(int).result()
    assert not (folder / "ran").exists()


def check_asyncio(pool, folder):
    async def gather():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, pow, n, 2) for n in range(4)))

    assert asyncio.run(gather()) == [0, 1, 4, 9]


def check_a_worker_knows_its_share(pool, folder):
    def look():
        child = subprocess.check_output([sys.executable, "-m", "slurmkit", "cpus"], text=True)
        return slurmkit.cpus(), int(child), os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]

    assert pool.submit(look).result() == (1, 1, "1", "1")


def check_a_killed_worker_costs_only_its_own_task_a_retry(pool, folder):
    def die(name, times):
        if times and count_run(folder / name) <= times:
            os.kill(os.getpid(), signal.SIGKILL)
        return name

    before, resolutions = pool.summary().retries, []
    twice, always = pool.submit(die, "twice", 2), pool.submit(die, "always", 99)
    always.add_done_callback(resolutions.append)
    assert twice.result() == "twice"
    assert isinstance(always.exception(), slurmkit.WorkerLostError) and "SIGKILL" in str(always.exception())
    results = []
    mapped = pool.map(lambda item: die("item", 99) if item == 1500 else item, range(1600))
    assert isinstance(raised(lambda: results.extend(mapped)), slurmkit.WorkerLostError)
    assert results == list(range(1500))
    assert (folder / "always").read_text() == (folder / "item").read_text() == "xxx"
    assert (pool.summary().retries - before, resolutions) == (6, [always])


def script(text, name="__main__"):
    """The globals of a script, whose functions travel by value."""
    scope = {"__name__": name}
    exec(text, scope)
    return scope


def check_a_result_that_cannot_be_loaded_fails_alone(pool, folder):
    def result(item):
        return Unloadable() if item == 1500 else Point(item) if item % 100 == 0 else item

    before, results = pool.summary().failed, []
    assert isinstance(raised(lambda: results.extend(pool.map(result, range(1600)))), slurmkit.TransferError)
    assert [getattr(each, "x", each) for each in results] == list(range(1500))
    futures = [pool.submit(result, item) for item in range(1400, 1600)]
    assert [item for item, future in enumerate(futures, 1400) if future.exception()] == [1500]
    assert pool.summary().failed - before == 2


def check_short_submitted_tasks_are_batched_and_share_no_argument(pool, folder):
    def count(seen):
        seen.append(1)
        return batch_of_this_task(), seen

    seen = []
    results = [future.result() for future in [pool.submit(count, seen) for _ in range(5000)]]
    assert len({batch for batch, _ in results}) < 2500
    assert all(seen == [1] for _, seen in results)


def check_submitted_tasks_behind_a_long_one_go_elsewhere_or_can_be_cancelled(pool, folder):
    def step(item):
        if item in (0, 1):
            count_run(folder / str(item))
            wait_until((folder / "go").exists)
        elif item > 0:
            count_run(folder / "ran")

    concurrent.futures.wait([pool.submit(step, -1) for _ in range(200)])  # so it counts as short
    busy = [pool.submit(wait_until, (folder / "queued").exists) for _ in range(2)]
    wait_until(lambda: all(future.running() for future in busy))
    futures = [pool.submit(step, item) for item in range(200)]
    (folder / "queued").touch()
    wait_until((folder / "1").exists)
    wait_until(lambda: [future.running() for future in futures] == [True] * 2 + [False] * 198)
    cancelled = sum(future.cancel() for future in futures)
    (folder / "go").touch()
    assert not concurrent.futures.wait(futures, timeout=60).not_done
    assert (folder / "0").read_text() == (folder / "1").read_text() == "x"
    assert count_run(folder / "ran") - 1 == 198 - cancelled


def check_a_global_that_a_task_sets_stays_until_the_driver_changes_it(pool, folder):
    scope = script("""
import functools, os, xml.dom.minidom
MODEL, CACHE, SCALE, MISSING = None, {}, 2, object()

@functools.cache
def cached():
    return os.urandom(8)

def load():
    global MODEL
    MODEL = MODEL or os.urandom(8)
    return MODEL, CACHE.setdefault("model", os.urandom(8)), cached()

def scaled(x, default=MISSING):
    return x * SCALE, default is MISSING, xml.dom.minidom.__name__
""")
    exec("again = lambda _: load()", scope)
    loaded = {pool.submit(scope["load"]).result() for _ in range(6)} | set(pool.map(scope["again"], range(6)))
    assert len(loaded) <= 2 and scope["MODEL"] is None
    for scope["SCALE"] in (2, 2, 2, 5, 2):
        assert pool.submit(scope["scaled"], 10).result() == (10 * scope["SCALE"], True, "xml.dom.minidom")
    scope["MODEL"], scope["CACHE"]["model"] = "the driver's", "its own"
    assert {pool.submit(scope["load"]).result()[:2] for _ in range(4)} == {("the driver's", "its own")}


def check_a_task_has_the_drivers_argv(pool, folder):
    assert pool.submit(lambda: sys.argv).result() == sys.argv


def check_log_records_reach_the_drivers_handlers(pool, folder):
    def work():
        logger = logging.getLogger("pipeline.stage")
        logger.debug("too fine")
        logger.info("read %d %s", 3, "é", extra={"sample": 7, "lock": threading.Lock()})
        try:
            raise KeyError("missing")
        except KeyError:
            logger.exception("gave up")

    logger, records = logging.getLogger("pipeline"), []
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        pool.submit(work).result()
    finally:
        logger.removeHandler(handler)
    assert [(record.name, record.levelname) for record in records] == [
        ("pipeline.stage", "INFO"),
        ("pipeline.stage", "ERROR"),
    ]
    assert (records[0].getMessage(), records[0].sample, records[0].funcName) == ("read 3 é", 7, "work")
    assert handler.format(records[1]).endswith("KeyError: 'missing'")


def check_output_with_no_newline_is_not_held(pool, folder):
    def draw(text, name):
        sys.stderr.write(text)
        sys.stderr.flush()
        wait_until((folder / name).exists)

    for name, text, shown in (("bar", "\r10%\r20%", 5), ("flood", "x" * (9 << 20), 8 << 20)):
        with contextlib.redirect_stderr(io.StringIO(newline="")) as err:
            future = pool.submit(draw, text, name)
            wait_until(lambda: err.tell() >= shown)  # noqa: B023
            (folder / name).touch()
            future.result()
        assert err.getvalue() == text + "\n"


def check_large_arguments_and_results_arrive_whole(pool, folder):
    data = os.urandom(1 << 20) * 23 + b"end"
    digests = [pool.submit(lambda data: hashlib.sha256(data).digest(), each) for each in (data, bytearray(data))]
    assert pool.submit(lambda: data[::-1]).result() == data[::-1]
    assert list(pool.map(lambda size: "é" * size, [1, 5 << 20, 2])) == ["é", "é" * (5 << 20), "éé"]
    assert {digest.result() for digest in digests} == {hashlib.sha256(data).digest()}


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    with slurmkit.Executor(2, where=sys.argv[1], linger=600) as pool:
        for check in CHECKS:
            with tempfile.TemporaryDirectory(dir=".") as folder:
                check(pool, Path(folder).resolve())
            print("passed", check.__name__)
