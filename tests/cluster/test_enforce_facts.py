"""Generated submissions and updates: the same facts and outcome in the controller, in the filter and in `preview`."""

import json
import random
import re
import shlex
from collections import Counter
from dataclasses import replace

import pytest

from slurmkit.notation.releases import Release
from slurmkit.notation.updates import update_words
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.site.users import User
from tests.cluster import enforcing, harness, test_facts
from tests.cluster.enforcing import NO_FILTER, said

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05")]

SUBMISSIONS, UPDATES = 250, 150
SETUP = f"""{test_facts.HARDWARE}
echo PartitionName=other Nodes=ALL DefaultTime=90 DefMemPerNode=1500 >>/etc/slurm/slurm.conf
"""
# A held salloc or srun would wait, so the last rule refuses them. With `log`, the filter leaves that to the controller.
POLICY = """
warnings = { cpus_without_ntasks = "off", mem_per_gpu = "off", gres_none_with_gpus = "off" }
values.hours = { batch = 48, other = 2 }
rules = [
  { lua = "facts.lua" },
  { name = "gpus", when = "gpus > 0", default = { partition = "other" }, append = { exclude = "n4" } },
  { name = "time", when = "time_minutes > 60 * hours[partition]", set = { time = "{60 * hours[partition]}" } },
  { name = "memory", when = 'partition == "other" and memory_gb > 2.5', refuse = "{memory_gb} GB" },
  { name = "advice", when = "gpus_per_node > 1 or memory_per_cpu_gb >= 1", warn = "{nodes} nodes" },
  { name = "label", when = "cpus >= 4", default = { comment = "{cpus_per_task}-each" } },
  { name = "batch_only", command = ["salloc", "srun"], refuse = "only sbatch", log = true },
]
"""
SAY_FACTS = test_facts.SAY_FACTS.replace('level = "change"', 'level = "change", log = true')
# docs/enforce.md says why the two sides can differ for these.
WORKED_OUT_BY_SBATCH = re.compile(r"per-socket|ntasks-per-gpu|^srun .*tasks-per-node")
CHANGES = [
    {"partition": ["batch", "other", "batch,other"]},
    {"time": ["1", "2:30"]},
    {"mem": ["500", "3000", "0"], "mem-per-cpu": ["300", "1024"]},
    {"ntasks": ["2", "4"], "cpus-per-task": ["2", "6"], "nodes": ["1", "2", "1-2"], "mincpus": ["4"]},
    {"gres": ["gpu:1", "gpu:a100:2"]},
]
ME = User("user1", account="", qos="normal")


def generate(chance, release):
    """Heterogeneous jobs are left to test_enforce.py, since a refusal hides their later components."""
    made = (test_facts.generate(number, chance, release) for number in range(10 * SUBMISSIONS))
    plain = (one for one in made if ":" not in one.words and "hetjob" not in one.script)
    return [replace(one, user=ME) for one, _ in zip(plain, range(SUBMISSIONS))]


def facts_in(lines):
    return next((json.loads(found[0]) for line in lines if (found := re.search(r'\{".*\}', line))), None)


def without_facts(lines):
    return [line for line in lines if not line.endswith("[facts]")]


def run_all(cluster, commands):
    """For each command: its status, the policy's lines, the facts that the controller logged, and the job's id."""
    script = ["export SBATCH_OUTPUT=/dev/null; exec 3</tmp/log; cat <&3 >/dev/null"]
    script += [f"{command} 2>&1 </dev/null; echo status $?; grep -a 'rule facts' <&3; echo ===" for command in commands]
    results = []
    for text in cluster.run("\n".join(script), timeout=300).stdout.split("===\n")[:-1]:
        printed, status, logged = re.split(r"^status (\d+)$", text, flags=re.M)
        job = re.search(r"Submitted batch job (\d+)", printed)
        results.append((int(status), said(printed), facts_in(logged.splitlines()), job and job[1]))
    return results


def records(cluster):
    lines = cluster.run("scontrol -o show job").stdout.splitlines()
    return {record["JobId"]: record for record in map(enforcing.parse_record, lines)}


def outcome_in(record):
    return [record.get(key) for key in ("Partition", "TimeLimit", "Comment", "ExcNodeList")]


def differences(ours, theirs, ignored=()):
    return {
        name: (ours.get(name), theirs.get(name))
        for name in {*ours, *theirs} - {*ignored}
        if ours.get(name) != theirs.get(name)
    }


def overlap(ours, theirs):
    """`preview` can only estimate the controller's record of a job, so a number may have other bounds."""
    if not isinstance(ours, list) or not isinstance(theirs, list):
        return ours is None or theirs is None
    return float(ours[0]) <= float(theirs[1]) and float(theirs[0]) <= float(ours[1])


@pytest.fixture(scope="module", params=harness.VERSIONS)
def site(request):
    with enforcing.start(request.param, SETUP) as cluster:
        enforcing.install(cluster, POLICY, facts=SAY_FACTS)
        share = "ln /var/log/slurm/slurmctld.log /tmp/log 2>/dev/null || ln -s /var/log/slurm/slurmctld.log /tmp/log"
        cluster.run(f"{share}; chmod a+r /tmp/log; cp /etc/slurm/*.lua .", user="root")
        lua, job_submit = ((cluster.folder / name).read_bytes() for name in ("cli_filter.lua", "job_submit.lua"))
        yield cluster, Simulator(lua, Release(cluster.version), job_submit=job_submit)


def test_a_submission_comes_out_the_same_everywhere(site):
    cluster, simulator = site
    submissions = generate(random.Random(24), Release(cluster.version))
    commands = []
    for one in submissions:
        cluster.write(one.words[-1], one.script)
        commands.append(shlex.join(["env", *map("=".join, one.environ.items()), *one.words]))
    filtered, unfiltered = run_all(cluster, commands), run_all(cluster, [f"{NO_FILTER} {one}" for one in commands])
    jobs, wrong, counts = records(cluster), [], Counter()
    for submission, (_, lines, with_note, job), (_, bare_lines, bare, bare_job) in zip(
        submissions, filtered, unfiltered
    ):
        text = test_facts.described(submission)
        if not bare or WORKED_OUT_BY_SBATCH.search(text) or (submission.words[0] == "salloc" and "-D" in text):
            continue  # the command itself refused it, or the docs exclude it
        previewed, in_filter = simulator.submit(submission), facts_in(lines)
        is_batch = submission.words[0] == "sbatch"
        unseen = ["account"] if is_batch else ["account", "interactive", "job_name"]
        problems = {
            "facts of the controller": differences(in_filter, bare, unseen),
            "facts after the filter": differences(in_filter, with_note or in_filter, unseen),
            "preview": previewed.messages != lines and (previewed.messages, lines),
            # The filter has said its last word before the controller would refuse.
            "messages": is_batch and without_facts(lines) != without_facts(bare_lines) and (lines, bare_lines),
            "job": bool(job and bare_job) and outcome_in(jobs[job]) != outcome_in(jobs[bare_job]),
            "refusal": previewed.refused and bool(job or bare_job),
        }
        wrong += [f"{text}: {name}: {problem}" for name, problem in problems.items() if problem]
        counts.update(compared=1, refused=previewed.refused, changed=bool(job and previewed.changed_by))
    print(cluster.version, dict(counts))
    assert not wrong, "\n".join(wrong)
    assert counts["compared"] >= 160 and counts["refused"] >= 20 and counts["changed"] >= 60


def some_change(chance):
    groups = chance.sample(CHANGES, chance.choice([1, 1, 2]))
    return {name: chance.choice(group[name]) for group in groups for name in [chance.choice(sorted(group))]}


def test_an_update_comes_out_as_preview_says_and_its_facts_hold_what_slurm_records(site):
    cluster, simulator = site
    chance, release = random.Random(24), Release(cluster.version)
    options = [" ".join(test_facts.some_options(chance, release)).split() for _ in range(2 * UPDATES)]
    options = [one for one in options if not re.search(r"per-(socket|gpu)|-w |nodelist|mincpus", " ".join(one) + " ")]
    submitted = run_all(cluster, [shlex.join(["sbatch", "-H", "-J", "job", *one, "--wrap", "true"]) for one in options])
    cases = [(one, job, some_change(chance)) for one, (*_, job) in zip(options, submitted) if job][:UPDATES]
    updates = [[word.replace("=ID", f"={job}") for word in update_words(change)] for _, job, change in cases]
    results, jobs = run_all(cluster, map(shlex.join, updates)), records(cluster)
    wrong, counts = [], Counter()
    for (given, job, change), words, (status, _, facts, _) in zip(cases, updates, results):
        previewed = simulator.submit(Submission(words, user=ME, directory="/job", updated_job=given))
        problems = (
            list(test_facts.disagreements(facts, jobs[job], None))
            if facts and not status and not previewed.added[0]
            else []
        )
        different = differences(facts_in(previewed.logged) or facts, facts) if facts else {}
        problems += [f"preview's {name} is {pair}" for name, pair in different.items() if not overlap(*pair)]
        if previewed.refused and not status:
            problems.append("preview refuses it")
        wrong += [f"{' '.join(given)}, then {change}: {problem}" for problem in problems]
        counts.update(
            updates=1, refused=previewed.refused, made=not status, same_facts=facts_in(previewed.logged) == facts
        )
    print(cluster.version, dict(counts))
    assert not wrong, "\n".join(wrong)
    assert counts["updates"] >= 100 and counts["refused"] >= 5 and counts["made"] >= 60
    assert counts["same_facts"] >= 0.75 * counts["updates"]
