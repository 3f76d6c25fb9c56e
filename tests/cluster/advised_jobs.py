"""Generated jobs, run once, and then again with what the plugin, a trap, accounting and `why` each advised."""

import contextlib
import itertools
import re
from typing import NamedTuple

from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration
from tests.cluster import monitoring, sized_jobs
from tests.cluster.sized_jobs import SizedJob, plugins_report, submit, traps_report, usage_of, wait_for_ends

MIB_HELD, MIB_ASKED, MINUTES_ASKED = 160, 700, 30
SHM = "/dev/shm/$SLURM_JOB_ID"
MAP = "truncate -s {mib}M $SLURM_JOB_ID.dat; srun known_size {mib} 0 {seconds} $SLURM_JOB_ID.dat"
# Each holds `mib` for `seconds`, with these options.
HOLDINGS = {
    "heap": ("", "known_size {mib} 0 {seconds}"),
    "shm": ("", f"head -c {{mib}}M /dev/zero >{SHM}; sleep {{seconds}}; rm {SHM}"),
    "mapped": ("", MAP),
    "tasks": ("-N1 -n4", "srun known_size $(({mib} / 4)) 0 {seconds}"),
    "steps": (
        "",
        f"srun sh -c 'head -c $(({{mib}} / 2))M /dev/zero >{SHM}'; "
        f"srun known_size $(({{mib}} / 2)) 0 {{seconds}}; rm {SHM}",
    ),
}
PACES = {"steady": (32, ""), "burst": (0, "sleep 32")}
# The VM has too little memory for all at once, and a job that is killed leaves its file in /dev/shm.
SETUP = f"""printf '%s\\n' Licenses=slot:12 PropagateResourceLimitsExcept=MEMLOCK Epilog=/etc/slurm/epilog \\
  >>/etc/slurm/slurm.conf
printf '#!/bin/sh\\n/bin/rm -f {SHM}\\n' >/etc/slurm/epilog; chmod +x /etc/slurm/epilog"""
SAMPLERS = {
    "cgroup": "",
    "linux": "sed -i 's#jobacct_gather/cgroup#jobacct_gather/linux#' /etc/slurm/slurm.conf",
    "no_file_cache": "echo JobAcctGatherParams=no_file_cache >>/etc/slurm/slurm.conf",
}
# Each with the sampler, and whether accounting has the kernel's peak there.
SITES = [
    ("24.11", "cgroup2", "cgroup", True),
    ("24.11", "cgroup2", "linux", False),
    ("24.11", "cgroup1", "cgroup", True),
    ("26.05", "cgroup2", "no_file_cache", False),
    ("22.05", "cgroup1", "cgroup", False),
]
# With many traps at once, the emulated controller does not answer them in time.
TRAP = sized_jobs.TRAP.replace("slurmkit", "flock /tmp slurmkit")
SOURCES = ("plugin", "trap", "accounting", "why")


def _job(options, body, mib=MIB_ASKED, minutes=MINUTES_ASKED, state="COMPLETED"):
    return SizedJob(f"-L slot --mem={mib} -t{minutes} {options}", f"set -e\n{body}", MIB_HELD, state=state)


def generated():
    jobs = {}
    for (holding, (options, body)), (pace, (seconds, rest)) in itertools.product(HOLDINGS.items(), PACES.items()):
        jobs[f"{holding} {pace}"] = _job(options, f"{body.format(mib=MIB_HELD, seconds=seconds)}\n{rest}")
    for holding in ("heap", "tasks"):
        options, body = HOLDINGS[holding]
        jobs[f"{holding} out of memory"] = _job(options, body.format(mib=MIB_HELD, seconds=5), 120, state="RAN OUT")
    jobs["out of time"] = _job("", "known_size 20 5 5; sleep 110", minutes=1, state="RAN OUT")
    # Each crashes the first time, before the script comes to the part that needs memory.
    crash = "srun sh -c '[ -e crashed ] || { touch crashed; kill -SEGV $$; }'"
    jobs["crashed srun"] = _job("", f"sleep 32; if {crash}; then known_size {MIB_HELD} 0 0; fi; echo done")
    crash = "sh -c '[ -e $0 ] || { touch $0; kill -SEGV $$; }' crashed_too"
    jobs["crashed command"] = _job("", f"sleep 32; if {crash}; then known_size {MIB_HELD} 0 0; fi; echo done")
    return jobs


class Followed(NamedTuple):
    first: dict  # {job: the state in which it first ended}
    advice: dict  # {source: {job: options}}
    again: dict  # {source: {job: the state in which it ended with that advice}}


@contextlib.contextmanager
def start(version, kind, sampler):
    with sized_jobs.start_vm(version, kind, accounting=True, setup=f"{SETUP}\n{SAMPLERS[sampler]}") as cluster:
        cluster.run("for pid in $(pgrep -x slurmd); do prlimit --pid $pid --memlock=unlimited; done", user="root")
        yield cluster


def _whys_advice(cluster, job_id):
    verdict = monitoring.report(cluster, f"slurmkit why {job_id}")["verdict"]
    return dict(re.findall(r"--(mem|time)=([\d:-]+[MG]?)", " ".join(verdict["next_steps"][:1])))


def follow(cluster, jobs, *, with_trap):
    """A trap is slow in the emulator, and does not depend on the sampler."""
    ids = submit(cluster, jobs, TRAP if with_trap else "")
    ends = wait_for_ends(cluster)
    recorded = {job["job_id"]: job["suggest"] for job in usage_of(cluster, *ids.values())["jobs"]}
    has_trap = {name for name, job_id in ids.items() if sized_jobs.has_traps_report(cluster, job_id)}
    advice = {
        "plugin": {name: plugins_report(cluster, job_id)["suggest"] for name, job_id in ids.items()},
        "trap": {name: traps_report(cluster, ids[name])["suggest"] for name in ids if name in has_trap},
        "accounting": {name: recorded[job_id] for name, job_id in ids.items()},
        "why": {name: _whys_advice(cluster, ids[name]) for name, job in jobs.items() if job.state != "COMPLETED"},
    }
    if not with_trap:
        del advice["trap"]
    # Sources often agree, and then one run tells for them all.
    trials = {
        _trial(name, options): (name, options) for of in advice.values() for name, options in of.items() if options
    }
    options = {trial: options for trial, (_, options) in trials.items()}
    new_ids = submit(cluster, {trial: jobs[name] for trial, (name, _) in trials.items()}, more_options=options)
    ends |= wait_for_ends(cluster)
    again = {
        source: {name: ends[new_ids[_trial(name, options)]][0] for name, options in of.items() if options}
        for source, of in advice.items()
    }
    return Followed({name: ends[job_id][0] for name, job_id in ids.items()}, advice, again)


def _trial(name, options):
    return " ".join([name, *sorted(options.values())])


def savings(followed, source):
    """The parts of their memory and time that the jobs which ran well no longer ask for."""
    advised = [followed.advice[source].get(f"{holding} {pace}", {}) for holding in HOLDINGS for pace in PACES]
    mib = sum(parse_slurm_memory(one.get("mem", f"{MIB_ASKED}M")) for one in advised) / MIB
    seconds = sum(parse_duration(one.get("time", str(MINUTES_ASKED))).total_seconds() for one in advised)
    return 1 - mib / (MIB_ASKED * len(advised)), 1 - seconds / (60 * MINUTES_ASKED * len(advised))
