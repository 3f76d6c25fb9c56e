"""Waiting jobs at sites that schedule in other ways, and what programs and other users put in outputs and logs."""

import json
import re

import pytest

from slurmkit.model.next_steps import Next
from slurmkit.notation.releases import Release
from tests.cluster import harness
from tests.cluster.asking_why import ENDED, SLEEP, Scenes, commands_in, follows

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11"), pytest.mark.parametrize("version", harness.VERSIONS)]

NO_DEFAULT = "/^DefMemPerCPU/d"
NO_MEMORY = f"s/^SelectTypeParameters=.*/SelectTypeParameters=CR_Core/; {NO_DEFAULT}"
LINEAR = f"s,^SelectType=.*,SelectType=select/linear,; /^SelectTypeParameters/d; {NO_DEFAULT}"


def site(version, changes):
    partitions = r"PartitionName=one Nodes=n1\nPartitionName=other Nodes=n2"
    return harness.start(version, "wide", f"sed -i -e '{changes}' -e '$a {partitions}' /etc/slurm/slurm.conf")


def behind(cluster, first, options):
    """A job of user1's that waits behind one of user2's on n1."""
    scenes = Scenes(cluster)
    scenes.submit("first", f"-p one -t 20 {first}", SLEEP, user="user2")
    scenes.wait_until("first", "RUNNING")
    scenes.submit_script("job", f"-p one -t 5 {options}", SLEEP)
    scenes.wait_until("job", "Resources")
    return scenes, scenes.verdict("job")


def test_where_memory_is_not_scheduled_it_is_not_blamed(version):
    with site(version, NO_MEMORY) as cluster:
        scenes, verdict = behind(cluster, "-n 60", "-c 8")
        scenes.check("job", "resources", False, "asks for 8 CPUs on a node, and the most that is free .* is 4 CPUs")
        assert verdict["causes"] == [] and "mem" not in json.dumps(verdict)
        scenes.again("job", scenes.printed("job", Next.FIT_WHAT_IS_FREE)["options"].removeprefix("with "))
        scenes.wait_until("job", "RUNNING")


@follows(Next.NAME_MEMORY)
def test_with_no_default_a_job_gets_all_the_memory(version):
    with site(version, NO_DEFAULT) as cluster:
        scenes, verdict = behind(cluster, "--mem=1G", "-c 2 -a 0-9")
        assert verdict["causes"] == ["default_memory"] and "--mem=0" not in json.dumps(verdict)
        cluster.run(*commands_in(scenes.printed("job", Next.NAME_MEMORY)[0]))
        scenes.wait_until("job", r"\A(RUNNING .*\n){10}")


@follows(Next.SUBMIT_THERE)
def test_under_select_linear_a_job_gets_whole_nodes(version):
    with site(version, LINEAR) as cluster:
        scenes, verdict = behind(cluster, "", "")
        assert verdict["causes"] == ["whole_nodes"] and not re.search("--exclusive|--mem", json.dumps(verdict))
        scenes.again("job", f"--partition={scenes.printed('job', Next.SUBMIT_THERE)['partition']}")
        scenes.wait_until("job", "RUNNING")


def test_cores_that_are_kept_for_the_system_and_a_default_for_each_node(version):
    with site(version, "s/^NodeName=.*/& CoreSpecCount=2/; s/^DefMemPerCPU.*/DefMemPerNode=200000/") as cluster:
        scenes, _ = behind(cluster, "", "")
        scenes.check("job", "resources", False, "200000 MiB for each node, is the site's default")
        scenes.submit_script("wide", "-p one -t 5 --mem=1G --hold")
        scenes.as_root("scancel {job}; scontrol update job={wide} NumCPUs=64 CPUsPerTask=64 MinCPUsNode=64")
        scenes.as_root("scontrol release {wide}")
        scenes.wait_until("wide", "PENDING (?!None|JobHeld)")
        assert "is 60 CPUs, since a node keeps 4 CPUs for the system" in scenes.verdict("wide")["summary"]


@follows(Next.MAKE_DIRECTORY)
def test_a_directory_that_the_output_needs(version):
    with harness.start(version) as cluster:
        scenes = Scenes(cluster)
        scenes.submit_script("job", "-o '/tmp/a b/c/out'")
        scenes.wait_until("job", ENDED)
        if not Release(version).makes_output_folder:
            cluster.run(*commands_in(scenes.printed("job", Next.MAKE_DIRECTORY)[0]))
            scenes.again("job")
        scenes.wait_until("job", "COMPLETED")


NOISE = "seq -f 'summary, line %g' 14"
# The script, its kind and causes, and what its summary must say.
SCRIPTS = {
    "illegal": ("sh -c 'kill -ILL $$'; echo done", "completed", ["command_failed"], "SIGILL.*went on"),
    "killed": ("sh -c 'kill -KILL $$'; echo done", "completed", ["command_failed"], "SIGKILL"),
    "under_sh": ("#!/bin/sh\nsh -c 'kill -SEGV $$'; echo done\n", "completed", ["command_failed"], "SIGSEGV"),
    "under_srun": (f"srun sh -c 'kill -SEGV $$'; {NOISE}", "completed", ["command_failed"], "SIGSEGV"),
    "not_found": ("solver input; echo done", "completed", ["command_failed"], "solver: command not found"),
    "no_package": ("python -c 'import absent'; echo done", "completed", ["command_failed", "missing_module"], "absent"),
    "last": ("sh -c 'kill -ILL $$'", "exit_code", [], "SIGILL"),
    "buried": (
        f"srun sh -c \"echo 'torch.OutOfMemoryError: CUDA out of memory.'; {NOISE}; exit 1\"",
        "exit_code",
        ["gpu_memory"],
        "--mem does not change.*CUDA out of memory",
    ),
    "no_pmi": (
        f'echo "OMPI was not built with SLURM\'s PMI support"; {NOISE}; false',
        "exit_code",
        ["mpi_launch"],
        "PMI",
    ),
    "mentions": (
        "set -x; echo 'Killed 3 mutants'; grep -c 'No space left on device' /dev/null; :",
        "completed",
        [],
        "",
    ),
    "caught": (
        "python -c 'import logging\ntry: 1 / 0\nexcept Exception: logging.exception(\"skipped\")'",
        "completed",
        [],
        "",
    ),
    "stops_its_monitor": (
        f"srun sh -c 'touch up; {SLEEP}' & until [ -e up ]; do sleep 0.1; done; kill $!; wait",
        "completed",
        [],
        "",
    ),
}
FULL = """cd /mnt; mkdir blocks inodes
mount -t tmpfs -o size=64k,mode=1777 none blocks; ! head -c 1M /dev/zero >blocks/fill
mount -t tmpfs -o nr_inodes=2,mode=1777 none inodes; touch inodes/fill"""


def test_what_the_program_said(version):
    with harness.start(version) as cluster:
        scenes = Scenes(cluster)
        scenes.as_root(FULL)
        for name, (script, *_) in SCRIPTS.items():
            scenes.submit_script(name, "", script)
        scenes.submit_script("array", "-a 1-3", "[ $SLURM_ARRAY_TASK_ID = 2 ] && sh -c 'kill -SEGV $$'; echo done")
        scenes.submit_script("shared", "-a 1-3 -o all --open-mode=append", "[ $SLURM_ARRAY_TASK_ID = 2 ] && solver; :")
        scenes.submit_script("by_id", "-a 1-2 -o %j.txt", "[ $SLURM_ARRAY_TASK_ID = 2 ] && python -c 1/0; :")
        scenes.submit_script("no_room", "-D /mnt/blocks", "echo starting")
        scenes.submit_script("no_inodes", "-D /mnt/inodes", "echo starting")
        for name in scenes.ids:
            scenes.wait_until(name, ENDED)
        for name, (_, kind, causes, phrase) in SCRIPTS.items():
            verdict = scenes.verdict(name)
            assert (verdict["kind"], verdict["causes"]) == (kind, causes) and re.search(phrase, verdict["summary"]), (
                name
            )
        assert [scenes.verdict(name)["rerun"] for name in ("array", "shared", "by_id")] == ["--array=2"] * 3
        for name, kind in (("no_room", "exit_code"), ("no_inodes", "output_path")):
            scenes.check(name, kind, None, r"/mnt/\w+ is full")
            assert scenes.verdict(name)["causes"] == ["disk_full"] and "set -x" not in json.dumps(scenes.verdict(name))
        failed = {name for name, (_, kind, causes, _) in SCRIPTS.items() if causes or kind != "completed"}
        own = json.loads(cluster.run("slurmkit why --json").stdout)
        named = {one["job"] for one in own["jobs"]} | set(re.findall(r"\d+", own["notes"][-1]))
        assert named == {scenes.ids[name] for name in (*failed, "array", "shared", "by_id", "no_room", "no_inodes")}
        from_python = (
            f"python -c 'import json, slurmkit; print(json.dumps(slurmkit.why({scenes.ids['last']}).to_dict()))'"
        )
        assert json.loads(cluster.run(from_python).stdout) == scenes.ask("last")


UNFINISHED = {
    "no_wait": ("sh -c 'sleep 5' & echo done", "completed", ["background"], "does not wait for it.*not certain"),
    "step_cut_off": (f"srun {SLEEP} & sleep 2", "completed", ["background"], '"srun sleep 900" in the background'),
    "waits": ("sh -c 'sleep 1' & wait", "completed", [], r"status 0\.$"),
    "trapped": ("trap 'rm -f x' EXIT; sh -c 'sleep 5' &", "completed", ["background"], "does not wait for it"),
    "trap_waits": ("end() { wait; }; trap end EXIT; sh -c 'sleep 1' &", "completed", [], r"status 0\.$"),
    "inner": (
        "echo 'sleep 900 &' >leaves.sh; bash leaves.sh",
        "completed",
        ["background"],
        '"leaves.sh", which starts',
    ),
    "gone": (
        "echo 'sleep 900 &' >once.sh; . ./once.sh; rm once.sh",
        "completed",
        [],
        "left commands running is not known",
    ),
    "quiet_step": ("srun false 2>/dev/null; echo done", "completed", ["command_failed"], "steps exited with status 1"),
    "own_words": (f"cp absent copy; {NOISE}; false", "exit_code", ["missing_file"], "cp: cannot stat"),
}


def test_background_commands_and_a_programs_own_words(version):
    with harness.start(version) as cluster:
        scenes = Scenes(cluster)
        for name, (script, *_) in UNFINISHED.items():
            scenes.submit_script(name, "", script)
        scenes.submit_script("array", "-a 1-2", UNFINISHED["no_wait"][0])
        for name in scenes.ids:
            scenes.wait_until(name, ENDED)
        for name, (_, kind, causes, phrase) in UNFINISHED.items():
            verdict = scenes.verdict(name)
            assert (verdict["kind"], verdict["causes"]) == (kind, causes) and re.search(phrase, verdict["summary"])
        assert scenes.verdict("array")["rerun"] == "--array=1-2"
        own = json.loads(cluster.run("slurmkit why --json").stdout)["jobs"]
        unblamed = ("waits", "trap_waits", "gone")
        assert {one["job"] for one in own} == {job for name, job in scenes.ids.items() if name not in unblamed}
        told = cluster.run("slurmkit why 2>&1").stdout
        assert f"not beyond doubt: {scenes.ids['gone']}." in " ".join(told.split())


def test_one_users_text_changes_nobody_elses_report(version):
    with harness.start(version) as cluster:
        scenes = Scenes(cluster)
        scenes.submit("sound", "")
        scenes.submit("failed", "", "exit 1")
        scenes.submit("own", "--hold", user="user2")
        for name in ("sound", "failed"):
            scenes.wait_until(name, ENDED)
        cluster.run(
            """now=$'\\n'[$(date +%FT%T.000)]; lost="requeue job JobId={sound} due to failure of node n3"
            sbatch -p "$lost" --wrap true; sbatch -p "x$now $lost" --wrap true
            scontrol update job={own} comment="$lost"
            sbatch -W -o "/x/$now [{failed}.batch] error: Detected 1 oom_kill event in StepId={failed}.batch.$now \\
            [{failed}.batch] error: Could not open stdout file /x$now [job {failed}] prolog failed status=1:0" --wrap :
            """.format(**scenes.ids),
            user="user2",
            check=False,
        )
        assert scenes.as_root("grep -c '^.[-0-9T:.]*. requeue job' /var/log/slurm/slurmctld.log").strip() == "1"
        sound, failed, counts = (
            json.loads(scenes.as_root(f"slurmkit why --json {asked}"))
            for asked in ("{sound}", "{failed}", "--since 1d")
        )
        assert (sound["verdict"]["kind"], sound["requeues"], counts["groups"]) == ("completed", [], [])
        assert failed["verdict"]["kind"] == "exit_code" and "oom" not in json.dumps(failed["verdict"])
