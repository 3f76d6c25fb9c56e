import bz2
import dataclasses
import gzip
import hashlib
import json
import lzma
import os
import re
import textwrap
from datetime import datetime, timedelta, timezone

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.diagnose.logs import LogError, logfile
from slurmkit.diagnose.logs.logfile import LogFile
from slurmkit.diagnose.requeue.from_logs import Logs, all_requeues, explain_job
from tests.cluster.harness import VERSIONS
from tests.command import run_slurmkit
from tests.diagnose.requeue.scenes import FIXTURES, VERDICTS, verdict_of

T0 = datetime(2025, 12, 31, 23, 55)
# A launch that comes ten minutes late, in the words of 16.05, over the turn of a year.
CONTROLLER = [
    (-60, "_slurm_rpc_submit_batch_job JobId=412 usec=311"),
    (0.25, "backfill: Started JobId=412 in long on node7"),
    (1, "sched: Allocate JobId=4120 NodeList=node9 #CPUs=412"),
    (180, "Batch JobId=412 missing from node 0 (not found BatchStartTime after startup), Requeuing job"),
    (180, "job_complete: JobID=412 State=0x1 NodeCnt=1 WTERMSIG 126"),
    (180, "job_complete: requeue JobID=412 State=0x8000 NodeCnt=1 due to node failure"),
    (182, "Requeuing JobID=412 State=0x0 NodeCnt=0"),
]
NODE = [
    (0.5, "_run_prolog: prolog with lock for job 412 ran for 0 seconds"),
    (600.25, "Launching batch job 412 for UID 412"),
    (601, "[412] sending REQUEST_COMPLETE_BATCH_SCRIPT, error:0 status 0"),
    (601, "[412] done with job"),
]
LATE = ("missing_from_node", "node7", True, True)
EAST = timezone(timedelta(hours=2))
FORMATS = {
    "iso8601_ms": lambda t, _: f"[{t.isoformat(timespec='milliseconds')}]",
    "iso8601": lambda t, _: f"[{t:%Y-%m-%dT%H:%M:%S}]",
    "rfc5424_ms": lambda t, _: f"[{t.replace(tzinfo=EAST).isoformat(timespec='milliseconds')}]",
    "two zones": lambda t, d: f"[{t:%FT%T}+02:00]" if d == "slurmd" else f"[{t - timedelta(hours=2):%FT%T}Z]",
    "short": lambda t, _: f"[{t:%b %d %H:%M:%S}]",
    "thread_id": lambda t, d: f"[{t:%b %d %H:%M:%S}.{t.microsecond:<6}   412 {d:15} 0x7f412]",
    "syslog": lambda t, d: f"{t:%b} {t.day:2} {t:%H:%M:%S} node7.site {d}[412]:",
    "syslog 5424": lambda t, d: f"<30>1 {t:%FT%T.%f}Z node7 {d} 412 - -",
    "journal": lambda t, d: f"{t:%FT%T}+0100 node7 {d}[412]: {d}:",
    "journal, foreground": lambda t, d: f"{t:%a %F %T} CET node7 {d}[9]: [{t:%FT%T}]",
    "journal, unix": lambda t, d: f"{t.timestamp():.6f} node7 {d}[9]:",
    "grep": lambda t, d: f"/var/log/{d}.log:412:[{t:%FT%T}]",
    "quoted": lambda t, _: f"> > [{t:%FT%T}]",
}


def log(lines, daemon="slurmctld", stamp=FORMATS["iso8601_ms"], skew=0):
    return "".join(f"{stamp(T0 + timedelta(seconds=at + skew), daemon)} {text}\n" for at, text in lines)


@pytest.fixture
def explain(tmp_path):
    def run(*contents, job="412", period=()):
        files = []
        for index, content in enumerate(contents):
            (tmp_path / f"{'abcd'[index]}.log").write_bytes(content.encode() if isinstance(content, str) else content)
            files.append(LogFile(str(tmp_path / f"{'abcd'[index]}.log")))
        logged = explain_job(Logs(files), job, *period)
        return logged and dataclasses.asdict(logged.report)

    return run


@pytest.mark.parametrize("version", VERSIONS)
def test_the_logs_of_real_requeues(version):
    logs = sorted(map(str, (FIXTURES / version).glob("*.log")), reverse=True)
    jobs = json.loads((FIXTURES / version / "jobs.json").read_text())
    reports = {scene: explain_job(Logs([*map(LogFile, logs)]), job).report for scene, job in jobs.items()}
    assert {scene: verdict_of(dataclasses.asdict(report)) for scene, report in reports.items()} == VERDICTS
    for scene, job in jobs.items():
        alone = dataclasses.asdict(explain_job(Logs([LogFile(str(FIXTURES / version / "slurmctld.log"))]), job).report)
        assert verdict_of(alone)[0] in (VERDICTS[scene][0], "not_logged") and not verdict_of(alone)[3]


def test_a_late_launch_in_a_wrapped_mail(tmp_path):
    lines = ["Hello,", *log(CONTROLLER).splitlines(), "And the node, for job 412:", *log(NODE).splitlines(), "Why?"]
    (tmp_path / "mail").write_text("\n".join(textwrap.fill(line, 72) for line in lines))
    report = json.loads(run_slurmkit("why", 412, "--log", tmp_path / "mail", "--json").stdout)
    (requeue,) = report["requeues"]
    assert (report["job_id"], verdict_of(report), requeue["launch_lag_seconds"]) == (412, LATE, 600)
    for cited in requeue["evidence"]:
        assert cited["text"].startswith((tmp_path / "mail").read_text().splitlines()[cited["line"] - 1])
    words = " ".join(run_slurmkit("why", 412, "--log", "-", input=(tmp_path / "mail").read_text()).stdout.split())
    for answer in ("It tries", "Slurm, not the operating system", "Not the prolog", "no second start", "stdin:3:"):
        assert answer in words


@pytest.mark.parametrize("name", FORMATS)
def test_every_time_format_and_prefix(explain, name):
    report = explain(log(NODE, "slurmd", FORMATS[name]), log(CONTROLLER, stamp=FORMATS[name]))
    assert (verdict_of(report), report["requeues"][0]["launch_lag_seconds"]) == (LATE, 600)
    assert report["unrecognized"] == []


def test_ticks_are_no_times(explain):
    report = explain(*(log(lines, stamp=lambda t, _: f"[{t.second}412]") for lines in (CONTROLLER, NODE)))
    assert verdict_of(report) == (*LATE[:3], None) and report["requeues"][0]["launch_lag_seconds"] is None


SAVED = {
    "gzip": lambda data: gzip.compress(data[:100]) + gzip.compress(data[100:]),
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda data: zstandard.compress(data[:100]) + zstandard.compress(data[100:]),
    "gzip, cut short": lambda data: gzip.compress(data)[:-8],
    "windows": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16, big-endian": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
    "utf-16 in gzip": lambda data: gzip.compress(data.decode().encode("utf-16")),
    "a hole after its first line": lambda data: b"x\n" + b"\0" * 300 + data,
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "invalid utf-8": lambda data: data.replace(b"long", b"l\xf6ng\xff"),
    "after a hole": lambda data: b"\0" * 3_000_000 + data,
    "after a long line": lambda data: b"x\n" + b"y" * 3_000_000 + b"\n" + data,
    "no-break spaces": lambda data: data.replace(b" ", "\u00a0".encode()),
    "no-break spaces in Latin-1": lambda data: data.replace(b" ", b"\xa0"),
    "narrow no-break spaces in UTF-16": lambda data: data.decode().replace(" ", "\u202f").encode("utf-16"),
    "coloured by grep": lambda data: re.sub(rb"412|queu", b"\x1b[01;31m\x1b[K\\g<0>\x1b[m\x1b[K", data),
    "coloured by journalctl": lambda data: re.sub(rb"(?m)^.+$", b"\x1b[0;1;38:5:185m\\g<0>\x1b[0m", data),
    "twice": lambda data: data + data,
    "backwards": lambda data: b"".join(reversed(data.splitlines(keepends=True))),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_the_log_was_saved(explain, name):
    report = explain(SAVED[name]((log(NODE) + log(CONTROLLER)).encode()))
    assert verdict_of(report) == LATE and len(report["requeues"]) == 1


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstandard.compress])
@pytest.mark.parametrize("lines_before", [0, 40_000])
def test_an_archive_that_is_cut_short_is_read_up_to_near_the_cut(explain, compress, lines_before):
    noise = [
        (-99, f"filler {hashlib.sha256(b'%d' % number).hexdigest()[:30]}x") for number in range(lines_before + 9000)
    ]
    data = compress(log(noise[:lines_before] + NODE + CONTROLLER + noise[lines_before:]).encode())
    report = explain(data[:-20])
    assert verdict_of(report) == LATE
    assert "cut short" in report["notes"][0]


@pytest.mark.parametrize(("name", "save"), [("log.gz", bytes), ("log.xz", gzip.compress), ("log", bz2.compress)])
def test_the_content_tells_the_compression_and_not_the_name(tmp_path, name, save):
    (tmp_path / name).write_bytes(save(log(CONTROLLER).encode()))
    with open(tmp_path / name, "rb") as file:
        by_name, by_stdin = run_slurmkit("why", "--log", tmp_path / name), run_slurmkit("why", "--log=-", stdin=file)
    assert "missing_from_node" in by_name.stdout and by_stdin.stdout == by_name.stdout


def test_line_numbers_hold_across_blocks(explain, monkeypatch):
    monkeypatch.setattr(logfile, "BLOCK_BYTES", 300)
    text = log([(-99, "filler")] * 50 + CONTROLLER + NODE)
    for cited in explain(text)["requeues"][0]["evidence"]:
        assert text.splitlines()[cited["line"] - 1] == cited["text"]


START, REQUEUING = "sched: Allocate JobId=412 NodeList=n1 #CPUs=2", "Requeuing JobId=412"
LAUNCH, DONE, EXIT = (
    "Launching batch job 412 for UID 1",
    "[412.batch] done with job",
    "_job_complete: JobId=412 WEXITSTATUS",
)
MISSING = [(0, START), (100, "Batch JobId=412 missing from batch node n1 (x), Requeuing job"), (100.1, REQUEUING)]
BAD_PROLOG = "error: validate_node_specs: Prolog or job env setup failure on node {}, draining the node"


@pytest.mark.parametrize("skew", [0, -0.9, 1.5, 400, -400, 7200])
def test_a_normal_restart_is_not_a_second_copy_whatever_the_nodes_clock(explain, skew):
    controller = [*MISSING, (250, START), (300, f"{EXIT} 0")]
    report = explain(log(controller), log([(250.1, LAUNCH), (300, DONE)], skew=skew))
    assert verdict_of(report) == ("missing_from_node", "n1", None, False)


@pytest.mark.parametrize(
    ("controller", "node", "verdict"),
    [
        ([*MISSING, (250, START)], [(200, LAUNCH), (201, DONE), (250, LAUNCH)], ("missing_from_node", True)),
        (MISSING, [(110, "error: Job 412 already killed, do not launch batch job")], ("missing_from_node", False)),
        (MISSING, [(250, "Launching batch JobId=412 SLUID=s1 for UID 1")], ("missing_from_node", None)),
        ([*MISSING, (300, "Batch completion for JobId=412 sent from wrong node")], [], ("missing_from_node", True)),
        ([(0, START), (1, BAD_PROLOG.format("n1")), (9, REQUEUING)], [], ("prolog_failure", False)),
        ([(0, START), (1, BAD_PROLOG.format("n10")), (1, REQUEUING)], [], ("not_logged", None)),
        (
            [(0, START), (5, BAD_PROLOG.format("n1")), (5, "Requeuing JobId=9"), (9, REQUEUING)],
            [],
            ("not_logged", None),
        ),
        ([(0, START), (5, f"{EXIT} 1"), (900, REQUEUING)], [], ("not_logged", None)),
        ([(0, START), (5, f"{EXIT} 0"), (5, REQUEUING)], [], ("not_logged", None)),
    ],
)
def test_verdicts_need_evidence(explain, controller, node, verdict):
    assert verdict_of(explain(log(controller + node)))[::3] == verdict


def test_an_abandoned_copys_exit_is_not_a_cancellation(explain):
    late = [
        (101, "_job_complete: JobId=412 WTERMSIG 15"),
        (101, "_job_complete: JobId=412 cancelled by interactive user"),
    ]
    report = explain(log([*MISSING, *late, (250, START)]))
    assert len(report["attempts"]) == 2 and "Nobody cancelled" in " ".join(report["requeues"][0]["cautions"])


def test_ids(explain):
    text = log(MISSING).replace("=412", "=400_3(412)") + log([(0, LAUNCH), (5, "odd news of JobId=412")])
    text += log([(6, "preempted JobId=41 has been requeued to reclaim resources for JobId=400_3(412)")])
    for job, source in (("412", text), ("400_3", text), ("400+3", text.replace("_3", "+3"))):
        report = explain(source, job=job)
        assert [one["cause"] for one in report["requeues"]] == ["missing_from_node"] and report["job_id"] == 412
        assert [line["line"] for line in report["unrecognized"]] == [5, 6]
    assert "400_3" in explain(text, job="400")["notes"][0]
    assert explain(text, job="12") is explain(text, job="400_30") is explain(text, job="2025") is None


def test_a_node_that_ran_a_step_can_be_the_next_attempts_batch_host(explain):
    controller = [
        (0, "sched: Allocate JobId=412 NodeList=n[1-2] #CPUs=2"),
        (60, "requeue job JobId=412 due to failure of node n1"),
        (61, "Requeuing JobId=412"),
        (200, "sched: Allocate JobId=412 NodeList=n[2-3] #CPUs=2"),
    ]
    second_node = [
        (1, "launch task StepId=412.0 request from UID:1000 GID:1000 HOST:10.0.0.1 PORT:33434"),
        (60, "[412.0] error: *** STEP 412.0 ON n2 CANCELLED AT 2025-12-31T23:56:00 DUE TO NODE FAILURE ***"),
        (60, "[412.0] done with job"),
        (201, "Launching batch job 412 for UID 1000"),
    ]
    report = explain(log(controller), log(second_node, "slurmd"))
    (requeue,) = report["requeues"]
    assert (requeue["cause"], requeue["node"], requeue["launch_lag_seconds"]) == ("node_failure", "n1", None)
    assert not requeue["ran_after_requeue"] and report["unrecognized"] == []
    of_node = [[line["line"] for line in one["lines"] if line["file"].endswith("b.log")] for one in report["attempts"]]
    assert of_node == [[1, 2, 3], [4]]


def test_a_reused_id(explain):
    later = [(9e6, "_slurm_rpc_submit_batch_job: JobId=412"), (9e6 + 1, START), (9e6 + 1, LAUNCH)]
    report = explain(log(MISSING + later))
    assert report["requeues"] == [] and "2 jobs have had this id" in report["notes"][0]
    until = T0.replace(tzinfo=timezone.utc).timestamp() + 1000
    assert verdict_of(explain(log(MISSING + later), period=[(0, until)])) == ("missing_from_node", "n1", None, None)


def test_a_bad_node_stands_out(tmp_path):
    jobs = [log(MISSING).replace("412", str(job)).replace("n1", f"n{job % 5 == 0:d}") for job in range(500, 510)]
    (tmp_path / "log").write_text("".join(jobs))
    groups = all_requeues(Logs([LogFile(str(tmp_path / "log"))]))
    assert [(group.node, group.cause, group.count) for group in groups] == [("n0", LATE[0], 8), ("n1", LATE[0], 2)]
    assert re.search(r"^n0 +missing_from_node +8", run_slurmkit("why", "--log=-", input="".join(jobs)).stdout, re.M)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (bytes(range(256)) * 9, "is binary"),
        (b"412 " * 1_000_000, "starts with a line of over"),
        (b"\x1f\x8bnot gzip", "cannot read"),
        (log(CONTROLLER).replace("412", "413").encode(), "job 412 is not in"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    done = run_slurmkit("why", 412, "--log", tmp_path / "log")
    assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1


def test_escape_codes_reach_the_terminal_as_text():
    printed = run_slurmkit("why", 412, "--log=-", input=log(MISSING).replace("n1", "n\x1b[2J")).stdout
    assert "\x1b" not in printed and r"n\x1b[2J" in printed


MESSAGES = [text for _, text in CONTROLLER + NODE + MISSING] + [f"{EXIT} 3", DONE, BAD_PROLOG.format("n[1"), "job 412"]
MESSAGES += ["[job 412] prolog failed status=1:0", "*** JOB 412 ON n2 CANCELLED AT x DUE TO PREEMPTION ***"]
lines = st.tuples(
    st.sampled_from([*FORMATS.values(), lambda *_: "", lambda *_: "[0000-99-99T99:99:99]"]),
    st.integers(0, 500),
    st.sampled_from(MESSAGES) | st.text(),
)


@given(st.lists(lines, max_size=10))
def test_any_lines_give_a_report_that_drops_none(tmp_path_factory, drawn):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_text("".join(log([(at, text)], stamp=stamp) for stamp, at, text in drawn), encoding="utf-8")
    try:
        logged = explain_job(Logs([LogFile(os.fspath(path))]), "412")
        all_requeues(Logs([LogFile(os.fspath(path))]))
    except LogError:
        return
    report = logged and logged.report
    shown = report and [*report.unrecognized, *(line for attempt in report.attempts for line in attempt.lines)]
    is_one_job = not report or not any("jobs have had this id" in note for note in report.notes)
    if is_one_job and all(text in MESSAGES for _, _, text in drawn):
        for _, _, text in drawn:
            assert not re.search(r"=412 |job 412", text) or "4120" in text or any(text in line.text for line in shown)
