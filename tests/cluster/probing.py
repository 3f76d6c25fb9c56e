"""Running `probe` in a job on the lab."""

import json
from pathlib import Path

from tests.cluster import harness

HERE = Path(__file__).parent
PROBE = "#!/opt/venv/bin/python\n" + (HERE.parent / "facts.py").read_text() + (HERE / "probe.py").read_text()

# A real sshd for n1, whose sessions pam_slurm_adopt moves into the user's job.
SSH_INTO_JOBS = """
echo PrologFlags=contain >>/etc/slurm/slurm.conf
printf '%s\\n' 'account required pam_slurm_adopt.so nodename=n1' 'auth required pam_permit.so' \\
  'session required pam_permit.so' >/etc/pam.d/sshd
printf '%s\\n' 'StrictHostKeyChecking no' 'LogLevel error' >/etc/ssh/ssh_config
runuser -u user1 -- ssh-keygen -q -t ed25519 -N '' -f ~user1/.ssh/id_ed25519
cp ~user1/.ssh/{id_ed25519.pub,authorized_keys}
mkdir -p /run/sshd
/usr/sbin/sshd -o ListenAddress=127.0.0.1
"""


def start_probed(version, kind, setup=""):
    return harness.start(version, kind, f"mkdir -m 777 /job/probes\n{setup}", programs={"probe": PROBE})


def run_probes(cluster, submission, body):
    """The result of each `probe` that the job ran."""
    folder = cluster.folder / "probes"
    for old in folder.iterdir():
        old.unlink()
    printed = cluster.job(submission, body, timeout=300)
    results = [json.loads(path.read_text()) for path in folder.iterdir()]
    assert results and "Traceback" not in printed, printed
    return results
