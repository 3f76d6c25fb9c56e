"""Tasks that use pandas and scikit-learn get what plain calls do."""

import json
import math
import statistics
import subprocess
import sys

import pytest

import slurmkit

PROGRAM = """
import pandas as pd, sklearn, slurmkit, warnings

TABLE = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})

def double(table):
    table["a"] = table["a"] * 2
    return int(TABLE["a"].sum())

def settings():
    return pd.get_option("display.precision"), sklearn.get_config()["assume_finite"]

with slurmkit.Executor(1) as pool:
    print([pool.submit(double, TABLE).result() for _ in range(2)], list(pool.map(double, [TABLE, TABLE.copy(), TABLE])))
    with pd.option_context("display.precision", 2), sklearn.config_context(assume_finite=True):
        print(pool.submit(settings).result())
    print(pool.submit(settings).result())
    pd.options.display.float_format = lambda number: f"{number:.1f}!"
    getattr(pd, "set_" + "option")("display.colheader_justify", "left")
    print(pool.submit(lambda: (str(pd.Series([0.25])).split()[1], pd.options.display.colheader_justify)).result())
    for least in (0, 1):
        print(pool.submit(lambda text: len(TABLE.query(text)), "a > @least").result())
    from sklearn.ensemble import GradientBoostingRegressor as Model  # it keeps a generator, which is not warned of
    list(pool.map(Model.predict, [Model(n_estimators=1, random_state=0).fit([[0], [1]], [0, 1])] * 2, [[[0]]] * 2))
    warnings.filterwarnings("ignore")
    pool.submit(warnings.warn, "careful").result()
"""


def test_a_data_frame_is_one_object_with_its_global_and_options_travel():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout.splitlines() == ["[6, 6] [6, 3, 6]", "(2, True)", "(6, False)", "('0.2!', 'left')", "2", "1"]
    assert not done.stderr


@pytest.fixture
def patched_before(monkeypatch):
    monkeypatch.setattr("json.JSONEncoder.item_separator", ";")
    monkeypatch.setattr(statistics, "mean", max)


@pytest.mark.parametrize(("target", "value"), [("math.tau", 3)])
def test_a_task_sees_the_patches_of_a_fixture_and_of_a_parameter(patched_before, monkeypatch, target, value):
    monkeypatch.setattr(target, value)
    with slurmkit.Executor(1) as pool:
        future = pool.submit(lambda: (json.JSONEncoder().encode([1, 2]), statistics.mean([1, 3]), math.tau))
        assert future.result() == ("[1;2]", 3, 3)


STYLES = """
import canvas

class _Style:
    _set = staticmethod(canvas.options.update)
    def __enter__(self): self._set(colour="grey")
    def __exit__(self, *_): self._set(colour="white")

def dark(): return _Style()
"""


def run_in(folder, program, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-c", f"import sys, slurmkit; sys.path.append('site-packages')\n{program}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=True)


@pytest.mark.parametrize(("task", "warnings"), [("canvas.options['colour']", 1), ("json.dumps(1)", 0)])
def test_a_librarys_block_that_may_change_a_library_of_the_tasks_is_warned_of(tmp_path, task, warnings):
    program = f"""import canvas, json, styles
with slurmkit.Executor(1) as pool, styles.dark():
    pool.submit(lambda: {task}).result()
"""
    files = {"site-packages/canvas.py": "options = {'colour': 'white'}", "site-packages/styles.py": STYLES}
    said = run_in(tmp_path, program, files).stderr
    assert ["call of styles.dark() does not reach" in line for line in said.splitlines()] == [True] * warnings


def test_a_package_that_pip_put_in_a_folder_of_its_own_is_a_library_and_its_neighbour_is_not(tmp_path):
    counting = "NEXT = (n for n in range(9))\ndef count(): return next(NEXT)"
    files = {"libs/kit.py": counting, "libs/mine.py": counting, "libs/kit-1.dist-info/RECORD": "kit.py,sha256=a,1"}
    program = """import os; sys.path.append(os.path.abspath("libs"))
import kit, mine
with slurmkit.Executor(1) as pool:
    pool.submit(lambda: kit.count() + mine.count()).result()
"""
    assert [line.split()[0] for line in run_in(tmp_path, program, files).stderr.splitlines()] == ["mine.NEXT"]


REPORT = "import csv, logging, os, pathlib\n{}\ndef double(x): return 2 * x"
WRITING = """import report
def late(x):
    return __import__("rep" + "ort").double(x)
report.say("before")
with slurmkit.Executor(1) as pool:
    for _ in range(2):
        error = pool.submit({}, 1).exception()
        print(type(error).__name__, error)
report.say("after")
"""
PRINT = "\ndef say(text): print(text, file=LOG, flush=True)"
HANDLER = "log = logging.getLogger('report'); log.addHandler(logging.FileHandler('log', 'w'{})); say = log.error"


@pytest.mark.parametrize(
    ("opening", "task", "cause"),
    [
        ("LOG = open('log', 'w')" + PRINT, "report.double", "importing report"),
        ("LOG = open('log', 'w')" + PRINT, "late", "importing report"),
        ("LOG = pathlib.Path('log').open('w')" + PRINT, "report.double", "importing report"),
        ("LOG = open(os.open('log', os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 'w')" + PRINT, "late", "importing report"),
        ("ROWS = csv.writer(open('log', 'w', 1))\ndef say(text): ROWS.writerow([text])", "late", "importing report"),
        ("logging.basicConfig(filename='log', filemode='w', force=True); say = logging.error", "late", "importing"),
        (HANDLER.format(""), "report.double", "importing report"),
        (HANDLER.format(", delay=True"), "lambda x: report.log.error(x)", "a log handler"),
        ("logging.basicConfig(filename='log', filemode='w'); say = logging.error", "report.double", None),
        ("LOG = open('log', 'a')" + PRINT, "report.double", None),
    ],
)
def test_a_worker_does_not_empty_a_file_that_the_driver_has_open(tmp_path, opening, task, cause):
    done = run_in(tmp_path, WRITING.format(task), {"report.py": REPORT.format(opening)})
    assert (tmp_path / "log").read_text().replace("ERROR:root:", "").split() == ["before", "after"]
    first, second = done.stdout.splitlines()
    assert first == second and not done.stderr
    if cause:
        assert first.startswith("TransferError") and cause in first and f"would empty {tmp_path / 'log'}," in first
    else:
        assert first == "NoneType None"


@pytest.mark.parametrize(
    ("opening", "refusal"),
    [
        ("os.makedirs('out', exist_ok=True)\nwith open('out/rows', 'w') as file: file.write('')", "empty"),
        ("os.makedirs('out', exist_ok=True); pathlib.Path('out/rows').write_text('')", "empty"),
        ("import shutil; shutil.rmtree('out', ignore_errors=True); os.makedirs('out')", "delete"),
        ("os.makedirs('out', exist_ok=True); pathlib.Path('out/rows').unlink(missing_ok=True)", "delete"),
        ("os.system('rm -rf out; mkdir out')", "remove or replace"),
        ("os.system('mkdir -p out && cd out && rm -f ro*')", "remove or replace"),
        ("os.system('mkdir -p out; echo head >out/rows')", "remove or replace"),
        ("import subprocess; subprocess.run(['rm', '-rf', pathlib.Path('out')]); os.mkdir('out')", "remove or replace"),
        (
            "import subprocess; subprocess.run('mkdir -p out; find out -type f -delete', shell=1)",
            "remove or replace",
        ),
        ("os.path.exists('out') and os.rename('out', 'old'); os.mkdir('out')", "remove or replace"),
        ("os.system('mkdir -p out'); (it := pathlib.Path('new')).touch(); it.replace('out/rows')", "remove or replace"),
        ("os.system('mkdir -p out; ls out | wc -l >/dev/null 2>&1'); import platform; platform.processor()", None),
        ("os.makedirs('out', exist_ok=True); LOG = open('/dev/null', 'w')", None),
        (
            "import tempfile; os.makedirs('out', exist_ok=True)\n"
            "with tempfile.TemporaryDirectory() as at, tempfile.NamedTemporaryFile(buffering=0) as file:\n"
            "    file.write(b'1'); pathlib.Path(at, 'a').write_text('1'); pathlib.Path(at, 'a').write_text('2')",
            None,
        ),
    ],
)
def test_an_import_destroys_no_file_that_the_driver_has_closed(tmp_path, opening, refusal):
    program = """import pathlib, report
pathlib.Path("out/rows").write_text("the driver's")
with slurmkit.Executor(1) as pool:
    print(pool.submit(report.double, 1).exception())
"""
    done = run_in(tmp_path, program, {"report.py": REPORT.format(opening)})
    assert (tmp_path / "out/rows").read_text() == "the driver's" and not done.stderr
    assert f"importing report in a worker would {refusal} " in done.stdout if refusal else done.stdout == "None\n"


@pytest.mark.parametrize(
    ("opening", "said"),
    [
        (
            "import atexit, shutil; atexit.register(lambda: 'SLURMKIT_WORKER_MARK' in os.environ and "
            "shutil.rmtree('out'))",
            "would delete",
        ),
        ("from atexit import *; unregister(register(os.remove, 'out/db'))", ""),
        ("import sqlite3; sqlite3.connect('out/db').execute('drop table if exists t')", "would delete rows of out/db"),
        ("import sqlite3; sqlite3.connect('out/db').execute('create table if not exists u (x)')", ""),
        ("os.path.exists('out/db') and open('out/db', 'r+').close()", "out/db for writing again"),
    ],
)
def test_a_modules_exit_handlers_and_database_lose_nothing_in_a_worker(tmp_path, opening, said):
    program = """import os, sqlite3
os.mkdir("out")
import report
sqlite3.connect("out/db").executescript("create table t (x); insert into t values (7)")
with slurmkit.Executor(1) as pool:
    print(pool.submit(report.double, 1).exception() or "", end="", file=sys.stderr)
print(sqlite3.connect("out/db").execute("select x from t").fetchall())
"""
    done = run_in(tmp_path, program, {"report.py": REPORT.format(opening)})
    assert done.stdout == "[(7,)]\n" and (said in done.stderr if said else not done.stderr)


C_LIBRARY = """import ctypes
c = ctypes.CDLL(None)
def write(name, mode=b"w"):
    c = ctypes.CDLL(None)
    c.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(c.fopen(name, mode))
    file and (c.fputs(b"new", file), c.fclose(file))
def temporary():
    file = c.mkstemp(name := ctypes.create_string_buffer(b"tempXXXXXX"))
    c.write(file, b"new", 3), c.close(file)
    return name.value
def in_a_c_thread(function, argument, c=c):
    c.pthread_create(ctypes.byref(thread := ctypes.c_ulong()), None, function, argument)
    c.pthread_join(thread, None)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the preloaded library")
@pytest.mark.parametrize(
    ("call", "refusal", "warning"),
    [
        ("write(b'rows')", "empty", ""),
        ("c.open(b'rows', os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)", "empty", ""),
        ("c.openat64(os.open('.', 0), b'rows', os.O_WRONLY | os.O_TRUNC)", "empty", ""),
        ("c.creat(b'rows', 0o600)", "empty", ""),
        ("c.truncate(b'rows', ctypes.c_long(1))", "empty", ""),
        ("try: c.unlink(b'rows')\nexcept OSError: pass", "remove or replace", ""),
        ("c.remove(b'rows')", "remove or replace", ""),
        ("in_a_c_thread(c.unlink, b'rows')", "remove or replace", ""),
        ("write(b'.new'); in_a_c_thread(c.unlink, b'.new', ctypes.PyDLL(None))", "", ""),  # this keeps the GIL
        ("c.rename(temporary(), b'rows')", "remove or replace", ""),
        ("write(b'new', b'a'); import kit; kit.replace('new', 'rows')", "remove or replace", ""),
        ("c.open(b'.tmp1', os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600); c.unlink(b'.tmp1')", "replace a file in", ""),
        ("with open('rows', 'a') as file: file.truncate(0)", "empty", ""),
        ("import concurrent.futures as f; f.ThreadPoolExecutor().submit(open, 'rows', 'w').exception()", "empty", ""),
        ("os.path.islink('last') and os.unlink('last'); os.symlink('.', 'last')", "delete", ""),
        ("import sqlite3; sqlite3.connect('db').execute(f'create table t{os.getpid()} (x)')", "change", ""),
        ("c.open(b'rows', os.O_RDWR)", "", "rows for writing again"),
        ("c.unlink(temporary()); write(b'log', b'a'); c.fopen(b'rows', b'r'); write(b'/dev/null')", "", ""),
        ("os.makedirs('.kit', exist_ok=True); write(b'.kit/index'); c.rename(temporary(), b'.kit/index')", "", ""),
    ],
)
def test_c_code_destroys_no_file_as_a_worker_imports_a_module(tmp_path, call, refusal, warning):
    program = """import os, pathlib; sys.path.append("site-packages")
import report
pathlib.Path("rows").write_text("the driver's")
with slurmkit.Executor(1) as pool:
    print(pool.submit(report.double, 1).exception())
"""
    kit = "import os\ndef replace(old, new): os.replace(old, new)"
    done = run_in(tmp_path, program, {"report.py": REPORT.format(C_LIBRARY + call), "site-packages/kit.py": kit})
    assert (tmp_path / "rows").read_text() == "the driver's"
    assert warning in done.stderr if warning else not done.stderr
    assert f"importing report in a worker would {refusal} " in done.stdout if refusal else done.stdout == "None\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs the preloaded library")
@pytest.mark.parametrize("preload", [None, "", "libm.so.6"])
def test_a_tasks_c_code_may_empty_a_file_and_its_programs_preload_only_what_the_user_does(tmp_path, preload):
    program = f"""import os, pathlib, subprocess, report
pathlib.Path("rows").write_text("the driver's")
os.environ.update({{"LD_PRELOAD": {preload!r}}} if {preload is not None} else {{}})
def task():
    report.write(b"rows")
    return subprocess.getoutput("echo ${{LD_PRELOAD-None}}")
with slurmkit.Executor(1) as pool:
    print(pool.submit(task).result(), pathlib.Path("rows").read_text())
"""
    done = run_in(tmp_path, program, {"report.py": REPORT.format(C_LIBRARY)})
    assert (done.stdout, done.stderr) == (f"{preload} new\n", "")


def test_a_shelf_that_a_refused_import_has_opened_keeps_its_items(tmp_path):
    program = """import dbm.dumb, report
with dbm.dumb.open("shelf") as shelf:
    shelf["a"] = "1"
with slurmkit.Executor(1) as pool:
    print(type(pool.submit(report.double, 1).exception()).__name__)
print(dbm.dumb.open("shelf").keys())
"""
    opening = "import dbm.dumb\nwith dbm.dumb.open('shelf') as shelf: shelf.clear()"
    assert run_in(tmp_path, program, {"report.py": REPORT.format(opening)}).stdout == "TransferError\n[b'a']\n"


def test_a_program_that_an_import_runs_again_is_warned_of(tmp_path):
    program = "import report\nwith slurmkit.Executor(1) as pool:\n    print(pool.submit(report.double, 1).result())"
    done = run_in(tmp_path, program, {"report.py": REPORT.format("os.system('sh tidy')"), "tidy": ""})
    assert done.stdout == "2\n" and "importing report in a worker runs `sh tidy` again" in done.stderr


def test_an_initializer_that_seeds_each_worker_afresh_draws_no_warning(tmp_path):
    program = """import random
with slurmkit.Executor(1, initializer=random.seed) as pool:
    print(pool.submit(lambda: random.random() < 1).result())
"""
    done = run_in(tmp_path, program, {})
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_task_may_rewrite_a_file_that_the_driver_has_open(tmp_path):
    program = """import pathlib
with open("out", "w"), slurmkit.Executor(1) as pool:
    print(pool.submit(pathlib.Path("out").write_text, "new").result())
"""
    assert run_in(tmp_path, program, {}).stdout == "3\n"


@pytest.mark.parametrize("holder", ["db = connection", "db = types.SimpleNamespace(it=connection)"])
def test_tasks_see_the_drivers_rows_in_a_modules_database_in_memory(tmp_path, holder):
    module = f"""import sqlite3, types
connection = sqlite3.connect(":memory:")
connection.row_factory = sqlite3.Row
connection.create_function("twice", 1, lambda x: 2 * x)
connection.execute("create table t (x)")
{holder}
def add(x): getattr(db, "it", db).execute("insert into t values (?)", [x])
def total(): return getattr(db, "it", db).execute("select twice(sum(x)) as total from t").fetchone()["total"]
"""
    program = """import rows
with slurmkit.Executor(1) as pool:
    print([(rows.add(x), pool.submit(rows.total))[1].result() for x in (1, 2, 4)])
"""
    done = run_in(tmp_path, program, {"rows.py": module})
    assert (done.stdout, done.stderr) == ("[2, 6, 14]\n", "")


@pytest.mark.parametrize(("value", "warnings"), [("(x for x in range(9))", 1), ("threading.Lock()", 0)])
def test_a_modules_global_that_stays_behind_is_warned_of_unless_it_holds_no_data(tmp_path, value, warnings):
    program = """import held
with slurmkit.Executor(1) as pool:
    print(*pool.map(held.use, [1]), pool.submit(held.use, 2).result())
"""
    done = run_in(tmp_path, program, {"held.py": f"import threading\nIT = {value}\ndef use(x): return IT and x"})
    assert done.stdout == "1 2\n"
    assert ["held.IT has a generator" in line for line in done.stderr.splitlines()] == [True] * warnings


def test_a_method_may_give_a_global_pool_another_method_of_its_object(tmp_path):
    program = """
class Model:
    weight = 0
    def gradient(self, x): return self.weight + x
    def fit(self):
        for _ in range(3):
            self.weight += sum(pool.map(self.gradient, [1, 2]))
        return self.weight

with slurmkit.Executor(1) as pool:
    print(Model().fit(), pool.submit(Model().fit).exception())
"""
    done = run_in(tmp_path, program, {})
    assert done.stdout.startswith("39 the global 'pool', which the task uses, cannot be pickled") and not done.stderr
