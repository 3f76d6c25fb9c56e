"""What goes wrong around a local pool's tasks. The agent and the queue are those of every placement."""

import atexit
import concurrent.futures
import ctypes
import logging
import os
import pty
import signal
import subprocess
import sys
import time
import types
import weakref
from concurrent.futures.process import BrokenProcessPool

import pytest

import slurmkit
from slurmkit.pool import signals
from slurmkit.pool.agent import process, spawn
from slurmkit.pool.driver import dispatcher
from slurmkit.pool.wire import payload
from tests.pool.behaviour import Point, count_run, wait_until
from tests.pool.test_executor import python


def test_a_worker_that_cannot_restart_is_done_without_and_tried_again(monkeypatch, tmp_path, caplog):
    def meet(name):
        (tmp_path / name).touch()
        return wait_until(lambda: len(list(tmp_path.glob("met*"))) == 2)

    monkeypatch.setattr("slurmkit.pool.driver.outcomes.REST_SECONDS", 0.3)
    with slurmkit.Executor(2) as pool:
        healthy = pool.submit(lambda: count_run(tmp_path / "begun") and wait_until((tmp_path / "go").exists))
        wait_until((tmp_path / "begun").exists)
        pool.submit(int).result()
        with monkeypatch.context() as broken:
            broken.setattr(spawn, "python_command", lambda *_: ["false"])
            dying = pool.submit(lambda: count_run(tmp_path / "runs") == 1 and os._exit(1))
            wait_until(lambda: "going on with fewer workers" in caplog.text)
            (tmp_path / "go").touch()
            assert healthy.result() and dying.result() is False
        assert all(pool.map(meet, ["met1", "met2"]))
    assert (tmp_path / "begun").read_text() == "x" and pool.summary().retries == 1


def test_an_error_in_an_agents_thread_costs_a_retry_or_names_itself(monkeypatch):
    def fail(*_):
        raise RuntimeError("a bug")

    with slurmkit.Executor(1, retries=1) as pool:
        with monkeypatch.context() as broken:
            broken.setattr(process.WorkerProcess, "_gather", fail)
            with pytest.raises(slurmkit.WorkerLostError, match="a bug"):
                pool.submit(int).result(60)
        assert pool.submit(abs, -1).result(60) == 1
        monkeypatch.setattr(process.WorkerProcess, "_reply", fail)
        with pytest.raises(RuntimeError, match="a bug"):
            pool.submit(int).result(60)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_result_too_large_for_the_driver_fails_its_task_alone():
    done = python("""import psutil, resource, slurmkit
with slurmkit.Executor(1) as pool:
    pool.submit(int).result()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20), resource.RLIM_INFINITY))
    print(repr(pool.submit(bytes, 400 << 20).exception()), pool.submit(abs, -1).result(), pool.summary().retries)""")
    assert done.stdout.startswith("TransferError") and "more memory" in done.stdout, done.stderr
    assert done.stdout.endswith(" 1 0\n")


def test_a_payload_past_the_limit_is_refused_by_name(monkeypatch):
    def returns_too_much():
        payload.LIMIT_BYTES = 1 << 20
        return bytes(2 << 20)

    monkeypatch.setattr(payload, "LIMIT_BYTES", 1 << 20)
    with slurmkit.Executor(1) as pool:
        for future in (pool.submit(len, bytes(2 << 20)), pool.submit(returns_too_much)):
            with pytest.raises(slurmkit.TransferError, match=r"more than the limit.*a file's name"):
                future.result()
        assert list(pool.map(len, [bytes(600_000 + n) for n in range(40)])) == list(range(600_000, 600_040))


def test_without_retries_a_short_task_runs_at_most_once(tmp_path):
    def work(item):
        os.write(os.open(tmp_path / "runs", os.O_WRONLY | os.O_APPEND | os.O_CREAT), b"%d\n" % item)
        if item == 150:
            os._exit(1)

    with slurmkit.Executor(2, retries=0) as pool:
        futures = [pool.submit(work, item) for item in range(300)]
    assert [item for item, future in enumerate(futures) if future.exception()] == [150]
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(300))


def test_shutdown_cancels_the_tasks_that_are_handed_back_after_it(tmp_path):
    def work(item):
        return item == 0 and count_run(tmp_path / "begun") and wait_until((tmp_path / "go").exists)

    pool = slurmkit.Executor(1)
    concurrent.futures.wait([pool.submit(work, -1) for _ in range(50)])
    pool.submit(wait_until, (tmp_path / "queued").exists)
    futures = [pool.submit(work, item) for item in range(100)]
    (tmp_path / "queued").touch()
    wait_until((tmp_path / "begun").exists)
    pool.shutdown(wait=False, cancel_futures=True)
    wait_until(lambda: all(future.cancelled() for future in futures[1:]))
    (tmp_path / "go").touch()
    assert futures[0].result()


def test_a_task_that_reads_the_terminal_gets_an_error():
    program = """import fcntl, os, slurmkit, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
open("/dev/tty").close()
with slurmkit.Executor(1) as pool:
    for read in (input, lambda: open("/dev/tty").readline()):
        print(type(pool.submit(read).exception(60)).__name__)"""
    ours, theirs = pty.openpty()
    with open(ours), open(theirs):
        done = python(program, stdin=theirs)
    assert done.stdout == "EOFError\nOSError\n", done.stderr


def test_joblib_is_undisturbed_after_a_pool(tmp_path):
    program = """import joblib, numpy, slurmkit
with slurmkit.Executor(2) as pool:
    list(pool.map(abs, range(9)))
array = numpy.ones(1 << 20)
print(joblib.Parallel(2)(joblib.delayed(numpy.sum)(array) for _ in range(4)) == [1 << 20] * 4)"""
    done = python(program, env={**os.environ, "JOBLIB_TEMP_FOLDER": str(tmp_path), "TMPDIR": str(tmp_path)})
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("True\n", "", [])


def test_a_module_that_sets_up_its_own_logging_logs_each_record_once(tmp_path):
    (tmp_path / "library.py").write_text("""import logging
logger = logging.getLogger("library")
logger.addHandler(logging.StreamHandler())
def work():
    logger.warning("from the library")
    logging.basicConfig(filename="task.log", format="%(message)s")
    logging.warning("to the task's file")""")
    done = python("import library, slurmkit; slurmkit.Executor(1).submit(library.work).result()", cwd=tmp_path)
    assert (done.stderr, (tmp_path / "task.log").read_text()) == ("from the library\n", "to the task's file\n")


def test_a_handler_that_raises_does_not_break_the_pool():
    logger, handler = logging.getLogger("fragile"), logging.Handler()  # whose emit raises
    logger.addHandler(handler)
    with slurmkit.Executor(1) as pool:
        assert pool.submit(lambda: logging.getLogger("fragile").error("x") or 1).result() == 1
    logger.removeHandler(handler)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_warning_signal_is_forwarded_to_the_programs_that_handle_it_and_to_no_other(tmp_path):
    def work():
        line = "trap 'touch caught' USR1; touch ready; until [ -e caught ]; do sleep .1; done"
        with subprocess.Popen(["sleep", "600"]) as deaf:
            status = subprocess.call(["sh", "-c", line], cwd=tmp_path)
            survived = deaf.poll() is None
            deaf.kill()
        return status, survived

    with slurmkit.Executor(1, retries=0) as pool:
        pid, future = pool.submit(os.getpid).result(), pool.submit(work)
        wait_until((tmp_path / "ready").exists)
        signals.forward(signal.SIGUSR1, [pid])
        assert future.result(60) == (0, True)


def test_a_scripts_tasks_have_its_source_lines_and_can_pickle_its_classes(tmp_path):
    (tmp_path / "script.py").write_text("""import multiprocessing, pickle, slurmkit
class State:
    step = 3
def double(x):
    return 2 * x
def work():
    with multiprocessing.get_context("fork").Pool(1) as inner:
        return pickle.loads(pickle.dumps(State())).step, inner.map(double, [4])
def fail():
    return 1 / 0  # here
with slurmkit.Executor(1) as pool:
    print(pool.submit(work).result(), pool.submit(work).result(), pool.submit(fail).exception().__cause__)""")
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, timeout=60)
    assert printed.startswith("(3, [8]) (3, [8])")
    assert 'script.py", line 10, in fail' in printed and "# here" in printed


def test_a_fork_of_the_driver_can_leave_the_block():
    program = """import os, sys, slurmkit
with slurmkit.Executor(1) as pool:
    pool.submit(int).result()
    if not os.fork():
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), pool.submit(abs, -1).result())"""
    done = python(program)
    assert (done.returncode, done.stdout) == (0, "7 1\n")


def test_a_tasks_signal_handler_ends_with_it_and_a_modules_stays(tmp_path):
    (tmp_path / "warned.py").write_text("""import signal
def handler(*_): pass
def is_handled(): return [signal.getsignal(number) is handler for number in (signal.SIGUSR1, signal.SIGUSR2)]
def handle(): signal.signal(signal.SIGUSR1, handler); return is_handled()
signal.signal(signal.SIGUSR2, handler)""")
    program = """import slurmkit, warned
with slurmkit.Executor(1) as pool:
    print(pool.submit(warned.handle).result(), pool.submit(warned.is_handled).result())"""
    done = python(program, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "[True, True] [False, True]\n")


def test_what_c_code_prints_arrives_before_the_result(monkeypatch, capfd):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with slurmkit.Executor(1) as pool:
        pool.submit(lambda: ctypes.CDLL(None).puts(b"from C")).result()
        assert capfd.readouterr().out == "from C\n"


def test_a_fork_of_the_driver_cannot_submit():
    program = """import os, slurmkit
with slurmkit.Executor(1) as pool:
    if not os.fork():
        for give in (lambda: pool.submit(int), lambda: pool.map(abs, [1])):
            try:
                give()
            except RuntimeError as error:
                print("a pool of its own" in str(error), flush=True)
        os._exit(0)
    os.wait()"""
    assert python(program).stdout == "True\nTrue\n"


def test_exit_handlers_may_finish_and_one_that_is_killed_is_reported(monkeypatch, tmp_path, caplog):
    def leave_until_exit(seconds):
        atexit.register(lambda: (time.sleep(seconds), (tmp_path / str(seconds)).touch()))

    monkeypatch.setattr(process, "DEATH_SECONDS", 0.2)
    for seconds, limit in ((0.5, process.EXIT_SECONDS), (600, 0.3)):
        monkeypatch.setattr(process, "EXIT_SECONDS", limit)
        assert not caplog.text
        with slurmkit.Executor(1) as pool:
            pool.submit(leave_until_exit, seconds)
    assert os.listdir(tmp_path) == ["0.5"] and "was killed, as it had not ended 0.3 s after" in caplog.text


def test_a_lost_worker_is_a_broken_process_pool_to_ported_code():
    with slurmkit.Executor(1, retries=0) as pool, pytest.raises(BrokenProcessPool):
        pool.submit(os._exit, 1).result()


@pytest.mark.parametrize("blocked", ["callback", "output"])
def test_tasks_go_on_while_a_callback_or_the_output_is_blocked(blocked, tmp_path, monkeypatch):
    def block(*_):
        wait_until((tmp_path / "last").exists, 30)

    with slurmkit.Executor(1, retries=0) as pool:
        if blocked == "output":
            monkeypatch.setattr(sys, "stdout", types.SimpleNamespace(write=block, flush=int))
        first = pool.submit(lambda: wait_until((tmp_path / "go").exists) and (print(), time.sleep(0.5)))
        first.add_done_callback(block)
        for name in ("second", "last"):
            pool.submit((tmp_path / name).touch)
        (tmp_path / "go").touch()
        wait_until((tmp_path / "last").exists, 20)


def test_no_task_starts_while_much_output_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "UNPRINTED_BYTES", 1000)
    runs_at_each_write = []

    def write(_):
        time.sleep(0.1)  # in which all the tasks could run
        runs_at_each_write.append((tmp_path / "runs").stat().st_size)

    monkeypatch.setattr(sys, "stdout", types.SimpleNamespace(write=write, flush=int))
    with slurmkit.Executor(1) as pool:
        list(pool.map(lambda _: print("x" * 2000, count_run(tmp_path / "runs")), range(4), chunksize=1))
    assert runs_at_each_write == [1, 2, 3, 4]


def test_a_map_lets_go_of_each_result_as_it_is_taken():
    with slurmkit.Executor(1) as pool:
        results = pool.map(Point, range(10), chunksize=10)
        first = weakref.ref(next(results))
        assert first() is None and next(results).x == 1


def test_shared_memory_that_is_made_after_the_pool_outlives_its_workers():
    done = python("""import os, time, slurmkit
def read(name):
    from multiprocessing.shared_memory import SharedMemory
    return SharedMemory(name).size
with slurmkit.Executor(1, max_tasks_per_child=1) as pool:
    from multiprocessing.shared_memory import SharedMemory
    memory = SharedMemory(create=True, size=4096)
    print([time.sleep(0.2) or pool.submit(read, memory.name).result() for _ in range(3)])
memory.unlink()""")
    assert (done.stdout, done.stderr) == ("[4096, 4096, 4096]\n", "")
