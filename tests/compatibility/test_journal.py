"""`slurmkit run --resume` and `Executor` go on from journals that earlier releases wrote."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.command import run_slurmkit
from tests.compatibility.release import STORED, report_of


def test_resume_skips_exactly_the_lines_that_had_succeeded(tmp_path, monkeypatch):
    for name in ("commands.txt", "commands.txt.journal"):
        shutil.copy(STORED / name, tmp_path)
    # Each line is `work NAME`.
    (tmp_path / "work").write_text('#!/bin/sh\nprintf "%s\\n" "$1" >>"$0.log"\n')
    (tmp_path / "work").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def resume():
        report = report_of(run_slurmkit("run", "--json", "--resume", "-j1", tmp_path / "commands.txt"))
        return report["lines"], report["skipped"], report["succeeded"]

    assert resume() == (11, 5, 6)
    # The two Latin-1 names differ only in a byte that is not UTF-8. `twice` had succeeded one time of two.
    ran = [b"failed", "échoué".encode(), b"latin-\xe8", b"twice", b"killed", b"lost"]
    assert sorted((tmp_path / "work.log").read_bytes().splitlines()) == sorted(ran)
    # The old rows still count beside today's.
    assert resume() == (11, 11, 0)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python makes every task run again")
def test_a_pool_reuses_all_of_a_journal_of_format_1(tmp_path):
    folder = shutil.copytree(STORED.with_name("journal-1"), tmp_path / "project")
    subprocess.run(["chmod", "-R", "go-w", folder], check=True)
    done = subprocess.run([sys.executable, "program.py"], cwd=folder, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("7\n", "")
