"""slurmkit top and pid on real Slurm with no cgroups: from a node, through a step, and over a real sshd."""

import re

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.monitoring import kinds, report, rows, steps_of, submit, until

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]
NODES = ("n1", "n2", "n3", "n4")
TOP = "slurmkit top --window 0.5 --timeout 90"

# n1 and n2 have an sshd. n3 refuses connections, and n4 accepts them and then says nothing.
SSH = """
cat >/etc/ssh/ssh_config <<END
StrictHostKeyChecking no
LogLevel error
Host n3
  Port 23
Host n4
  Port 24
END
runuser -u user1 -- ssh-keygen -q -t ed25519 -N '' -f ~user1/.ssh/id_ed25519
cp ~user1/.ssh/{id_ed25519.pub,authorized_keys}
usermod -p '*' user1
echo 'echo Welcome' >~user1/.bashrc
mkdir -p /run/sshd
/usr/sbin/sshd -o ListenAddress=127.0.0.1 -o UsePAM=no
python3 -c 'import signal, socket; held = socket.create_server(("127.0.0.1", 24)); signal.pause()' &>/dev/null &
"""

# Runs a command on a terminal of its own until it has shown some text, then presses q.
ON_A_TERMINAL = r"""
import os, pty, sys, termios
pid, terminal = pty.fork()
if not pid:
    os.execvpe(sys.argv[3], sys.argv[3:], os.environ | {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "50"})
shown = b""
while shown.count(sys.argv[1].encode()) < int(sys.argv[2]):
    shown += os.read(terminal, 65536)
os.write(terminal, b"jdq")
try:
    while chunk := os.read(terminal, 65536):
        shown += chunk
except OSError:
    pass
assert termios.tcgetattr(terminal)[3] & termios.ECHO
sys.stdout.buffer.write(shown)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.fixture(scope="module")
def lab(request):
    with monitoring.start(request.param, setup=SSH) as cluster:
        cluster.write("terminal.py", ON_A_TERMINAL)
        yield cluster


@pytest.fixture
def cluster(lab):
    yield lab
    monitoring.clear(lab)


def on_one_release(test):
    """For what does not depend on Slurm's release."""
    test.releases = harness.VERSIONS[-1:]
    return test


def pytest_generate_tests(metafunc):
    releases = getattr(metafunc.function, "releases", harness.VERSIONS)
    metafunc.parametrize("lab", releases[::-1], indirect=True, scope="module")


def two_nodes(cluster, options=""):
    job_id = submit(cluster, f"-w n[1-2] -N2 -n2 {options}", "srun sleep 900")
    monitoring.wait_for_processes(cluster, "sleep", 2)
    return job_id


def test_jobs_without_cgroups(cluster):
    two_nodes(cluster)
    orphaned = submit(cluster, "-w n3", "(tail -f /dev/null &); sleep 900", user="user2")
    empty = monitoring.allocate(cluster, "-w n4")
    (orphan,) = monitoring.wait_for_processes(cluster, "tail", 1)
    monitoring.wait_for_processes(cluster, "sleep", 3)
    expected = monitoring.slurms_pids(cluster, NODES)
    expected[orphaned, "n3"][orphan] = "batch"  # Slurm itself has lost this one
    top = until(lambda: (top := report(cluster, TOP)) and all(map(kinds, top["jobs"])) and top)
    assert {key: steps_of(row) for key, row in rows(top).items()} == expected | {(empty, "n4"): {}}
    assert top["complete"] and all(kinds(row) == {"idle"} for row in top["jobs"])
    for (job_id, node), row in rows(top).items():
        assert row["slurm_cpu_ids"] == monitoring.scontrol_cpu_ids(cluster, job_id)[node]

    found = report(cluster, f"slurmkit pid {orphan}")
    assert (found["job_id"], found["step"], found["user"], found["node"]) == (orphaned, "batch", "user2", "n3")
    assert cluster.run("slurmkit pid $$; true").stdout.endswith("(bash) is not in a job\n")
    cluster.run(f"kill {orphan}", user="user2")


def test_hidepid_without_cgroups(cluster):
    own, other = two_nodes(cluster), submit(cluster, "-w n1", "spin", user="user2")
    monitoring.release(cluster, 1)
    expected = monitoring.slurms_pids(cluster, NODES)
    top = report(cluster, f"hidepid {1 if cluster.version == '22.05' else 2} user1 {TOP}", "root")
    found = rows(top)
    assert all(steps_of(found[own, node]) == expected[own, node] for node in ("n1", "n2"))
    hidden = found[other, "n1"]
    assert hidden["busy_cpus"] is None and not hidden["findings"] and "processes" in hidden["unknown"]
    assert not top["complete"] and "hidepid" in top["stderr"]


def test_top_job_uses_one_step_and_leaves_itself_out(cluster):
    job_id = two_nodes(cluster, "--gpus-per-node=1 --mem=1G")
    submit(cluster, "-w n1", "sleep 900", user="user2")
    expected = {key: pids for key, pids in monitoring.slurms_pids(cluster, NODES).items() if key[0] == job_id}
    top = report(cluster, f"afar user1 {TOP} {job_id}", "root")
    assert top["complete"], top["stderr"]
    assert {key: steps_of(row) for key, row in rows(top).items()} == expected
    assert ("one short sample" in top["stderr"]) == (cluster.version == "20.11")
    monitoring.wait_for_steps(cluster, job_id, running=1)
    next_step = cluster.run(f"srun --jobid={job_id} --overlap --gres=none --mem=0 -N1 -n1 printenv SLURM_STEP_ID")
    assert next_step.stdout == "2\n"

    barred = report(cluster, f"afar user2 {TOP} {job_id}", "root")
    assert barred["unreachable"] == ["n1", "n2"] and "--cluster" in barred["stderr"] and not barred["jobs"]


def test_live_view_of_a_job_blocks_none_of_its_steps(cluster):
    gate = f"/tmp/gate{cluster.version}"
    body = f"until [[ -e {gate} ]]; do sleep 0.1; done; srun tail -f /dev/null"
    job_id = submit(cluster, "-N2 -n2 --gpus-per-node=1 --mem=1G", body)
    monitoring.wait_for_processes(cluster, "sleep", 1)
    if cluster.version == "20.11":
        shown = cluster.run(f"python3 terminal.py sample 1 slurmkit top {job_id}", check=False).stdout
        assert "took one short sample" in shown and "\x1b[?1049h" not in shown
        return
    opener = f"(until squeue -hs | grep -q slurmkit; do sleep 0.2; done; touch {gate}) &"
    shown = cluster.run(f"{opener}\npython3 terminal.py tail 2 slurmkit top {job_id} --window 1").stdout
    assert shown.count("\x1b[?1049h") == shown.count("\x1b[?1049l") == 1 and "socket 0" in shown
    monitoring.wait_for_steps(cluster, job_id, running=1)


@on_one_release
def test_cluster_names_the_nodes_that_do_not_answer(cluster):
    job_id = two_nodes(cluster)
    other = submit(cluster, "-w n2", "sleep 900", user="user2")
    monitoring.wait_for_processes(cluster, "sleep", 3)
    expected = monitoring.slurms_pids(cluster, NODES)
    for timeout in (5, 60):  # the second is for a loaded machine
        top = report(cluster, f"afar user1 slurmkit top --cluster --window 0.5 --timeout {timeout}", "root")
        if len(top["unreachable"]) <= 2:
            break
    assert top["unreachable"] == ["n3", "n4"] and not top["complete"] and top["status"] == 1
    assert re.search("n3 is unreachable: .*refused", top["stderr"]) and "n4 is unreachable" in top["stderr"]
    assert {key: steps_of(row) for key, row in rows(top).items()} == expected
    assert list(rows(report(cluster, f"afar user1 {TOP} --node n1", "root"))) == [(job_id, "n1")]
    assert list(rows(report(cluster, f"afar user1 {TOP} --cluster {other}", "root"))) == [(other, "n2")]


@on_one_release
def test_live_cluster_view_does_not_wait_for_a_silent_node(cluster):
    two_nodes(cluster)
    live = "slurmkit top --cluster --window 0.5 --timeout 3000"
    shown = cluster.run(f"python3 terminal.py 'idle: used' 6 {live}").stdout
    assert "waiting for n4" in shown and "n3 is unreachable" in shown and "Traceback" not in shown
    until(lambda: not cluster.run("pgrep -x ssh", check=False).stdout, seconds=30)


@on_one_release
def test_a_node_that_hangs_in_a_step_is_named(cluster):
    job_id = two_nodes(cluster)
    python = cluster.write("python", '#!/bin/bash\n[[ $SLURMD_NODENAME == n2 ]] && exec cat\nexec python3 "$@"\n')
    command = f"afar user1 slurmkit top {job_id} --python {python} --window 0.2 --timeout"
    top = next(top for top in (report(cluster, f"{command} {s}", "root") for s in (4, 60)) if top["jobs"])
    assert top["unreachable"] == ["n2"] and list(rows(top)) == [(job_id, "n1")]
    monitoring.wait_for_steps(cluster, job_id, running=1)
    missing = report(cluster, f"afar user1 {TOP} {job_id} --python /no/python", "root")
    assert missing["unreachable"] == ["n1", "n2"] and "/no/python" in missing["stderr"]


def test_arrays_and_heterogeneous_jobs(cluster):
    array = submit(cluster, "--array=4-5 -w n1", "sleep 900")
    het = submit(cluster, "-w n2 : -w n3", "srun --het-group=0,1 sleep 900")
    monitoring.wait_for_processes(cluster, "sleep", 4)
    expected = monitoring.slurms_pids(cluster, NODES)
    top = report(cluster, f"afar user1 {TOP} {array} {het}", "root")
    assert top["complete"] and {key: steps_of(row) for key, row in rows(top).items()} == expected
    assert list(rows(report(cluster, f"{TOP} {array}_5"))) == [(array, "n1")]
    assert list(rows(report(cluster, f"afar user1 {TOP} {het}+1", "root"))) == [(het + 1, "n3")]


def test_a_refresh_asks_the_controller_twice_at_most(cluster):
    def requests():
        counts = re.findall(r"(REQUEST_\w+) .* count:(\d+)", cluster.run("sdiag", user="root").stdout)
        return sum(int(count) for name, count in counts if re.search("JOB|NODE_INFO|STEP|BUILD|FED|PARTITION", name))

    submit(cluster, "--array=1-12", "sleep 900")
    monitoring.wait_for_processes(cluster, "sleep", 12)
    before = requests()
    assert len(report(cluster, TOP)["jobs"]) == 12
    assert 1 <= requests() - before <= 2


@on_one_release
def test_names_reach_the_terminal_and_json_as_text(cluster):
    program = r"$'/tmp/) R 1 \e[2J\xff\n'"
    job_id = submit(cluster, r"-J $'[red]a\e]0;x\a:smile:\n\xfe'", f"cp /bin/sleep {program}; {program} 900")
    row = until(lambda: next((row for row in report(cluster, TOP)["jobs"] if "R 1" in str(row)), None))
    assert (row["job_id"], row["name"]) == (job_id, "[red]a\x1b]0;x\a:smile:\n\\xfe")
    (pid,) = (process["pid"] for process in row["processes"] if process["name"] == ") R 1 \x1b[2J\\xff\n")
    printed = cluster.run(f"{TOP}; slurmkit pid {pid}").stdout
    assert r"[red]a\x1b]0;x\x07:smile:\n\xfe" in printed and printed.count(r") R 1 \x1b[2J\xff\n") == 2
    assert printed.replace("\n", "").isprintable()
    assert "LINUX CPUS" in cluster.run(f"PYTHONIOENCODING=ascii COLUMNS=60 {TOP}; true").stdout
    shown = cluster.run(f"python3 terminal.py 'R 1' 1 {TOP}").stdout
    assert r"[red]a\x1b]0" in shown and "\x1b]" not in shown and "\x1b[2J" not in shown


@on_one_release
def test_jobs_and_processes_that_come_and_go_make_no_wrong_row(cluster):
    churning = submit(cluster, "-w n1", "while :; do /bin/true; done", user="user2")
    brief = submit(cluster, "-w n2 --array=1-60%3", "sleep 0.4")
    monitoring.wait_for_processes(cluster, "slurm_script", 2)
    for _ in range(5):
        top = report(cluster, "slurmkit top --window 0.3")
        for row in top["jobs"]:
            user, node = ("user2", "n1") if row["job_id"] == churning else ("user1", "n2")
            assert (row["user"], row["node"]) == (user, node) and row["job_id"] >= min(churning, brief)
            assert ("sleep" if user == "user2" else "true") not in {p["name"] for p in row["processes"]}
        assert len(rows(top)) == len(top["jobs"]) and top["complete"]
    # Its time is all in children that are gone before any look.
    until(lambda: rows(report(cluster, TOP))[churning, "n1"]["busy_cpus"] > 0.05)


@on_one_release
def test_a_suspended_job_is_not_idle(cluster):
    job_id = two_nodes(cluster)
    cluster.run(f"scontrol suspend {job_id}", user="root")
    assert [(row["state"], row["findings"]) for row in report(cluster, TOP)["jobs"]] == [("SUSPENDED", [])] * 2


@on_one_release
def test_live_view_says_when_its_job_has_ended(cluster):
    job_id = two_nodes(cluster)
    ender = f"(until squeue -hs | grep -q slurmkit; do sleep 0.2; done; scancel {job_id}) &"
    shown = cluster.run(f"{ender}\npython3 terminal.py 'has ended' 1 slurmkit top {job_id}").stdout
    assert f"job {job_id} has ended" in shown and "Traceback" not in shown


@on_one_release
def test_wrong_use(cluster):
    held = submit(cluster, "--hold", "true")
    for arguments, said in {
        "top 99999": "no job 99999",
        f"top {held}": "is PENDING",
        "top 12x": "not a job id",
        "top --node n9": "no node 'n9'",
        "top": "is not one of Slurm's nodes",
        "top --window nan": "from 0.2 to 3600",
        "pid 4000000": "no process 4000000",
        "steps": "give a job id",
    }.items():
        done = cluster.run(f"afar user1 slurmkit {arguments}", user="root", check=False)
        assert (done.returncode, done.stdout) == (2, "") and said in done.stderr, done.stderr


@on_one_release
def test_without_the_controller_the_kernel_still_tells(cluster):
    job_id = two_nodes(cluster)
    cluster.write("down/scontrol", "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n")
    top = report(cluster, f"PATH=/job/down:$PATH {TOP}")
    assert {key: steps_of(row) for key, row in rows(top).items()} == monitoring.slurms_pids(cluster, NODES)
    assert not top["complete"] and "Unable to contact" in top["stderr"] and rows(top)[job_id, "n1"]["name"] is None


@on_one_release
def test_examples(cluster):
    job_id = two_nodes(cluster)
    assert f"{job_id} user1 n2: Slurm CPU ids 0 1" in cluster.run("python3 examples/who_holds_what.py").stdout
    until(lambda: f"{job_id} user1 n2 idle" in cluster.run("python3 examples/wasteful_jobs.py").stdout)
