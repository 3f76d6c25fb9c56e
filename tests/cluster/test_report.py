"""The plugin's report at a site with no cgroups: after each kind of end, and where a job's output is awkward."""

import pytest

from slurmkit.model.advice import REMARKS
from tests.cluster import harness, monitoring, sized_jobs
from tests.cluster.asking_why import Scenes
from tests.cluster.sized_jobs import output_of, plugins_report, wait_for_ends

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11"), pytest.mark.slow]
HEADING = "\nslurmkit: Job {} used"
# The name of each job, its options and its script.
JOBS = {
    "completed": ("-t60 --mem=1G", "printf 'no end'; known_size 100 2 32"),
    "short": ("-t60", "srun true"),
    "nested": ("-t20 --export=ALL,SLURM_JOB_START_TIME=1000,SLURM_JOB_END_TIME=1060", "true"),
    "failed": ("-t60", "seq 100; echo last words; exit 3"),
    "cancelled": ("-t60", "sleep 900"),
    "out_of_time": ("-t60", "sleep 900"),
    "crashed_srun": ("-N2 -t60", "sleep 32; srun -N1 -r1 sh -c 'kill -SEGV $$'; echo done"),
    "crashed": ("-t60", "sleep 32; python -c 'import no_such_package'; echo done"),
    "crashed_on_stdout": ("-t60 -e %j.err", "sleep 32; python -c '1 / 0' 2>&1; echo done"),
    "resumed": ("-t60", "echo Resuming from epoch 90; sleep 32"),
    "requeued": ("-t60 --requeue", '[ "$SLURM_RESTART_COUNT" ] || scontrol requeue $SLURM_JOB_ID; sleep 32'),
    "crashed_unseen": ("-t60", "sleep 32; python -c '1 / 0' 2>/dev/null; echo done"),
    "after_a_crash": ("-t60 --open-mode=append -o earlier.out", "sleep 32; echo Mean Squared Error: 0.1"),
    "not_readable": ("-t60 --open-mode=append -o write_only.out", "sleep 32; echo Segmentation fault"),
    "good_srun": ("-t60", "sleep 32; srun known_size 100 0 0"),
    "suspended": ("-t1", "until [ -e resumed ]; do sleep 0.5; done"),
    "extended": ("-t1", f"{sized_jobs.TRAP}; sleep 63"),
    "two_nodes": ("-N2 -t60", "srun sleep 1"),
    "own_stderr": ("-e %j.err", "true"),
    "closed": ("", "exec >&- 2>&-"),
    "small_files": ("--propagate=FSIZE", "ulimit -f 0"),
    "off": ("--export=ALL,SLURMKIT_POLICY_SKIP=report", "echo $SLURMKIT_TASK_CPUS"),
    "all_off": ("--export=ALL,SLURMKIT_POLICY_SKIP=spank", "echo $SLURMKIT_TASK_CPUS"),
    "full_disk": ("-o /dev/full", "true"),
    # The pipe is full, and nobody reads it.
    "stuck_pipe": ("-o /job/pipe", "head -c 65536 /dev/zero"),
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", sized_jobs.BUILD) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def scenes(cluster):
    cluster.run("mkfifo pipe; (exec 3<>pipe; exec tail -f /dev/null) &>/dev/null &")
    cluster.run("echo Segmentation fault >earlier.out; install -m 200 /dev/null write_only.out")
    scenes = Scenes(cluster)
    for name, (options, body) in JOBS.items():
        scenes.submit(name, f"-o %j.out {options}", body)
    scenes.submit_script("signal", "-o %j.out", "#SBATCH -t60 --signal=B:USR1@600\nsleep 32")
    monitoring.until(lambda: cluster.run("pgrep -cf '^sleep 900'", check=False).stdout == "2\n")
    scenes.as_root("scancel {cancelled}; scontrol update job={out_of_time} TimeLimit=1")
    sized_jobs.start_again(scenes, "requeued")
    scenes.as_root("scontrol update job={extended} TimeLimit=10")
    scenes.as_root("sleep 5; scontrol suspend {suspended}; sleep 52; scontrol resume {suspended}; touch resumed")
    ends = wait_for_ends(cluster)
    scenes.seconds = {name: ends[int(job_id)][1] for name, job_id in scenes.ids.items()}
    scenes.states = {name: ends[int(job_id)][0] for name, job_id in scenes.ids.items()}
    return scenes


def text_of(scenes, name):
    return output_of(scenes.cluster, scenes.ids[name])


def test_a_completed_job_is_told_what_is_known_and_what_is_not(cluster, scenes):
    text, report = text_of(scenes, "completed"), plugins_report(cluster, scenes.ids["completed"])
    assert text.startswith("no end" + HEADING.format(scenes.ids["completed"]))
    assert all(line.startswith("slurmkit: ") for line in text.splitlines()[1:])
    assert report["cpu_seconds"] == pytest.approx(2, rel=0.1) and "without its srun steps" in text
    assert "memory  unknown of 1 GiB" in text and "largest process had 10" in text
    assert report["suggest"] == {"time": "0:05:00"}
    assert (" of 1:00:00" in text) == (cluster.version > "23.02")


@pytest.mark.parametrize(
    ("name", "state", "words"),
    [
        ("short", "COMPLETED", "too short to tell"),
        ("failed", "FAILED", "Nothing is lowered"),
        ("cancelled", "CANCELLED", "Nothing is lowered"),
        ("crashed_srun", "COMPLETED", "Nothing is lowered"),
        ("crashed", "COMPLETED", "seems to show a failure"),
        ("resumed", "COMPLETED", "only a part of the whole"),
        ("requeued", "COMPLETED", "only a part of the whole"),
        ("two_nodes", "COMPLETED", "The other nodes are not seen"),
    ],
)
def test_every_end_gets_one_report_and_no_unsafe_advice(scenes, name, state, words):
    text = text_of(scenes, name)
    assert scenes.states[name] == state and words in text
    assert text.count("slurmkit: Job") == 1 and "#SBATCH" not in text


def test_a_crash_is_seen_in_stdout_too(cluster, scenes):
    text = (cluster.folder / f"{scenes.ids['crashed_on_stdout']}.err").read_text()
    assert "seems to show a failure" in text and "#SBATCH" not in text


def test_what_it_cannot_or_must_not_read_leaves_advice_with_a_condition(cluster, scenes):
    others = ((cluster.folder / name).read_text() for name in ("earlier.out", "write_only.out"))
    for text in (text_of(scenes, "crashed_unseen"), *others):
        assert f"--time=0:05:00\nslurmkit:   # {REMARKS['unseen_crash']}\n" in text


def test_an_srun_that_ended_well_tells_its_size(cluster, scenes):
    assert plugins_report(cluster, scenes.ids["good_srun"])["suggest"] == {"time": "0:05:00"}
    assert "largest process had 10" in text_of(scenes, "good_srun")


def test_time_allows_for_the_scripts_signal_or_says_that_it_may_have_one(cluster, scenes):
    assert plugins_report(cluster, scenes.ids["signal"])["suggest"] == {"time": "0:15:00"}
    assert "has a --signal" in text_of(scenes, "completed") and "--signal" not in text_of(scenes, "signal")


def test_suspension_is_not_run_time(cluster, scenes):
    seconds = plugins_report(cluster, scenes.ids["suspended"])["elapsed_seconds"]
    assert seconds == pytest.approx(scenes.seconds["suspended"], abs=5) and "limit." not in text_of(scenes, "suspended")


def test_a_limit_that_was_raised_is_no_timeout(cluster, scenes):
    text, trap = text_of(scenes, "extended"), sized_jobs.traps_report(cluster, scenes.ids["extended"])
    assert scenes.states["extended"] == "COMPLETED" and "ran out" not in text + str(trap["notes"])
    assert trap["suggest"] == plugins_report(cluster, scenes.ids["extended"])["suggest"] == {"time": "0:05:00"}


def test_a_limit_that_was_shortened_is_never_lowered(cluster, scenes):
    assert scenes.states["out_of_time"] == "TIMEOUT" and "DUE TO TIME LIMIT" in text_of(scenes, "out_of_time")
    assert plugins_report(cluster, scenes.ids["out_of_time"])["suggest"] in ({}, {"time": "0:05:00"})


def test_the_limit_is_not_that_of_the_job_that_submitted_it(cluster, scenes):
    assert cluster.version < "23.02" or " of 0:20:00" in text_of(scenes, "nested")


def test_it_goes_where_slurms_own_messages_go(cluster, scenes):
    job_id = scenes.ids["own_stderr"]
    assert HEADING.format(job_id) in (cluster.folder / f"{job_id}.err").read_text()
    assert text_of(scenes, "own_stderr") == ""
    for name in ("closed", "small_files"):
        assert HEADING.format(scenes.ids[name]) in text_of(scenes, name)


def test_output_that_takes_nothing_fails_no_job(cluster, scenes):
    assert {scenes.states[name] for name in ("full_disk", "stuck_pipe", "closed", "small_files")} == {"COMPLETED"}
    assert not cluster.run("pgrep slurmstepd", check=False).stdout


def test_a_user_can_turn_it_off(scenes):
    assert (text_of(scenes, "off"), text_of(scenes, "all_off")) == ("2\n", "\n")


def test_why_shows_the_programs_last_words_and_not_the_report(scenes):
    assert scenes.verdict("failed")["output"]["last_lines"][-2:] == ["100", "last words"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("", [False, False]), ('[spank]\nreport = true\n[rollout]\nusers = ["user2"]\n', [False, True])],
    ids=["by default", "for a few users"],
)
def test_who_gets_it(cluster, scenes, settings, expected):
    cluster.run(f"slurmkit spank install --config {cluster.write('settings.toml', settings)}", user="root")
    assert ["slurmkit: Job" in cluster.job("sbatch", "true", user=user) for user in ("user1", "user2")] == expected
