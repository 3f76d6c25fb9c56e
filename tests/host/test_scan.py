"""The whole-node scan: C against its twin, both against psutil, and C under AddressSanitizer."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.host import Host
from slurmkit.host.scan import (
    cgroup_mounts,
    scan_cgroups,
    scan_processes,
    scan_trees,
    unpack_cgroups,
    unpack_processes,
    unpack_trees,
)
from slurmkit.host.topology import in_slurm_order, read_sockets
from tests.host.test_readers import both, needs_c
from tests.replay import write_tree
from tests.sanitizer import build_sanitized
from tests.usage.machines import topology_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="/proc is Linux's")

noise = st.binary(max_size=40) | st.text("01 ()-\n\0R", max_size=60).map(str.encode)
number = st.sampled_from([b"0", b"-1", b"", b"9" * 18, b"9" * 19, b"1x", b"7" * 2100])


@st.composite
def stat_lines(draw):
    fields = [b"R", *(b"%d" % i for i in range(4, 53))]
    for _ in range(draw(st.integers(0, 2))):
        fields[draw(st.integers(0, 49))] = draw(number | noise)
    line = b"1 (%s) %s\n" % (draw(noise), b" ".join(fields))
    return draw(st.just(line) | st.just(line) | st.integers(0, len(line)).map(lambda cut: line[:cut]) | noise)


STAT_FILES = [f"/proc/{name}/stat" for name in ("1", "1/task/1", "1/task/9", "1/task/x", "22", "0", "self", "9" * 40)]
proc_trees = st.dictionaries(st.sampled_from(STAT_FILES), stat_lines(), min_size=1)

CONTENTS = {
    "cgroup.procs": [b"1\n22\n", b"0\n", b"", b"5\n" * 9000, b"-3\nx\n4"],
    "cpuset.cpus": [b"0-3\n", b"\n"],
    "cpuset.cpus.effective": [b"0-1\n", b""],
    "cpu.stat": [b"usage_usec 12\nuser_usec 1\n", b"nr_periods 0\n", b"usage_usec\n"],
    "cpuacct.usage": [b"123456\n", b"9" * 19],
    "memory.stat": [
        b"anon 1\nfile 2\nshmem 3\n",
        b"anon 1\nfile 9\nfile_mapped 3\nunevictable 7\nslab_reclaimable 5\n",
        b"total_rss 4\ntotal_mapped_file 2\ntotal_unevictable 5\ntotal_swap 6\n",
        b"rss 9\ntotal_cache 5\ntotal_rss 4\ntotal_shmem 1\n",
        b"total_cache 9\ntotal_rss 4\ntotal_inactive_file 2\ntotal_active_file 3\n",
    ],
    "memory.peak": [b"4096\n", b"max\n"],
    "memory.max_usage_in_bytes": [b"8192\n", b"9" * 19],
    "memory.memsw.max_usage_in_bytes": [b"9000\n", b"1\n"],
    "memory.swap.current": [b"7\n", b"x"],
    "memory.swap.peak": [b"9\n", b"0\n"],
    "memory.events": [b"oom 2\noom_kill 1\n", b"low 0\n"],
    "memory.oom_control": [b"oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"],
}
NAMES = ["slurm", "n1_slurmstepd.scope", "job_7", "step_0", "user", "task_0", "other", "\udcff\n", "x" * 255, "d/" * 25]


@st.composite
def cgroup_trees(draw):
    files = {}
    for names in draw(st.lists(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4), min_size=1, max_size=4)):
        for name in draw(st.sets(st.sampled_from(list(CONTENTS)), min_size=1)):
            files["/".join(["/cg", *names, name])] = draw(st.sampled_from(CONTENTS[name]) | noise)
    return files


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    program = build_sanitized(tmp_path_factory.mktemp("asan") / "scan", Path(__file__).with_name("scan_driver.c"))
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

        def scan(kind, path):
            print(f"{kind}{path}", file=driver.stdin, flush=True)
            line = driver.stdout.readline()
            assert line, "the sanitizer stopped the scan"
            return bytes.fromhex(line)

        yield scan
    assert driver.returncode == 0


@needs_c
@given(proc_trees)
def test_tasks_are_alike_in_c_under_the_sanitizer_and_in_the_twin(sanitized, files):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, files)
        twin = scan_processes(Host(root, native=False))
        assert unpack_processes(sanitized("t", f"{root}/proc")) == scan_processes(Host(root, native=True)) == twin


@needs_c
@given(
    st.fixed_dictionaries(
        {f"/proc/{pid}/statm": st.just(b"9 5 2 1 0\n") | st.just(b"0 0 0") | noise for pid in (1, 2, 3)}
        | {
            "/proc/1/task/1/children": st.sampled_from([b"2 3 7 ", b"", b"x -2 0 3", b"2\0"]),
            "/proc/2/task/4/children": st.just(b"3 "),
        }
    )
)
def test_trees_are_alike_in_c_under_the_sanitizer_and_in_the_twin(sanitized, files):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, files)
        twin = scan_trees(Host(root, native=False), [1])
        assert unpack_trees(sanitized("r", f"{root}/proc")) == scan_trees(Host(root, native=True), [1]) == twin


@needs_c
@given(cgroup_trees())
def test_cgroups_are_alike_in_c_under_the_sanitizer_and_in_the_twin(sanitized, files):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, files)
        twin = scan_cgroups(Host(root, native=False), "/cg")
        assert list(unpack_cgroups(sanitized("c", f"{root}/cg"))) == scan_cgroups(Host(root, True), "/cg") == twin


THREE_THREADS = """
import os, signal, sys, threading
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
for _ in range(2):
    threading.Thread(target=signal.pause).start()
with open("/proc/self/comm", "wb") as comm:
    comm.write(b") R 1 (\\xff\\n")
sum(range(3_000_000))
os.kill(os.getpid(), signal.SIGSTOP)
"""


@both
def test_a_real_process_reads_as_psutil_reads_it(native):
    with subprocess.Popen([sys.executable, "-c", THREE_THREADS]) as child:
        try:
            os.waitpid(child.pid, os.WUNTRACED)
            process, *threads = (task for task in scan_processes(Host(native=native)) if task.pid == child.pid)
            peer = psutil.Process(child.pid)
            assert (process.name, process.state, process.threads) == (b") R 1 (\xff\n", b"T", 3)
            assert (process.parent, process.uid, process.session) == (os.getpid(), os.geteuid(), os.getsid(0))
            assert {thread.tid for thread in threads} == {thread.id for thread in peer.threads()}
            assert {thread.cpu for thread in threads} == {max(os.sched_getaffinity(0))}
            assert process.ticks == round(sum(peer.cpu_times()[:2]) * os.sysconf("SC_CLK_TCK"))
            assert process.rss_pages * os.sysconf("SC_PAGE_SIZE") == pytest.approx(peer.memory_info().rss, rel=0.5)
        finally:
            child.kill()


@both
def test_processes_that_vanish_are_left_out_and_nothing_leaks(native):
    with subprocess.Popen(["sh", "-c", "while :; do /bin/true & /bin/true; wait; done"]) as churn:
        try:
            descriptors = psutil.Process().num_fds()
            for _ in range(100):
                tasks = scan_processes(Host(native=native))
                assert {task.name for task in tasks if task.parent == churn.pid} <= {b"sh", b"true"}
                assert churn.pid in (task.pid for task in tasks)
            assert psutil.Process().num_fds() == descriptors
        finally:
            churn.kill()


def test_mounts_of_a_hybrid_machine(tmp_path):
    lines = ("/u - cgroup2 x rw", "/c\\040s - cgroup x rw,cpuset", "/f - cgroup x rw,freezer", "/d - cgroup x devices")
    write_tree(tmp_path, {"/proc/self/mountinfo": "".join(f"1 0 0:1 / {line}\n" for line in lines)})
    assert cgroup_mounts(Host(str(tmp_path))) == ["/f", "/c s", "/u"]


@pytest.mark.parametrize(
    "sockets",
    [
        [[[0, 4], [1, 5]], [[2, 6], [3, 7]]],  # second threads last
        [[[0, 4], [2, 6]], [[1, 5], [3, 7]]],  # sockets take turns
        [[[0, 1], [2, 3], [4], [5]]],  # two kinds of core
    ],
)
def test_slurm_counts_by_socket_then_core_then_thread(tmp_path, sockets):
    write_tree(tmp_path, topology_files(sockets))
    assert read_sockets(Host(str(tmp_path))) == sockets


def test_numa_nodes_within_a_socket_come_before_core_numbers(tmp_path):
    numa = {f"/sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in enumerate(["0,2\n", "1,3\n"])}
    write_tree(tmp_path, topology_files([[[0], [1], [2], [3]]]) | numa)
    assert in_slurm_order(read_sockets(Host(str(tmp_path)))) == [0, 2, 1, 3]
