"""`Executor.options`, retries on exceptions, and maps that go on past them. tests/cluster has the memory limits."""

import concurrent.futures
import gc
import os
import signal
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.errors import BadValueError
from slurmkit.pool.agent.memory_watch import Candidate, choose_victim
from slurmkit.pool.driver import dispatcher
from slurmkit.pool.options import Options
from slurmkit.pool.placements.job_set import JobRequest
from slurmkit.pool.request import Size
from slurmkit.pool.run.size_comment import split_size_comment
from tests.command import run_slurmkit


@pytest.fixture(autouse=True)
def small_node(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURMKIT_CPUS", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(dispatcher, "PAUSE_RANGE_SECONDS", (0.2, 1))
    monkeypatch.chdir(tmp_path)


def runs_of(name):
    """Note a run, and return the times of all so far."""
    with open(str(name), "a+") as file:
        print(time.time(), file=file)
        file.seek(0)
        return list(map(float, file))


def test_a_task_sees_its_own_size_and_the_next_sees_the_pools():
    def look():
        names = "OMP_NUM_THREADS", "PYTHON_CPU_COUNT", "CUDA_VISIBLE_DEVICES"
        return slurmkit.memory() >> 20, slurmkit.gpus(), *map(os.environ.get, names)

    with slurmkit.Executor(1, memory_per_worker="200M") as pool:
        big = pool.options(cpus=2, memory="1G")
        seen = [each.submit(look).result() for each in (pool, big, big.options(gpus=1), pool.options(gpus=0), pool)]
        assert isinstance(big, concurrent.futures.Executor) and big.max_workers == 1
    own = 200, 2, "1", None, "4,5"
    assert seen == [own, (1024, 2, "2", "2", "4,5"), (1024, 1, "2", "2", "4"), (200, 0, "1", "2", ""), own]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 3}, "cpus=3 cannot be met: this process has at most 2 CPUs"),
        ({"gpus": 3}, "gpus=3 cannot be met"),
        ({"memory": "1P"}, "memory=1 PiB cannot be met"),
        ({"memory": 40}, "memory=40 has no unit"),
        ({"cpus": 0.5}, "cpus"),
        ({"timeout": 0}, "timeout=0"),
        ({"retries": -1}, "retries"),
        ({"retry_on": "OSError"}, "must be a class of exception"),
    ],
)
def test_a_request_that_cannot_be_met_fails_at_once(options, message):
    with slurmkit.Executor(1) as pool, pytest.raises(ValueError, match=message):
        pool.options(**options)


def test_a_timeout_and_retries_are_for_the_tasks_that_ask():
    def die(name):
        runs_of(name)
        os.kill(os.getpid(), signal.SIGKILL)

    with slurmkit.Executor(2, retries=1) as pool:
        late, patient = pool.options(timeout=0.2).submit(time.sleep, 60), pool.submit(time.sleep, 1)
        errors = [each.submit(die, name).exception() for name, each in enumerate([pool, pool.options(retries=0)])]
        assert "after 0.2 s" in str(late.exception()) and patient.result() is None
    assert [len(runs_of(name)) - 1 for name in (0, 1)] == [2, 1]
    assert all(type(error) is slurmkit.WorkerLostError and "seen to use" not in str(error) for error in errors)


def test_only_the_calls_that_raise_a_listed_class_run_again_after_a_growing_pause():
    class FlakyError(ConnectionError):
        pass

    def fetch(number, seen):
        seen.append(number)
        if len(runs_of(number)) <= {7: 2, 8: 9}.get(number, 0):
            raise FlakyError(number)
        return len(seen) // (number != 9)

    with slurmkit.Executor(2) as pool:
        found = list(pool.options(retry_on=OSError).map(fetch, range(40), [[]] * 40, return_exceptions=True))
    assert list(map(type, found[7:10])) == [int, FlakyError, ZeroDivisionError] and found.count(1) == 38
    first, second, third, _ = runs_of(7)
    assert second - first >= 0.2 and third - second >= 0.4
    assert [len(runs_of(number)) - 1 for number in (8, 9)] == [3, 1]
    assert (pool.summary().retries, pool.summary().failed) == (4, 2)


def test_a_timeout_can_be_retried():
    with slurmkit.Executor(1) as pool:
        patient = pool.options(timeout=0.3, retry_on=TimeoutError)
        assert patient.submit(lambda: time.sleep(60) if len(runs_of("a")) == 1 else "done").result() == "done"


@pytest.mark.parametrize("journal", [None, "journal"])
@pytest.mark.parametrize("way", ["list", "generator", "buffered"])
def test_a_map_goes_on_past_every_kind_of_failure(journal, way):
    def work(item):
        return os._exit(1) if item == 2 else threading.Lock() if item == 3 else 12 // item

    items = [1, 0, threading.Lock(), 2, 3, 4]
    for _ in range(2 if journal else 1):
        with slurmkit.Executor(2, retries=0, journal=journal) as pool:
            given, more = iter(items) if way == "list" else (item for item in items), {"chunksize": 1}
            more = {"buffersize": 2} if way == "buffered" else more
            first, *errors, last = pool.options(cpus=1).map(work, given, return_exceptions=True, **more)
        names = [type(error).__name__ for error in errors]
        assert (first, last) == (12, 3)
        assert names == ["ZeroDivisionError", "TransferError", "WorkerLostError", "TransferError"]
    assert pool.summary().reused == (2 if journal else 0)


@pytest.mark.parametrize("buffersize", [None, 2])
def test_a_broken_pool_is_still_raised(buffersize):
    with slurmkit.Executor(1, initializer=lambda: 1 / 0) as pool, pytest.raises(slurmkit.WorkerStartError):
        list(pool.map(abs, range(3), return_exceptions=True, buffersize=buffersize))


def test_a_view_waits_for_its_own_tasks_and_keeps_the_pool_open():
    pool = slurmkit.Executor(2)
    other = pool.submit(lambda: [time.sleep(0.01) for _ in iter(lambda: os.path.exists("go"), True)] and None)
    with pool.options(memory="50M") as view:
        own = view.submit(time.sleep, 0.3)
    assert own.done() and not other.done()
    runs_of("go")
    del pool
    gc.collect()
    assert view.submit(abs, -1).result() == 1


def test_the_summary_has_each_functions_peak_even_if_it_was_brief():
    def fill(mib):
        return len(b"x" * (mib << 20))

    def in_a_program():
        return os.system("""python -c 'import time; a = b"x" * (150 << 20); time.sleep(0.5)'""")

    with slurmkit.Executor(1) as pool:
        pool.submit(fill, 80).result()
        pool.submit(in_a_program).result()
    (large, large_bytes), (small, small_bytes) = pool.summary().peak_bytes.items()
    assert large.endswith("in_a_program") and 150 <= large_bytes >> 20 < 200
    assert small.endswith("fill") and 80 <= small_bytes >> 20 < 120
    assert f"next time ask for --mem={pool.summary().suggested_memory}" in str(pool.summary())


@pytest.mark.parametrize(
    ("candidates", "ends_everything", "victim"),
    [
        ([(900, 100, 3600, True), (300, 100, 1, True)], False, 1),  # the least work is lost
        ([(900, 100, 3600, True), (300, 500, 1, True)], False, 0),  # the other keeps to its request
        ([(900, 100, 9, True), (1, 0, 0.001, True)], False, 0),  # the other would free nothing
        ([(900, 100, 1, False), (300, 500, 9, True)], False, 1),
        ([(900, 100, 1, False), (300, 100, 1, False)], False, None),
        ([(900, 100, 1, True)], False, None),
        ([(900, 100, 1, False)], True, 0),
    ],
)
def test_which_task_is_ended(candidates, ends_everything, victim):
    assert choose_victim([Candidate(*each) for each in candidates], 50, ends_everything) == victim


@pytest.mark.parametrize(
    ("words", "size", "options"),
    [
        (["-c", "4", "--mem-per-cpu=1G", "-t5"], Size(8, 2 << 30), ["--cpus-per-task=8", "--mem=2048M", "-t5"]),
        (["-Oc4", "--mem", "3G"], Size(8), ["--cpus-per-task=8", "--overcommit", "--mem", "3G"]),
        (["--gres=nic,gpu:a100:1"], Size(1, None, 2), ["--cpus-per-task=1", "--gres=nic,gpu:a100:2"]),
        (["-G", "v100:1"], Size(1, None, 2), ["--cpus-per-task=1", "--gres=gpu:v100:2"]),
        (["--gres=nic,gpu:1"], Size(1, None, 0), ["--cpus-per-task=1", "--gres=nic"]),
        (["-G1", "--mem-per-gpu=5G"], Size(1, None, 0), ["--cpus-per-task=1"]),
        (["--gres=gpu:1"], Size(2), ["--cpus-per-task=2", "--gres=gpu:1"]),
        ([], Size(2, 1 << 30, 0.5), ["--cpus-per-task=4", "--mem=2048M", "--gres=gpu:1"]),
    ],
)
def test_a_size_replaces_the_sbatch_options_that_say_otherwise(words, size, options):
    assert JobRequest(Options(sbatch=words)).resized(size, None).sbatch[3:] == options


@pytest.mark.parametrize(
    ("line", "command", "options"),
    [
        ("a  # slurmkit: cpus=8 memory=40G gpus=1", "a", {"cpus": 8, "memory": "40G", "gpus": 1}),
        ("a;#SLURMKIT : timeout = 60, retries=0 # why", "a;", {"timeout": 60, "retries": 0}),
        ("a # sample 7 # slurmkit: cpus=2", "a # sample 7", {"cpus": 2}),
        ("echo 'b # slurmkit: cpus=2' \"c # slurmkit: cpus=2\" d#slurmkit:cpus=2", None, {}),
        ("a # big; slurmkit cpus=2 # slurmkit: gpus=1", "a # big", {"cpus": 2, "gpus": 1}),
        ("# slurmkit run --retries=0 todo", None, {}),
        ("a # slurmkit: this one is slow", None, {}),
    ],
)
def test_a_lines_size_comment(line, command, options):
    assert split_size_comment(line.encode()) == ((command or line).encode(), options)


@given(st.lists(st.sampled_from([*"a '\"\\#=;\xff", "# slurmkit:", "cpus", "gpus=", "memory=", "2", "nan", "1G"])))
def test_any_comment_is_read_or_refused(pieces):
    line = "".join(pieces).encode("latin-1")
    try:
        command, options = split_size_comment(line)
    except BadValueError:
        assert b"# slurmkit:" in line
    else:
        assert line.startswith(command) and (command == line or options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("true # slurmkit: mem=4G", "line 2: its comment has 'mem', but it takes only cpus, memory"),
        ("true # slurmkit: memory=4000", "line 2: memory='4000' has no unit"),
        ("true # slurmkit: cpus=3", "line 2: cpus=3 cannot be met"),
        ("# slurmkit: cpus=2", "line 2: a size is for one line"),
    ],
)
def test_a_bad_size_stops_the_run_before_any_line(tmp_path, line, message):
    (tmp_path / "todo").write_text(f"touch ran\n{line}\n")
    done = run_slurmkit("run", "todo")
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "ran").exists()


def test_lines_get_their_sizes_and_a_new_size_is_not_a_new_command(tmp_path):
    for cpus, printed in ((2, ["1", "2"]), (1, [])):
        (tmp_path / "todo").write_text(f"echo $OMP_NUM_THREADS\necho ${{OMP_NUM_THREADS}}  # slurmkit: cpus={cpus}\n")
        done = run_slurmkit("run", "--resume", "todo")
        assert (done.returncode, sorted(done.stdout.split())) == (0, printed)


def test_a_failed_line_is_retried_on_request(tmp_path):
    lines = "echo >>a; [ $(wc -l <a) = 2 ]", "echo >>b; exit 3", "echo >>c; exit 75"
    (tmp_path / "todo").write_text("\n".join(lines))
    done = run_slurmkit("run", "--retry-failed", "--retries=1", "todo")
    assert done.returncode == 1 and "1 of 3 lines failed" in done.stderr and "exited with status 3" in done.stderr
    assert [len((tmp_path / name).read_text()) for name in "abc"] == [2, 2, 1]


def test_lines_that_differ_only_in_their_size_are_resumed_apart(tmp_path):
    line = "test -e ok -o $OMP_NUM_THREADS = 2 && echo $OMP_NUM_THREADS  # slurmkit: cpus={}\n"
    (tmp_path / "todo").write_text(line.format(1) + line.format(2))
    assert run_slurmkit("run", "todo").stdout == "2\n"
    (tmp_path / "ok").touch()
    assert run_slurmkit("run", "--resume", "todo").stdout == "1\n"


@pytest.mark.parametrize("whole", [False, True])
def test_cancelling_at_shutdown_ends_the_retries(monkeypatch, whole):
    monkeypatch.setattr(dispatcher, "PAUSE_RANGE_SECONDS", (600, 600))
    with slurmkit.Executor(1) as pool:
        view = pool.options(retry_on=KeyError)
        future = view.submit(lambda: {}[len(runs_of("a"))])
        pool.submit(int).result()
        (pool if whole else view).shutdown(cancel_futures=True)
    assert isinstance(future.exception(), concurrent.futures.CancelledError) and len(runs_of("a")) == 2


def test_a_map_pauses_a_generator_whose_items_would_fill_the_driver(monkeypatch):
    monkeypatch.setattr("slurmkit.pool.driver.pool.memory_share", lambda _: 40 << 20)
    ahead = []

    def items():
        for number in range(12):
            ahead.append(number - len(os.listdir()))
            yield bytearray([number]) * (2 << 20)

    def work(data):
        time.sleep(0.05)
        return len(runs_of(data[0]))

    with slurmkit.Executor(1) as pool:
        assert list(pool.map(work, items())) == [1] * 12
    assert max(ahead) <= 5
