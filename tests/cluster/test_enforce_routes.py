"""The example policies with `enforce`, against generated requests by every route. What Slurm granted is the judge."""

import json
import math
import os
import random
import shlex
from collections import Counter

import pytest

from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.notation.updates import OPTION_OF_KEY, update_words
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from tests.cluster import enforcing, harness, test_example_policies, test_facts
from tests.cluster.enforcing import NO_FILTER

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

REQUESTS = int(os.environ.get("LAB_REQUESTS", "30"))  # of each policy, for each route
USER = User("student", frozenset({"students"}), account="", qos="normal")
# A request takes at most one from each.
COUNTS = "nodes=2 nodes=1-2 ntasks=4 ntasks=40 ntasks-per-node=34 cpus-per-task=8 cpus-per-task=34 mincpus=40"
MEMORY = "mem=0 mem=1G mem=100G mem=130G mem=245G mem-per-cpu=4G mem-per-cpu=61G mem-per-cpu=70G"
GPUS = "gres=gpu:1 gres=gpu:2 gres=gpu:0 gres=none gpus=1 gpus=2 gpus-per-node=1"
TIMES = "time=5 time=31 time=5:00:00 time=13:00:00 time=2-0 time=0"
CHOICES = {
    "gpu_centre": [
        "partition=gpu partition=gpu,cpu partition=cpu,gpu-long partition=cpu",
        COUNTS,
        MEMORY,
        GPUS,
        GPUS,
        TIMES,
    ],
    "university": [
        "partition=bigmem partition=bigmem,short partition=long",
        COUNTS,
        MEMORY,
        TIMES,
        TIMES,
        "time-min=12:30:00",
    ],
    "supercomputer": [
        "partition=debug partition=debug,work partition=whole",
        "account=a",
        TIMES,
        "array=1-2 contiguous=",
    ],
}
# A job that each policy accepts, for an update to start from.
HARMLESS = {"gpu_centre": "--gpus=1 --mem=1G", "university": "-t 600", "supercomputer": "-p debug -t 30"}
FIELDS = {"ntasks": "num_tasks", "cpus-per-task": "cpus_per_task", "ntasks-per-node": "ntasks_per_node"}
FIELDS |= {"mincpus": "min_cpus", "partition": "partition", "account": "account", "array": "array_inx"}


def minutes(text):
    duration = parse_duration(text)
    return duration.total_seconds() / 60 if duration else math.inf


def broken_rules(policy, record, nodes):
    """The examples' refusals and caps, written again in terms of the allocation."""
    cpus, mib, gpus = zip(*nodes)
    gb, time, partition = max(mib) / 1024, minutes(record["TimeLimit"]), record["Partition"]
    is_whole, is_batch = test_facts.is_exclusive(record), record["BatchFlag"] != "0"
    rules = {
        "gpu_centre": {
            "interactive_limits": not is_batch and (time > 240 or len(nodes) > 1 or sum(gpus) > 1),
            "gpu_needed": partition.startswith("gpu") and not sum(gpus),
            "cpus_for_each_gpu": sum(cpus) > 32 * sum(gpus) > 0 and not is_whole,
            "memory_for_each_gpu": gb > 120 * max(gpus) > 0,
        },
        "university": {
            "big_memory_needed": partition == "bigmem" and gb <= 128,
            "all_memory": record.get("MinMemoryNode") == "0" and not is_whole,
            "students": time > 12 * 60,
        },
        "supercomputer": {
            "allowed_options": record["Contiguous"] == "1",
            "account_needed": record["Account"] == "(null)" and partition != "debug",
            "debug_limits": partition == "debug" and (time > 30 or "ArrayJobId" in record),
        },
    }
    return [name for name, is_broken in rules[policy].items() if is_broken]


def as_fields(options, release):
    """The request for submit.c, as far as that has fields for it."""
    prefix = enforcing.gres_prefix(release)
    for name, value in options.items():
        if name in FIELDS:
            yield f"{FIELDS[name]}={value}"
        elif name == "nodes":
            yield from (f"min_nodes={value[0]}", f"max_nodes={value[-1]}")
        elif name in ("mem", "mem-per-cpu"):
            yield f"{'pn_min_memory' if name == 'mem' else 'mem_per_cpu'}={parse_slurm_memory(value) // MIB}"
        elif name == "time":
            yield f"time_limit={min(minutes(value), 2**32 - 1):.0f}"
        elif name.startswith("g") and value != "none":
            yield f"{'tres_per_job' if name == 'gpus' else 'tres_per_node'}={prefix}gpu:{value[-1]}"


def words_of(options):
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def command_for(route, options, name, policy, release):
    given = shlex.join([f"--job-name={name}", *words_of(options)])
    if route == "library":
        return shlex.join(
            ["submit", f"#!/bin/sh\n{test_facts.SHOW_ALLOCATION}", f"name={name}", *as_fields(options, release)]
        )
    if route == "update":
        changes = {key: value for key, value in options.items() if key in OPTION_OF_KEY.values()}
        changes |= {key: str(parse_slurm_memory(changes[key]) // MIB) for key in changes if key.startswith("mem")}
        update = shlex.join(update_words(changes)).replace("=ID", "=$job")
        return (
            f"job=$(sbatch -H --parsable -J {name} {HARMLESS[policy]} /job/show.sh) && {{ {update} || scancel $job; }}"
        )
    if route == "salloc":
        return f"timeout 40 salloc {given} /job/show.sh &"
    return f"{NO_FILTER if route == 'no filter' else ''} sbatch -H {given} /job/show.sh"


def ways_that_explain(route, options, rule, simulator):
    """What `check` must have printed of the rule, for this request to get past it."""
    command = ["salloc", *words_of(options)] if route == "salloc" else ["sbatch", *words_of(options), "x"]
    has_filter = route in ("sbatch", "salloc")
    outcome = simulator.submit(Submission(command, user=USER, has_filter=has_filter))
    if route == "update":
        yield "scontrol update"
    if rule in outcome.undecided:
        yield "cannot tell"
    if "mem-per-cpu" in options:
        yield "a whole core"


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with enforcing.start(request.param, test_example_policies.SITE) as cluster:
        enforcing.build_library_client(cluster)
        cluster.write("show.sh", f"#!/bin/sh\n{test_facts.SHOW_ALLOCATION}")
        yield cluster


@pytest.mark.parametrize("policy", CHOICES)
def test_no_job_that_starts_breaks_a_rule_unless_check_said_how(cluster, policy):
    release, chance = Release(cluster.version), random.Random(policy)
    first = f"scontrol update PartitionName={test_example_policies.PARTITIONS[policy][0]} Default=YES"
    cluster.run(f"{first}; cp examples/policies/*.lua .; rm -rf /tmp/given; mkdir -m 777 /tmp/given", user="root")
    enforcing.install(cluster, (harness.CHECKOUT / f"examples/policies/{policy}.toml").read_text())
    notes = [one["message"] for one in json.loads(cluster.run("slurmkit policy check --json").stdout)["findings"]]
    lua, job_submit = (
        cluster.run(f"cat /etc/slurm/{name}.lua").stdout.encode() for name in ("cli_filter", "job_submit")
    )
    simulator = Simulator(lua, release, job_submit=job_submit)

    requests = {}
    for route in ("sbatch", "no filter", "library", "update", *(["salloc"] if policy == "gpu_centre" else [])):
        for _ in range(REQUESTS // 3 if route == "salloc" else REQUESTS):
            picks = [chance.choice(group.split()) for group in CHOICES[policy] if chance.random() < 0.55]
            requests[f"j{len(requests)}"] = route, dict(pick.split("=", 1) for pick in picks)
    script = [command_for(route, options, name, policy, release) for name, (route, options) in requests.items()]
    cluster.run(
        f"""export SBATCH_OUTPUT=/dev/null; cd; {{ {chr(10).join(script)}
        }} >/dev/null 2>&1
        scontrol release $(squeue -h -u {USER.name} -o %F | sort -u | paste -sd,)
        # Some can never start.
        while before=$(ls /tmp/given); sleep 3; [[ $(ls /tmp/given; squeue -ht R) != "$before" ]]; do :; done
        scancel -u {USER.name}; wait""",
        user=USER.name,
        timeout=600,
    )

    wrong, counts = [], Counter()
    for record, nodes in test_facts.allocations(cluster):
        route, options = requests[record["JobName"]]
        counts[route] += record.get("ArrayTaskId", "1") == "1"
        for rule in broken_rules(policy, record, nodes):
            ways = list(ways_that_explain(route, options, rule, simulator))
            if any(f"rule {rule}," in note and way in note for note in notes for way in ways):
                counts["past a rule, as check said"] += 1
            else:
                wrong.append(f"{route} {words_of(options)} breaks {rule}: {record['Partition']} {nodes}")
    print(cluster.version, policy, len(requests), dict(counts))
    assert not wrong, "\n".join(wrong)
    assert all(3 <= counts[route] <= REQUESTS for route in ("sbatch", "no filter", "library", "update"))
    assert counts["sbatch"] + counts["no filter"] + counts["update"] < 3 * REQUESTS  # so some were refused
