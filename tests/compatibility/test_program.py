"""A program written for 0.1.0 still runs, and gets the same answers."""

import os
import subprocess
import sys
from pathlib import Path

import slurmkit
from tests.compatibility.release import IN_A_JOB, STORED


def test_the_program_runs():
    # The program must import the slurmkit under test, even if another is installed.
    environ = os.environ | IN_A_JOB | {"PYTHONPATH": str(Path(slurmkit.__file__).parents[1])}
    argv = [sys.executable, STORED / "program.py"]
    done = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
