"""What tasks keep in a global, where each statement runs apart: in IPython, and at Python's prompt."""

import subprocess
import sys

START = """import os, slurmkit
model, cache = None, {}
def load(path):
    global model
    model = model or cache.setdefault("model", (path, os.urandom(8)))
    return model

pool, seen = slurmkit.Executor(1), []
"""
IN_IPYTHON = """from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in {cells!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""
REPORT = "print(*(path for path, _ in seen), len(set(seen)))"


def call(path):
    return f"seen.append(pool.submit(load, {path!r}).result())"


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, **options, check=True
    )
    return done.stdout.splitlines()[-1]


def test_a_model_lasts_from_cell_to_cell_until_one_resets_it(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        f"{START}{call('a')}",
        f"other = None\n{call('unused')}",
        "model = None",
        call("b"),
        f"{call('unused')}\ncache.clear()\n{call('c')}\n{call('unused')}\nmodel = None",
        f"%%time\nfor _ in range(2): {call('d')}",
        "%time model = None",
        call("e"),
        REPORT,
    ]
    assert python("-c", IN_IPYTHON.format(cells=cells)) == "a a b b c c d d e 5"


def test_at_the_prompt_a_model_lasts_for_one_statement():
    lines = [START, call("a"), "model = None", f"for _ in range(2): {call('b')}", "", REPORT, ""]
    assert python("-i", input="\n".join(lines)) == "a b b 2"
