"""Initializers, GPUs, large arguments, timeouts, joblib, dask and sweeps on real Slurm."""

import json
import re
import shutil

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, nothing_is_left, python, together  # noqa: F401
from tests.pool import behaviour, pipelines

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]
ENDS = (harness.VERSIONS[0], harness.VERSIONS[-1])  # these have the oldest and the newest Python and dask
TWO_NODES = "sbatch -N2 -c2 --mem=1G"


@pytest.fixture(scope="module", params=ENDS)
def cluster(request):
    with harness.start(
        request.param, "wide", "sed -i 's/^DefMemPerCPU=.*/DefMemPerCPU=400/' /etc/slurm/slurm.conf"
    ) as lab:
        for program in (behaviour.__file__, pipelines.__file__):
            shutil.copy(program, lab.folder)
        yield lab


def example(cluster, name):
    """Submitted as its docstring says."""
    options = re.search("^sbatch (.*) --wrap", (harness.CHECKOUT / "examples" / name).read_text(), re.M)[1]
    return cluster.job(f"sbatch {options}", f"python examples/{name}", timeout=TIMEOUT)


def test_every_placement_behaves_alike(cluster):
    for done in together(
        lambda: cluster.run("salloc -Q -N2 -c2 python pipelines.py auto", timeout=TIMEOUT),
        lambda: cluster.run("python pipelines.py jobs", timeout=TIMEOUT),
    ):
        assert done.stdout.splitlines() == [f"passed {check.__name__}" for check in pipelines.CHECKS]
        assert not done.stderr


def test_four_workers_on_two_nodes_hold_four_gpus(cluster):
    said = [line.partition(": ")[2] for line in example(cluster, "gpu_workers.py").splitlines()]
    assert said.pop(5) == "timed out"
    assert set(said) == {f"resnet on {node}, GPU {gpu}" for node in ("n1", "n2") for gpu in (0, 1)}


LOOK_AT_GPUS = """
from pipelines import on_every_worker
def look():
    names = "SLURMD_NODENAME", "SLURMKIT_WORKER_INDEX", "CUDA_VISIBLE_DEVICES"
    return " ".join([*map(os.environ.get, names), str(slurmkit.gpus())])
for options in {options}:
    try:
        with slurmkit.Executor(**options) as pool:
            print(*sorted(on_every_worker(pool, ".", look)), sep=", ")
    except ValueError as error:
        print(error)"""


def test_gpus_are_shared_or_grouped_and_too_many_are_refused_at_once(cluster):
    options = [{"gpus_per_worker": share} for share in (0.5, 2, 3)]
    lines = python(cluster, LOOK_AT_GPUS.format(options=options), "salloc -Q -N2 -c4 --gpus-per-node=2").stdout
    assert lines.splitlines()[:2] == [
        ", ".join(f"{node} {index} {index % 2} 1" for node in ("n1", "n2") for index in range(4)),
        "n1 0 0,1 2, n2 0 0,1 2",
    ]
    assert "gpus_per_worker=3 cannot be met: the job's largest node has 2 GPUs" in lines


def test_worker_jobs_ask_for_their_gpus(cluster):
    options = [{"max_workers": 4, "where": "jobs", "sbatch": ["-w", "n3"], "gpus_per_worker": n} for n in (0.5, 3)]
    shared, refusal = python(cluster, LOOK_AT_GPUS.format(options=options)).stdout.splitlines()
    _, indexes, gpus, counts = zip(*map(str.split, shared.split(", ")))
    assert (sorted(indexes), sorted(gpus), set(counts)) == (list("0123"), list("0011"), {"1"})
    assert refusal.startswith("gpus_per_worker=3 cannot be met: the cluster's largest node has 2 GPUs")


def test_an_array_crosses_to_each_node_once_and_needs_no_room_in_dev_shm(cluster):
    program = """
import numpy, psutil
array = numpy.random.random(4_000_000)
def look(array):
    time.sleep(0.2)
    return array.sum(), os.environ["SLURMD_NODENAME"]
with slurmkit.Executor() as pool:
    list(pool.map(time.sleep, [0.1] * 4))
    before = psutil.net_io_counters().bytes_sent
    for _ in range(2):
        seen = {future.result() for future in [pool.submit(look, array) for _ in range(16)]}
        assert seen == {(array.sum(), "n1"), (array.sum(), "n2")}
    print(round((psutil.net_io_counters().bytes_sent - before) / array.nbytes, 1))"""
    cluster.run("mount -t tmpfs -o size=4k full /dev/shm; head -c 4096 /dev/zero >/dev/shm/full", user="root")
    try:
        assert python(cluster, program, "salloc -Q -N2 -c2").stdout == "2.0\n"
    finally:
        cluster.run("umount /dev/shm", user="root")
    assert example(cluster, "shared_array.py") == "the mean is 100, give or take 0.06\n"


def test_an_agent_keeps_no_second_copy_of_an_argument(cluster):
    program = """
import psutil
def agents_mib(data):
    return psutil.Process().parent().memory_info().rss >> 20
with slurmkit.Executor(1, where="allocation") as pool:
    before, *after = (pool.submit(agents_mib, bytes(mib << 20)).result() for mib in (0, 100, 101, 102))
print(max(after) - before)"""
    assert int(python(cluster, program, "salloc -Q -N1 --mem=1G").stdout) < 25


def test_a_search_runs_on_both_nodes(cluster):
    program = """
import runpy, sklearn.svm
class Noted(sklearn.svm.SVC):
    def fit(self, *data):
        print(os.environ["SLURMD_NODENAME"])
        return super().fit(*data)
sklearn.svm.SVC = Noted
runpy.run_path("examples/grid_search.py")"""
    *nodes, found = python(
        cluster, program, TWO_NODES.replace("sbatch", "salloc -Q") + " env SLURMD_NODENAME="
    ).stdout.splitlines()
    assert set(nodes) >= {"n1", "n2"} and len(nodes) == 19
    assert found == "4 workers found {'C': 10, 'gamma': 0.001}, which scores 0.98"


def test_dask_sums_an_array_on_both_nodes(cluster):
    printed = example(cluster, "dask_array.py")
    printed = printed.replace("srun: cluster configuration lacks support for cpu binding\n", "")  # 20.11's own remark
    assert printed == "4 workers found a sum of 128000000\n"


def test_a_dask_worker_that_is_slow_to_exit_is_ended_quietly(cluster):
    program = """import threading
with slurmkit.dask_client() as client:
    client.run(lambda: threading.Thread(target=time.sleep, args=[900], daemon=False).start())"""
    assert "distributed" not in python(cluster, program, "salloc -Q -c1 --mem=1G").stderr


def test_dask_workers_are_sized_for_each_node_of_a_mixed_job(cluster):
    program = """
import json
with slurmkit.dask_client(threads_per_worker=2, gpus_per_worker=1) as client:
    workers = client.scheduler_info()["workers"]
    gpus = client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    rows = [
        (each["name"], each["nthreads"], each["memory_limit"] >> 20, each["resources"].get("GPU"), gpus[address])
        for address, each in workers.items()
    ]
    steps = subprocess.getoutput("squeue -hs -o %N:%j").split()
    on_a_gpu = client.submit(os.getenv, "SLURMD_NODENAME", resources={"GPU": 1}).result()
    print(json.dumps([sorted(rows), sorted(steps), on_a_gpu, {a[:6] for a in workers} == {"tls://"}]))"""
    done = python(cluster, program, "salloc -Q -w n1 -c2 --mem=700 : -w n2 -c4 --mem=1000 --gres=gpu:2")
    assert json.loads(done.stdout) == [
        [["n1-0", 2, 700, None, ""], ["n2-0", 2, 500, 1, "0"], ["n2-1", 2, 500, 1, "1"]],
        ["n1:slurmkit-workers", "n2:slurmkit-workers"],
        "n2",
        True,
    ]


def test_one_broken_connection_does_not_break_the_others(cluster):
    program = """
import socket, ssl, tempfile, threading
from slurmkit.pool.transport import keys, security
def connect(settings):
    ours, theirs = socket.socketpair()
    server = settings.get_listen_args("scheduler")["ssl_context"].wrap_socket(ours, True, False)
    (accepting := threading.Thread(target=server.do_handshake)).start()
    client = settings.get_connection_args("client")["ssl_context"].wrap_socket(theirs)
    accepting.join()
    return server, client
with tempfile.TemporaryDirectory() as folder:
    keys.write_key(Path(folder))
    (broken, gone), (healthy, there) = (connect(security.make_security(f"{folder}/key.pem")) for _ in range(2))
gone.close()
healthy.setblocking(False)
print(isinstance(raised(lambda: broken.send(b"x")), OSError), type(raised(lambda: healthy.recv(1))).__name__)"""
    assert python(cluster, program).stdout == "True SSLWantReadError\n"


def test_a_sweep_keeps_a_log_and_a_row_for_each_line(cluster):
    assert cluster.job(TWO_NODES, "bash examples/sweep.sbatch", timeout=TIMEOUT) == ""
    rows = [json.loads(row) for row in cluster.run("tail -n +2 sweep.txt.journal").stdout.splitlines()]
    assert {(row["node"], row["status"]) for row in rows} == {("n1", 0), ("n2", 0)} and len(rows) == 20
    assert cluster.run("cat sweep-logs/1.log").stdout == "0.13436424411240122\n"


def test_a_lines_srun_stays_in_its_share_and_ends_with_a_timeout(cluster):
    docs = (harness.CHECKOUT / "docs/run.md").read_text()
    srun = re.search(r"^(srun .*) \./solver", docs, re.M)[1]
    lines = [
        f"{srun} sh -c 'sleep 1; echo $SLURMD_NODENAME $SLURM_NTASKS $SLURM_CPUS_PER_TASK' | grep $SLURMD_NODENAME"
    ] * 4
    script = cluster.write("sruns.txt", "\n".join([*lines, f"{srun} -J stuck sleep 600", "true"]))
    body = f"slurmkit run --threads-per-worker 2 --timeout 12 --tag {script} 2>&1; sleep 2; squeue -hs -o %j"
    gpus = "--gpus-per-node=2" if cluster.version == "20.11" else "--gpus=4"
    output = cluster.job(f"sbatch -N2 -c4 {gpus}", body, timeout=TIMEOUT)
    assert sorted(re.findall(r"^[1-4]: (.*)", output, re.M)) == ["n1 1 2", "n1 1 2", "n2 1 2", "n2 1 2"]
    assert "1 of 6 lines failed" in output and "timed out after 12 s" in output and "stuck" not in output.splitlines()
