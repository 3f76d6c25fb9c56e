"""Generated pairs of steps, with each Slurm version as the judge of whether the second waits."""

import json
import random

import pytest

from tests.cluster import harness
from tests.slurm import captures

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

PAIRS = 60
TRY_PAIR = f"""#!/opt/venv/bin/python
import json, os, subprocess, sys, time
path, first, second = sys.argv[1:]
def show(what):
    argv = ["scontrol", "-d", "show", what, os.environ["SLURM_JOB_ID"]]
    return subprocess.check_output(["env", "SLURM_TIME_FORMAT=%s{captures.MARK}", *argv], text=True)
holder = subprocess.Popen(["srun", *first.split(), "sh", "-c", "echo; exec sleep 900"], stdout=subprocess.PIPE)
if holder.stdout.readline():
    found = {{"scontrol_job": show("job"), "scontrol_steps": show("step")}}
    found["environ"] = {{name: value for name, value in os.environ.items() if name.startswith(("SLURM_", "SRUN_"))}}
    srun = subprocess.Popen(["srun", *second.split(), "true"], stderr=subprocess.DEVNULL)
    while srun.poll() is None and "State=PENDING" not in show("step"):
        time.sleep(0.2)
    found["outcome"] = {{None: "waits", 0: "starts"}}.get(srun.poll(), "fails")
    json.dump(found, open(path, "w"))
    srun.terminate()
holder.terminate()
"""


def random_pair(rng):
    nodes, cpus = rng.choice([1, 1, 2]), rng.choice([2, 4])
    gpus = rng.choice(["", "", "--gres=gpu:2", "--gpus-per-node=2"])
    memory = rng.choice(["--mem=800", "--mem-per-cpu=100"])
    job = f"-N{nodes} -n{4 * nodes} --ntasks-per-node=4 -c{cpus} {memory} {gpus}"

    def step():
        spread = rng.choice([1, nodes])
        choices = [
            ["", "", "--exact", "--exact", "--overlap", "--exclusive"],
            ["", f"-N{spread} -n{spread}", f"-N{spread} -n{2 * spread}", f"-N{spread} -n{3 * spread}"],
            ["", "", "-c2"],
            ["", "--mem=0", "--mem=300", "--mem=600"],
            ["", "--gres=none", "--gres=gpu:1"] if "gres" in gpus else ["", "--gpus-per-node=1"] if gpus else [""],
        ]
        return " ".join(filter(None, map(rng.choice, choices)))

    return {"job": job.strip(), "first": step(), "second": step()}


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_steps_and_lint_agree_with_slurm(version, request):
    rng = random.Random(4)
    pairs = [random_pair(rng) for _ in range(PAIRS)]
    submissions = [
        "sbatch -Q -o /dev/null {job} /usr/local/bin/try_pair {0}.json '{first}' '{second}'".format(number, **pair)
        for number, pair in enumerate(pairs)
    ]
    with harness.start(version, "wide", programs={"try_pair": TRY_PAIR}) as cluster:
        cluster.run("\n".join([*submissions, "while [[ $(squeue -h) ]]; do sleep 0.5; done"]), timeout=600)
        results = {int(path.stem): json.loads(path.read_text()) for path in cluster.folder.glob("*.json")}
    tried = [pairs[number] | results[number] for number in sorted(results)]
    if request.config.getoption("--record"):
        captures.store(version, "step-pairs", tried)
    assert min(sum(pair["outcome"] == outcome for pair in tried) for outcome in ("waits", "starts")) >= 5
    assert [fault for pair in tried for fault in captures.disagreements(version, pair)] == []
