"""What top says of waste, on real Slurm. The GPUs' figures come from a stand-in for NVML."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import harness, monitoring, sized_jobs
from tests.cluster.monitoring import kinds, report, rows, submit

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05")]
TOP = "slurmkit top --window 1 --timeout 90"
AWKWARD_NAME = 'say "hi"\\n\n} 1\nslurmkit_fake 1'


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with monitoring.start(request.param, setup=sized_jobs.NVML) as cluster:
        cluster.write("gpus", "0 0 0 0 0\n1 80 2048 0 0\n")
        cluster.wasteful = submit(cluster, "-w n1 -c32 --mem=200G --gres=gpu:2 -A physics", "spin")
        cluster.named = submit(cluster, f"-w n2 --mem=100 -J '{AWKWARD_NAME}'", "sleep 900", user="user2")
        monitoring.release(cluster, 1)
        # A job gets no finding until it is older than the window.
        monitoring.until(lambda: all(row["findings"] for row in report(cluster, TOP)["jobs"]))
        yield cluster


def test_a_job_that_holds_much_and_uses_little(cluster):
    for command in (TOP, f"afar user1 {TOP} {cluster.wasteful}"):
        top = report(cluster, command, user="root")
        row = rows(top)[cluster.wasteful, "n1"]
        assert (row["account"], row["partition"], row["memory_bytes"]) == ("physics", "batch", 200 << 30)
        assert top["status"] == 1 and row["peak_memory_bytes"] is None
        assert kinds(row) >= {"underused", "idle_gpu"} or (command != TOP and cluster.version == "20.11")
        assert [gpu["index"] for gpu in row["gpus"]] == [0, 1]
    used = [
        (gpu["utilization_percent"], gpu["memory_used_bytes"])
        for gpu in rows(report(cluster, TOP))[cluster.wasteful, "n1"]["gpus"]
    ]
    assert used == [(0, 0), (80, 2 << 30)]


def test_one_users_jobs(cluster):
    assert list(rows(report(cluster, f"{TOP} --user user2"))) == [(cluster.named, "n2")]
    nobodys = report(cluster, f"{TOP} --user root")
    assert not nobodys["jobs"] and "root has no job here that you can see" in nobodys["notes"]


def test_metrics_keep_a_name_whole(cluster):
    cluster.run(f"{TOP} --prometheus /job/slurmkit.prom", user="root")
    path = cluster.folder / "slurmkit.prom"
    families = {family.name: family.samples for family in text_string_to_metric_families(path.read_text())}
    granted = {sample.labels["job_name"]: sample.value for sample in families["slurmkit_job_memory_granted_bytes"]}
    assert granted[AWKWARD_NAME.replace("\n", "\\n")] == 100 << 20 and "slurmkit_fake" not in families
    assert {sample.labels["kind"] for sample in families["slurmkit_job_finding"]} == {"idle", "underused", "idle_gpu"}
    assert path.stat().st_mode & 0o004  # node_exporter runs as another user


def test_metrics_have_no_job_that_private_data_hides(cluster):
    private = "(cat /etc/slurm/slurm.conf; echo PrivateData=usage,jobs) >/tmp/$USER.conf; SLURM_CONF=/tmp/$USER.conf"

    def users_in(options, user):
        printed = cluster.run(f"{private} {TOP} {options} --prometheus", user=user).stdout
        assert "slurmkit_node_up" in printed
        return set(re.findall(r'user="(\w*)"', printed))

    assert (users_in("", "root"), users_in("", "user2")) == (set(), {"user2"})
    assert users_in("--private-jobs", "root") == {"user1", "user2"}


def test_a_card_that_slurm_lacks_leaves_the_jobs_gpus_unknown(cluster):
    cluster.write("gpus", "0 0 0 0 0\n1 80 2048 0 0\n2 99 0 0 0\n")
    row = rows(report(cluster, TOP))[cluster.wasteful, "n1"]
    cluster.write("gpus", "0 0 0 0 0\n1 80 2048 0 0\n")
    assert [gpu["uuid"] for gpu in row["gpus"]] == [None, None] and "idle_gpu" not in kinds(row)


def test_explain_warns_of_another_jobs_gpu(cluster):
    other = submit(cluster, "-w n3 --gres=gpu:1 --mem=100", "sleep 900")
    explain = "slurmkit explain | grep -c 'names GPU 0'"
    body = f"{explain}; srun {explain}; CUDA_VISIBLE_DEVICES=0 {explain}"
    assert cluster.run(f'sbatch -W -w n3 --gres=gpu:1 -o e.out --wrap "{body}" >&2; cat e.out').stdout == "0\n0\n1\n"
    cluster.run(f"scancel {other}")


def test_without_ssh_it_says_so(cluster):
    hidden = "mkdir -p few && ln -sf /usr/bin/s{control,queue,info,run} /opt/venv/bin/slurmkit few"
    done = cluster.run(f"{hidden}; afar user1 env PATH=/job/few {TOP} --once --node n1", user="root", check=False)
    assert done.returncode and "ssh is not installed" in done.stderr
