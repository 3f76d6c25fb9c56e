"""Cgroup layouts and process trees that the lab does not make."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.errors import SlurmkitError
from slurmkit.host import Host
from slurmkit.host.cgroup_paths import job_of_cgroup
from slurmkit.usage.live.job_of_pid import job_of_pid
from slurmkit.usage.live.report import build_report
from slurmkit.usage.live.snapshot import take_snapshot
from slurmkit.usage.live.window import Window, ticks_used
from tests.host.test_readers import both
from tests.replay import write_tree
from tests.usage import machines
from tests.usage.machines import stat_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="/proc is Linux's")
SLUID = "s0PDMANTJATS00"
V2 = {"/proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw\n"}


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("/slurm/uid_1000/job_7/step_batch/task_0", (None, 7, None, 1000, "batch")),
        ("/slurm_gpu_01/uid_0/job_7/step_0+1", ("gpu_01", 7, None, 0, "0")),
        ("/system.slice/slurmstepd.scope/job_7/step_extern/user/task_special", (None, 7, None, None, "extern")),
        ("/my.slice/n_1_slurmstepd.scope/job_7", ("n_1", 7, None, None, None)),
        (f"/kubepods/pod1/system.slice/slurmstepd.scope/{SLUID}/step_3/user", (None, None, SLUID, None, "3")),
        ("/system.slice/slurmstepd.scope/job_7/step_0/user/task_0/job_8/step_1", (None, 7, None, None, "0")),
        ("/system.slice/slurmd.service", None),
        ("/condor/job_7/step_0", None),
    ],
)
def test_layouts(path, place):
    found = job_of_cgroup(path)
    assert (found and (found.node, found.job_id, found.sluid, found.user_id, found.step)) == place


@given(st.lists(st.sampled_from(["slurm", "slurm_", "job_", "job_7", "step_", "uid_1", SLUID]) | st.text(max_size=5)))
def test_a_job_is_found_only_where_the_path_names_it(names):
    place = job_of_cgroup(path := "/" + "/".join(names))
    assert not place or f"/{place.sluid or f'job_{place.job_id}'}/" in path + "/"


def look(root, files, native=None):
    write_tree(root, files)
    host = Host(str(root), native)
    return Window(host, [take_snapshot(host) for _ in range(3)], observer=0).usage()


@both
def test_a_sluid_is_resolved_by_the_controller_and_memory_is_split(tmp_path, native):
    job = f"/cg/system.slice/slurmstepd.scope/{SLUID}"
    files = {
        f"{job}/cpuset.cpus": "0-1,8-9\n",
        f"{job}/memory.stat": "anon 100\nfile 70\nshmem 20\n",
        f"{job}/step_0/user/cpuset.cpus": "0,8\n",
        f"{job}/step_0/user/task_0/cgroup.procs": "50\n2147483000\n",  # the second has ended
        "/proc/50/stat": stat_line(50, "solver"),
    }
    (row,) = build_report({"n1": look(tmp_path, V2 | files, native)}, [machines.job(sluid=SLUID)]).jobs
    assert (row.job_id, row.cpus, row.pids, row.steps[0].cpus) == (7, [0, 1, 8, 9], [50], [0, 8])
    assert (row.anonymous_bytes, row.shared_bytes, row.cache_bytes) == (100, 20, 50)


@both
def test_an_unknown_layout_is_reported_and_no_job_is_called_idle(tmp_path, native):
    path = "/system.slice/slurmstepd.scope/allocation-7/tasks"
    files = {f"/cg{path}/cgroup.procs": "50\n", "/proc/50/stat": stat_line(50, "x"), "/proc/50/cgroup": f"0::{path}\n"}
    report = build_report({"n1": look(tmp_path, V2 | files, native)}, [machines.job()])
    assert not report.complete and "unknown cgroup layout" in report.notes[0] and path in report.notes[0]
    assert [(row.busy_cpus, row.findings, "pids" in row.unknown) for row in report.jobs] == [(None, [], True)]
    with pytest.raises(SlurmkitError, match="layout is unknown"):
        job_of_pid(50, Host(str(tmp_path), native))


@pytest.mark.parametrize(("command", "is_hidden"), [("solver\0", True), ("", False)], ids=["runs", "has-ended"])
def test_with_two_slurmds_only_a_live_task_of_unknown_node_is_missed(tmp_path, monkeypatch, command, is_hidden):
    monkeypatch.setattr("slurmkit.usage.live.snapshot.listening_steps", lambda _: {(7, "0"): {"n1", "n2"}})
    files = {
        "/proc/30/stat": stat_line(30, "slurmd"),
        "/proc/40/stat": stat_line(40, "slurmstepd"),
        "/proc/40/cmdline": "slurmstepd: [7.0]",
        "/proc/50/stat": stat_line(50, "solver", parent=40),
        "/proc/50/cmdline": command,
    }
    assert any(job.has_unlisted for job in look(tmp_path, files).jobs) == is_hidden


def test_parents_that_form_a_loop_do_no_harm(tmp_path):
    files = {"/proc/50/stat": stat_line(50, "a", parent=51), "/proc/51/stat": stat_line(51, "b", parent=50)}
    assert look(tmp_path, files).jobs == []


def test_cpu_time_counts_ended_children_once_and_a_reused_pid_afresh(tmp_path):
    before = [stat_line(1, "make", 0, 10, 100), stat_line(2, "cc", 1, 30), stat_line(3, "old", 0, 900)]
    after = [stat_line(1, "make", 0, 11, 100 + 30 + 45), stat_line(3, "new", 0, 4, start=6)]
    for name, lines in (("before", before), ("after", after)):
        write_tree(tmp_path / name, {f"/proc/{line[0]}/stat": line for line in lines})
    assert ticks_used(*(take_snapshot(Host(str(tmp_path / name))) for name in ("before", "after"))) == {1: 46, 3: 4}
