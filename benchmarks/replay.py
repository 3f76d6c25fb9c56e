"""`policy replay` with 20 rules on real slurmdbd. Needs the lab: python -m benchmarks.replay

One real job's row is copied in the database into a week of jobs that all differ, each with its own script. The peer is
sacct alone, fetching the same records. Exits 1 if 100,000 jobs take over 4 times as long as sacct, over ten times as
long as 10,000, or over 300 MB.
"""

import json
import sys

from benchmarks.goals import report
from benchmarks.twenty_rules import TWENTY_RULES
from tests.cluster import harness

ROUNDS = 5
STORING = "printf '%s\\n' AccountingStoreFlags=job_script AccountingStorageTRES=gres/gpu >>/etc/slurm/slurm.conf"
FIRST_JOB = "sbatch -W -o /dev/null --wrap true; until sacct -X -n | grep -q COMPLETED; do sleep 0.5; done"
FILL = r"""mariadb slurm_acct_db <<'SQL'
delete from lab_job_table where id_job > 1;
delete from lab_job_script_table where hash_inx >= 1000;
insert into lab_job_script_table (hash_inx, script_hash, batch_script)
  select seq + 1000, seq, concat('#!/bin/bash\n#SBATCH --job-name=run', seq, '\n#SBATCH --ntasks=', 1 + seq % 7,
    ' --cpus-per-task=', 1 + seq % 5, '\n#SBATCH --mem=', 1 + seq % 199, 'G\n#SBATCH --output=logs/%j.out\n',
    repeat('srun python train.py --some --long --list=of --its=own --arguments\n', 15)) from seq_1_to_{jobs};
create temporary table copies select job.*, seq from lab_job_table job, seq_1_to_{jobs};
update copies set job_db_inx = seq + 1000, id_job = seq + 1, id_user = 1000 + seq % 2, script_hash_inx = seq + 1000,
  job_name = concat('run', seq), time_submit = unix_timestamp() - 3600 - seq * (500000 div {jobs}),
  submit_line = concat('sbatch --time=', 1 + seq % 9973, if(seq % 3, '', ' --gres=gpu:1'), ' job.sh input', seq);
update copies set time_eligible = time_submit, time_start = time_submit + 5, time_end = time_submit + 600;
alter table copies drop column seq;
insert into lab_job_table select * from copies;
SQL"""
MEASURE = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True, check=True)
seconds, most = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, most / 1024, done.stdout[:300], done.stderr]))
"""
SACCT = "sacct -a -X -P -S now-7days -o JobID,User,Submit,Partition,ReqTRES,Timelimit,JobName,WorkDir,SubmitLine"


def measure(cluster, *commands):
    """Run them in turns. Each one's median run: seconds, MB of its largest process, the start of stdout, and stderr."""
    rounds = [
        [json.loads(cluster.run(f"python measure.py {one}", user="root", timeout=900).stdout) for one in commands]
        for _ in range(ROUNDS)
    ]
    return [sorted(runs)[ROUNDS // 2] for runs in zip(*rounds)]


def main():
    figures = {}
    print("   jobs   replay, s    MB   sacct alone, s    MB   ratio")
    with harness.start("24.11", "wide") as cluster:
        cluster.run(f"{STORING}\n{harness.ACCOUNTING}\n{FIRST_JOB}", user="root")
        cluster.write("measure.py", MEASURE)
        replay = f"slurmkit policy replay --json --config {cluster.write('rules.toml', TWENTY_RULES)}"
        for jobs in (10_000, 100_000):
            cluster.run(FILL.format(jobs=jobs - 1), user="root", timeout=900)
            (seconds, mb, printed, remarks), (peer, peer_mb, _, _) = measure(cluster, replay, SACCT)
            assert f'"submit_line": {jobs},' in printed and (seconds < 5 or "replayed" in remarks), (printed, remarks)
            print(f"{jobs:7}{seconds:12.1f}{mb:6.0f}{peer:17.1f}{peer_mb:6.0f}{seconds / peer:8.1f}")
            figures[jobs] = seconds, mb, seconds / peer
    (few_seconds, _, _), (seconds, mb, ratio) = figures.values()
    return report(("times sacct alone", ratio, 4), ("MB", mb, 300), ("times 10,000 jobs", seconds / few_seconds, 10))


if __name__ == "__main__":
    sys.exit(main())
