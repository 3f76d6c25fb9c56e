"""Each of lint's warnings earns its place: the example in the manual really goes wrong on Slurm."""

import json
import re
from typing import NamedTuple

import pytest

from slurmkit.lint.catalog import ERROR, LEVELS
from tests.cluster import harness
from tests.lint import documented
from tests.lint.linting import findings_of, lint, script

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05")]

RUN = """#!/bin/bash
echo started
# A job with a warning signal gets it now, as it would near its time limit.
warning=$(scontrol write batch_script $SLURM_JOB_ID - 2>/dev/null | grep -o -- '--signal=.*')
case $*$warning in
  --signal=B:*) scancel --batch --signal=USR1 $SLURM_JOB_ID;;
  --signal=*) scancel --signal=USR1 $SLURM_JOB_ID;;
esac
sleep 1
echo "ran on=$SLURMD_NODENAME task=$SLURM_ARRAY_TASK_ID cpus=$SLURM_CPUS_ON_NODE gpus=$CUDA_VISIBLE_DEVICES" \
  "threads=$OMP_NUM_THREADS mode=$MODE args=$*."
"""
# Like the real one, it starts its workers on the node where it runs.
TORCHRUN = '#!/bin/bash\nfor worker in $(seq "${1#*=}"); do ./run; done\n'
# As the real program does, where its shell function is missing.
CONDA = "#!/bin/sh\necho \"Run 'conda init' before 'conda activate'\"; exit 1\n"
SETUP = """
echo 'PartitionName=short Nodes=ALL MaxTime=60 MaxMemPerNode=500 MaxNodes=2' >>/etc/slurm/slurm.conf
echo 'PartitionName=closed Nodes=ALL State=DOWN' >>/etc/slurm/slurm.conf
"""


class Result(NamedTuple):
    job: dict
    output: str
    files: list

    @property
    def runs(self):
        return re.findall(r"^ran (.*)", self.output, re.M)

    @property
    def nodes_used(self):
        return {run.split()[0] for run in self.runs}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", SETUP, programs={"torchrun": TORCHRUN, "conda": CONDA}) as cluster:
        cluster.write("run", RUN)
        yield cluster


def submit(cluster, text):
    done = cluster.run(
        f"""cd $(mktemp -d); cp /job/run .; printf 'a\\nb\\nc\\n' >names.txt
        id=$(sbatch --parsable {cluster.write("example.sh", text)})
        while squeue -h -j $id -o %T | grep -q .; do sleep 0.2; done
        scontrol -o show job $id | head -1; echo *.out; cat *.out || true""",
        timeout=60,
    )
    record, files, output = done.stdout.split("\n", 2)
    return Result(dict(word.partition("=")[::2] for word in record.split()), output, files.split())


GRANTED = "echo granted=$SLURM_JOB_GPUS"
# What happens to each example, and a line to add to it so that this shows.
HAPPENS = {
    "late_directive": (lambda result: result.job["TimeLimit"] != "00:05:00", ""),
    "ignored_directive": (lambda result: result.job["TimeLimit"] != "00:05:00", ""),
    "ignored_option": (lambda result: result.job["TimeLimit"] == "00:07:00", ""),
    "swallowed_option": (lambda result: result.job["JobName"] == "--time=5", ""),
    "unexpanded_text": (lambda result: result.files == ["run-$USER.out"], ""),
    "placeholder": (lambda result: result.job["Account"] == "<project>", ""),
    "memory_without_unit": (lambda result: result.job["MinMemoryNode"] == "16M", ""),
    "time_in_minutes": (lambda result: result.job["TimeLimit"] == "00:24:00", ""),
    "fewer_tasks_than_nodes": (lambda result: result.job["NumNodes"] == "1", ""),
    "array_one_output": (lambda result: result.files == ["all.out"] and len(result.runs) == 1, "./run"),
    "array_past_list": (lambda result: sorted(run.split()[-1] for run in result.runs) == ["args=.", "args=b.dat."], ""),
    "output_folder_missing": (lambda result: result.job["JobState"] == "FAILED" and not result.output, "./run"),
    "output_is_folder": (lambda result: result.job["JobState"] == "FAILED" and not result.output, "./run"),
    "typographic_quote": (lambda result: result.runs[0].endswith("args=\u201ca.dat\u201d."), ""),
    "bad_interpreter": (lambda result: result.job["JobState"] == "FAILED" and not result.runs, "./run"),
    "shell_syntax": (lambda result: "syntax error" in result.output and not result.runs, ""),
    "broken_continuation": (lambda result: "--output: command not found" in result.output, ""),
    "script_folder": (lambda result: "./run: No such file" in result.output, "./run"),
    "no_wait": (lambda result: result.job["JobState"] == "COMPLETED" and not result.runs, ""),
    "loop_input_eaten": (lambda result: len(result.runs) == 1, ""),
    "unset_variable": (lambda result: result.runs[0].endswith("--jobs ."), ""),
    "tasks_for_threads": (lambda result: len(result.runs) == 4 and "threads= " in result.runs[0], ""),
    "too_many_threads": (lambda result: " cpus=2 " in result.runs[0], ""),
    "unused_nodes": (lambda result: result.job["NumNodes"] == "2" and len(result.nodes_used) == 1, ""),
    "tasks_may_spread": (lambda result: result.job["NumNodes"] != "1" and len(result.nodes_used) == 1, ""),
    "one_node_launcher": (lambda result: result.job["NumNodes"] == "2" and len(result.nodes_used) == 1, ""),
    "launcher_per_task": (lambda result: len(result.runs) == 4, ""),
    "blocked_step": (lambda result: re.search("^ran .*^started", result.output, re.M | re.S), "wait"),
    "step_larger_than_job": (lambda result: "Unable to create step" in result.output and not result.runs, ""),
    "step_task_count": (lambda result: len(result.runs) == 4, ""),
    "cpus_per_task_not_inherited": (lambda result: " cpus=4 " not in result.runs[0], ""),
    "bad_step_option": (lambda result: "Invalid --mem" in result.output and not result.runs, ""),
    "environment_not_exported": (lambda result: " mode= " in result.runs[0], ""),
    "bash_under_sh": (lambda result: "source: not found" in result.output, ""),
    "conda_without_hook": (lambda result: "Run 'conda init'" in result.output, ""),
    "signal_not_trapped": (lambda result: result.job["ExitCode"] == "0:10", ""),
    "signal_misses_script": (lambda result: result.runs and "args=save" not in result.output, ""),
    "signal_too_early": (lambda result: "User defined signal 1" in result.output, ""),
    "trap_delayed": (lambda result: [run.split()[-1] for run in result.runs] == ["args=.", "args=save."], ""),
    "exit_trap_replaced": (lambda result: [run.split()[-1] for run in result.runs] == ["args=second."], ""),
    "gpu_outside_grant": (lambda result: " gpus=2 " in result.runs[0] and "granted=0" in result.output, GRANTED),
    "tasks_per_gpu_with_cpus": (lambda result: "srun: fatal" in result.output and not result.runs, ""),
    "gpu_not_requested": (lambda result: re.search(" gpus=(NoDevFiles)? ", result.runs[0]), ""),
}


def test_every_warning_is_tried():
    tried_below = {"never_starts", "controller_accepts", "unknown_rule"}
    assert {rule for rule, level in LEVELS.items() if level != ERROR} == {*HAPPENS, *tried_below}


@pytest.mark.parametrize("rule", HAPPENS)
def test_lint_warns_exactly_where_the_example_goes_wrong(cluster, rule):
    goes_wrong, last_line = HAPPENS[rule]
    text = f"{documented.ACCEPTED[rule]}{last_line}\n"
    result = submit(cluster, text)
    assert bool(goes_wrong(result)) == (rule in [kind for _, kind in lint(text.encode(), cluster.version)]), result
    assert goes_wrong(result) or rule in (*documented.ONLY_ON_22_05, "tasks_per_gpu_with_cpus")


def test_a_step_with_fewer_nodes_inherits_every_task(cluster):
    for job in ("-N2 -n8", "-N2 --ntasks-per-node=4"):
        text = script(job, "srun -N1 ./run")
        assert (len(submit(cluster, text.decode()).runs) != 4) == (lint(text, cluster.version) != [])


@pytest.mark.parametrize("step", ["", "-N2"])
def test_a_step_with_fewer_tasks_on_each_node_may_inherit_every_task(cluster, step):
    text = script("-N2 --ntasks-per-node=2", f"srun {step} --ntasks-per-node=1 ./run")
    assert (len(submit(cluster, text.decode()).runs) != 2) == (lint(text, cluster.version) != [])


@pytest.mark.releases("24.11")
def test_tasks_per_gpu_run_beside_cpus_per_task_with_the_fix(cluster):
    text = documented.ACCEPTED["tasks_per_gpu_with_cpus"]
    assert bool(submit(cluster, text).runs) == (lint(text.encode(), cluster.version) == [])
    mended = text.replace("srun", "unset SLURM_TRES_PER_TASK\nsrun")
    assert " cpus=2 " in submit(cluster, mended).runs[0] and lint(mended.encode(), cluster.version) == []


def test_bash_under_sh_is_a_warning_where_sh_is_another_shell(cluster):
    path = cluster.write("plain.sh", documented.ACCEPTED["bash_under_sh"])
    assert ": warning: " in cluster.run(f"slurmkit lint {path}", check=False).stdout


def test_sbatch_refuses_each_documented_error_and_takes_its_correction(cluster):
    for wrong, right in documented.REFUSED.values():
        paths = cluster.write("wrong.sh", wrong), cluster.write("right.sh", right)
        cluster.run("! sbatch --test-only {} && sbatch --test-only {}".format(*paths))


def test_sbatch_takes_what_fix_leaves(cluster):
    text = "\ufeff#!/bin/bash\r\n\u00a0\r\n#SBATCH\u00a0\u2013time = 7\r\n./run \u2013\u2013fast\r\n"
    cluster.run(f"cp {cluster.write('pasted.sh', text)} /tmp/p.sh; ! sbatch /tmp/p.sh && slurmkit lint --fix /tmp/p.sh")
    result = submit(cluster, cluster.run("cat /tmp/p.sh").stdout)
    assert result.job["TimeLimit"] == "00:07:00" and result.runs[0].endswith("args=--fast.")


def verdict(cluster, options):
    path = cluster.write("asked.sh", script(options, "srun -n1 ./run").decode())
    done = cluster.run(f"slurmkit lint --json --test-only {path}", check=False)
    return done.returncode, [(found["level"], found["rule"]) for found in json.loads(done.stdout)["findings"]]


def test_test_only_gives_the_controllers_verdict_and_submits_nothing(cluster):
    assert verdict(cluster, "-p short -t 30") == (0, [("note", "controller_accepts")])
    assert verdict(cluster, "-p short,batch -t 90") == (0, [("note", "controller_accepts")])
    assert verdict(cluster, "-p standrad") == (1, [("error", "controller_refusal")])
    assert verdict(cluster, "--mem=2h") == (1, [("error", "bad_value")])
    assert cluster.run("squeue -h").stdout == ""


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("-p short -t 90", "PartitionTimeLimit"),
        ("-p short -t 00:120:00", "PartitionTimeLimit"),
        ("-p closed", "PartitionDown"),
        ("-p short --mem=600", "MaxMemPerLimit"),
    ],
)
def test_a_job_that_never_starts(cluster, options, reason):
    assert verdict(cluster, options) == (1, [("warning", "never_starts")])
    script = f"""job=$(sbatch --parsable {options} --wrap true)
        sbatch -Q --wait -o /dev/null --wrap true # a later job runs
        until squeue -h -j $job -t pending -o %r | grep -x {reason}; do sleep 0.2; done
        scancel $job"""
    assert cluster.run(script, timeout=60).stdout == f"{reason}\n"


@pytest.mark.parametrize(("tasks", "fits"), [(4, True), (8, False)])
def test_tasks_per_node_count_against_a_partitions_nodes(cluster, tasks, fits):
    """Some releases refuse the job that does not fit, and others keep it waiting."""
    options = f"-p short -n{tasks} --ntasks-per-node=2"
    assert verdict(cluster, options)[0] == (0 if fits else 1)
    assert (cluster.run(f"srun --immediate=5 {options} true", check=False).returncode == 0) == fits


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_test_only_says_what_the_nodes_lack_and_its_fix_is_accepted(version):
    with harness.start(version, "wide", "sed -i 's/^NodeName=.*/& CoreSpecCount=2/' /etc/slurm/slurm.conf") as cluster:
        path = cluster.write("wide.sh", script("-N1 -n64 --mem=2G", "srun hostname").decode())
        (found,) = json.loads(cluster.run(f"slurmkit lint --json --test-only {path}", check=False).stdout)["findings"]
        assert "is 60 CPUs, since a node keeps 4 CPUs for the system" in found["message"]
        cluster.run(f"sbatch --test-only {re.search('--ntasks=[0-9]+', found['fix'])[0]} {path}")


def test_a_fraction_of_a_gpu_is_refused(cluster):
    text = documented.ACCEPTED["never_starts"]
    assert findings_of(text.encode(), cluster.version)
    done = cluster.run(f"sbatch -Q -o /dev/null {cluster.write('half.sh', text)}", check=False)
    assert "Batch job submission failed" in done.stderr


def test_test_only_asks_once_for_each_script_and_once_for_the_partitions(cluster):
    path = cluster.write("asked.sh", script("-t 5", "./run").decode())
    trace = "strace -f -qq -e trace=execve -e status=successful -o /tmp/trace"
    started = cluster.run(f"{trace} slurmkit lint --test-only {path} {path} {path} >/dev/null; cat /tmp/trace").stdout
    assert (started.count('["sbatch"'), started.count('["scontrol"')) == (3, 1)


PLUGIN = r"""
#include <stddef.h>
#include <slurm/spank.h>
SPANK_PLUGIN(colour, 1)
struct spank_option spank_options[] = {{"colour", "NAME", "A colour.", 1, 0, 0}, SPANK_OPTIONS_TABLE_END};
int slurm_spank_init(spank_t spank, int count, char **words) { return spank_option_register(spank, spank_options); }
"""
POLICY = """
rules = [{ name = "too_long", when = "time_minutes > 60", refuse = "an hour at most" }]
lint.plugin_options = ["on-other-nodes"]
"""


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_the_sites_plugins_and_rules_count(version):
    with harness.start(version) as cluster:
        cluster.run(
            f"""set -e; gcc -shared -fPIC -o /tmp/colour.so {cluster.write("colour.c", PLUGIN)}
            echo optional /tmp/colour.so >/etc/slurm/plugstack.conf; echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf
            slurmkit policy install --config {cluster.write("policy.toml", POLICY)}""",
            user="root",
        )
        cases = {"-t 5 --colour red": "", "-t 5 --container-image=a": "unknown_option", "-t 90": "too_long"}
        for options, rule in (cases | {"--colour red": "too_long"}).items():  # the partition's default has no limit
            path = cluster.write("job.sh", script(options, "./run").decode())
            is_accepted = cluster.run(f"sbatch --test-only {path}", check=False).returncode == 0
            printed = cluster.run(f"slurmkit lint {path}", check=False).stdout
            assert "".join(re.findall(r": error: .*\[(\w+)\]", printed)) == rule and is_accepted == (not rule)
        cluster.run(f"slurmkit lint {cluster.write('job.sh', script('-t 5 --on-other-nodes', './run').decode())}")
