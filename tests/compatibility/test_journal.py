"""`slurmkit run --resume` goes on from a journal that 0.1.0 wrote."""

import os
import shutil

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
