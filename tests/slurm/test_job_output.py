import os
import threading

import pytest

from slurmkit.model.job import Job
from slurmkit.slurm import job_output
from slurmkit.slurm.job_output import JobOutput


@pytest.fixture
def out(tmp_path):
    (path := tmp_path / "[7].out").touch()
    return path


def of_run(out, restarts):
    return JobOutput(Job(7, output_path=str(out), is_batch=True, batch_host="n1", restarts=restarts))


def test_nothing_that_is_appended_meanwhile_is_lost(out, monkeypatch):
    monkeypatch.setattr(job_output, "_PIECE_BYTES", 64)
    old, new = b"old\n" * 50_000, [b"%d\n" % number for number in range(100_000)]
    out.write_bytes(old)
    of_run(out, 0).copy()
    out.write_bytes(b"".join(new[:1000]))
    with out.open("ab", buffering=0) as file:
        writer = threading.Thread(target=lambda: list(map(file.write, new[1000:])))
        writer.start()
        of_run(out, 1).put_back("n1")
        writer.join()
    assert out.read_bytes() == old + b"".join(new) and os.listdir(out.parent) == [out.name]


def test_copies_that_only_other_nodes_saw_come_back_in_order(out):
    for restarts in range(12):
        out.write_text(f"{restarts}\n")
        output = of_run(out, restarts)
        output.put_back("n1" if restarts == 11 else "n2")
        output.copy()
    assert out.read_text().split() == list(map(str, range(12)))


def test_a_file_that_is_too_large_is_copied_in_part_with_one_warning(out, monkeypatch, caplog):
    monkeypatch.setattr(job_output, "MOST_BYTES", 4)
    output = of_run(out, 0)
    for text in ("abc", "abcdef", "abcdefghi"):
        out.write_text(text)
        output.copy()
    copy = out.with_name(f"{out.name}.job7.run1")
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == ("abcd", 0o600)
    assert caplog.text.count("--open-mode=append") == 1
