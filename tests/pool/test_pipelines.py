"""Initializers, timeouts, joblib and dask on a local pool, and the arguments that a pool refuses."""

import functools
import os
import signal
import threading
import time

import joblib
import numpy as np
import pytest

import slurmkit
from slurmkit.pool.agent.timeout import TaskClock
from tests.pool.behaviour import count_run
from tests.pool.pipelines import CHECKS
from tests.pool.test_executor import python


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_options(check, tmp_path):
    check(functools.partial(slurmkit.Executor, where="local"), tmp_path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("task_timeout", [-1, 0, float("nan"), "5", True]),
        ("gpus_per_worker", [-1, 1.5, float("inf"), float("nan"), "1", True, 1e-9, 999]),
        ("max_tasks_per_child", [0, -1, 1.5, "2"]),
        ("initargs", ["model.pt", 3]),
        ("initializer", [3]),
        ("release_nodes", ["no", None]),
    ],
)
def test_bad_arguments_are_refused_at_once_by_name(name, values):
    for value in values:
        with pytest.raises(TypeError if name == "initializer" else ValueError, match=f"^{name}="):
            slurmkit.Executor(where="local", **{name: value})


def test_initargs_that_cannot_be_pickled_are_refused_at_once():
    with pytest.raises(slurmkit.TransferError, match="initializer or initargs cannot be pickled"):
        slurmkit.Executor(where="local", initializer=print, initargs=(threading.Lock(),))


def test_an_initializer_that_keeps_crashing_breaks_the_pool_but_one_crash_charges_no_task(tmp_path):
    def crash_at_first(times):
        if count_run(tmp_path / str(times)) <= times:
            os.kill(os.getpid(), signal.SIGKILL)

    with slurmkit.Executor(1, where="local", initializer=crash_at_first, initargs=(2,)) as pool:
        assert pool.submit(abs, -1).result() == 1
    assert pool.summary().retries == 0
    with slurmkit.Executor(1, where="local", initializer=crash_at_first, initargs=(3,)) as pool:
        assert "workers die in the initializer" in str(pool.submit(abs, -1).exception())


def test_a_scripts_initializer_sets_its_globals():
    program = """import slurmkit
model = None
def load(name):
    global model, extra
    model, extra = name, 1
with slurmkit.Executor(2, initializer=load, initargs=("big",), max_tasks_per_child=2) as pool:
    print({*pool.map(lambda _: (model, extra), range(9))}, model)"""
    assert python(program).stdout == "{('big', 1)} None\n"


def test_a_process_that_has_done_its_tasks_ends_as_a_program_does(capfd):
    def say_goodbye_later():
        import atexit

        atexit.register(print, "goodbye")

    with slurmkit.Executor(1, where="local", max_tasks_per_child=1) as pool:
        pool.submit(say_goodbye_later).result()
        assert capfd.readouterr().out == "goodbye\n"


def test_only_the_task_itself_is_timed():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1,)

    with slurmkit.Executor(1, where="local", task_timeout=0.4, initializer=time.sleep, initargs=(1,)) as pool:
        assert pool.submit(str, SlowToLoad()).result() == "None"


def test_the_clock_restarts_for_each_task_and_stands_still_in_a_suspended_job():
    clock = TaskClock(3)
    assert not any(clock.is_overdue(task, now) for now, task in enumerate([0, 0, 0, 0, 0, 1, 1, 1, 2, 2]))
    assert [clock.is_overdue(2, now) for now in (5000, 5001)] == [False, True]


def test_joblib_uses_a_pool_of_one_worker_and_hears_that_a_pool_has_closed():
    with slurmkit.Executor(1, where="local") as pool, pool.as_joblib_backend():
        assert joblib.Parallel(n_jobs=-1)([joblib.delayed(os.getpid)()]) != [os.getpid()]
    with pool.as_joblib_backend(), pytest.raises(RuntimeError, match="after shutdown"):
        joblib.Parallel(n_jobs=-1)([joblib.delayed(os.getpid)()])


JOBLIB_PROGRAM = """
import calendar, threading, joblib, slurmkit
from joblib import Parallel, delayed
from sklearn.utils import parallel as sklearns

cfg, RATE, rates = {}, None, list(range(60))

def train(cfg): return cfg["lr"]
def read(): return RATE, cfg["lr"], calendar.firstweekday()
def grow(items): items.append(0); return len(items)
def with_rate(rate): cfg["lr"] = rate; return cfg
def remember(rate): cfg["last"] = rate; return cfg

def changing(delayed, function, *args):
    global RATE
    for RATE in rates:
        cfg["lr"] = RATE
        calendar.setfirstweekday(RATE % 7)
        yield delayed(function)(*args)

def same(got, expected): assert got == expected, got

with slurmkit.Executor(2) as pool, pool.as_joblib_backend():
    for options in ({}, {"batch_size": 10}, {"pre_dispatch": "all"}, {"return_as": "generator"}):
        run = Parallel(n_jobs=-1, **options)
        same(list(run(changing(delayed, train, cfg))), rates)
        same(list(run(changing(delayed, read))), [(rate, rate, rate % 7) for rate in rates])
        same(list(run(delayed(train)(with_rate(rate)) for rate in rates)), rates)
        same(list(run(delayed(train)(cfg) for cfg["lr"] in rates)), rates)
        same(list(run(delayed(lambda: rate)() for rate in rates)), rates)
        stepped = (delayed(lambda x, y: (x, y, cfg["lr"]))(with_rate(x // 7) and x, y="a") for x in rates)
        same(list(run(stepped)), [(x, "a", x // 7) for x in rates])
        shared = []
        same(list(run(joblib.delayed(grow)(shared) for _ in rates)), [1] * len(rates))
        same([each["last"] for each in run(delayed(remember)(rate) for rate in rates)], rates)
    with sklearns.Parallel(n_jobs=-1) as run:
        same([run(changing(sklearns.delayed, train, cfg)) for _ in range(2)], [rates] * 2)
    same(list(pool.map(lambda get: get(), (lambda: rate for rate in rates))), rates)
    for calls in ([delayed(id)(threading.Lock())], (delayed(id)(threading.Lock()) for _ in rates)):
        try:
            Parallel(n_jobs=-1)(calls)
        except slurmkit.TransferError as error:
            print("cannot be pickled" in str(error))
"""


def test_each_of_joblibs_calls_sees_what_there_was_when_it_was_yielded():
    done = python(JOBLIB_PROGRAM)
    assert done.stdout == "True\nTrue\n"
    assert ["both reading calls and giving results" in line for line in done.stderr.splitlines()] == [True]


@pytest.mark.parametrize(
    ("call", "change", "warning"),
    [
        ("delayed(lambda x: BEST)(x)", "BEST += 1", "the global 'BEST' changed while joblib"),
        ("delayed(len)(shared)", "shared.append(0)", "an object that the tasks share changed while joblib"),
        ("delayed(shared.count)(abs(x))", "shared.append(0)", "an object that the tasks share changed while joblib"),
        ("delayed(len)(rows[x])", "rows[index].append(0); BEST += 1", ""),
    ],
)
def test_a_loop_over_joblibs_results_that_changes_what_later_calls_use_is_warned_of(call, change, warning):
    done = python(f"""
import slurmkit
from joblib import Parallel, delayed

BEST, shared, rows = 0, [], [[] for _ in range(400)]
with slurmkit.Executor(2) as pool, pool.as_joblib_backend():
    for index, _ in enumerate(Parallel(-1, batch_size=1, return_as="generator")({call} for x in range(400))):
        {change}
print(index)
""")
    assert (done.stdout, len(done.stderr.splitlines())) == ("399\n", bool(warning)) and warning in done.stderr


def test_all_of_joblibs_calls_have_the_settings_of_the_callers_thread():
    program = """
import decimal, numpy as np, sklearn, slurmkit
from joblib import Parallel, delayed

def read(_): return decimal.getcontext().prec, np.geterr()["divide"], sklearn.get_config()["assume_finite"]

with slurmkit.Executor(2) as pool, pool.as_joblib_backend(), Parallel(-1) as run:
    decimal.getcontext().prec = 50
    with np.errstate(all="raise"), sklearn.config_context(assume_finite=True):
        print(*{*run(delayed(read)(x) for x in range(40)), *run(delayed(read)(abs(x)) for x in range(40))})
    print(*set(run(delayed(read)(x) for x in range(40))))
"""
    done = python(program)
    assert (done.stdout, done.stderr) == ("(50, 'raise', True)\n(50, 'warn', False)\n", "")


def test_under_joblib_a_mapped_array_is_its_file(tmp_path):
    def fill(part, value):
        part[:] = value
        getattr(part, "flush", int)()

    np.save(tmp_path / "out.npy", np.zeros((4, 6)))
    out, expected = np.load(tmp_path / "out.npy", mmap_mode="r+"), np.zeros((4, 6))
    parts = [np.s_[0], np.s_[1:, ::-2], np.s_[3:, 2:3]]
    with slurmkit.Executor(1, where="local") as pool, pool.as_joblib_backend():
        for value, part in enumerate(parts, 1):
            joblib.Parallel()([joblib.delayed(fill)(out[part] if value < 3 else np.asarray(out)[part], value)])
            expected[part] = value
        with pytest.raises(ValueError, match="read-only"):
            joblib.Parallel()([joblib.delayed(fill)(np.load(tmp_path / "out.npy", mmap_mode="r"), 9)])
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)


def test_joblibs_initializer_runs_once_in_each_process_and_an_unset_n_jobs_is_the_whole_pool():
    def initialize(name):
        os.environ["PREPARED"] = os.environ.get("PREPARED", "") + name

    with slurmkit.Executor(2, where="local") as pool, pool.as_joblib_backend():
        parallel = joblib.Parallel(initializer=initialize, initargs=("x",), batch_size=1)
        assert set(parallel(joblib.delayed(os.getenv)("PREPARED") for _ in range(20))) == {"x"}
        assert joblib.effective_n_jobs(None) == 2
