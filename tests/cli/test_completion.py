"""Tab completion, set up as a user would in the shell's start-up file."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import slurmkit
from tests.command import run_slurmkit

# What bash does on Tab: it calls the registered function with the words so far.
PRESS_TAB = """
eval "$(_SLURMKIT_COMPLETE=bash_source slurmkit)"
[[ $(complete -p slurmkit) =~ -F\\ ([^ ]+) ]] || exit
COMP_WORDS=(slurmkit "$@") COMP_CWORD=$#
"${BASH_REMATCH[1]}" slurmkit
printf '%s\\n' "${COMPREPLY[@]}"
"""


def has_bash_4_4():
    test = "((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404))"
    return shutil.which("bash") and subprocess.run(["bash", "-c", test], timeout=30, check=False).returncode == 0


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pol", "policy"),
        ("policy prev", "preview"),
        ("run --resu", "--resume"),
        ("run --where al", "allocation"),
        ("cpus --phys", "--physical"),  # `slurmkit cpus` has a short cut around click
    ],
)
def test_bash_completes(typed, offered, tmp_path, monkeypatch):
    if not has_bash_4_4():
        pytest.skip("click's completion needs bash 4.4")
    (tmp_path / "slurmkit").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m slurmkit "$@"\n')
    (tmp_path / "slurmkit").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    # Away from the checkout, since bash evaluates whatever a broken slurmkit prints.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(slurmkit.__file__).parents[1]))
    argv = ["bash", "-c", PRESS_TAB, "bash", *typed.split()]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{offered}\n", "")


@pytest.mark.parametrize(("shell", "registration"), [("zsh", "#compdef slurmkit"), ("fish", "--command slurmkit")])
def test_the_scripts_for_other_shells_are_printed(shell, registration):
    done = run_slurmkit(env=os.environ | {"_SLURMKIT_COMPLETE": f"{shell}_source"})
    assert (done.returncode, done.stderr) == (0, "")
    assert registration in done.stdout and f"_SLURMKIT_COMPLETE={shell}_complete" in done.stdout
