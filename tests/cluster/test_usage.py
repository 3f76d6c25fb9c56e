"""`slurmkit usage` at sites with no cgroups, with slurmdbd and without."""

import json
import re

import pytest

from slurmkit.notation.sizes import MIB
from tests.cluster import harness, monitoring, sized_jobs
from tests.cluster.asking_why import Scenes
from tests.cluster.sized_jobs import TRAP, output_of, peak_mib, traps_report, usage_of, wait_for_ends

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]
SAMPLING = "printf '%s\\n' JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=2 >>/etc/slurm/slurm.conf"
HOLD = "known_size 100 0 32"
STEP = "srun --exact -n1 -c2 --mem=300 known_size 100 0"
LINE = re.search(r"^eval .*--trap\S*", (harness.CHECKOUT / "README.md").read_text(), re.M)[0]
AWKWARD_NAME = "a|b\n\x1b[31m%s"
JOBS = {
    "tasks": ("-N1 -n4", f"srun {HOLD}"),
    "nodes": ("-N2 --ntasks-per-node=3", f"srun {HOLD}"),
    "in_turn": ("-N1 -n2 -c2", f"{STEP} 16; {STEP} 16"),
    "side_by_side": ("-N1 -n2 -c2", f"{STEP} 32 & {STEP} 32; wait"),
    "first_node_only": ("-N2", HOLD),
    "array": ("--array=1-3", "known_size $((100 * SLURM_ARRAY_TASK_ID)) 1 32"),
    "one_crashed": (
        "--array=1-3",
        "sleep $((29 + 2 * $SLURM_ARRAY_TASK_ID)); [ $SLURM_ARRAY_TASK_ID = 2 ] && solve; :",
    ),
    "brief": ("", "true"),
    "failed": ("", f"{LINE}; {HOLD}; echo last words; exit 3"),
    "any_nodes": ("-N1-2 -n2", f"srun {HOLD}"),
    "killed_step": ("", f"srun bash -c 'kill -9 $$'; {HOLD}"),
    "helper": ("", f"srun sleep 900 & sleep 5; kill $!; {HOLD}"),
    "idle_tasks": ("-N1 -n8", HOLD),
    "shm": ("", "head -c 200M /dev/zero >/dev/shm/data; sleep 32; rm /dev/shm/data"),
    "crashed_step": ("", f"{TRAP}; sleep 32; srun sh -c 'kill -SEGV $$'; echo done"),
    "crashed": ("", f"{TRAP}; sleep 32; python -c 'import no_such_package'; echo done"),
    "trapped": ("", f"set -eu; trap 'echo tidied' EXIT; {LINE}; PATH=/usr/bin:/bin; sleep 32"),
    "signal": ("--signal=B:USR1@600", f"{TRAP}; sleep 32"),
    "left_work": ("", f"{TRAP}; known_size 1 0 900 & sleep 32"),
    "resumed": ("", f"{TRAP}; echo Resuming from epoch 90; sleep 32"),
    "requeued": ("--requeue", '[ "$SLURM_RESTART_COUNT" ] || scontrol requeue $SLURM_JOB_ID; sleep 32'),
    "held": ("--hold", "true"),
}


# Under bash, with their options in the script.
SCRIPTS = {
    "directive": f"#SBATCH -t60 --signal=B:USR1@600\n{LINE}\nsleep 32",
    "by_cpu": f"#SBATCH -t600 -N1 -n4 -c4 --mem-per-cpu=100\n{LINE}\nsrun {HOLD}",
    "signalled": f"#SBATCH -t600\n{LINE}\n(sleep 32; scancel -b -s USR1 $SLURM_JOB_ID) &\nsleep 45",
    "segfault": f"#SBATCH -t600\n{LINE}\nsleep 32; python -c 'import os; os.kill(os.getpid(), 11)'; echo done",
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", f"{sized_jobs.KNOWN_SIZE}\n{SAMPLING}") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unrecorded(cluster):
    """What usage says before the site has accounting."""
    ended = cluster.run("sbatch -W --parsable -o /dev/null --mem=100 -t5 --wrap true").stdout.strip()
    return [cluster.run(f"slurmkit usage {words}", check=False) for words in (ended, "999", "--since 1d", "")]


@pytest.fixture(scope="module")
def scenes(cluster, unrecorded):
    cluster.run(harness.ACCOUNTING, user="root")
    scenes = Scenes(cluster)
    for name, body in SCRIPTS.items():
        scenes.submit_script(name, "-o %j.out --mem=100" if name != "by_cpu" else "-o %j.out", body)
    for name, (options, body) in JOBS.items():
        scenes.submit(name, f"-o %j.out -t60 --mem=4G {options}", body)
    scenes.submit("theirs", f"-o /dev/null -J '{AWKWARD_NAME}'", user="user2")
    sized_jobs.start_again(scenes, "requeued")
    wait_for_ends(cluster)
    monitoring.until(lambda: "RUNNING" not in cluster.run("sacct -a -n -o State", user="root").stdout)
    return scenes


def test_a_site_without_accounting_is_told_what_works_there(unrecorded):
    ended, forgotten, since, outside = unrecorded
    assert ended.returncode == 0 and "unknown of 100 MiB" in ended.stdout and "keeps no accounting" in ended.stdout
    assert all(done.returncode == 2 and "--trap" in done.stderr for done in (forgotten, since))
    assert outside.returncode == 0 and re.search(r"^\d +COMPLETED .* 100M ", outside.stdout, re.M)
    assert "keeps no accounting" in outside.stdout


@pytest.mark.parametrize(("name", "mib"), [("tasks", 400), ("nodes", 300), ("in_turn", 100), ("side_by_side", 200)])
def test_memory_is_that_of_the_fullest_node(cluster, scenes, name, mib):
    report = usage_of(cluster, scenes.ids[name])
    # The script's shell and its sruns take a few MiB each.
    assert mib <= peak_mib(report) <= mib + 40 and report["memory_bytes"] == 4096 * MIB
    assert (report["source"], report["time_limit_seconds"], report["gpus"]) == ("accounting", 3600, None)
    assert report["suggest"] == {"time": "0:05:00"}


def test_a_sampler_that_misses_shared_memory_lowers_none(cluster, scenes):
    report = usage_of(cluster, scenes.ids["shm"])
    assert peak_mib(report) < 20 and report["suggest"] == {"time": "0:05:00"} and "/dev/shm" in report["notes"][0]


def test_a_job_whose_nodes_slurm_chose_is_told_so(cluster, scenes):
    report = usage_of(cluster, scenes.ids["any_nodes"])
    assert (report["nodes"], list(report["suggest"])) == (2, ["time"]) and "--nodes" in report["notes"][1]


def test_an_srun_that_crashed_behind_exit_0_lowers_nothing(cluster, scenes):
    for report in (usage_of(cluster, scenes.ids["crashed_step"]), traps_report(cluster, scenes.ids["crashed_step"])):
        assert report["suggest"] == {} and "Nothing is lowered" in report["notes"][0]


def test_a_command_that_crashed_behind_exit_0_lowers_nothing(cluster, scenes):
    for report in (usage_of(cluster, scenes.ids["crashed"]), traps_report(cluster, scenes.ids["crashed"])):
        assert report["suggest"] == {} and "No module named 'no_such_package'" in report["notes"][1]
    assert usage_of(cluster, f"{scenes.ids['crashed']} {scenes.ids['trapped']}")["suggest"] != {"time": "0:05:00"}


def test_a_run_that_resumed_lowers_nothing(cluster, scenes):
    for report in (usage_of(cluster, scenes.ids["resumed"]), traps_report(cluster, scenes.ids["resumed"])):
        assert report["suggest"] == {} and "Resuming from epoch 90" in report["notes"][1]


def test_a_requeued_job_lowers_nothing_even_if_its_first_run_is_before_the_period(cluster, scenes):
    assert usage_of(cluster, scenes.ids["requeued"])["suggest"] == {}
    since = scenes.as_root("sacct -nX -j {requeued} -o start").strip()
    (report,) = (job for job in usage_of(cluster, f"--since {since}")["jobs"] if job["name"] == "requeued")
    assert report["suggest"] == {} and report["notes"][0].startswith("It was requeued")


def test_a_crash_in_a_task_of_middling_length_lowers_nothing_for_its_array(cluster, scenes):
    report = usage_of(cluster, scenes.ids["one_crashed"])
    assert report["suggest"] == {"mem": "4G", "time": "1:00:00"}
    assert {job["display_id"][-1] for job in report["jobs"] if not job["suggest"]} == {"2"}


def test_time_allows_for_a_signal_that_the_sites_filter_adds(cluster, scenes):
    settings = cluster.write("signal.toml", '[[defaults]]\ncommand = ["sbatch"]\noptions = { signal = "B:USR1@600" }')
    site = "mkdir /tmp/site; export SLURM_CONF=/tmp/site/slurm.conf; cp /etc/slurm/*.conf /tmp/site"
    install = f"slurmkit policy install --config {settings} >&2; echo CliFilterPlugins=lua >>$SLURM_CONF"
    printed = cluster.run(f"{site}; {install}; slurmkit usage --json {scenes.ids['tasks']}", user="root").stdout
    assert json.loads(printed)["suggest"] == {"time": "0:15:00"}


@pytest.mark.parametrize(("plugins", "is_unsure"), [("lua,throttle", False), ("our_own", True)])
def test_time_is_not_certain_where_a_plugin_may_add_a_signal(cluster, scenes, plugins, is_unsure):
    site = f"(cat /etc/slurm/slurm.conf; echo JobSubmitPlugins={plugins}) >site.conf; export SLURM_CONF=$PWD/site.conf"
    printed = cluster.run(f"{site}; slurmkit usage {scenes.ids['tasks']}").stdout
    assert "--time=0:05:00" in printed and ("# This --time is not certain" in printed) == is_unsure


def test_a_script_that_did_not_wait_lowers_nothing(cluster, scenes):
    for report in (usage_of(cluster, scenes.ids["left_work"]), traps_report(cluster, scenes.ids["left_work"])):
        assert report["suggest"] == {} and '"known_size 1 0 900" in the background' in report["notes"][0]


@pytest.mark.parametrize("name", ["segfault", "signalled"])
def test_a_script_or_its_command_that_a_signal_killed_lowers_nothing(cluster, scenes, name):
    printed = output_of(cluster, scenes.ids[name])
    assert "Nothing is lowered" in printed and "#SBATCH" not in printed
    assert usage_of(cluster, scenes.ids[name])["suggest"] == {}
    recorded = cluster.run(f"sacct -nPX -j {scenes.ids[name]} -o State,ExitCode").stdout
    assert recorded == ("COMPLETED|0:0\n" if name == "segfault" else "FAILED|0:10\n")


def test_time_allows_for_the_lead_of_a_signal(cluster, scenes):
    assert "--time=0:15:00\n" in output_of(cluster, scenes.ids["directive"])
    assert usage_of(cluster, scenes.ids["directive"])["suggest"] == {"time": "0:15:00"}
    has_line = cluster.version >= "21.08"
    for report in (usage_of(cluster, scenes.ids["signal"]), traps_report(cluster, scenes.ids["signal"])):
        assert report["suggest"] == {"time": "0:15:00" if has_line else "0:05:00"}
    for name in ("signal", "tasks"):
        assert ("has a --signal" in cluster.run(f"slurmkit usage {scenes.ids[name]}").stdout) != has_line


def test_memory_by_the_cpu_is_advised_by_the_cpu(cluster, scenes):
    expected = {"cpus-per-task": "1", "mem-per-cpu": "400M", "time": "0:05:00"}
    assert usage_of(cluster, scenes.ids["by_cpu"])["suggest"] == expected


def test_without_cgroups_a_trap_gives_its_cpus_as_a_lower_bound(cluster, scenes):
    assert re.search(r"CPUs +\?  at least 0\.\d\d of 16 ", output_of(cluster, scenes.ids["by_cpu"]))


def test_the_readmes_line_fails_no_job_and_keeps_its_trap(cluster, scenes):
    assert usage_of(cluster, scenes.ids["trapped"])["state"] == "COMPLETED"
    printed = output_of(cluster, scenes.ids["trapped"])
    assert printed.startswith("tidied\n\nslurmkit: Job") and "#SBATCH --time=0:05:00" in printed


def test_with_no_job_it_shows_the_last_ones(cluster, scenes):
    report = usage_of(cluster)
    assert len(report["jobs"]) == 10 and {job["user"] for job in report["jobs"]} == {"user1"} and not report["suggest"]
    assert {job["name"] for job in report["jobs"]} >= {"trapped", "requeued"}


def test_python_gets_the_commands_report(cluster, scenes):
    for job_id in (scenes.ids["tasks"], scenes.ids["array"]):
        code = f"import json, slurmkit; print(json.dumps(slurmkit.job_usage({job_id}).to_dict()))"
        assert json.loads(cluster.run(f"python -c '{code}'").stdout) == usage_of(cluster, job_id)


def test_a_step_that_was_killed_is_a_failure_and_a_helper_that_was_stopped_is_none(cluster, scenes):
    killed, helper = (usage_of(cluster, scenes.ids[name]) for name in ("killed_step", "helper"))
    assert not killed["suggest"] and "Its step 0 ended as" in killed["notes"][1]
    assert helper["suggest"] == {"time": "0:05:00"}


def test_what_was_not_measured_is_unknown_and_lowers_nothing(cluster, scenes):
    brief, partial, held = (usage_of(cluster, scenes.ids[name]) for name in ("brief", "first_node_only", "held"))
    assert brief["suggest"] == {} and brief["peak_memory_bytes"] != 0
    assert list(partial["suggest"]) == ["time"] and "No step ran on 1 of its 2 nodes" in partial["notes"][0]
    assert [held[key] for key in ("cpu_seconds", "elapsed_seconds", "peak_memory_bytes")] == [None] * 3
    assert usage_of(cluster, scenes.ids["failed"])["suggest"] == {}


def test_cpus_that_were_asked_for_as_tasks_get_a_note(cluster, scenes):
    assert "If it was -n, then one task would do" in usage_of(cluster, scenes.ids["idle_tasks"])["notes"][1]


def test_an_array_gets_one_request_that_fits_every_task(cluster, scenes):
    report = usage_of(cluster, scenes.ids["array"])
    assert sorted(map(peak_mib, report["jobs"])) == pytest.approx([100, 200, 300], rel=0.1)
    assert report["suggest"] == {"mem": "4G", "time": "0:05:00"} and report["states"] == {"COMPLETED": 3}
    assert "fitted them all:\n  #SBATCH --mem=4G" in cluster.run(f"slurmkit usage {scenes.ids['array']}").stdout
    task = usage_of(cluster, f"{scenes.ids['array']}_2")
    assert peak_mib(task) == pytest.approx(200, rel=0.1) and task["cpu_seconds"] == pytest.approx(1, rel=0.2)


def test_unknown_ids_do_not_hide_the_other_jobs(cluster, scenes):
    done = cluster.run(f"slurmkit usage --json 998 {scenes.ids['tasks']} 999 {scenes.ids['held']}", check=False)
    assert [job["name"] for job in json.loads(done.stdout)["jobs"]] == ["tasks", "held"]
    assert done.returncode == 2 and "jobs 998, 999 are not in sacct or in the queue" in done.stderr
    done = cluster.run("slurmkit usage 998 999", check=False)
    assert (done.returncode, done.stdout) == (2, "") and "jobs 998, 999 are not" in done.stderr


def test_since_picks_by_user_and_name(cluster, scenes):
    def names(*words, user="user1"):
        return {job["name"] for job in usage_of(cluster, "--since 1h", *words, user=user)["jobs"]}

    assert names() - {"wrap"} == {*JOBS, *SCRIPTS} - {"held"}
    assert names("--name array") == {"array"}
    assert names("--user user2", user="root") == {AWKWARD_NAME} == names(user="user2")
    assert "\x1b" not in cluster.run("slurmkit usage --since 1h", user="user2").stdout


def test_a_trap_keeps_the_scripts_status_and_why_looks_past_it(cluster, scenes):
    assert "Nothing is lowered" in output_of(cluster, scenes.ids["failed"])
    verdict = scenes.verdict("failed")
    assert "3" in verdict["summary"] and verdict["output"]["last_lines"] == ["last words"]


def test_a_running_job_is_read_on_its_nodes(cluster, scenes):
    job_id = monitoring.submit(cluster, "-N2 --mem=500", "srun sh -c 'known_size 0 1 1; exec sleep 900'")
    monitoring.until(lambda: cluster.run("pgrep -cf '^sleep 900'", check=False).stdout == "2\n")
    report = usage_of(cluster, job_id)
    cluster.run(f"scancel {job_id}")
    assert (report["source"], report["peak_memory_bytes"], report["suggest"]) == ("nodes", None, {})
    assert [node["cpu_seconds"] for node in report["by_node"]] == pytest.approx([1, 1], rel=0.25)


def test_a_job_whose_controller_is_silent_still_gets_its_figures(cluster, scenes):
    silent = "sed 's/^MessageTimeout.*/MessageTimeout=1/; $aSlurmctldPort=1' /etc/slurm/slurm.conf >silent.conf"
    body = f"{silent}; known_size 0 1 1; SLURM_CONF=$PWD/silent.conf slurmkit usage --json"
    report = json.loads(cluster.job("sbatch -c2 --mem=300", body, user="user2"))
    assert (report["cpus"], report["memory_bytes"], report["suggest"]) == (2, 300 * MIB, {})
    assert report["cpu_seconds"] >= 0.9 and "only the controller can say" in report["notes"][0]


def test_a_whole_node_that_is_idle_gets_a_note(cluster, scenes):
    job_id = monitoring.submit(cluster, "--exclusive", "known_size 0 1 2", user="user2")
    # On 20.11, a short job's end can reach accounting seconds before its start and its request do.
    record = f"sacct -X -n -P -j {job_id} -o ReqCPUS,State"
    monitoring.until(lambda: cluster.run(record, user="user2").stdout == "1|COMPLETED\n")
    assert "given 64 CPUs and asked for 1" in " ".join(usage_of(cluster, job_id, user="user2")["notes"])


@pytest.mark.parametrize(
    ("trap", "options", "status"), [(":", "--batch --signal=TERM", "0:15"), ("trap 'exit 3' TERM", "", "3:0")]
)
def test_under_sh_a_stop_is_not_delayed_and_a_trap_for_it_brings_the_report(cluster, scenes, trap, options, status):
    scenes.submit("under_sh", "-o %j.out", f"{trap}; {LINE}; echo ready; sleep 900")
    monitoring.until(lambda: cluster.run(f"grep -s ready {scenes.ids['under_sh']}.out", check=False).stdout)
    cluster.run(f"scancel {options} {scenes.ids['under_sh']}")
    scenes.wait_until("under_sh", "FAILED|CANCELLED", seconds=20)
    assert ("Nothing is lowered" in output_of(cluster, scenes.ids["under_sh"])) == (not options)
    assert f"ExitCode={status}" in cluster.run(f"scontrol show job {scenes.ids['under_sh']}").stdout
