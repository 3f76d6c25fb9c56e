"""The journal's files, when they are cut, damaged, shared or cannot grow."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurmkit
from slurmkit.pool.journal.segments import HEADER, MARK, Record, Segment, SegmentWriter

RECORDS = st.lists(
    st.tuples(st.binary(max_size=9), st.binary(max_size=99) | st.just(MARK * 20)), min_size=1, max_size=5
)


def write(path, records):
    """Return where each record ends."""
    path.unlink(missing_ok=True)
    writer, ends = SegmentWriter(path), []
    for number, (files, pickled) in enumerate(records, 1):
        writer.append([Record(bytes([number]) * 16, 7, files, [pickled[:5], pickled[5:]])])
        ends.append(path.stat().st_size)
    writer.close()
    return ends


def read(path):
    segment = Segment(path)
    return [record for head in segment.heads() if (record := segment.read(head.offset))]


@settings(max_examples=10)
@given(records=RECORDS)
def test_a_file_that_is_cut_at_any_length_loses_only_what_was_cut(tmp_path, records):
    ends = write(path := tmp_path / "1.results", records)
    for length in reversed(range(ends[-1] + 1)):
        os.truncate(path, length)
        assert read(path) == [record for record, end in zip(records, ends) if end <= length]


@given(records=RECORDS, data=st.data())
def test_a_damaged_byte_loses_only_its_record(tmp_path, records, data):
    ends = write(path := tmp_path / "1.results", records)
    contents, at = bytearray(path.read_bytes()), data.draw(st.integers(len(HEADER), ends[-1] - 1))
    contents[at] ^= data.draw(st.integers(1, 255))
    path.write_bytes(contents)
    lost = sum(end <= at for end in ends)
    assert read(path) == records[:lost] + records[lost + 1 :]


def cubes(journal, count=6):
    with slurmkit.Executor(1, journal=journal) as pool:
        assert list(pool.map(pow, range(count), [3] * count)) == [x**3 for x in range(count)]
    return pool.summary().reused


@pytest.mark.parametrize(
    ("damage", "reused"), [(lambda it: it[:-1], 5), (lambda it: bytes(len(it)), 0), (lambda it: it + bytes(99), 6)]
)
def test_the_run_after_a_crash_mends_the_journal(tmp_path, damage, reused):
    cubes(tmp_path / "journal")
    (path,) = (tmp_path / "journal").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cubes(tmp_path / "journal") for _ in range(2)] == [reused, 6]


PROGRAM = """import os, resource, sys, time, slurmkit
def work(x):
    time.sleep(0.01)
    return [x] * 50
with slurmkit.Executor(2, journal="journal") as pool:
    if sys.argv[1:]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
    for x, value in enumerate(pool.map(work, range(300))):
        assert value == [x] * 50
        print(x, flush=True)
pool.prune_journal()
print("reused", pool.summary().reused)
"""


def start(folder, *arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def reused_by(driver):
    printed, said = driver.communicate(timeout=120)
    assert (driver.returncode, said) == (0, "")
    return int(printed.split()[-1])


def test_a_killed_driver_loses_no_result_that_it_had_given(tmp_path):
    moments, seen = random.Random(1), -1
    for _ in range(4):
        driver = start(tmp_path)
        while int(driver.stdout.readline()) <= seen + 20:
            pass
        time.sleep(moments.random() / 10)
        driver.send_signal(signal.SIGKILL)
        seen = max([seen + 21, *map(int, driver.stdout.read().split())])
        driver.communicate()
        if seen > 200:
            break
    assert seen < reused_by(start(tmp_path)) < 300


def test_two_drivers_share_a_journal(tmp_path):
    for driver in [start(tmp_path), start(tmp_path)]:
        reused_by(driver)
    assert reused_by(start(tmp_path)) == 300


def test_a_full_disk_is_an_error_and_what_was_stored_stays(tmp_path):
    printed, said = (driver := start(tmp_path, "20000")).communicate(timeout=120)
    assert driver.returncode == 1 and "JournalError: cannot write the journal journal: File too large" in said
    assert len(printed.split()) <= reused_by(start(tmp_path)) and len(printed.split()) > 20


def test_only_its_owner_can_read_it(tmp_path):
    mask = os.umask(0)
    try:
        cubes(journal := tmp_path / "journal")
    finally:
        os.umask(mask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (journal, *journal.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.parent.chmod(0o770), "other users can write to .*journal, .* chmod go-w"),
        (lambda file: file.chmod(0o602), "other users can write to .*results"),
        (lambda file: os.chown(file, 4321, -1) if os.geteuid() == 0 else pytest.skip("needs root"), "another user's"),
        (lambda file: file.write_bytes(b"slurmkit results 2\n"), "has format 2, and this slurmkit reads 1"),
        (lambda file: file.write_bytes(b"x,y\n1,2\n"), "is not a file of a journal"),
        (lambda file: shutil.rmtree(file.parent) or file.parent.touch(), "is not a folder"),
    ],
)
def test_a_journal_that_cannot_be_trusted_or_read_is_refused(tmp_path, spoil, message):
    cubes(journal := tmp_path / "journal")
    spoil(next(journal.iterdir()))
    with pytest.raises(slurmkit.JournalError, match=message):
        cubes(journal)


def test_a_journal_goes_on_where_its_project_has_moved(tmp_path, monkeypatch):
    def lengths(project):
        monkeypatch.chdir(project)
        monkeypatch.syspath_prepend(project)  # where its script would be
        with slurmkit.Executor(1, journal="journal") as pool:
            return pool.submit(Path.read_text, Path("in")).result(), pool.summary().reused

    (tmp_path / "a").mkdir()
    (tmp_path / "a/in").write_text("text")
    lengths(tmp_path / "a")
    assert lengths(shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)) == ("text", 1)
