import codecs
import json
import os
import pty
import resource
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.errors import BadValueError
from slurmkit.pool.run.commands import CommandOutcome, ShellCommand, parse_commands, run_command
from slurmkit.pool.run.journal import Journal, JournalPlace, still_to_run
from slurmkit.pool.run.privacy import Readers
from tests.command import run_slurmkit
from tests.pool.behaviour import wait_until

TEXT = "# a comment\necho é\n\n  \t\n  # another\necho 'a # b'\n"


def successes(data, name):
    return Counter(str(row.get("sha256")) for row in JournalPlace(Path(name)).own_successes(data, []))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_from_any_editor_read_alike(encoding, ending):
    data = TEXT.replace("\n", ending).encode(encoding)
    assert parse_commands(data, "f") == [(2, "echo é".encode(), {}), (6, b"echo 'a # b'", {})]


@given(st.binary() | st.text().map(lambda text: codecs.BOM_UTF16_LE + text.encode()))
def test_any_file_gives_commands_or_a_named_error(data):
    with suppress(BadValueError):
        assert all(line.command.strip() and not {0, 10} & set(line.command) for line in parse_commands(data, "f"))
    with suppress(BadValueError):
        assert not successes(data, "f")


@contextmanager
def opened(path, resume):
    with closing(Journal(JournalPlace(path), Readers(), [])) as journal:
        journal.resume() if resume else journal.start_afresh()
        yield journal


def test_a_journal_torn_at_any_byte_keeps_its_whole_rows_and_can_be_added_to(tmp_path):
    path, lines = tmp_path / "journal", [ShellCommand(number, b"echo %d" % number) for number in range(3)]
    with opened(path, resume=False) as journal:
        journal.add(lines[0], CommandOutcome(0))
        journal.add(lines[1], CommandOutcome(0))
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size] + b"\0" * (size % 2))
        kept = max(whole[:size].count(b"}") - 1, 0)
        with opened(path, resume=True) as journal:
            assert still_to_run(lines, journal.succeeded) == lines[kept:]
            journal.add(lines[2], CommandOutcome(0))
        assert still_to_run(lines, successes(path.read_bytes(), "f")) == lines[kept:2]


def test_a_journal_of_format_1_is_read():
    """As users have stored it, so this text must never change."""
    stored = (
        b'{"slurmkit_journal": 1}\n'
        b'{"line": 2, "sha256": "f83f8905b4f3be6305a76adaa981467528d13853f18cc464da8221c06bf35411", "status": 0}\n'
    )
    lines = [ShellCommand(1, b"true"), ShellCommand(2, b"exit 3")]
    assert still_to_run(lines, successes(stored, "f")) == lines[:1]


def test_a_journal_serves_one_run_at_a_time(tmp_path):
    with opened(tmp_path / "journal", resume=False), pytest.raises(BadValueError, match="another"):
        Journal(JournalPlace(tmp_path / "journal"), Readers(), [])


def test_failed_lines_are_listed_and_resume_runs_only_what_has_not_succeeded(tmp_path):
    commands = ["echo a >>log", "echo a >>log", "test -e fixed && echo b >>log # \x1b[2J", "echo out; echo err >&2"]
    (tmp_path / "todo").write_text("\n".join(commands))
    done = run_slurmkit("run", "--summary", "todo")
    assert (done.returncode, done.stdout) == (1, "out\n")
    for said in ("err\n", "1 of 4 lines failed", "line 3: test -e fixed", "status 1", "tasks: 4, failed: 1"):
        assert said in done.stderr
    assert "\x1b" not in done.stderr
    (tmp_path / "fixed").touch()
    (tmp_path / "todo").write_text("\n".join(["echo new >>log", "echo a >>log", *commands]))
    done = run_slurmkit("run", "--resume", "todo")
    assert (done.returncode, done.stdout) == (0, "")
    assert Counter((tmp_path / "log").read_text().split()) == {"a": 3, "b": 1, "new": 1}


def test_json_is_alone_on_stdout():
    done = run_slurmkit("run", "--json", "--retries=1", "-", input="echo hello\nexit 4\nkill -9 $PPID\n")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (1, "hello\n")
    assert (report["lines"], report["succeeded"], report["skipped"], report["summary"]["retries"]) == (3, 1, 0, 1)
    assert [(failure["line"], failure["status"]) for failure in report["failures"]] == [(2, 4), (3, None)]


def test_names_that_are_not_utf8_reach_the_shell_as_they_are(tmp_path):
    (tmp_path / "todo").write_bytes(b"printf caf\xe9 >out\n")
    assert run_slurmkit("run", "todo").returncode == 0
    assert (tmp_path / "out").read_bytes() == b"caf\xe9"


@pytest.mark.parametrize(
    ("commands", "journal", "arguments", "message"),
    [
        ("touch ran\nrm x \\\n y", "", [], "line 2, ends in a backslash"),
        ("touch ran\n\0", "", [], "line 2, has a NUL"),
        ("touch ran", "my notes", [], "is not a journal"),
        ("touch ran", '{"slurmkit_journal": 2}\n', ["--resume"], "has format 2"),
        ("touch ran", '{"slurmkit_journal": "1"}\n', ["--resume"], "is not a journal"),
        ("touch ran", "", ["--journal=no/where"], "cannot keep a journal"),
        ("touch ran", "", ["--memory-per-worker=2"], "--memory-per-worker="),
        ("touch ran", '{"slurmkit_journal": 1}\n{"status": 0}\n', ["--where=allocation"], "sbatch or salloc"),
    ],
)
def test_bad_input_runs_nothing_and_loses_nothing(tmp_path, commands, journal, arguments, message):
    (tmp_path / "todo").write_text(commands)
    (tmp_path / "todo.journal").write_text(journal)
    done = run_slurmkit("run", *arguments, "todo")
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "ran").exists() and (tmp_path / "todo.journal").read_text() == journal


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_journal(tmp_path):
    (tmp_path / "todo").write_text("echo first\ntest -e resumed || sleep 600\n")
    ours, theirs = pty.openpty()
    program = "import signal, slurmkit.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    argv, shown = [sys.executable, "-c", program, "run", "-j1", "todo"], bytearray()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        wait_until(lambda: shown.extend(os.read(ours, 4096)) or b"1/2" in shown)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=120)[0], process.returncode) == (b"first\n", 130)
    os.close(ours)
    (tmp_path / "resumed").touch()
    done = run_slurmkit("run", "--resume", "todo")
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("WORK &", 0),
        ("WORK&\t ", 0),
        ("WORK 2>&1 & # it's 'a' & b", 0),
        ("WORK &# note &", 0),
        ("WORK && exit 3 &", 3),
        ("WORK & true &", 0),
        ("WORK & no-such-command &", 127),
        ("(exit 3) & WORK &", 3),
        ("(exit 3) & sleep 0.1; WORK &", 3),
        ("sh -c 'kill -9 $$' & sleep 0.1; WORK &", 137),
        ("for n in 4 0; do (exit $n) & done; WORK &", 4),
        ("for n in 4 0; do (WORK; exit $n) & done", 4),
        ("echo 5 >list; while read n; do { WORK; exit $n; } & done < list # note", 5),
        ("if true; then for n in 1; do WORK & done; fi;", 0),
        ("true & true & wait; WORK &", 0),
        ("(exit 3) | cat & sleep 0.1; WORK &", 3),
        ("(exit 3) | cat & echo $! >pid; sleep 0.1; /bin/true; WORK &", 3),
        ("yes | head -1 & WORK &", 0),
        ("for n in 4 0; do (WORK; exit $n) | cat & done", 4),
        ("WORK & false & wait $! || true; true &", 0),
        ("set -eu; IFS=,; false & WORK &", 1),
        (r"""test 'a & # b'\&$((6 & 3)) = "a & # b&2" && WORK &""", 0),
        ("for n in 1 2; do WORK && exit 3 & done >log 2>&1 # a; b", 3),
        ("seq 2 | while read n; do WORK && exit 4 & done", 4),
        ("seq 2 | while read n; do true & WORK & done >log", 0),
        ("for n in 1; do WORK && exit 5 & done | cat", 5),
        ("for n in 1 2; do WORK && exit 9 & done &", 9),
        ("for n in 1 2; do WORK & done >log &", 0),
        ("for n in 1; do WORK && exit 9 & sleep 0.01; done", 9),
        ("(cd . && WORK && exit 6 &)", 6),
        ("(WORK && exit 6 &); (true &)", 6),
        ("exec 3>a 4>b; ( (WORK && exit 6 &); true ); true &", 6),
        ("echo 5 | while read n; do WORK && exit $n & done; true &", 5),
        ("(yes &) | head -1; (WORK &); (true &)", 0),
        ("true & { WORK && exit 7 & }", 7),
        ("case a in a) WORK && exit 8 & ;; esac", 8),
        ("for n in 1 2; do WORK && exit 3 & echo started $n; done", 3),
        ('for n in 1 2; do WORK && exit 3 & pids="$pids $!"; echo "a; b $(date)" >&2; done', 3),
        ("for n in 1 2; do WORK && exit 3 & done; echo launched", 3),
        ("for n in 1 2 3; do WORK && exit $n & k=$((n % 2)); if [ $k = 0 ]; then wait; fi; done", 3),
        ("WORK && exit 3 & echo $! >pid", 3),
        ("(WORK && exit 3 & printf '%s;' started)", 3),
        ("WORK && exit 3 & true & wait", 3),
        ("WORK && exit 3 & wait && rm done", 3),
        ("WORK & true & wait; /bin/true", 0),
        ("for n in 3 0; do (WORK; exit $n) & wait; done", 3),
        ("WORK && exit 3 & wait $! || true", 0),
        ("WORK && exit 3 & first=$!; true & wait $!; wait", 3),
        ("sleep 100 & WORK; kill $!; wait", 0),
        ("sleep 100 & trap 'kill $!' EXIT; WORK", 0),
        ("WORK; sleep 100 & work=$!; (sleep 0.1; kill $work) & wait", 143),
        ("sleep 100 & helper=$!; WORK && exit 3 & kill $helper; wait", 3),
        ("sleep 100 & kill $!; wait; WORK &", 0),
        ("(exit 3) & WORK; sleep 0.2; /bin/true", 3),
        ("true & WORK; (wait); /bin/true", 0),
    ],
)
def test_a_line_fails_with_its_background_work_and_waits_if_it_has_no_other(tmp_path, line, status):
    outcome = run_command(line.replace("WORK", "sleep 0.2 && touch done").encode())
    assert (outcome.status, outcome.left_work_running) == (status, False)
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("for n in 1 2; do false & pids+=($!); done", 1),
        ("for n in 1 2 3; do false & ((n % 2)) || wait; done", 1),
        ("for n in 4 0 0; do (exit $n) & wait -n; done; wait", 4),
        ("for n in 0 0; do (exit $n) & wait -n; done; wait -n; wait", 0),
        ("exec > >(tee log); echo hi &", 0),
        ("exec 3> >(cat); false &", 1),
        ("{ echo hi & } > >(tee log)", 0),
        ("eval 'sleep 0.2 && touch late &'; trap 'test -e late || exit 5' EXIT; true &", 0),
    ],
)
def test_background_commands_among_the_syntax_of_bash(line, status):
    assert run_command(line.encode()).status == status


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    "client",
    [
        "true",
        "sleep 0.1",
        "sleep 0.1; echo up",
        "true # &",
        r": \&",
        ": '& #'",
        'echo "$(echo a &) & # b"',
        "echo a | cat",
        "a=$(pwd)",
        "a=1 true",
        "echo a && true",
        "exit 0",
        "exec true",
    ],
)
def test_a_server_in_the_background_is_not_waited_for(tmp_path, client):
    outcome = run_command(f"sleep 100 & echo $! >pid; {client}".encode())
    assert (outcome.status, outcome.left_work_running) == (0, True)
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)  # which fails if it has ended


@pytest.mark.parametrize(
    ("line", "is_left"),
    [
        ("sleep 2 & helper=$!; sleep 2 & kill $helper", True),
        ("sleep 2 & sleep 2 & disown; /bin/true", True),
        ("sleep 2 & kill -CONT $!", True),
        ("bash -c 'sleep 2 &'", True),
        ("./launch.sh", True),
        ("./launch.sh; disown", False),
        ("echo a | tee >(sleep 0.1) >/dev/null", False),
        ("sleep 2 & kill %1", False),
    ],
)
def test_only_what_a_line_stops_or_disowns_may_outlast_it(tmp_path, line, is_left):
    (tmp_path / "launch.sh").write_text("#!/bin/sh\nsleep 2 &\n")
    (tmp_path / "launch.sh").chmod(0o755)
    outcome = run_command(line.encode())
    assert (outcome.status, outcome.left_work_running) == (0, is_left)


def test_other_lines_reach_one_shell_as_they_are(monkeypatch):
    calls = []
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda argv, **_: calls.append(argv[-1]) or start(["true"]))
    run_command(b"a 2>&1 && b; c")
    assert calls == ["a 2>&1 && b; c"]


def test_a_line_that_leaves_work_running_is_reported_and_is_run_again_by_resume(tmp_path):
    server = "sleep 3 >/dev/null 2>&1 &"
    lines = [f"{server} /bin/echo 1", f"{server} /bin/echo 2; kill $!", f"{server} /bin/echo 3; disown"]
    (tmp_path / "todo").write_text("\n".join(lines))
    done = run_slurmkit("run", "--json", "todo")
    assert (done.returncode, json.loads(done.stdout)["left_running"]) == (0, [1])
    assert "line 1 has left a command running" in done.stderr
    assert run_slurmkit("run", "--resume", "todo").stdout == "1\n"


def test_background_work_that_fails_is_run_again_by_resume(tmp_path):
    (tmp_path / "todo").write_text("sleep 0.2 && echo ran && test -e fixed &\n")
    assert run_slurmkit("run", "todo").returncode == 1
    (tmp_path / "fixed").touch()
    done = run_slurmkit("run", "--resume", "todo")
    assert (done.returncode, done.stdout) == (0, "ran\n")


def test_a_run_without_resume_keeps_each_earlier_journal_and_says_how_to_use_it(tmp_path):
    journals = []
    for number in range(3):
        (tmp_path / "todo").write_text(f"echo {number}\n")
        done = run_slurmkit("run", "todo")
        assert (f"--resume --journal todo.journal.{number}" in done.stderr) == (number > 0)
        journals.append((tmp_path / "todo.journal").read_text())
    assert [path.read_text() for path in sorted(tmp_path.glob("todo.journal.*"))] == journals[:2]
    (tmp_path / "todo").write_text("echo 0\necho 1\n")
    assert run_slurmkit("run", "--resume", "--journal", "todo.journal.1", "todo").stdout == "1\n"


def test_runs_that_end_no_line_keep_one_copy(tmp_path):
    path = tmp_path / "journal"
    with opened(path, resume=False) as journal:
        journal.add(ShellCommand(1, b"true"), CommandOutcome(0))
    whole = path.read_bytes()
    for _ in range(2):
        with opened(path, resume=False):
            assert not successes(path.read_bytes(), "f")
    assert [copy.read_bytes() for copy in tmp_path.glob("journal.*")] == [whole]


def test_a_journal_stays_as_it_is_if_there_is_no_room_for_its_copy(tmp_path):
    path = tmp_path / "journal"
    with opened(path, resume=False) as journal:
        journal.add(ShellCommand(1, b"true"), CommandOutcome(0))
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"), opened(path, resume=False):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, whole)]


@pytest.mark.parametrize(("option", "stream"), [("--no-progress", "stdout"), ("--json", "stderr")])
def test_a_line_whose_output_is_lost_has_not_succeeded(tmp_path, option, stream):
    later = "".join(f"sleep 0.4; echo {n} >>ran; echo {n}\n" for n in "12345")
    (tmp_path / "todo").write_text("echo 0 >>ran\n" + later)
    with open("/dev/full", "w") as full:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: full}
        argv = [sys.executable, "-m", "slurmkit", "run", "-j1", option, "todo"]
        done = subprocess.run(argv, **streams, text=True, timeout=60, check=False)
    assert done.returncode == 2
    assert stream == "stderr" or (done.stderr.endswith("that are left\n") and "No space left" in done.stderr)
    assert (tmp_path / "ran").read_text().split() == ["0", "1"]
    assert run_slurmkit("run", "-j1", "--resume", "todo").stdout.split() == list("12345")


def test_a_closed_pipe_stops_the_run(tmp_path):
    (tmp_path / "todo").write_text("yes\ntouch ran\n")
    argv = [sys.executable, "-m", "slurmkit", "run", "-j1", "todo"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "y\n"
        process.stdout.close()
        assert process.wait(60) == 2 and "Broken pipe" in process.stderr.read()
    assert not (tmp_path / "ran").exists()
