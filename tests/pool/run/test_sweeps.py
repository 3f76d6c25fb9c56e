"""The options of `slurmkit run` for sweeps."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.pool.run import plain
from tests.command import run_slurmkit


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))
    monkeypatch.delenv("BASH_ENV", raising=False)


def run(lines, *options):
    Path("lines").write_text("\n".join(lines))
    return run_slurmkit("run", *options, "lines")


def journal():
    return sorted(map(json.loads, Path("lines.journal").read_text().splitlines()[1:]), key=lambda row: row["line"])


def test_a_line_that_times_out_fails_alone_and_the_journal_has_its_node_and_time():
    done = run(["trap 'echo ending' TERM; echo begun; sleep 600 & wait", "sleep 0.3 # é"], "--timeout", "2.5", "--tag")
    assert (done.returncode, done.stdout) == (1, "1: begun\n1: ending\n") and "timed out after 2.5 s" in done.stderr
    stuck, good = journal()
    assert (stuck["status"], stuck["seconds"], stuck["node"]) == (None, 2.5, good["node"]) and good["node"]
    assert (good["status"], good["command"]) == (0, "sleep 0.3 # é") and good["seconds"] >= 0.3


def test_logs_keep_each_lines_output_and_a_resumed_run_adds_to_them():
    lines = ["# first", "echo out; echo err >&2; test -e mended", "basename /fine"]
    done = run(lines, "--logs", "a b/logs")
    assert not done.stdout and f"its output is in {Path('a b/logs/2.log').absolute()}" in done.stderr
    Path("mended").touch()
    assert run(lines, "--logs", "a b/logs", "--resume").returncode == 0
    logs = {path.name: path.read_text() for path in Path("a b/logs").iterdir()}
    assert logs == {"2.log": f"out\nerr\n\n--- slurmkit run --resume: {lines[1]}\nout\nerr\n", "3.log": "fine\n"}


def test_tags_mark_both_streams_and_wait_for_no_program_in_the_background():
    done = run(["printf 'a\\n\\nb'; echo c >&2", "", "sleep 20 & echo $! >pid; echo d; disown"], "--tag", "-j1")
    os.kill(int(Path("pid").read_text()), 9)
    assert (done.stdout, done.stderr) == ("1: a\n1: \n1: b\n3: d\n", "1: c\n")


def test_tags_are_right_for_many_short_lines():
    done = run([f"echo {number}" for number in range(1, 301)], "--tag")
    assert sorted(done.stdout.splitlines()) == sorted(f"{number}: {number}" for number in range(1, 301))


def test_halting_starts_no_more_lines_however_short_they_are():
    done = run(["true"] * 50 + ["false"] * 500, "--halt-after", "3", "-j1", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["succeeded"], len(report["failures"]), report["not_run"]) == (1, 50, 3, 497)
    assert len(journal()) == 53


def test_halting_lets_running_lines_finish():
    done = run(
        ["until grep -q status lines.journal; do sleep 0.1; done", "false", "touch never"], "--halt-after=1", "-j2"
    )
    assert [row["status"] for row in journal()] == [0, 1] and "--halt-after kept 1 from starting" in done.stderr


def test_a_dry_run_prints_what_is_left_and_changes_nothing():
    lines = ["touch made", "false # \x1b[2J"]
    assert run(lines, "--dry-run", "--logs=logs").stdout == "touch made\nfalse # \\x1b[2J\n"
    assert os.listdir() == ["lines"]
    run(lines)
    before = Path("lines.journal").read_bytes()
    assert run(lines, "--dry-run", "--resume").stdout == "false # \\x1b[2J\n"
    assert run(lines, "--dry-run").returncode == 0 and Path("lines.journal").read_bytes() == before


@pytest.mark.parametrize(
    "option",
    ["--timeout=-1", "--timeout=nan", "--timeout=10m", "--gpus-per-worker=1.5", "--halt-after=0", "--logs=lines"],
)
def test_bad_options_are_refused_by_name_before_the_journal_is_touched(option):
    done = run(["true"], option)
    assert done.returncode == 2 and option.partition("=")[0] in done.stderr and os.listdir() == ["lines"]


def test_lines_get_their_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert run(["printenv CUDA_VISIBLE_DEVICES"], "--gpus-per-worker=4").stdout == "4,5,6,7\n"


@given(st.lists(st.text("ab1./+:=,@%-~*$#' \t{", min_size=1), max_size=4).map(" ".join))
def test_a_line_that_skips_the_shell_has_the_words_that_bash_would_give(arguments):
    if words := plain.plain_words("bash", f"basename {arguments}"):
        printed = subprocess.check_output(["bash", "-c", f"printf '%s\\n' basename {arguments}"], text=True)
        assert words == printed.splitlines()


def test_what_only_a_shell_can_run_gets_one(monkeypatch):
    Path("script").write_text("echo has no shebang")
    Path("script").chmod(0o755)
    monkeypatch.setenv("BASH_FUNC_basename%%", "() { echo a function; }")
    done = run(["./script", "basename x", "X=1 printenv X", "exit 3", "missing-program", "dirname /a/b"], "-j1")
    assert done.stdout == "has no shebang\na function\n1\n/a\n"
    assert [row["status"] for row in journal()] == [0, 0, 0, 3, 127, 0]
    Path("startup").write_text("dirname() { echo from BASH_ENV; }")
    monkeypatch.setenv("BASH_ENV", "startup")
    assert run(["dirname /a/b"]).stdout == "from BASH_ENV\n"
