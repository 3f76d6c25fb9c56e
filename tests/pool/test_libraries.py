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
    ("opening", "warnings"),
    [
        ("with open('stamp', 'w') as file: file.write('1')", 1),
        ("pathlib.Path('stamp').write_text('1')", 0),
        ("LOG = open('/dev/null', 'w')", 0),
    ],
)
def test_an_import_may_rewrite_a_closed_file_and_a_task_an_open_one(tmp_path, opening, warnings):
    program = """import pathlib, report
with open("out", "w"), slurmkit.Executor(1) as pool:
    print(*pool.map(report.double, [1, 2]), pool.submit(pathlib.Path("out").write_text, "new").result())
"""
    done = run_in(tmp_path, program, {"report.py": REPORT.format(opening)})
    assert done.stdout == "2 4 3\n"
    assert ["report has opened 'stamp'" in line for line in done.stderr.splitlines()] == [True] * warnings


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
