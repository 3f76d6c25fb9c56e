"""Score ranks() and four other tools on the same real steps. Exits 1 if slurmkit gets one wrong.

Run it as root from the top of a checkout: python -m benchmarks.ranks PYTHON [SEEDS]
PYTHON must have submitit, idr_torch, lightning and jax.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.goals import report
from slurmkit.context.ranks import marked_ranks
from tests.cluster import harness
from tests.cluster.rank_shapes import MEET, NO_RESERVED_PORTS, NODES, PROGRAM, SITE, devices_of, generate, meetings

TWO_STEPS = f"export HOLD=2; for step in 1 2; do srun --overlap --mem=50 -N2 -n2 {PROGRAM} & done; wait"
PEERS = Path(__file__).with_name("ranks_peers.py")


def has_right_numbers(tasks, answers):
    if sorted((one["rank"], one["world_size"]) for one in answers) != [(n, len(tasks)) for n in range(len(tasks))]:
        return False
    for host, count in Counter(task["host"] for task in tasks).items():
        local = [one for task, one in zip(tasks, answers) if task["host"] == host]
        if sorted(one["local_rank"] for one in local) != list(range(count)):
            return False
        if any(one["local_world_size"] not in (count, None) for one in local):
            return False
    return True


def has_right_master(tasks, answers):
    host = next(task["host"] for task, one in zip(tasks, answers) if one["rank"] == 0)
    places = {(one["master_addr"], one["master_port"]) for one in answers}
    # The lab's nodes share their addresses, so only a wrong name can be told.
    is_elsewhere = answers[0]["master_addr"] in {"localhost", *NODES} - {host}
    return len(places) == 1 and (len(tasks) == 1 or not is_elsewhere)


def has_right_gpus(tasks, answers):
    return all(one["gpu"] < len(devices_of(task)) for task, one in zip(tasks, answers) if devices_of(task))


def is_right(found, answers):
    """Tell whether the answers of each step's tasks would make it run, beside the job's other steps."""
    checks = (has_right_numbers, has_right_master, has_right_gpus)
    if not all(all(told) and all(check(tasks, told) for check in checks) for tasks, told in zip(found, answers)):
        return False
    return len({told[0]["master_port"] for told in answers}) == len(answers)


def as_launched(task):
    ours = marked_ranks(task["environ"])[1]
    return {name: value for name, value in task["environ"].items() if name not in ours}


def run_shapes(version, seeds):
    """Yield each job's kind, with the tasks of each of its steps."""
    with harness.start(version, "wide", SITE + NO_RESERVED_PORTS, {"meet": MEET}) as cluster:
        for seed in range(seeds):
            cases = [(shape.kind, shape.job, shape.body, 1) for shape in generate(f"scored {version} {seed}")]
            for kind, job, body, steps in [*cases, ("two steps at once", "-N2 -n4 --mem=200", TWO_STEPS, 2)]:
                found, printed = meetings(cluster, f"sbatch {job}", body)
                assert len(found) == steps, f"the ranks of `{body}` did not meet: {printed}"
                yield kind, found


def main(python, seeds="2"):
    jobs = [job for version in harness.VERSIONS for job in run_shapes(version, int(seeds))]
    tasks = [task for _, found in jobs for step in found for task in step]
    environs = json.dumps([as_launched(task) for task in tasks])
    asked = subprocess.run([python, PEERS], input=environs, stdout=subprocess.PIPE, text=True, check=True)
    answers = {"slurmkit": [task["ranks"] for task in tasks], **json.loads(asked.stdout)}
    scores = {name: Counter() for name in answers}
    for name, told in answers.items():
        rest = iter(told)
        for kind, found in jobs:
            scores[name][kind] += is_right(found, [[next(rest) for _ in step] for step in found])
    print("| Shape | Jobs |", " | ".join(scores), "|")
    for kind, count in Counter(kind for kind, _ in jobs).items():
        print(f"| {kind} | {count} |", " | ".join(str(score[kind]) for score in scores.values()), "|")
    print(f"| All | {len(jobs)} |", " | ".join(str(sum(score.values())) for score in scores.values()), "|")
    return report(("jobs that slurmkit gets wrong", len(jobs) - sum(scores["slurmkit"].values()), 0))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
