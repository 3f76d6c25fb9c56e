"""Generated jobs: the default policy lets an srun inside a step run, and changes no step that runs without it."""

import random

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

JOBS = [
    "-N1 -n8 --gres=gpu:2 --mem=400",
    "-N1 -n8 --gres=gpu:2",
    "-N1 -n4 -c2 --gpus=2 --mem-per-cpu=50",
    "-N1 -n8 --mem=400",
    "-N2 --ntasks-per-node=4 --gres=gpu:2",
    "-N2 -n8 --mem=400",
]
OUTER = ["", "-N1 -n1", "-N1 -n1 --exact", "-N1 -n1 -c2", "-N1 -n1 --overlap"]
INNER = ["", "-N1 -n1", "-N1 -n1 --exact", "-N1 -n1 -c2", "-N1 -n2 --exact"]
GPUS, MEMORY = ["", "--gres=none", "--gres=gpu:1"], ["", "--mem=50"]
# For each line of its input, it starts a step that says what it has, and a second one beside that.
DRIVER = r"""#!/bin/bash
[[ $SLURM_PROCID == 0 ]] || { until [[ -e $1.end ]]; do sleep 0.05; done; exit; }
show='[ $SLURM_PROCID != 0 ] || echo $SLURMD_NODENAME:$SLURM_CPUS_ON_NODE:$SLURM_STEP_GPUS >$0'
hold='until [ -e $0.end ]; do sleep 0.02; done'
while read -r options; do
  file=$(mktemp -u)
  srun -I $options sh -c "$show; $hold" $file </dev/null 2>$file.error &
  until [[ -s $file ]] || ! kill -0 $! 2>/dev/null; do sleep 0.02; done
  [[ -s $file ]] && srun -I $options sh -c "$show" $file.second </dev/null 2>/dev/null
  touch $file.end; wait
  echo got $(cat $file $file.second 2>/dev/null) $(grep -o 'More processors' $file.error)
done <$1
touch $1.end"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    setup = f"{harness.VM_HARDWARE}\nslurmkit policy install | tail -1 >>/etc/slurm/slurm.conf"
    with harness.start(request.param, "wide", setup, {"driver": DRIVER}) as cluster:
        yield cluster


def both_ways(cluster, job, outer, inner):
    """What each inner step and its twin got, without the policy and with it."""
    lines = cluster.write("inner", "".join(f"{options}\n" for options in inner))
    start = "" if outer is None else f"srun {outer}"
    body = f"cp {lines} $(mktemp -u /tmp/lines$SLURM_JOB_ID.XXX); {start} driver /tmp/lines$SLURM_JOB_ID.*"
    printed = [cluster.job(f"sbatch {job}", skip + body) for skip in ("export SLURMKIT_POLICY_SKIP=all\n", "")]
    return [[line.split()[1:] for line in text.splitlines() if line.startswith("got")] for text in printed]


@pytest.mark.parametrize("outer", ["--exact --gres=none --mem=50", "--overlap"])
def test_two_nested_steps_get_a_gpu_each(cluster, outer):
    without, (got,) = both_ways(cluster, JOBS[1], f"-n1 {outer}", ["--exact -n1 --gres=gpu:1"])
    assert without in ([got], [[]])
    assert cluster.version == "20.11" or [each.rpartition(":")[2] for each in got] == ["0", "1"]


@pytest.mark.parametrize("seed", range(4))
def test_a_nested_step_runs_and_gets_what_it_would_without_the_policy(cluster, seed):
    choose = random.Random(seed).choice
    job = choose(JOBS)

    def step(shapes):
        return " ".join([choose(shapes), choose(GPUS) if "gres" in job else "", choose(MEMORY)])

    outer, inner = step(OUTER), [step(INNER) for _ in range(4)]
    without, with_policy = both_ways(cluster, job, outer, inner)
    assert len(without) == len(with_policy) == len(inner)
    for options, plain, got in zip(inner, without, with_policy):
        # Before 22.05, no option lets a step share what another holds, unless that one overlaps too.
        assert got == plain if plain else got or cluster.version == "20.11", (job, outer, options)


@pytest.mark.parametrize("job", JOBS)
def test_a_scripts_own_steps_get_what_they_would_without_the_policy(cluster, job):
    if "-c2" in job and cluster.version == "22.05":
        pytest.skip("the rule cpus_per_task is there to give these steps their job's -c")
    choose = random.Random(job).choice
    steps = [" ".join([choose(INNER), choose(GPUS) if "gres" in job else "", choose(MEMORY)]) for _ in range(4)]
    without, with_policy = both_ways(cluster, job, None, steps)
    assert with_policy == without and any(without), steps
