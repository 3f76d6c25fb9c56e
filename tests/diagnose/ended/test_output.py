import os

import pytest

from slurmkit.diagnose.ended.output import read_output, why_not_writable

KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId={}.0. Some of the step tasks have been OOM Killed.\n"
REQUEUE = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***\n"


@pytest.fixture
def read(tmp_path):
    def run(content, owner=None):
        (tmp_path / "out").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_output([str(tmp_path / "out")], 7, os.geteuid() if owner is None else owner)

    return run


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\nend\r\n\n", ["café", "end"]),
        (b"1%\r50%\r\x1b[31m99%\x1b[0m\n", ["99%"]),
        (b"\xff\n" + b"x" * 9_000_000, ["x" * 300]),
        ("".join(f"{n}\n" for n in range(50)), [str(n) for n in range(40, 50)]),
        (b"", []),
    ],
    ids=["windows", "progress bar", "long line", "many lines", "empty"],
)
def test_the_last_lines(read, content, lines):
    assert read(content).last_lines == lines


def test_only_the_last_run_of_this_job_counts(read):
    assert [event.kind for event in read("50%" * 999 + KILL.format(7) + "more\n" * 99).events] == ["oom_kill"]
    assert read(KILL.format(70)).events == []
    assert "oom_kill" not in [event.kind for event in read(KILL.format(7) + REQUEUE + "again\n").events]


def test_a_fifo_and_somebody_elses_file_are_not_read(read, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert read_output([str(tmp_path / "fifo")], 7, os.geteuid()).trouble == "It is not a regular file"
    other = read("secret", owner=os.geteuid() + 1)
    assert (other.last_lines, other.trouble) == ([], "It does not belong to the job's user")


def test_why_a_path_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    paths = (tmp_path, tmp_path / "no/out", tmp_path / "file/out", tmp_path / "out")
    assert [found and found.why for found in (why_not_writable(str(path), os.geteuid()) for path in paths)] == [
        "it is a directory",
        f"the directory {tmp_path}/no does not exist",
        f"{tmp_path}/file is not a directory",
        None,
    ]


MISSING = "a.sh: line 2: solver: command not found\n"


def test_a_cause_is_found_at_either_end_of_a_file_that_is_not_read_whole(tmp_path):
    (tmp_path / "out").write_text(MISSING + "step\n" * 9999 + "MemoryError\n" + "step\n" * 99)
    whole, part = (read_output([str(tmp_path / "out")], 7, os.geteuid(), most) for most in (10**6, 4000))
    assert [(one.line_number, one.failure.cause) for one in whole.messages] == [
        (1, "command_failed"),
        (10001, "allocation_failed"),
    ]
    assert [one.line for one in part.messages] == [one.line for one in whole.messages] and not part.is_whole


def test_what_an_earlier_run_or_a_stopped_one_printed_is_no_cause(read):
    stopped = REQUEUE.replace("JOB REQUEUE", "TIME LIMIT")
    assert read(MISSING + REQUEUE + "again\n" + stopped + "Killed\n").messages == []


def test_a_traceback_from_a_terminal(read):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 9, in <module>', "KeyError: 'a'", ""]
    assert [(one.line, one.is_fatal, one.line_number) for one in read("\r\n".join(lines)).messages] == [
        (lines[2], True, 3)
    ]
