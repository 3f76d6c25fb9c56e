"""The monitor's little languages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.notation.cpulist import format_cpu_list, parse_cpu_list
from slurmkit.slurm.scontrol_text import Identity, parse_jobs
from slurmkit.usage.framing import Unframer, frame
from slurmkit.usage.records import decode, encode
from slurmkit.usage.srun_options import Srun, count_gpus, parse_options, read_request
from tests.usage.machines import large_node

RECORD = (
    "JobId={0} JobName={1}\n   UserId=user1(1000) GroupId=user1(1000) MCS_label=N/A\n   Priority=1 Nice=0\n"
    "   JobState=RUNNING Reason=None Dependency=(null)\n   RunTime=00:00:03 TimeLimit=01:00:00 TimeMin=N/A\n"
    "   SubmitTime={0}{3} EligibleTime=5{3}\n   Partition=batch AllocNode:Sid=login:1\n   NodeList=n{0}\n"
    "     Nodes=n{0} CPU_IDs={0} Mem=1 GRES=\n   MinCPUsNode=1\n   Comment={2}\n\n"
)
lines_of_a_record = RECORD.format(2, "x", "y", "@guess").splitlines(keepends=True)
hostile = st.lists(st.sampled_from(["\n", "\n\n", *lines_of_a_record]) | st.text(max_size=3)).map("".join)


@given(st.lists(st.tuples(hostile, hostile), min_size=1, max_size=3))
def test_no_text_of_a_users_changes_what_is_read_of_a_job(texts):
    printed = "".join(RECORD.format(i, name, comment, "@mark") for i, (name, comment) in enumerate(texts, 1))
    known = {i: Identity(name, 1000, i) for i, (name, _) in enumerate(texts, 1)}
    found = [(j.job_id, j.name, j.nodes, *j.layout) for j in parse_jobs(printed, "@mark", lambda: known)]
    assert found == [(i, job.name, (f"n{i}",), f"n{i}") for i, job in known.items()]


def test_output_without_the_mark_is_an_error_and_not_an_empty_queue():
    with pytest.raises(slurmkit.SlurmkitError, match="SLURM_TIME_FORMAT"):
        parse_jobs(RECORD.format(1, "x", "y", ""), "@mark", dict)


@pytest.mark.parametrize(
    "job_id", ["", "-1", "--help", 0, -3, True, 1.0, None, "1_", "1,2", "٣", 2**32, 10**5000], ids=type
)
def test_a_bad_job_id_is_refused_before_slurm_sees_it(job_id):
    with pytest.raises(ValueError, match="not a job id"):
        slurmkit.job(job_id)


@given(st.sets(st.integers(0, 300)))
def test_cpu_lists_round_trip(cpus):
    assert parse_cpu_list(format_cpu_list(cpus)) == tuple(sorted(cpus))


@pytest.mark.parametrize("text", ["1,", "3-1", "1-2-3", "0-99999999", "0,2,...", "x"])
def test_a_damaged_cpu_list_is_empty(text):
    assert parse_cpu_list(text) == ()


@given(st.text(), st.integers(1, 200), st.randoms())
def test_messages_survive_mixed_lines_and_banners(text, times, random):
    messages = {"n1": json.dumps(text * times), "n2": json.dumps(" | " * 400)}
    queues = [frame(node, message).splitlines() for node, message in messages.items()] + [[b"Welcome\x1b[2J"]]
    assert all(len(line) < 1024 for queue in queues for line in queue)
    unframer, found = Unframer(), []
    while any(queues):
        found.append(unframer.feed(random.choice([queue for queue in queues if queue]).pop(0)))
    assert dict(filter(None, found)) == messages and unframer.complaint() == r"Welcome\x1b[2J"


def test_usage_round_trips_and_another_releases_is_refused():
    text = encode(large_node()[0])
    assert encode(decode(text)) == text and decode(text).jobs[0].processes[0].name == "solver"
    for other in ("[0]", "[1]", "null", text[:-9]):
        with pytest.raises(ValueError, match=r"another release|damaged"):
            decode(other)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-n 2 -c4 --overlap prog --mem=1", {"ntasks": "2", "cpus-per-task": "4", "overlap": ""}),
        ("-lvN1 --mem 1G -K prog -n 3", {"nodes": "1", "mem": "1G", "K": ""}),
        ("--overl --job-name --exact -- --gres=none", {"overlap": "", "job-name": "--exact"}),
    ],
)
def test_srun_options_end_at_the_program(line, options):
    assert parse_options(line.split()) == options


words = st.sampled_from(["-n", "-N", "-w", "-c", "--mem", "--gres", "--gpus", "--", "-", "0", "2", "n[", "1T"])


@given(st.lists(words | st.text(max_size=4)), st.dictionaries(st.just("SLURM_MEM_PER_NODE"), words))
def test_any_command_line_is_some_request(arguments, variables):
    assert read_request(Srun(["srun", *arguments], variables), (24, 11)).cpus_per_task >= 1


@pytest.mark.parametrize(
    ("text", "count"),
    [("gpu:a100:2(IDX:0,3),nic:1", 2), ("gres/gpu=4", 4), ("gres:gpu", 1), ("none", 0), ("gpux:2", 0)],
)
def test_gpus_in_each_notation(text, count):
    assert count_gpus(text) == count
