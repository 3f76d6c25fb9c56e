"""What makes a suggestion safe. tests/cluster/test_usage_vm.py submits real jobs again with theirs."""

import pytest
from hypothesis import given, settings

from slurmkit.model.advice import REMARKS, Measurement, may_lower, suggest
from tests.model.runs import runs

GIB, HOUR = 1 << 30, 3600
SERIAL = Measurement(HOUR, 24 * HOUR, 64 * GIB, 2 * GIB, 2 * GIB, 1, 16, 1000 * HOUR)
TIMED_OUT = {"limit_seconds": HOUR, "out_of_time": True}
LOWER = "counts_in_script"
BY_CPU = {"tasks": 4, "cpus_per_task": 4, "memory_is_per_cpu": True, "memory_is_divided": True, "mib_per_cpu": 4096}

CASES = {
    "by the CPU": (BY_CPU, {"cpus-per-task": "1", "mem-per-cpu": "16G", "time": "2:00:00"}, "may_be_bursty"),
    "perhaps by the CPU": (BY_CPU | {"mib_per_cpu": None}, {"time": "1:30:00"}, "divided_memory"),
    "killed by the CPU": (BY_CPU | {"out_of_memory": True}, {"mem-per-cpu": "8G"}, "out_of_memory"),
    "one thread on 16 CPUs": ({}, {"cpus-per-task": "1", "mem": "3G", "time": "3:00:00"}, "may_be_bursty"),
    "busy": ({"cpu_milliseconds": 14_000 * HOUR}, {"mem": "3G", "time": "1:30:00"}, LOWER),
    "seen to burst": ({"busiest_millicpus": 15_000}, {"mem": "3G", "time": "1:30:00"}, "bursty"),
    "no time to spare for fewer CPUs": ({"limit_seconds": 2 * HOUR}, {"mem": "3G", "time": "1:30:00"}, LOWER),
    "tasks of one CPU": ({"tasks": 16, "cpus_per_task": 1}, {"mem": "3G", "time": "1:30:00"}, LOWER),
    "small": (
        {"tasks": None, "peak_bytes": 300 << 20, "most_bytes": 300 << 20},
        {"mem": "500M", "time": "1:30:00"},
        LOWER,
    ),
    "a peak behind the cache": ({"tasks": None, "most_bytes": 64 * GIB}, {"time": "1:30:00"}, None),
    "a good fit": ({"tasks": None, "memory_bytes": 3 * GIB, "limit_seconds": 5400}, {}, "no_change"),
    "a close shave": ({"limit_seconds": HOUR + 60, "most_bytes": None}, {}, "tight_time"),
    "29 seconds": ({"elapsed_seconds": 29}, {}, "too_short"),
    "killed at once for memory": ({"elapsed_seconds": 1, "out_of_memory": True}, {"mem": "128G"}, "out_of_memory"),
    "failed at its limit": ({"cut_short": True, "peak_bytes": 63 * GIB}, {"mem": "128G"}, "out_of_memory"),
    "out of time": (TIMED_OUT, {"time": "2:00:00"}, "out_of_time"),
    "hung": (TIMED_OUT | {"cpu_milliseconds": 9000}, {}, "idle"),
    "on its GPU alone": (TIMED_OUT | {"cpu_milliseconds": 9000, "used_gpus": True}, {"time": "2:00:00"}, "out_of_time"),
    "not measured": (TIMED_OUT | {"cpu_milliseconds": None}, {"time": "2:00:00"}, "out_of_time"),
    "given more time": ({"limit_seconds": 600}, {"time": "1:30:00"}, "past_limit"),
    "hung, and given more time": ({"limit_seconds": 600, "cut_short": True, "cpu_milliseconds": 9}, {}, "cut_short"),
    "4,600% of its CPUs": ({"cpus": 16, "cpu_milliseconds": 46 * 16_000 * HOUR}, {}, "impossible"),
    "two threads to each CPU": (
        {"cpus": 16, "cpu_milliseconds": 32_000 * HOUR},
        {"mem": "3G", "time": "1:30:00"},
        LOWER,
    ),
    "thrice its memory": ({"peak_bytes": 192 * GIB, "cut_short": True}, {}, "impossible"),
    "a peak beyond its grant": (
        {"peak_bytes": 70 * GIB, "most_bytes": None, "memory_is_per_cpu": True},
        {"time": "1:30:00"},
        "tight_memory",
    ),
    "a signal 2 hours before its limit": (
        {"tasks": None, "most_bytes": None, "signal_seconds": 2 * HOUR},
        {"time": "4:00:00"},
        None,
    ),
    "a signal that may come a minute early": (
        {"tasks": None, "most_bytes": None, "elapsed_seconds": 40, "signal_seconds": 240},
        {"time": "0:10:00"},
        None,
    ),
    "perhaps a signal": (
        {"tasks": None, "most_bytes": None, "signal_seconds": None},
        {"time": "1:30:00"},
        "unknown_signal",
    ),
    "ran until its signal": ({"signal_seconds": 23 * HOUR - 60}, {}, "warned"),
    "cancelled": ({"cut_short": True}, {}, "cut_short"),
    "resumed from a checkpoint": ({"restarted": True}, {}, "restarted"),
}


@pytest.mark.parametrize(("facts", "options", "remark"), CASES.values(), ids=CASES)
def test_examples(facts, options, remark):
    found = suggest(SERIAL._replace(**facts))
    remarks = [one for one in found.remarks if one != "unseen_crash"]
    assert (found.options(), remarks[:1]) == (options, [remark] if remark else [])


@settings(max_examples=1000)
@given(runs())
def test_a_suggestion_is_safe(run):
    found = suggest(run)
    assert set(found.remarks) <= set(REMARKS) and any(found)
    assert not found.mib or found.mib << 20 >= (run.peak_bytes or 0)
    is_past_limit = run.elapsed_seconds > (run.limit_seconds or float("inf")) and not run.out_of_time
    has_ended_badly = run.out_of_memory or run.out_of_time or run.cut_short or run.restarted
    if has_ended_badly or is_past_limit or run.elapsed_seconds < 30:
        assert not found.cpus_per_task
        assert not found.mib or found.mib << 20 >= 2 * run.memory_bytes
        least = 1.5 * run.elapsed_seconds - 1 if is_past_limit else 2 * (run.limit_seconds or 0)
        assert not found.minutes or 60 * found.minutes >= least
        assert "unseen_crash" not in found.remarks
        return
    assert ("unseen_crash" in found.remarks) == bool(found.options()) or not may_lower(run)
    if found.mib:
        assert not run.memory_is_divided and LOWER in found.remarks
        assert found.mib << 20 == run.memory_bytes or 1.25 * run.most_bytes <= found.mib << 20 < run.memory_bytes
    seconds = 60 * found.minutes if found.minutes else run.limit_seconds
    assert not found.minutes or 1.5 * run.elapsed_seconds - 1 <= seconds < (run.limit_seconds or float("inf"))
    if found.minutes and run.signal_seconds:
        assert seconds - run.signal_seconds - 60 >= 1.5 * run.elapsed_seconds - 1
    assert ("unknown_signal" in found.remarks) == bool(found.minutes and run.signal_seconds is None)
    if found.cpus_per_task:
        assert run.busiest_millicpus is not None or "may_be_bursty" in found.remarks
        keeps_share = (found.mib_per_cpu or 0) * found.cpus_per_task >= (run.mib_per_cpu or 1) * run.cpus_per_task
        assert found.mib or keeps_share or not (run.memory_is_per_cpu and run.memory_bytes)
        # The burstiest job that has this average: it runs flat out on all its CPUs, and otherwise waits.
        flat_out = min(run.cpu_milliseconds / 1000 / run.cpus_per_task, run.elapsed_seconds)
        assert seconds >= run.elapsed_seconds - flat_out + flat_out * run.cpus_per_task / found.cpus_per_task
