"""`slurmkit usage --all-users` on a week of jobs in real slurmdbd, beside sacct alone. Exits 1 if a goal is missed.

Run it as root from the top of a checkout: python -m benchmarks.waste [JOBS [ROUNDS]]
"""

import json
import statistics
import sys

from benchmarks.goals import report
from benchmarks.usage import FIRST_TASK, SAMPLING, VERSION
from slurmkit.notation.releases import Release
from slurmkit.slurm.sacct import Accounting
from slurmkit.usage.totals.accounting import OF_A_STEP
from slurmkit.usage.waste.read import OF_A_JOB
from tests.cluster import harness

WEEK, BARE_STRETCH = 7 * 86400, 7200
# One real job with its two steps is copied into jobs of 200 users, which differ in name, size, time and use.
FILL = """mariadb slurm_acct_db <<'SQL'
create temporary table jobs select job.*, seq from lab_job_table job, seq_1_to_{jobs};
update jobs set job_db_inx = seq + 1000, id_job = seq + 1, id_array_job = 0, id_array_task = 4294967294,
  id_user = 2000 + seq % 200, job_name = concat('work-', seq % 7919), nodelist = concat('n', 1 + seq % 4),
  time_end = time_end - seq * {seconds} div {jobs}, time_start = time_end - 60 - seq % 997,
  time_submit = time_start - 30, time_eligible = time_submit, state = if(seq % 23, 3, 5),
  tres_req = concat('1=', 1 << seq % 5, ',2=', 4096 << seq % 3, ',4=1'), tres_alloc = tres_req;
create temporary table steps select step.*, seq from lab_step_table step, seq_1_to_{jobs};
update steps set job_db_inx = seq + 1000, time_end = time_end - seq * {seconds} div {jobs},
  time_start = time_end - 60 - seq % 997, nodelist = concat('n', 1 + seq % 4);
update steps set user_sec = 30 + seq % 997, user_usec = seq % 9973 * 97,
  tres_usage_in_max = concat('1=', 30000 + seq % 9973, ',2=', 100000000 + seq * 1024),
  tres_usage_in_min = tres_usage_in_max, tres_usage_in_tot = tres_usage_in_max where id_step = 0;
alter table jobs drop column seq;
alter table steps drop column seq;
insert into lab_job_table select * from jobs;
insert into lab_step_table select * from steps;
SQL"""
LIMIT_QUERIES = """echo MaxQueryTimeRange=30 >>/etc/slurm/slurmdbd.conf; pkill -x slurmdbd
while pgrep -x slurmdbd >/dev/null; do sleep 0.2; done; MYSQL_UNIX_PORT=/run/mysqld/mysqld.sock slurmdbd
until sacctmgr -n show cluster &>/dev/null; do sleep 0.5; done"""
# In one query, sacct would need 18 kB for each job.
BARE = """now=$(date +%s); for ((at = now - {week}; at < now; at += {stretch})); do
  SLURM_TIME_FORMAT=%s TZ=:/etc/localtime sacct -anDP --noconvert -S uts$at -E uts$((at + {stretch})) -o {fields}
done >/dev/null"""
OURS = """import atexit, resource, sys
from slurmkit.cli import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, file=sys.stderr))
sys.argv[1:] = "usage --all-users --since 7d --json".split()
main()"""


def timed(cluster, command):
    done = cluster.run(f"TIMEFORMAT=%R; time {{\n{command}\n}}", timeout=3000)
    return float(done.stderr.split()[-1]), done


def compare(cluster, jobs, stretch, rounds, site):
    fields = ",".join(Accounting(Release(VERSION), OF_A_JOB, OF_A_STEP).column_names)
    ratios, peaks = [], []
    for _ in range(rounds):
        bare, _ = timed(cluster, BARE.format(week=WEEK, stretch=stretch, fields=fields))
        ours, done = timed(cluster, "python ours.py")
        assert json.loads(done.stdout)["total"]["jobs"] == jobs + 1
        ratios.append(ours / bare)
        peaks.append(float(done.stderr.split()[-2]))
        print(f"{jobs:,} jobs {site}: sacct {bare:.1f} s, slurmkit {ours:.1f} s in {peaks[-1]:.0f} MiB", flush=True)
    return [(f"times sacct alone {site}", statistics.median(ratios), 1.3), (f"MiB {site}", max(peaks), 300)]


def main(jobs=1_000_000, rounds=1):
    with harness.start(VERSION, "wide", SAMPLING) as cluster:
        cluster.write("ours.py", OURS)
        fill = FILL.format(jobs=jobs, seconds=WEEK - 7200)
        cluster.run(f"{harness.ACCOUNTING}\n{FIRST_TASK}\n{fill}", user="root", timeout=3000)
        goals = compare(cluster, jobs, BARE_STRETCH, rounds, "with no limit")
        cluster.run(LIMIT_QUERIES, user="root")
        goals += compare(cluster, jobs, 1800, rounds, "under MaxQueryTimeRange")
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
