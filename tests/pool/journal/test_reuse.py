"""What a second run gets from the journal, and what it says."""

import asyncio
import functools
import logging
import multiprocessing
import os
import random
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import joblib
import numpy as np
import pytest

import slurmkit
from slurmkit.errors import BadValueError
from slurmkit.pool.journal import journal

RATE, TEXT = 1, None


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(globals(), "RATE", 1)


def pool_with(**options):
    return slurmkit.Executor(1, journal="journal", **options)


def run(work, **options):
    """Return what `work` does with a pool, how many tasks ran, and how many were reused."""
    with pool_with(**options) as pool:
        outcome = work(pool)
    return outcome, pool.summary().tasks, pool.summary().reused


def mapping(function, *iterables):
    return lambda pool: list(pool.map(function, *iterables))


def scaled(x, plus=0):
    return x * RATE + plus


def draw(*_):
    return random.SystemRandom().random()


def with_joblib(pool, function, items):
    with pool.as_joblib_backend():
        return joblib.Parallel()(joblib.delayed(function)(item) for item in list(items))


WAYS = {
    "submit": lambda pool, function, items: [each.result() for each in [pool.submit(function, x) for x in items]],
    "map": lambda pool, function, items: list(pool.map(function, items)),
    "generator": lambda pool, function, items: list(pool.map(function, (abs(x) for x in items))),
    "buffered": lambda pool, function, items: list(pool.map(function, items, buffersize=3)),
    "joblib": with_joblib,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_only_the_rest_runs_in_any_order_and_through_any_interface(way):
    assert run(mapping(scaled, range(0, 40, 2))) == (list(range(0, 40, 2)), 20, 0)
    items = random.Random(1).sample(range(40), 40)
    assert run(lambda pool: way(pool, scaled, items), threads_per_worker=2) == (items, 20, 20)
    assert run(mapping(scaled, range(40))) == (list(range(40)), 0, 40)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_equal_calls_are_as_many_tasks_and_keep_their_order(way):
    first, *counts = run(lambda pool: way(pool, draw, [0] * 20))
    second, *more = run(lambda pool: way(pool, draw, [0] * 30))
    assert (len(set(second)), second[:20], counts, more) == (30, first, [20, 0], [10, 20])


def test_a_loop_of_pools_is_warned_that_it_draws_the_same_numbers(caplog):
    for _ in range(2):
        run(lambda pool: [list(pool.map(function, [0, 0])) for function in (draw, scaled)])
    assert [line.split()[0] for line in caplog.messages] == [f"{__name__}.draw"]


@pytest.mark.parametrize("variables", [{"SLURM_ARRAY_TASK_ID": "{}"}, {"PMI_SIZE": "2", "PMI_RANK": "{}"}])
def test_the_tasks_of_an_array_and_ranks_do_not_share_results(monkeypatch, variables):
    draws = []
    for number in (0, 1, 0):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(number))
        draws += run(mapping(draw, [0]), where="local")[0]
    assert draws[0] == draws[2] != draws[1]


def test_the_order_of_keywords_counts_only_if_the_function_can_see_it():
    def work(pool, **keywords):
        return pool.submit(scaled, **keywords).result(), pool.submit(lambda **it: list(it), **keywords).result()

    run(functools.partial(work, x=1, plus=2))
    assert run(functools.partial(work, plus=2, x=1)) == ((3, ["plus", "x"]), 1, 1)


def fails_without_a_file(x):
    return x if x % 2 else os.stat("ready") and x


def test_threads_that_submit_at_once_get_each_their_own_result():
    def work(pool):
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda n: pool.submit(len, [[0]] * n).result(), range(1000, 1040)))

    assert [run(work) for _ in range(2)] == [(list(range(1000, 1040)), *counts) for counts in ((40, 0), (0, 40))]


def test_failures_are_not_kept():
    def work(pool):
        return [future.exception() is None for future in [pool.submit(fails_without_a_file, x) for x in range(4)]]

    assert run(work) == ([False, True] * 2, 4, 0)
    Path("ready").touch()
    assert run(work) == ([True] * 4, 2, 2)


def test_a_result_is_kept_as_it_arrived():
    def work(pool):
        future = pool.submit(list, "ab")
        future.add_done_callback(lambda done: done.result().append("later"))
        time.sleep(0.1)
        return future

    run(work)
    assert run(lambda pool: pool.submit(list, "ab").result()) == (["a", "b"], 0, 1)


def test_large_results_are_loaded_as_they_are_taken_and_are_writable():
    work = mapping(lambda n: np.full(2_000_000, n), range(4))
    run(work)
    arrays, *counts = run(work)
    arrays[3][0] = 9
    assert ([int(each[1]) for each in arrays], counts) == ([0, 1, 2, 3], [0, 4])


def test_one_line_says_what_changed_and_the_old_results_can_be_kept_or_had_again(caplog):
    run(mapping(scaled, range(5)))
    globals()["RATE"] = 2
    assert run(lambda pool: WAYS["submit"](pool, scaled, range(3))) == ([0, 2, 4], 3, 0)
    name = f"{__name__}.RATE"
    assert caplog.messages == [
        f"3 tasks of {__name__}.scaled run again, as {name} changed. "
        f"To keep the old results instead, stop now and give ignore_changes=['{name}']"
    ]
    caplog.clear()
    assert run(mapping(scaled, range(6)), ignore_changes=[name]) == ([0, 2, 4, 3, 4, 10], 1, 5)
    assert caplog.messages == [f"results of {__name__}.scaled reused despite a change to {name}: 2"]
    globals()["RATE"] = 1
    assert run(mapping(scaled, range(5))) == ([0, 1, 2, 3, 4], 0, 5)


def test_an_ignored_name_that_two_functions_have_does_not_mix_their_results():
    def both(functions, pool):
        return [list(pool.map(eval(text), [5])) for text in functions]

    run(functools.partial(both, ["lambda x: x + 1", "lambda x: x * 3"]))
    ignored = {"ignore_changes": [f"{__name__}.<lambda>"]}
    assert run(functools.partial(both, ["lambda x: 1 + x", "lambda x: 3 * x"]), **ignored) == ([[6], [15]], 0, 2)
    with pytest.raises(slurmkit.JournalError, match="covers all that tells them apart"):
        run(functools.partial(both, ["lambda x: -x", "lambda x: x + 1"]), **ignored)


def test_a_stage_may_delete_its_inputs_and_they_are_made_again_once_it_changes(caplog):
    def stages(pool):
        paths = [Path("a"), Path("b")]
        list(pool.map(Path.write_text, paths, "12"))
        return list(pool.map(lambda path: (scaled(int(path.read_text())), path.unlink())[0], paths))

    assert [run(stages) for _ in range(2)] == [([1, 2], 4, 0), ([1, 2], 0, 4)] and not caplog.messages
    globals()["RATE"] = 10
    with pytest.raises(FileNotFoundError):
        run(stages)
    assert "Run the script again" in caplog.messages[-1]
    assert run(stages) == ([10, 20], 4, 0)


def test_a_grid_search_fits_only_its_new_candidates():
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    def search(alphas, pool):
        with pool.as_joblib_backend():
            return GridSearchCV(Ridge(), {"alpha": alphas}, cv=2).fit(np.arange(8.0)[:, None], range(8)).best_params_

    assert run(functools.partial(search, [1, 2])) == ({"alpha": 1}, 4, 0)
    assert run(functools.partial(search, [0.5, 1, 2])) == ({"alpha": 0.5}, 2, 4)


def test_a_function_that_seems_renamed_is_told_of(caplog):
    run(mapping(abs, [1, 2]))
    run(mapping(str, [1, 2, 3]))
    assert caplog.messages[0].startswith("builtins.str is new to the journal, which has results of builtins.abs for 2")


def test_a_loop_that_changes_a_global_goes_on_without_a_word(caplog):
    def sweep(rates, pool):
        return [globals().update(RATE=rate) or list(pool.map(scaled, [1, 2])) for rate in rates]

    run(functools.partial(sweep, [1, 2]))
    assert run(functools.partial(sweep, [1, 2, 3])) == ([[1, 2], [2, 4], [3, 6]], 2, 4)
    assert not caplog.messages


def test_pruning_drops_only_what_is_out_of_date():
    run(lambda pool: [mapping(function, range(50))(pool) for function in (scaled, str)])
    globals()["RATE"] = 2
    assert run(lambda pool: (mapping(scaled, range(9))(pool), pool.prune_journal())[1]) == (0, 9, 0)
    journal._in_use_by_this_process.clear()  # as in a new run of the script
    assert run(lambda pool: (mapping(scaled, range(9))(pool), pool.prune_journal())[1]) == (50, 0, 9)
    assert run(lambda pool: (mapping(scaled, range(3))(pool), pool.prune_journal())[1]) == (0, 0, 3)
    assert run(lambda pool: [mapping(function, range(9))(pool) for function in (scaled, str)])[1:] == (0, 18)
    globals()["RATE"] = 1
    assert run(mapping(scaled, range(9)))[1:] == (9, 0)


def test_pruning_leaves_the_file_of_a_run_that_goes_on():
    with pool_with() as other:
        other.submit(scaled, 1).result()
        globals()["RATE"] = 2
        journal._in_use_by_this_process.clear()
        assert run(lambda pool: (pool.submit(scaled, 1).result(), pool.prune_journal()))[0] == (2, 0)
        other.submit(str, 1).result()
    assert run(mapping(str, [1]))[1:] == (0, 1)


def prepare(source, _lock=None):
    globals()["TEXT"] = source.read_text() if isinstance(source, Path) else source


def text(_):
    return TEXT


def test_the_initializer_counts_with_its_arguments_and_their_files():
    def texts(source):
        return run(mapping(text, range(3)), initializer=prepare, initargs=(source, multiprocessing.Lock()))

    assert [texts(source) for source in "aab"] == [(["a"] * 3, 3, 0), (["a"] * 3, 0, 3), (["b"] * 3, 3, 0)]
    outcomes = [(Path("in").write_text(contents), texts(Path("in")))[1] for contents in "ccd"]
    assert outcomes == [(["c"] * 3, 3, 0), (["c"] * 3, 0, 3), (["d"] * 3, 3, 0)]


@functools.cache
def reference(folder):
    return (folder / "reference").read_text()


def test_a_file_counts_for_the_tasks_that_got_it_from_a_cache():
    def work(pool):
        first = pool.submit(lambda folder: reference(folder) + "!", Path("data")).result()
        return [first, *pool.map(lambda folder, _: reference(folder), [Path("data")] * 2, range(2))]

    os.mkdir("data")
    outcomes = [(Path("data/reference").write_text(contents), run(work))[1] for contents in "aab"]
    assert outcomes == [(["a!", "a", "a"], 3, 0), (["a!", "a", "a"], 0, 3), (["b!", "b", "b"], 3, 0)]


def test_only_the_task_of_an_edited_input_runs_again_unless_its_folder_is_ignored(caplog):
    os.mkdir("data")
    paths = [Path("data", name) for name in "abc"]
    for path in paths:
        path.write_text("old")
    run(work := mapping(Path.read_text, paths))
    paths[0].write_text("new")
    assert run(work, ignore_changes=["data"]) == (["old"] * 3, 0, 3)
    assert run(work) == (["new", "old", "old"], 1, 2)
    assert "reused despite a change to data/a: 1" in caplog.messages[0] and "as data/a changed" in caplog.messages[1]


def read_slowly(path):
    contents = path.read_text()
    open("has read", "w").close()
    while not os.path.exists("edited"):
        time.sleep(0.01)
    return contents


def test_an_input_that_is_edited_while_its_task_runs_is_not_taken_for_an_output():
    def edit():
        while not os.path.exists("has read"):
            time.sleep(0.01)
        Path("in").write_text("new!")
        Path("edited").touch()

    Path("in").write_text("old")
    threading.Thread(target=edit, daemon=True).start()
    assert [run(mapping(read_slowly, [Path("in")]))[0] for _ in range(2)] == [["old"], ["new!"]]


@pytest.mark.parametrize("command", ["echo {x} >> {path}", "echo {x} > {path}", "mkdir -p {path}; echo > {path}/{x}"])
@pytest.mark.parametrize("way", ["submit", "map"])
def test_tasks_that_run_together_may_all_write_to_one_path(command, way):
    write = functools.partial(lambda path, x: os.system(command.format(path=path, x=x)), Path("out"))
    assert [run(lambda pool: WAYS[way](pool, write, range(5)))[1:] for _ in range(2)] == [(5, 0), (0, 5)]


def test_a_guess_at_what_a_program_wrote_is_warned_of(caplog):
    work = mapping(
        lambda path, word: os.system(word.format(path)), [Path("a"), Path("b")], ["echo >{}", "cd {}; echo >out"]
    )
    os.mkdir("b")
    Path("a").write_text("old")
    run(work)
    run(work)
    Path("b/new").touch()
    assert run(work)[1:] == (0, 2)
    assert [line.partition(",")[0] for line in caplog.messages] == ["a changed while its task ran", "b/new is new"]


def test_tasks_may_add_to_one_database_and_see_a_change_that_is_still_in_its_log():
    def ask(pool, *queries):
        return [pool.submit(query, Path("db"), text).result() for text in queries]

    query(Path("db"), "pragma journal_mode=wal")
    fill = ["create table t (x)", "insert into t values (1)", "insert into t values (2)"]
    assert [run(lambda pool: ask(pool, *fill))[1:] for _ in range(2)] == [(3, 0), (0, 3)]
    assert [run(lambda pool: ask(pool, "select sum(x) from t")) for _ in range(2)] == [
        ([[(3,)]], 1, 0),
        ([[(3,)]], 0, 1),
    ]
    with closing(sqlite3.connect("db", isolation_level=None)) as other:
        other.execute("update t set x = 5")
        assert run(lambda pool: ask(pool, "select sum(x) from t"))[0] == [[(10,)]]


def query(path, text):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(text).fetchall()


def test_the_driver_finds_each_submitted_tasks_own_output():
    def work(pool):
        return [pool.submit(Path.write_text, Path("out"), text).result() and Path("out").read_text() for text in "ab"]

    assert [run(work)[0] for _ in range(2)] == [["a", "b"]] * 2


def test_a_task_with_a_path_does_not_see_anothers_change_to_their_function():
    counting = functools.partial(lambda seen, path: seen.append(path) or len(seen), [])
    assert run(lambda pool: list(pool.map(counting, [Path("in")] * 50, chunksize=50)))[0] == [1] * 50


def test_a_folder_too_large_to_watch_is_warned_of(caplog):
    os.mkdir("many")
    for number in range(2001):
        Path(f"many/{number}").touch()
    with caplog.at_level(logging.WARNING):
        run(mapping(str, [Path("many")]))
    assert "will not notice a change in many, which has over 2000 files" in caplog.text


def test_what_has_no_contents_to_read_is_an_error_that_names_the_fix():
    out = np.memmap("out", mode="w+", shape=4)
    with multiprocessing.Manager() as manager, pool_with() as pool:
        with pytest.raises(slurmkit.TransferError, match=r"an array that tasks can write to.*pathlib\.Path"):
            pool.submit(len, out[1:]).result()
        results = pool.map(len, [[1], manager.list(), [2]])
        assert next(results) == 1
        with pytest.raises(
            slurmkit.TransferError, match=r"a ListProxy, which other processes can change\. Pass a copy"
        ):
            next(results)
    queue = multiprocessing.Queue()
    with pytest.raises(
        slurmkit.TransferError, match=r"initargs, which is or has a Queue.*ignore_changes=\['initargs'\]"
    ):
        pool_with(initializer=id, initargs=[queue])
    assert run(mapping(str, [1]), initializer=id, initargs=[queue], ignore_changes=["initargs"])[0] == ["1"]


@pytest.mark.parametrize(
    "options",
    [{"journal": True}, {"journal": ""}, {"journal": "j", "ignore_changes": "train"}, {"ignore_changes": ["train"]}],
)
def test_a_wrong_argument_is_refused_before_anything_is_made(options):
    with pytest.raises(BadValueError, match=r"journal|ignore_changes"):
        slurmkit.Executor(**options)
    assert not os.listdir()


ENDED = ["sh", "-c", ": srun; echo part; exit 138"]


def run_program(words):
    return subprocess.run(words, check=False, capture_output=True).stdout


def in_asyncio():
    async def work():
        await (await asyncio.create_subprocess_exec(*ENDED)).wait()

    asyncio.run(work())


def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as forks:
        forks.apply(subprocess.call, [ENDED])


def beside_a_server(words, stop):
    server = subprocess.Popen(["sh", "-c", "trap 'exit 143' TERM; echo; while :; do sleep 0.05; done"], stdout=-1)
    server.stdout.readline()
    run_program(words)
    stop(server)
    assert server.wait() == 143


def polled():
    process = subprocess.Popen(ENDED)
    while process.poll() is None:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (lambda: run_program(ENDED) + run_program(["true"]), "exit 138` exited with 138, which stands for SIGUSR1"),
        (lambda: run_program(["timeout", "60", *ENDED]), "SIGUSR1"),
        (lambda: os.system("exit 143"), "SIGTERM"),
        (lambda: os.popen(": srun; echo part; exit 138").read(), "SIGUSR1"),
        (lambda: run_program(["sh", "-c", ": mpirun; exit 255"]), "a lost step"),
        (lambda: run_program(["sh", "-c", ": mpirun; exit 15"]), "SIGTERM"),
        (in_asyncio, "SIGUSR1"),
        (in_a_fork, "SIGUSR1"),
        (polled, "SIGUSR1"),
        (lambda: beside_a_server(ENDED, lambda server: server.terminate()), "SIGUSR1"),
        (lambda: beside_a_server(["true"], lambda server: server.terminate()), None),
        (lambda: beside_a_server(["true"], lambda server: os.system(f"kill {server.pid}")), None),
        (lambda: os.system("sleep 60 & kill $!; wait $!"), None),
        (lambda: os.system("exit 15"), None),
        (lambda: os.system("exit 129"), None),
    ],
)
def test_a_task_whose_step_a_signal_has_ended_is_not_kept(monkeypatch, task, cause):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    for reused in (0, 0 if cause else 1):
        with slurmkit.Executor(1, where="local", journal="journal") as pool:
            error = pool.submit(task).exception()
        assert pool.summary().reused == reused
        assert isinstance(error, slurmkit.SlurmkitError) and cause in str(error) if cause else error is None
