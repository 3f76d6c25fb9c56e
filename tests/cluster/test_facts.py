"""The facts of site rules, on generated submissions: against the controller's record, and against `preview`."""

import json
import math
import random
import re
import shlex
from collections import Counter

import pytest

from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from tests.cluster import harness
from tests.cluster.enforcing import parse_record

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

COUNT = 450
# One thread to a core, so that Slurm rounds nothing up, and room for every job on as few nodes as it allows.
HARDWARE = """
for gpu in {2..63}; do mknod -m 666 /dev/nvidia$gpu c 240 $gpu; done
echo 'Name=gpu Type=a100 File=/dev/nvidia[0-63]' >/etc/slurm/gres.conf
sed -i 's/Gres=gpu:2/Gres=gpu:a100:64/; s/CoresPerSocket=16 ThreadsPerCore=2/CoresPerSocket=128/' /etc/slurm/slurm.conf
sed -i 's/^SchedulerParameters=/&default_queue_depth=1000,bf_max_job_test=1000,/' /etc/slurm/slurm.conf
"""
SETUP = f"""{HARDWARE}
echo PartitionName=other Nodes=ALL DefaultTime=90 DefMemPerNode=1500 >>/etc/slurm/slurm.conf
echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf
slurmkit policy install
"""
SHOW_ALLOCATION = "[ ${SLURM_PROCID:-0} != 0 ] || scontrol -d show job $SLURM_JOB_ID >/tmp/given/$SLURM_JOB_ID\n"
# Says every fact, with both bounds of each number.
SAY_FACTS = """
local function run(job)
  local said = {}
  for name in ("user partition account job_name directory gpu_type exclusive interactive"):gmatch("%S+") do
    local value, listed = job[name], name == "partition" and job:option(name)
    -- The rule sees one partition at a time, and Slurm records them all.
    if value and listed and ("," .. listed .. ","):find("," .. value .. ",", 1, true) then value = listed end
    if value ~= nil then said[#said + 1] = ('"%s": "%s"'):format(name, tostring(value)) end
  end
  local numbers = [[nodes tasks cpus cpus_per_task cpus_per_node gpus gpus_per_node memory_gb memory_per_cpu_gb
    time_minutes array_size]]
  for name in numbers:gmatch("%S+") do
    local least, most = job:range(name)
    if least then said[#said + 1] = ('"%s": ["%.9g", "%.9g"]'):format(name, least, most) end
  end
  return "{" .. table.concat(said, ", ") .. "}"
end
return { name = "facts", level = "change", run = run }
"""
POLICY = """
default_partition = "batch"
warnings = { cpus_without_ntasks = "off", mem_per_gpu = "off" }
rules = [
  { lua = "facts.lua" },
  { name = "advice", when = "gpus_per_node > 1 or memory_gb > 2", warn = "{nodes} nodes" },
  { name = "label", when = "cpus_per_node >= 4", default = { comment = "{cpus_per_node} of {tasks}" } },
]
"""
# A submission takes at most one from each.
CHOICES = [
    ["-N1", "-N 2", "--nodes=3", "-N1-2", "--nodes 2-4", "-w n[1-2]", "--nodelist=n3"],
    ["-n1", "-n 2", "--ntasks=4", "-n6", "--ntasks 5"],
    ["--ntasks-per-node=1", "--ntasks-per-node 2", "--tasks-per-node=3", "--ntasks-per-gpu=2", "--ntasks-per-socket=2"],
    ["-c1", "-c 2", "--cpus-per-task=6", "--cpus-per-gpu=4", "--mincpus=8", "--tres-per-task=cpu=4"],
    [
        *("--gres=gpu", "--gres=gpu:2", "--gres gpu:a100:1", "--gres=gpu:a100", "--gres=none", "--gres=gpu:0"),
        *("-G1", "--gpus=2", "--gpus a100:4", "--gpus-per-node=2", "--gpus-per-node=a100:1", "--gpus-per-task=1"),
        *("--gpus-per-task=a100:2", "--tres-per-task=gres/gpu=1", "--gpus-per-socket=1 --sockets-per-node=2"),
    ],
    [
        "--mem=500",
        "--mem 3G",
        "--mem=2048000K",
        "--mem=0",
        "--mem-per-cpu=1G",
        "--mem-per-cpu 300m",
        "--mem-per-gpu=2gb",
    ],
    ["-t5", "-t 2:30", "--time=1:00:00", "--time 1-2", "-t 2-0:30", "--time=1-00:00:01", "-t0", "--time=infinite"],
    ["-p other", "--partition=batch", "--part=other", "-pbatch,other"],
    ["--exclusive", "--exclusive=user", "--oversubscribe", "--hint=nomultithread", "-A physics"],
]
ARRAYS = ["-a 1-3", "--array=0-15:8", "--array 1,5-6%2", "-a7"]
VARIABLES = {"--mem=500": "MEM_PER_NODE=500", "--gpus=2": "GPUS=2", "-p other": "PARTITION=other", "-t5": "TIMELIMIT=5"}


def some_options(chance, release):
    picked = [chance.choice(group) for group in CHOICES if chance.random() < 0.4]
    return [option for option in picked if release >= "23.11" or "tres-per" not in option]


def generate(number, chance, release):
    """Options go on the command line, in the script or in variables."""
    command = chance.choices(["sbatch", "salloc", "srun"], [8, 1, 1])[0]
    components = [some_options(chance, release) for _ in range(2 if chance.random() < 0.12 else 1)]
    typed, script, environ = ["--hold", f"--job-name=j{number}"], "#!/bin/sh\n", {}
    if len(components) > 1 and command == "sbatch" and chance.random() < 0.5:
        script += "#SBATCH hetjob\n".join(
            "".join(f"#SBATCH {option}\n" for option in ["-Q", *one]) for one in components
        )
    elif len(components) > 1:
        typed += [*components[0], ":", "-Q", *components[1]]
    else:
        components[0] += ["-D /tmp/"] if chance.random() < 0.1 else []
        for option in components[0] + (
            [chance.choice(ARRAYS)] if command == "sbatch" and chance.random() < 0.2 else []
        ):
            if option in VARIABLES and command != "srun" and chance.random() < 0.5:
                environ.update([f"{command.upper()}_{VARIABLES[option]}".split("=")])
            elif command == "sbatch" and chance.random() < 0.4:
                script += f"#SBATCH {option}\n"
            else:
                typed.append(option)
    words = [command, *" ".join(typed).split(), f"scripts/{number}.sh"]
    return Submission(words, environ, script + SHOW_ALLOCATION, User("user1"), "/job")


def is_exclusive(record):
    return record["Exclusive"] == "NODE" if "Exclusive" in record else record["OverSubscribe"] == "NO"


def submit_all(cluster, submissions):
    """Held. Returns what the filter said to each."""
    lines = ["mkdir /tmp/said /tmp/given; export SBATCH_OUTPUT=/dev/null"]
    for number, one in enumerate(submissions):
        cluster.write(f"scripts/{number}.sh", one.script)
        command = shlex.join(["env", *(f"{name}={value}" for name, value in one.environ.items()), *one.words])
        lines.append(f"{command} >/dev/null 2>/tmp/said/{number} </dev/null &")
        # A held salloc or srun waits, unless Slurm refuses it.
        waiting = f"while kill -0 $! 2>/dev/null && [[ ! $(squeue -h -n j{number}) ]]; do sleep 0.02; done"
        lines.append("wait $!" if one.words[0] == "sbatch" else waiting)
    lines.append(f"for n in $(seq 0 {len(submissions) - 1}); do grep ^slurmkit /tmp/said/$n; echo ===; done")
    return [text.splitlines() for text in cluster.run("\n".join(lines), timeout=900).stdout.split("===\n")]


def requests_by_name(cluster):
    """The controller's record of each component."""
    jobs = {}
    for record in sorted(
        map(parse_record, cluster.run("scontrol -o show job").stdout.splitlines()), key=lambda r: int(r["JobId"])
    ):
        jobs.setdefault(record.get("HetJobId", record["JobId"]), []).append(record)
    return {components[0]["JobName"]: components for components in jobs.values()}


def run_all(cluster, jobs):
    """By id, the CPUs, MiB and GPUs that each job got on each of its nodes.

    Jobs that want whole nodes would take turns for minutes, and heterogeneous ones keep others waiting.
    """
    shared = [parts for parts in jobs if not any(is_exclusive(one) or one.get("MinMemoryNode") == "0" for one in parts)]
    for is_heterogeneous in (False, True):
        ids = " ".join(parts[0]["JobId"] for parts in shared if (len(parts) > 1) == is_heterogeneous)
        cluster.run(
            f"""for id in {ids}; do scontrol release $id; done
            # Some can never start. On a slow machine, others may take longer than this pause to write their files.
            while before=$(ls /tmp/given); sleep 4; [[ $(ls /tmp/given; squeue -ht R) != "$before" ]]; do :; done
            scancel {ids} 2>/dev/null || true""",
            timeout=600,
        )
    cluster.run("scancel -u user1", check=False)  # it fails for a job that has just ended
    return {record.get("ArrayJobId") or record["JobId"]: nodes for record, nodes in allocations(cluster)}


def allocations(cluster):
    """Yield the record of each job that ran SHOW_ALLOCATION, with the CPUs, MiB and GPUs of each of its nodes."""
    for text in re.split(r"\n(?=JobId=)", cluster.run("cat /tmp/given/*").stdout):
        if "JobState=RUNNING" not in text:
            continue  # it was cancelled as it looked, and had given its GPUs back
        rows = re.findall(r" Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES=(.*)", text)
        yield (
            parse_record(text),
            [
                (len(parse_cpu_list(cpus)), int(mib), count_gres_gpus(gres))
                for nodes, cpus, mib, gres in rows
                for _ in expand_hostlist(nodes)
            ],
        )


def array_size(text):
    ranges = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0])
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in ranges)


def requested(record):
    limit = parse_duration(record["TimeLimit"])
    gres = " ".join(record.get(f"TresPer{each}", "") for each in ("Job", "Node", "Socket", "Task"))
    facts = {
        "user": record["UserId"].partition("(")[0],
        "partition": record["Partition"],
        "account": record["Account"].replace("(null)", ""),
        "job_name": record["JobName"],
        "directory": record["WorkDir"].rstrip("/"),
        "gpu_type": "a100" if "a100" in gres else "",
        "exclusive": str(is_exclusive(record)).lower(),
        "time_minutes": limit.total_seconds() / 60 if limit else math.inf,
        "array_size": array_size(record.get("ArrayTaskId", "0")),
    }
    if record["CPUs/Task"].isdigit():
        facts["cpus_per_task"] = int(record["CPUs/Task"])
    return facts


def allocated(nodes):
    """A held job's totals are only the controller's first guess, so these facts are held to the real allocation."""
    cpus, mib, gpus = zip(*nodes)
    return {
        "nodes": len(nodes),
        "memory_gb": max(mib) / 1024,
        "cpus": sum(cpus),
        "cpus_per_node": max(cpus),
        "gpus": sum(gpus),
        "gpus_per_node": max(gpus),
    }


def strays_from_the_request(record, nodes):
    """On a busy cluster Slurm spreads --gpus over more nodes than it must. Old releases also miscount some GPUs."""
    is_spread = "TresPerJob" in record and len(nodes) > int(record["NumNodes"].partition("-")[0])
    return (
        is_spread or "TresPerSocket" in record or ("CpusPerTres" in record and "gpu" in record.get("TresPerTask", ""))
    )


def cannot_hold_its_tasks(record, nodes):
    """Slurm refuses -N1 -n6 --ntasks-per-node=1 unless it is held. 24.11 may then run it with one task."""
    per_node = int(record["NtasksPerN:B:S:C"].partition(":")[0])
    return record["NumTasks"].isdigit() and 0 < per_node * len(nodes) < int(record["NumTasks"])


def disagreements(facts, record, nodes):
    if nodes and (strays_from_the_request(record, nodes) or cannot_hold_its_tasks(record, nodes)):
        nodes = None
    truth = requested(record)
    truth |= allocated(nodes) if nodes else {}
    if nodes and record["NumTasks"].isdigit() and record["NumTasks"] != "0":
        truth["tasks"] = int(record["NumTasks"])
    for name in truth.keys() & facts.keys():
        if isinstance(truth[name], str):
            agrees = set(facts[name].split(",")) >= set(truth[name].split(","))
        else:
            agrees = float(facts[name][0]) - 1e-6 <= truth[name] <= float(facts[name][1]) + 1e-6
        if not agrees:
            yield f"{name} is {truth[name]}, not {facts[name]}"


def described(submission):
    return " ".join(
        [*map("=".join, submission.environ.items()), *submission.words, *submission.script.split("\n")[1:-2]]
    )


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_facts_are_what_the_controller_records_and_preview_agrees(version):
    release, chance = Release(version), random.Random(10)
    submissions = [generate(number, chance, release) for number in range(COUNT)]
    with harness.start(version, "wide", SETUP) as cluster:
        cluster.write("facts.lua", SAY_FACTS)
        cluster.run(f"slurmkit policy install --config {cluster.write('policy.toml', POLICY)}", user="root")
        said, records = submit_all(cluster, submissions), requests_by_name(cluster)
        given = run_all(cluster, records.values())
        simulator = Simulator(cluster.run("cat /etc/slurm/cli_filter.lua").stdout.encode(), release)

    wrong, counts = [], Counter()
    for number, (submission, lines) in enumerate(zip(submissions, said)):
        if not (components := records.get(f"j{number}")):
            continue  # Slurm refused it
        if (previewed := simulator.submit(submission).messages) != lines:
            wrong.append(f"{described(submission)}: preview says {previewed}, but the filter {lines}")
        printed = [json.loads(found[1]) for line in lines if (found := re.search(r"(\{.*\})\. \[facts", line))]
        for facts, record in zip(printed * len(components) if len(printed) == 1 else printed, components):
            if problems := list(disagreements(facts, record, given.get(record["JobId"]))):
                wrong.append(f"{described(submission)}: {problems}")
            exact = sum(isinstance(value, list) and value[0] == value[1] for value in facts.values())
            counts.update(components=1, ran=record["JobId"] in given, exact_numbers=exact)
    print(version, dict(counts))
    assert not wrong, "\n".join(wrong)
    assert counts["components"] >= 300 and counts["ran"] >= 100 and counts["exact_numbers"] >= 5 * counts["components"]
