"""`slurmkit run` in job arrays and across requeues, on real Slurm."""

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]
DRAIN = "while [[ $(squeue -h --me) ]]; do sleep 0.1; done"


@pytest.fixture(scope="module", params=[harness.VERSIONS[0], harness.VERSIONS[-1]])
def cluster(request):
    with harness.start(request.param, "wide") as lab:
        yield lab


def test_each_task_of_an_array_runs_the_lines_once_however_often_it_is_submitted(cluster):
    cluster.write("note", '#!/bin/sh\necho "$1 $SLURM_ARRAY_TASK_ID" >>noted\n')
    # Tasks 3 and 4 wait for each other, so they must run at once.
    meet = "t=$SLURM_ARRAY_TASK_ID; touch at$t; [ $t -lt 3 ] || until [ -e at3 -a -e at4 ]; do sleep 0.1; done"
    cluster.write("array", f"./note script\n{meet}; echo line $t >>noted\n")
    cluster.write("far", "./note far\n")
    submit = "sbatch -Q -o array.out --open-mode=append"
    cluster.run(f"""
        {submit} --array=5 --wrap 'slurmkit run --where jobs far'
        {submit} -W --array=1-2%1 --wrap 'slurmkit run --resume array'
        {submit} --array=2-4 --wrap 'slurmkit run --resume array'
        {DRAIN}""")
    expected = ["far 5", *(f"{kind} {task}" for kind in ("line", "script") for task in range(1, 5))]
    assert cluster.run("sort noted").stdout.splitlines() == expected


def test_after_a_requeue_the_output_has_every_result_once(cluster):
    """Each job is requeued while its lines from the 11th on wait."""
    ways = {"default": ("", ""), "append": ("--open-mode=append", ""), "redirect": ("-o redirect.err", ">redirect.out")}
    wait = '[ $n -le 10 -o -n "$SLURM_RESTART_COUNT" ] || sleep 600'
    script = ""
    for name, (option, redirection) in ways.items():
        lines = f"seq -f 'n=%.0f; {wait} && echo result $n | tee -a {name}.ran' 24"
        cluster.write(name, f"#!/bin/bash\n{lines} | slurmkit run --journal {name}.journal --resume - {redirection}\n")
        script += f"""(
            job=$(sbatch --parsable -c2 --requeue -o {name}.out {option} {name})
            until [[ $(grep -sc '"status": 0' {name}.journal) == 10 ]]; do sleep 0.1; done
            scontrol requeue $job
            until [[ $(squeue -hj $job -o %T) == PENDING ]]; do sleep 0.1; done
            scontrol update job=$job StartTime=now+2  # slurmd refuses a start in the second of the requeue
        ) &\n"""
    cluster.run(f"{script}wait; {DRAIN}")
    for name in ways:
        for file in (f"{name}.out", f"{name}.ran"):
            results = cluster.run(f"grep ^result {file} | sort -nk2").stdout.splitlines()
            assert results == [f"result {number}" for number in range(1, 25)], cluster.run(f"cat -v {name}.*").stdout


def test_pipelines_with_each_releases_python_and_bash(cluster):
    cluster.write("pipes", "sh -c 'kill -9 $$' | gzip >a.gz\nyes | head -1 && echo next\nfalse | yes | head -0\n")
    done = cluster.run("slurmkit run -j1 pipes >&2; grep -o 'status\": [0-9]*' pipes.journal | cut -d' ' -f2")
    assert done.stdout.split() == ["137", "0", "1"] and "y\nnext\n" in done.stderr
