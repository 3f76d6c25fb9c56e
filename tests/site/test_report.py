"""The plugin's report under AddressSanitizer: its rule against Python's, and its meter on made-up cgroups."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmkit.host import Host
from slurmkit.host.scan import scan_cgroups
from slurmkit.model.advice import REMARKS, suggest
from slurmkit.model.failures import FAILURES
from slurmkit.notation.releases import NEWEST
from slurmkit.site.plugin.build import definitions
from slurmkit.usage.live.measurements import split_memory
from slurmkit.usage.totals.submission import signal_lead
from tests.host.trees import cgroup_trees
from tests.model.runs import runs
from tests.model.test_failure_messages import DEATHS, EXAMPLES, UNCAUGHT, UNFINISHED
from tests.model.test_resumption import FRESH, RESUMED
from tests.replay import write_tree
from tests.sanitizer import C_CODE, build_sanitized

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
MIB = 1 << 20
JOB = "/sys/fs/cgroup/slurmstepd.scope/job_7"
V2 = {"/proc/self/cgroup": "0::/slurmstepd.scope/job_7/step_batch/user/task_0\n"}
# The fields of batch_job, in order.
BATCH_JOB = {"id": 7, "nodes": 1, "cpus": 8, "tasks": 1, "cpus_per_task": 8, "memory": 4096 * MIB, "limit": 3600}
BATCH_JOB |= {
    "per_cpu": 0,
    "restarted": 0,
    "milliseconds": 60_000,
    "status": 0,
    "kill": 0,
    "script_cpu": 0,
    "largest": 0,
    "mib_per_cpu": -1,
    "failed_srun": 0,
    "signal": 0,
    "crash": 0,
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    spank = C_CODE / "spank"
    sources = [
        Path(__file__).with_name("report_driver.c"),
        *(spank / f"{n}.c" for n in ("job_output", "meter", "report", "signal_lead", "suggestion")),
    ]
    program = build_sanitized(tmp_path_factory.mktemp("asan") / "report", f"-I{spank}", *definitions(NEWEST), *sources)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as driver:

        def ask(command, *values):
            words = (
                str(-1 if value is None else value + 0) if command not in "olc" else str(value) for value in values
            )
            driver.stdin.write(f"{command} {' '.join(words)}\n".encode())
            answer = b""
            while not answer.endswith(b"\0"):
                answer += (more := os.read(driver.stdout.fileno(), 65536))
                assert more, "the sanitizer stopped the plugin's code"
            return answer[:-1].decode("ascii")

        yield ask
    assert driver.returncode == 0


@settings(max_examples=2000)
@given(runs())
def test_c_suggests_what_python_does(ask, run):
    numbers, *remarks = ask("s", *run).split("\n")
    expected = suggest(run)
    assert [int(number) or None for number in numbers.split()] == list(expected[:-1])
    assert remarks == [REMARKS[remark] for remark in expected.remarks]


number = st.integers(0, 1 << 40) | st.sampled_from([0, 10**18 - 1, 10**19, -1, "", "max", "1x"])


def keyed(*keys):
    lines = st.lists(st.tuples(st.sampled_from(keys), number), max_size=8)
    whole = st.tuples(*(st.tuples(st.just(key), st.integers(0, 1 << 40)) for key in keys))
    return (lines | whole).map(lambda pairs: "".join(f"{key} {value}\n" for key, value in pairs)) | st.binary(
        max_size=30
    )


COUNTERS = st.fixed_dictionaries(
    {},
    optional={
        "cpu.stat": keyed("usage_usec", "user_usec"),
        "cpuacct.usage": number.map("{}\n".format),
        "memory.peak": number.map("{}\n".format),
        "memory.max_usage_in_bytes": number.map("{}\n".format),
        "memory.memsw.max_usage_in_bytes": number.map("{}\n".format),
        "memory.swap.current": number.map("{}\n".format),
        "memory.swap.peak": number.map("{}\n".format),
        "memory.events": keyed("oom", "oom_kill"),
        "memory.oom_control": keyed("oom_kill_disable", "oom_kill"),
        "memory.stat": keyed("anon", "file", "shmem", "file_mapped", "unevictable", "slab_reclaimable")
        | keyed("total_rss", "total_cache", "total_shmem", "total_mapped_file", "total_unevictable", "total_swap")
        | keyed("total_rss", "total_cache", "total_active_file", "total_inactive_file"),
    },
)
count = st.sampled_from([-1, 1, 2, 8, 2**31 - 1])
BATCH_JOBS = st.fixed_dictionaries(
    {
        **dict.fromkeys(("nodes", "cpus", "tasks", "mib_per_cpu"), count),
        "cpus_per_task": st.sampled_from([1, 8, 2**31 - 1]),
        "memory": st.sampled_from([-1, MIB, 4096 * MIB, (2**32 - 2) * MIB]),
        "limit": st.sampled_from([-1, 1, 3600, 365 * 86400, 10**15]),
        "milliseconds": st.sampled_from([0, 1, 30_000, 10**11]),
        **dict.fromkeys(("per_cpu", "restarted", "kill", "failed_srun", "crash"), st.sampled_from([0, 0, 0, 1])),
        "signal": st.sampled_from([-1, 0, 99999]),
        "status": st.sampled_from([0, 0, 1 << 8, 15]),
        **dict.fromkeys(("script_cpu", "largest"), st.integers(0, 1 << 50)),
    }
)


def assert_is_a_report(text):
    assert re.fullmatch(r"\nslurmkit: Job 7 used.*\n(slurmkit: .*\n){4,14}", text) and "nan" not in text, text


@given(st.lists(COUNTERS, min_size=1, max_size=3), BATCH_JOBS)
def test_any_counters_give_a_report_and_the_first_reads_as_in_python(ask, samples, job):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, V2 | {f"{JOB}/step_batch/user/task_0/cgroup.procs": ""})
        ask("o", root)
        for second, files in enumerate(samples):
            write_tree(root, {f"{JOB}/{name}": content for name, content in files.items()})
            _, _, need, cache, kill = map(int, ask("m", 1000 * second).split())
            if second == 0:
                group = scan_cgroups(Host(root, native=False), "/sys/fs/cgroup")[1]
                memory = split_memory(group)
                expected = (memory.peak_bytes or memory.held_bytes, memory.cache_bytes)
                assert (need, cache) == (expected if group.anonymous_bytes >= 0 else (-1, -1))
                assert kill == (group.oom_kills > 0)
        assert_is_a_report(ask("r", *(BATCH_JOB | job).values()))


@given(cgroup_trees())
def test_any_layout_gives_a_report(ask, files):
    def as_batch(text):
        return text.replace("step_0", "step_batch")

    with tempfile.TemporaryDirectory() as root:
        write_tree(root, {as_batch(path): as_batch(os.fsdecode(content)) for path, content in files.items()})
        ask("o", root)
        ask("m", 0)
        assert_is_a_report(ask("r", *BATCH_JOB.values()))


def report_after(ask, root, samples, **job):
    """Each sample is a second's CPUs, and the MiB of anonymous memory, of cache and of the kernel's peak."""
    write_tree(root, V2 | {f"{JOB}/step_batch/user/task_0/cgroup.procs": ""})
    ask("o", root)
    used = 5_000_000  # by slurmstepd, before the script
    for second, (cpus, anonymous, cache, peak) in enumerate([(0, 0, 0, 0), *samples]):
        used += cpus * 1_000_000
        stat = f"anon {anonymous * MIB}\nfile {cache * MIB}\nshmem 0\n"
        files = {"cpu.stat": f"usage_usec {used}\n", "memory.stat": stat, "memory.peak": str(peak * MIB)}
        write_tree(root, {f"{JOB}/{name}": content for name, content in files.items()})
        ask("m", 1000 * second)
    return ask("r", *(BATCH_JOB | job).values())


@pytest.mark.parametrize(
    "samples",
    [
        [(1, 700, 0, 700), (1, 0, 2000, 2000), (1, 0, 4096, 4096)],
        [(1, 0, 4096, 4096), (1, 700, 3396, 4096), (1, 0, 3396, 4096)],
        [(1, 5, 0, 700), (1, 5, 3000, 3005)],
        [(1, 700, 3000, 3700), (1, 0, 0, 3700)],
    ],
    ids=["works, then writes", "reads, then works", "peaks between samples", "deletes its file"],
)
def test_page_cache_is_not_need(ask, tmp_path, samples):
    report = report_after(ask, tmp_path, samples)
    assert "memory  700 MiB of 4 GiB (17%) at its peak, not counting" in report and "#SBATCH --mem=1000M\n" in report


def test_the_largest_process_bounds_a_peak_that_the_cache_hid(ask, tmp_path):
    assert "--mem=3G\n" in report_after(ask, tmp_path, [(1, 5, 4000, 4096)], largest=2000 * MIB)


def report_of_memory(ask, root, stat, others, **job):
    files = {f"{JOB}/memory.{name}": str(mib * MIB) for name, mib in others.items()}
    files[f"{JOB}/memory.stat"] = "".join(f"{key} {mib * MIB}\n" for key, mib in stat.items())
    write_tree(root, V2 | files | {f"{JOB}/step_batch/user/task_0/cgroup.procs": ""})
    ask("o", root)
    ask("m", 0)
    return ask("r", *(BATCH_JOB | job).values())


GIB = 1024
# The MiB in memory.stat and in other files, and then the peak and the advice.
HOLDINGS = {
    "a mapped file": ({"anon": 300, "file": 40 * GIB, "file_mapped": 40 * GIB}, {"peak": 41270}, "40.3 GiB", "51G"),
    "a locked file": ({"anon": 0, "file": 40 * GIB, "unevictable": 40 * GIB}, {"peak": 40 * GIB}, "40 GiB", "51G"),
    "a locked heap": ({"anon": 700, "file": 9000, "unevictable": 700}, {"peak": 9700}, "700 MiB", "1000M"),
    "mapped shared memory": ({"anon": 0, "file": 700, "shmem": 700, "file_mapped": 700}, {}, "700 MiB", "1000M"),
    "swap": ({"anon": 10 * GIB}, {"peak": 10 * GIB, "swap.current": 30 * GIB}, "40 GiB", "51G"),
    "swap that was freed": ({"anon": 1}, {"peak": 10 * GIB, "swap.peak": 30 * GIB}, "40 GiB", "51G"),
    "names of files": ({"anon": 300, "slab_reclaimable": 6 * GIB}, {"peak": 6 * GIB + 310}, "310 MiB", "500M"),
    "v1, mapped": ({"total_rss": 0, "total_cache": 900, "total_mapped_file": 700}, {}, "700 MiB", "1000M"),
    "v1, swap": ({"total_rss": 200, "total_swap": 500}, {"max_usage_in_bytes": 200}, "700 MiB", "1000M"),
    "v1, freed": ({"total_rss": 1}, {"max_usage_in_bytes": 9, "memsw.max_usage_in_bytes": 700}, "700 MiB", "1000M"),
}


@pytest.mark.parametrize(("stat", "others", "peak", "advised"), HOLDINGS.values(), ids=HOLDINGS)
def test_all_that_the_kernel_cannot_drop_is_need(ask, tmp_path, stat, others, peak, advised):
    report = report_of_memory(ask, tmp_path, stat, others or {"peak": 700}, memory=64 * GIB * MIB)
    assert f"memory  {peak} of 64 GiB" in report and f"#SBATCH --mem={advised}\n" in report


def test_a_kernel_that_keeps_no_peak_lowers_no_memory(ask, tmp_path):
    report = report_of_memory(ask, tmp_path, {"anon": 1}, {})
    assert re.findall(r"#SBATCH (\S+)", report) == ["--time=0:05:00"] and "1 MiB of 4 GiB (0%) in samples" in report


def test_a_mapped_file_that_filled_the_limit_is_no_memory_kill(ask, tmp_path):
    report = report_of_memory(ask, tmp_path, {"anon": 0, "file": 4096, "file_mapped": 4096}, {"peak": 4096}, status=256)
    assert "4 GiB of 4 GiB" in report and "#SBATCH" not in report


@pytest.mark.parametrize(
    ("seconds", "status", "cpus", "advised", "words"),
    [
        (3620, 15, 1, ["--time=2:00:00"], "ran out of time, so"),
        (3620, 143 << 8, 1, ["--time=2:00:00"], "ran out of time, so"),
        (3620, 15, 0, [], "next to no CPU"),
        (3620, 0, 1, ["--time=1:35:00"], "past the limit of 1:00:00"),
        (3620, 1 << 8, 1, ["--time=1:35:00"], "past the limit of 1:00:00"),
        (7200, 15, 1, ["--time=3:00:00"], "past the limit of 1:00:00"),
    ],
)
def test_only_a_kill_at_the_limit_is_a_timeout(ask, tmp_path, seconds, status, cpus, advised, words):
    report = report_after(ask, tmp_path, [(cpus * seconds, 9, 0, 9)], milliseconds=1000 * seconds, status=status)
    assert re.findall(r"#SBATCH (\S+)", report) == advised and words in report


def test_the_advice_comes_first_with_at_most_two_remarks(ask, tmp_path):
    report = report_after(ask, tmp_path, [(8, 9, 0, 9)], per_cpu=1, limit=61)
    advice, _, figures = report.partition("slurmkit: It used:\n")
    assert advice.splitlines()[2:4] == ["slurmkit: Next time, ask for:", "slurmkit:   #SBATCH --mem=100M"]
    conditions = [f"slurmkit:   # {REMARKS[name]}" for name in ("unseen_crash", "replaces_mem_per_cpu")]
    assert advice.splitlines()[4:6] == conditions
    assert len(advice.splitlines()) == 8 and len(figures.splitlines()) == 3


def test_time_allows_for_the_signal_or_says_that_it_cannot(ask, tmp_path):
    known, unknown = (report_after(ask, tmp_path, [(1, 9, 0, 9)], nodes=2, limit=-1, signal=s) for s in (600, -1))
    assert "--time=0:15:00\n" in known and "--signal" not in known
    conditions = "".join(f"slurmkit:   # {REMARKS[name]}\n" for name in ("unseen_crash", "unknown_signal"))
    assert f"--time=0:05:00\n{conditions}" in unknown


@pytest.mark.parametrize(
    ("lines", "lead"),
    [
        ("#SBATCH -t 60 --signal=B:USR1@600", 600),
        ("|# note|#SBATCH\t--sig 'USR1@90' # why|#SBATCH --signal=10@30", 90),
        ("#SBATCH --signal=B:USR1", 60),
        ("#SBATCH --signal=USR1@0", 0),
        ("#SBATCH -t 5 # --signal=USR1@600|##SBATCH --signal=USR1@600", None),
        ("echo|#SBATCH --signal=USR1@600", None),
        ("#SBATCH --signal", None),
    ],
)
def test_c_and_python_read_the_lead_in_a_script(ask, lines, lead):
    script = f"#!/bin/sh|{lines}|true"
    assert int(ask("l", script)) == (-1 if lead is None else lead)
    assert signal_lead("", script.replace("|", "\n"), "", NEWEST) == lead


@pytest.fixture(scope="module")
def sign_of(ask, tmp_path_factory):
    path = tmp_path_factory.mktemp("output") / "out"

    def sign_of(printed, before=b""):
        path.write_bytes(before)
        path.with_suffix(".new").write_bytes(printed.encode() if isinstance(printed, str) else printed)
        return (None, "earlier work", "crash")[int(ask("c", path))]

    return sign_of


@pytest.fixture(scope="module")
def shows_crash(sign_of):
    return lambda printed, before=b"": sign_of(printed, before) == "crash"


def test_it_knows_a_run_that_resumed_as_usage_does(sign_of):
    assert [line for line in RESUMED if sign_of(f"start\n{line}\r\ndone") != "earlier work"] == []
    assert [line for line in FRESH if sign_of(f"start\n{line}\ndone")] == []


@pytest.mark.parametrize("name", [name for name, row in FAILURES.items() if row.is_fatal])
def test_it_knows_every_crash_that_why_does(shows_crash, name):
    for label in ("", "[rank3]:  ", " 50%|#####     | 5/10 [00:05<00:05]\r"):
        assert [line for line in EXAMPLES[name] if not shows_crash(f"work\n{label}{line}\r\ndone")] == []


def test_it_finds_a_death_after_an_unfinished_line(shows_crash):
    assert all(shows_crash(f"{before}{line}\ndone") for before in UNFINISHED for line in DEATHS)


def test_the_needles_alone_withhold_no_advice(shows_crash):
    """Each meets its row's pattern, which would count as a match if it did not compile."""
    needles = (needle.decode() for row in FAILURES.values() for needle in row.needles)
    assert not shows_crash("".join(f"We speak of {needle} here.\n" for needle in needles))
    assert not shows_crash("/home/a/.bashrc: line 2: fortune: command not found\nMean Squared Error: 0.1\n")


def test_it_reads_both_ends_of_what_this_job_wrote(shows_crash):
    crash, long = UNCAUGHT.format("KeyError: 'a'"), "step\n" * 100_000
    assert shows_crash(crash + long) and shows_crash(long + crash) and shows_crash(crash, before=long.encode())
    assert not shows_crash(long, before=crash.encode()) and not shows_crash("")


@given(st.lists(st.binary(max_size=9) | st.sampled_from([b"Error", b"Killed", b"\n", b"\r", b" " * 999]), max_size=9))
def test_any_output_is_read_safely(shows_crash, pieces):
    assert shows_crash(b"".join([*pieces, b"\nSegmentation fault"]))


def test_a_crash_in_the_output_lowers_nothing(ask, tmp_path):
    report = report_after(ask, tmp_path, [(1, 9, 0, 9)], crash=1)
    assert "#SBATCH" not in report and "`slurmkit why 7`" in report and "Nothing is lowered" in report


def test_one_burst_keeps_the_cpus(ask, tmp_path):
    steady, bursty = (report_after(ask, tmp_path, [(cpus, 1, 0, 1), *[(1, 1, 0, 1)] * 59]) for cpus in (1, 8))
    assert "1.00 of 8 (12%) on average, 60.0 CPU seconds" in steady and "#SBATCH --cpus-per-task=1\n" in steady
    assert "8.0 in its busiest second" in bursty and "--cpus-per-task" not in bursty and "in bursts" in bursty


def test_on_several_nodes_only_time_gets_advice(ask, tmp_path):
    report = report_after(ask, tmp_path, [(1, 100, 0, 100)], nodes=2)
    assert re.findall(r"#SBATCH (\S+)", report) == ["--time=0:05:00"] and "first of its 2 nodes" in report
