"""What `--resume` may skip, what it prints again, and who can read the journal. The variables stand in for Slurm."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from slurmkit.pool.run import plain
from slurmkit.pool.run.commands import run_command
from slurmkit.pool.run.privacy import Readers
from tests.command import run_slurmkit

SLURMKIT = f"{sys.executable} -m slurmkit"
TODO, JOURNAL = Path("todo"), Path("todo.journal")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = os.umask(0o022)
    yield
    os.umask(mask)


def bash(script, **variables):
    env = {**os.environ, **{f"SLURM_{name.upper()}": str(value) for name, value in variables.items()}}
    return subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, timeout=120, check=False)


def write_old_journal(path, *commands):
    rows = [{"line": 1, "sha256": hashlib.sha256(command.encode()).hexdigest(), "status": 0} for command in commands]
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in [{"slurmkit_journal": 1}, *rows]))


def mode(path):
    return Path(path).stat().st_mode & 0o777


def test_a_fresh_run_that_is_killed_in_its_first_line_leaves_nothing_to_skip():
    TODO.write_text("(test ! -e stop || kill -9 $(cat stop) $PPID; echo result) >out\n")
    assert run_slurmkit("run", TODO).returncode == 0
    before = JOURNAL.read_bytes()
    assert bash(f"echo $$ >stop; exec {SLURMKIT} run todo").returncode == -9
    assert run_slurmkit("run", "--resume", "--dry-run", TODO).stdout == TODO.read_text()
    assert Path("todo.journal.1").read_bytes() == before


def test_no_line_starts_if_the_old_successes_cannot_be_put_away():
    TODO.write_text("touch ran\n")
    write_old_journal(JOURNAL, *["touch ran"] * 100)
    before = JOURNAL.read_bytes()
    done = bash(f"ulimit -f 4; {SLURMKIT} run todo")
    assert done.returncode == 2 and "cannot keep a journal in todo.journal: File too large" in done.stderr
    assert sorted(os.listdir()) == ["todo", "todo.journal"] and JOURNAL.read_bytes() == before


@pytest.mark.parametrize("options", ["", "--dry-run"])
def test_a_line_is_not_skipped_for_what_it_did_in_another_directory(options):
    TODO.write_text("echo result >out\n")
    assert bash(f"mkdir a b; cd a; {SLURMKIT} run ../todo").returncode == 0
    before = JOURNAL.read_bytes()
    refused = bash(f"cd b; {SLURMKIT} run --resume {options} ../todo")
    assert refused.returncode == 2 and f"another directory, {Path('a').resolve()};" in refused.stderr
    assert "--journal ../todo.journal" in refused.stderr and JOURNAL.read_bytes() == before
    named = bash(f"cd b; {SLURMKIT} run --resume {options} --journal ../todo.journal ../todo")
    assert (named.returncode, named.stdout, os.listdir("b")) == (0, "", [])
    assert bash(f"cd b; {SLURMKIT} run ../todo").returncode == 0 and os.listdir("b") == ["out"]


@pytest.mark.parametrize("change", ["mv old new; cd new/work", "ln -s old/work link; cd link"])
def test_a_project_resumes_after_a_move_and_through_a_link(change):
    started = bash(f"mkdir -p old/work; cd old/work; echo 'echo first' >../todo; {SLURMKIT} run ../todo")
    resumed = bash(f"{change}; echo 'echo second' >>../todo; {SLURMKIT} run --resume ../todo")
    assert (started.stdout, resumed.stdout, resumed.returncode) == ("first\n", "second\n", 0)


def test_a_deleted_working_directory_is_named_as_the_cause():
    TODO.write_text("true\n")
    done = bash(f"mkdir gone; cd gone; rmdir ../gone; {SLURMKIT} run {TODO.resolve()}")
    assert done.returncode == 2 and "working directory has been deleted" in done.stderr


def test_each_array_task_skips_only_what_it_ran_itself():
    TODO.write_text("printenv SLURM_ARRAY_TASK_ID\n")

    def printed(task, options="--resume"):
        return bash(f"{SLURMKIT} run -j1 {options} todo", array_task_id=task).stdout

    assert run_slurmkit("run", TODO, env={**os.environ, "SLURM_ARRAY_TASK_ID": "none"}).stdout == "none\n"
    assert [printed(0), printed(2), printed(0, ""), printed(2)] == ["0\n", "2\n", "0\n", ""]
    assert printed(0, "--resume --journal todo.journal.task0.1") == ""
    assert run_slurmkit("run", "--resume", "--dry-run", "--journal", "todo.journal.task2", TODO).stdout == ""


def test_a_name_with_the_tasks_number_is_kept_and_still_serves_no_other_task():
    Path("todo2").write_text("echo $SLURM_ARRAY_TASK_ID\n")
    for task in (2, 3):
        assert bash(f"{SLURMKIT} run --resume --logs logs2 todo2", array_task_id=task).returncode == 0
    assert {path.name: path.read_text() for path in Path("logs2").iterdir()} == {"1.log": "2\n", "1.task3.log": "3\n"}
    assert sorted(map(str, Path().glob("*journal*"))) == ["todo2.journal", "todo2.journal.task3"]


@pytest.mark.parametrize(("journal", "left"), [("shared", "2\nc\n"), ("own.2", "c\n")])
def test_an_array_task_goes_on_from_a_journal_of_an_earlier_release(journal, left):
    done = ["echo a", "echo ${SLURM_ARRAY_TASK_ID:-0}"]
    TODO.write_text("\n".join([*done, "echo c"]))
    write_old_journal(journal, *done)
    runs = [bash(f"{SLURMKIT} run -j1 --resume --journal {journal} todo", array_task_id=2).stdout for _ in range(2)]
    assert runs == [left, ""]


def test_an_old_journal_is_not_the_tasks_own_because_the_file_ends_in_its_number():
    lines = ["echo a", "echo $SLURM_ARRAY_TASK_ID"]
    Path("sweep1").write_text("\n".join(lines))
    write_old_journal("sweep1.journal", *lines)
    assert [bash(f"{SLURMKIT} run --resume sweep1", array_task_id=1).stdout for _ in range(2)] == ["1\n", ""]


def attempt(redirection, restarts, job=7, program=SLURMKIT):
    """The second line fails until the job has been requeued."""
    TODO.write_text("echo one; echo warned >&2; echo 1 >>ran\ntest $SLURM_RESTART_COUNT -gt 0 && echo two\n")
    return bash(f"{program} run -j1 --resume todo {redirection}", job_id=job, restart_count=restarts)


@pytest.mark.parametrize("redirection", [">out", ">>out", "| cat >out", "--json >/dev/null 2>out"])
def test_after_requeues_the_output_has_each_result_once_and_no_line_ran_twice(redirection):
    for restarts in range(3):
        attempt(redirection, restarts)
        results = [line for line in Path("out").read_text().splitlines() if line in ("one", "two")]
        assert results == (["one", "two"] if restarts else ["one"])
    assert Path("ran").read_text() == "1\n" and mode("todo.journal.output") == 0o600


def test_only_the_stream_and_the_part_that_were_lost_are_printed_again():
    attempt(">>out 2>err", 0)
    attempt(">>out 2>err", 1)
    os.truncate("out", len("one\n"))
    attempt(">>out 2>err", 2)
    assert (Path("out").read_text(), Path("err").read_text().count("warned\n")) == ("one\ntwo\n", 1)


def test_another_job_gets_the_old_results_only_in_the_file_that_lost_them():
    attempt(">out", 0)
    attempt(">other", 0, job=8)
    attempt(">out", 0, job=9)
    assert (Path("other").read_text(), Path("out").read_text()) == ("", "one\n")


def test_a_later_job_prints_again_what_went_into_a_pipe():
    for job in (7, 8, 9):
        attempt("| tee out", 0, job=job)
        assert Path("out").read_text() == "one\n"
    attempt("| tee -a out", 0, job=9)
    assert (Path("out").read_text(), Path("ran").read_text()) == ("one\n", "1\n")


def test_lines_whose_lost_output_was_too_large_to_keep_run_again():
    code = "import slurmkit.pool.run.kept_output as k, slurmkit.cli as c; k.MOST_BYTES = 0; c.main()"
    program = f"{sys.executable} -c '{code}'"
    attempt(">out 2>/dev/null", 0, program=program)
    attempt(">>out 2>/dev/null", 1, program=program)
    assert Path("ran").read_text() == "1\n"
    assert "every line runs again" in attempt(">out", 2, program=program).stderr
    assert (Path("out").read_text(), Path("ran").read_text()) == ("one\ntwo\n", "1\n1\n")


def test_a_line_whose_output_cannot_be_kept_is_not_recorded_as_done():
    TODO.write_text("seq 5000\n")
    done = bash(f"ulimit -f 4; {SLURMKIT} run todo", job_id=7)
    assert len(done.stdout.split()) == 5000 and "cannot write the journal" in done.stderr
    assert bash(f"{SLURMKIT} run --resume todo", job_id=7, restart_count=1).stdout == done.stdout


@pytest.mark.parametrize("source", ["todo", "- --journal todo.journal <todo"])
def test_nothing_that_others_can_read_has_a_private_command(source):
    TODO.write_text("TOKEN=s3cret sh -c 'echo out; exit 1'\n")
    TODO.chmod(0o600)
    for old in (JOURNAL, Path("todo.journal.1")):
        old.write_text('{"slurmkit_journal": 1}\n{"command": "s3cret"}\n')
    Path("todo.journal.2").write_text("my notes")
    bash(f"for how in '' --resume; do {SLURMKIT} run $how --logs logs {source} 2>>err; done")
    holders = {str(path): mode(path) for path in Path().rglob("*") if path.is_file() and "s3cret" in path.read_text()}
    assert holders == dict.fromkeys(["todo", "todo.journal", "todo.journal.1"], 0o600)
    assert "line 1\n" in Path("err").read_text() and mode("todo.journal.2") == 0o644


@pytest.mark.parametrize(("mode", "is_shown"), [(0o600, False), (0o644, True)])
def test_a_private_command_goes_into_no_pipe(mode, is_shown):
    TODO.write_text("false s3cret\nsh -c 'kill -9 $$' s3cret; true\n")
    TODO.chmod(mode)
    printed = bash(f"{SLURMKIT} run todo 2>&1 | cat").stdout
    assert "line 1" in printed and "Killed" in printed and printed.count("s3cret") == (2 if is_shown else 0)


@pytest.mark.parametrize(
    ("line", "status", "printed"),
    [
        ("(DIE; exit 3)", 3, "Killed"),
        ("(cd .; (DIE); true) 2>&1", 0, "Killed"),
        ("set -eu; echo | while read l; do DIE; done", 137, "Killed"),
        ("{ DIE; true; } &", 0, "Killed"),
        ("sh -c 'kill -ALRM $$' s3cret; true", 0, "Alarm"),
        ("echo s3cret )", 2, "cannot parse"),
        ("(true a b; echo $_-$?)", 0, "b-0"),
        ("(trap 'echo mine' ALRM; kill -ALRM $BASHPID; true)", 0, "mine"),
    ],
)
def test_bash_does_not_quote_a_private_command(capfd, line, status, printed):
    ending = run_command(line.replace("DIE", "sh -c 'kill -9 $$' s3cret").encode(), is_secret=True)
    output = "".join(capfd.readouterr())
    assert (ending.status, printed in output, "s3cret" in output) == (status, True, False), output


def test_the_user_is_told_when_restored_output_is_that_of_an_edited_line():
    warned = []
    for text in ("echo one", "echo one", "echo two"):
        TODO.write_text(text)
        warned.append("no longer has" in bash(f"{SLURMKIT} run --resume todo >out", job_id=7).stderr)
    assert warned == [False, False, True]


def test_a_new_journal_and_its_copy_are_their_owners_alone():
    TODO.write_text("true\n")
    bash(f"umask 0; {SLURMKIT} run todo; {SLURMKIT} run todo")
    assert (mode(JOURNAL), mode("todo.journal.1")) == (0o600, 0o600)


@pytest.mark.parametrize(
    ("commands", "is_same_group", "left"),
    [(0o644, False, 0o664), (0o640, True, 0o660), (0o640, False, 0o600), (0o604, True, 0o600), (0o400, True, 0o600)],
)
def test_a_shared_journal_stays_open_only_to_those_who_can_read_the_commands(commands, is_same_group, left):
    for path, bits in ((TODO, commands), (JOURNAL, 0o664)):
        path.touch()
        path.chmod(bits)
    readers = Readers.of(TODO)
    (readers if is_same_group else readers._replace(group=TODO.stat().st_gid + 1)).restrict(JOURNAL)
    assert mode(JOURNAL) == left


def test_commands_in_a_closed_folder_are_private_whatever_their_mode():
    Path("closed").mkdir(0o700)
    for path in ("closed/todo", "closed/journal", "journal"):
        Path(path).touch(0o644)
    readers = Readers.of(Path("closed/todo"))
    assert readers.cover(Path("closed/journal")) and not readers.cover(Path("journal"))


def test_a_line_without_a_shell_gets_the_pwd_that_bash_would_give(tmp_path, monkeypatch):
    TODO.write_text("printenv PWD\n" * 2)
    assert plain.plain_words("bash", "printenv PWD")
    monkeypatch.setenv("PWD", "/")
    assert run_slurmkit("run", "-j1", TODO).stdout == f"{tmp_path}\n" * 2
    Path("link").symlink_to(".")
    monkeypatch.setenv("PWD", f"{tmp_path}/link")
    assert run_slurmkit("run", "-j1", TODO).stdout == f"{tmp_path}/link\n" * 2
