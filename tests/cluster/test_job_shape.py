"""What lint, `preview --job` and a site's tests take a job to be, against jobs that run on real Slurm."""

import json
import random

import pytest

from slurmkit.model.step_request import read_request
from slurmkit.notation.counts import parse_cpus_per_node
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.site.job_shape import job_shape, predict_batch_variables
from tests.cluster import harness
from tests.lint.linting import findings_of, script

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

SPREAD, BY_GPU = "-n8 --ntasks-per-node=2", "-N1 --gpus=2 --cpus-per-gpu=8"
# Tries each step in turn, and stores the job's variables and the nodes of each step's tasks.
TRY_STEPS = """#!/opt/venv/bin/python
import json, os, subprocess, sys
path, *steps = sys.argv[1:]
def hosts(step):
    argv = ["srun", "--immediate", *step.split(), "printenv", "SLURMD_NODENAME"]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60).stdout.split()
json.dump({"environ": dict(os.environ), "hosts": {step: hosts(step) for step in steps}}, open(path, "w"))
"""
# Prints whether the second step starts while the first runs.
TRY_PAIR = """#!/bin/bash
read -r < <(exec srun $1 sh -c 'echo; exec sleep 900') || exit
srun --immediate $2 true && echo starts || echo waits
"""


def start(version, threads):
    cores = f"CoresPerSocket={32 // threads} ThreadsPerCore={threads}"
    setup = f"sed -i 's/CoresPerSocket=16 ThreadsPerCore=2/{cores}/' /etc/slurm/slurm.conf"
    return harness.start(version, "wide", setup, programs={"try_steps": TRY_STEPS, "try_pair": TRY_PAIR})


def run_jobs(cluster, steps_of_job):
    """Return what try_steps stored for each job that Slurm took."""
    lines = [
        f"sbatch -Q -o /dev/null {job} /usr/local/bin/try_steps {number}.json " + " ".join(map("'{}'".format, steps))
        for number, (job, steps) in enumerate(steps_of_job.items())
    ]
    cluster.run("\n".join([*lines, "while [[ $(squeue -h) ]]; do sleep 0.3; done"]), timeout=600)
    paths = {job: cluster.folder / f"{number}.json" for number, job in enumerate(steps_of_job)}
    return {job: json.loads(path.read_text()) for job, path in paths.items() if path.exists()}


def options_of(command, text, release):
    return parse_command_line(command, text.split(), release)[0].options


def random_job(rng):
    choices = [
        ["", "-N1", "-N2", "-N3", "-N1-2"],
        ["", "-n3", "-n4", "-n6", "--ntasks-per-node=2", "-n4 --ntasks-per-node=2", "-n5 --ntasks-per-node=2"],
        ["", "", "-c2", "-c3", "--gres=gpu:2", "--gpus-per-node=1 --cpus-per-gpu=6", "--mincpus=4"],
        ["", "--mem=1GB", "--mem-per-cpu=50"],
    ]
    return " ".join(filter(None, map(rng.choice, choices)))


def wrong_about_job(job, environ, release):
    options = options_of("sbatch", job, release)
    shape, predicted = job_shape(options, release), predict_batch_variables(options, release)
    cpus = parse_cpus_per_node(environ["SLURM_JOB_CPUS_PER_NODE"])
    for name, least, real, most in [
        ("nodes", shape.nodes, len(cpus), shape.most_nodes),
        ("cpus", shape.cpus, sum(cpus), shape.most_cpus),
        ("cpus_per_node", shape.cpus_per_node, max(cpus), shape.most_cpus_per_node),
    ]:
        if not least <= real <= most:
            yield f"{job}: {name} is {real}, not {least} to {most}"
    for name in predicted.keys() & environ.keys() - {"SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_JOB_PARTITION"}:
        is_open = name == "SLURM_JOB_CPUS_PER_NODE" or (name == "SLURM_JOB_NUM_NODES" and shape.nodes < len(cpus))
        if predicted[name] != environ[name] and not is_open:
            yield f"{job}: {name} is {environ[name]}, not {predicted[name]}"


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_jobs_and_their_steps_have_the_shape_that_slurm_gives(version):
    rng, release = random.Random(5), Release(version)
    steps = ["-n1", "-n2", "-N1 -n2", "-n4 --ntasks-per-node=2", "-N2 -n2", "-n2 -w n1"]
    jobs = {random_job(rng): rng.sample(steps, 2) for _ in range(60)} | {SPREAD: [SPREAD, *steps], BY_GPU: ["-n1"]}
    with start(version, threads=1) as cluster:
        ran = run_jobs(cluster, jobs)
    wrong = [fault for job, seen in ran.items() for fault in wrong_about_job(job, seen["environ"], release)]
    started = [(job, step, hosts) for job in ran for step, hosts in ran[job]["hosts"].items() if hosts]
    for job, step, hosts in started:
        environ = ran[job]["environ"]
        request = read_request(options_of("srun", step, release), environ, release, int(environ["SLURM_NNODES"]))
        if (request.nodes, request.tasks) != (len(set(hosts)), len(hosts)):
            wrong.append(f"{job}: srun {step} ran on {hosts}, not as {request.tasks} tasks on {request.nodes} nodes")
    assert not wrong, "\n".join(wrong)
    assert len(ran) >= 35 and len(started) >= 50 and len(set(ran[SPREAD]["hosts"][SPREAD])) == 4


def levels(version, job, body, rule):
    return [found.level for found in findings_of(script(job, body), version) if found.kind == rule]


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_lint_is_sure_only_of_what_holds_on_cores_of_any_size(version):
    steps = {
        SPREAD: ["-N4 -n8", "-N5 -n5", "-N6 -n6"],
        BY_GPU: ["-n1 -c16", "-n1 -c17"],
        "-N1 -n1 -c1": ["-n1 -c2", "-n1 -c8", "-n1 -c9"],
        "-N1 -n3 -c3": ["-n1 -c9", "-n1 -c12", "-n1 -c16", "-n1 -c17"],
        "-N2 -n2 -c3": ["-n2 -c3", "-n2 -c8", "-n2 -c9"],
    }
    pairs = [
        ("-N1 -n9", "--exact -n8", "--exact -n2"),
        ("-N1 -n8", "--exact -n8", "--exact -n1"),
        ("-N1 -n16", "--exact -n8", "--exact -n8"),
        (SPREAD, "", "-n1"),
    ]
    fails = {(job, step): [] for job in steps for step in steps[job]}
    waits = {pair: [] for pair in pairs}
    for threads in (1, 2, 4, 8):
        with start(version, threads) as cluster:
            ran = run_jobs(cluster, steps)
            for job, step in fails:
                fails[job, step].append(not ran[job]["hosts"][step])
            for job, first, second in pairs:
                printed = cluster.job(f"sbatch {job}", f"try_pair '{first}' '{second}' 2>/dev/null")
                waits[job, first, second].append("waits" in printed)

    def level_for(outcomes):
        """Where only large cores bring the fault about, lint is silent."""
        return ["warning"] if all(outcomes) else ["note"] if outcomes[0] else []

    said = {(job, step): levels(version, job, f"srun {step} a", "step_larger_than_job") for job, step in fails}
    said |= {one: levels(version, one[0], "srun {1} a &\nsrun {2} b".format(*one), "blocked_step") for one in waits}
    assert said == {case: level_for(outcomes) for case, outcomes in (fails | waits).items()}
    assert {"warning", "note", ""} == set(map("".join, said.values()))


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_preview_and_a_sites_tests_overlap_the_steps_that_the_filter_does(version):
    overlaps = {
        (SPREAD, "-N1"): False,
        (SPREAD, "-N1 -n2"): False,
        (SPREAD, "-N4 -n8"): True,
        (BY_GPU, "-n1"): False,
        (BY_GPU, "-n1 -c16"): True,
        ("-N2 --ntasks-per-node=2 -c2", "-n2"): False,
        ("-N2 --ntasks-per-node=2 -c2", "-n4"): True,
    }
    settings = 'overlap = "whole-job"\n' + "".join(
        f'[[tests]]\njob = "{job}"\ncommand = "srun {step} true"\nbecomes.overlap = {json.dumps(is_added)}\n'
        for (job, step), is_added in overlaps.items()
    )
    with harness.start(version) as cluster:
        install = f"slurmkit policy install --config {cluster.write('site.toml', settings)}"
        cluster.run(f"{install} && echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf", user="root")
        for (job, step), is_added in overlaps.items():
            real = cluster.job(f"sbatch {job}", f"SLURMKIT_POLICY_DEBUG=1 srun {step} true")
            previewed = cluster.run(f"slurmkit policy preview --job '{job}' -- srun {step} true").stdout
            assert ("set --overlap" in real, "--overlap" in previewed) == (is_added, is_added), (job, step)
