"""A result is reused after an edit only if it would be the same, and then it is."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.pool.journal.edits import DIFFERENT, SAME

ALONE = [name for name in DIFFERENT if re.match(".*computed|variable in a", name)]  # they and other cases meet
CASES = {name: case for name, case in (SAME | DIFFERENT).items() if name not in ALONE}
WAYS = {
    "submit": "pool.submit(function, argument).result()",
    "map": "next(pool.map(function, [argument]))",
}
HEAD = """import collections, copy, dataclasses, enum, functools, json, os, subprocess, sys
from pathlib import Path
import numpy as np, pandas as pd, slurmkit
JOURNAL = os.path.abspath("journal")
sys.path.append(os.path.abspath("site-packages"))
"""
TAIL = """
def main():
    outcomes = []
    with slurmkit.Executor(1, journal=JOURNAL) as pool:
        for number in range({count}):
            function, argument, before = globals()[f"f{{number}}"], globals()[f"ARG{{number}}"], pool.summary().reused
            outcomes.append(({way}, pool.summary().reused > before))
    for number, (value, was_reused) in enumerate(outcomes if sys.argv[1] == "2" else []):
        print(json.dumps([was_reused, bool(value == globals()[f"f{{number}}"](globals()[f"ARG{{number}}"]))]))
main()
"""


def text_of(template, number, run):
    chosen = re.sub(r"(?<!\\)\{([^{}|]*)\|([^{}]*)\}", rf"\{run}", template)
    return chosen.replace("\\{", "{").replace("§", str(number)) + "\n"


def run_twice(folder, cases, way):
    """Return for each case whether it was reused and whether it was right, and what the second run said."""
    for run in (1, 2):
        script = HEAD
        for number, case in enumerate(cases.values()):
            for name, template in (case if isinstance(case, dict) else {"": case}).items():
                if name:
                    (path := folder / name.replace("§", str(number))).parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text_of(template, number, run))
                else:
                    script += text_of(template, number, run)
        (folder / "main.py").write_text(script + TAIL.format(count=len(cases), way=WAYS[way]))
        command, variables = (
            [sys.executable, "-B", "main.py", str(run)],
            {**os.environ, "PYTHONHASHSEED": str(run), "RUN": str(run), "HOME": str(folder)},
        )
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
        assert not done.returncode, done.stderr
    return dict(zip(cases, map(json.loads, done.stdout.splitlines()))), done.stderr


@pytest.fixture(scope="module", params=WAYS)
def outcomes(request, tmp_path_factory):
    return run_twice(tmp_path_factory.mktemp("edits"), CASES, request.param)


@pytest.mark.parametrize("case", ALONE)
def test_what_a_computed_name_reaches_counts(tmp_path, case):
    assert run_twice(tmp_path, {case: DIFFERENT[case]}, "map")[0] == {case: [False, True]}


@pytest.mark.parametrize("case", CASES)
def test_a_result_is_reused_exactly_if_it_would_be_the_same(outcomes, case):
    was_reused, is_right = outcomes[0][case]
    assert (was_reused, is_right) == (case in SAME, True)


def test_each_rerun_is_explained(outcomes):
    assert len(re.findall("runs again|tasks that run", outcomes[1])) >= len(CASES) - len(SAME)
