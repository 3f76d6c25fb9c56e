"""The checks of tests/slurm/test_readers.py on real Slurm, where --record keeps what the commands printed."""

import shlex

import pytest

from tests.cluster import harness, monitoring
from tests.slurm import captures
from tests.slurm.test_readers import CHECKS, FORGED, check_sacct

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

SCENE = f"""set -e
submit() {{ sbatch -Q -o /dev/null "$@"; }}
submit -w n[1-2] -n2 --gres=gpu:1 --mem=1G -t 1-01:30 --wrap 'srun sleep 900 & sleep 1; srun true'
submit --hold sleep.sh
submit -w n3 --wrap 'exit 3'
submit -w n3 -o 'out %j' --wrap 'sleep 8; scontrol requeuehold $SLURM_JOB_ID; sleep 900'
submit -w n3 -J {shlex.quote(FORGED)} sleep.sh
submit -w n3 : -w n4 sleep.sh
submit -w n4 --array=0-2%1 sleep.sh
until [[ $(squeue -h -t all -o %t | sort | xargs) == 'F PD PD PD R R R R R' ]]; do sleep 0.2; done
"""


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_what_slurm_prints_is_read_right(monkeypatch, request, version):
    recording = request.config.getoption("--record")
    has_accounting = recording or version == harness.WITH_ACCOUNTING
    printed = {}
    first_id = 10 if version == "20.11" else 11  # 20.11 starts one later than it is told
    with harness.start(version, "wide", f"echo FirstJobId={first_id} >>/etc/slurm/slurm.conf") as cluster:
        if has_accounting:
            cluster.run(harness.ACCOUNTING, user="root")
        cluster.write("sleep.sh", "#!/bin/sh\nexec sleep 900")
        cluster.run(SCENE)
        monitoring.wait_for_steps(cluster, 11, running=1, waiting=1)
        if has_accounting:  # which hears of each job a few seconds late
            monitoring.until(lambda: all(s in cluster.run("sacct -DXn").stdout for s in ("REQUEUED", "18_0")), 40)

        def answer(line):
            done = cluster.run(line, check=False)
            printed[line] = done.returncode, done.stdout, done.stderr
            return printed[line]

        captures.answer_commands(monkeypatch, answer)
        for check in CHECKS:
            if has_accounting or check is not check_sacct:
                check()
    if recording:
        captures.store(version, "commands", printed)
