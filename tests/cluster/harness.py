"""Start a throwaway, real Slurm cluster with this checkout installed, and run commands on it."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LAB = Path(__file__).parent / "lab"
CHECKOUT = Path(__file__).parents[2]
BUILDS = Path(os.environ.get("LAB_CACHE") or "/var/tmp/slurmkit-lab") / "builds"
BUILD_KEPT_SECONDS = 24 * 3600
VERSIONS = ("20.11", "22.05", "24.11", "26.05")
VM_KIND = {"20.11": "cgroup1", "22.05": "cgroup1", "24.11": "cgroup2", "26.05": "cgroup2"}
SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "slurmkit", "c_ext", "lua")
DEBIAN_PACKAGES = (
    "git libpam-slurm-adopt mariadb-server mpich openmpi-bin openssh-client openssh-server slurmdbd strace".split()
)
WITH_ACCOUNTING = "24.11"
PYTHON_PACKAGES = ["joblib", "numpy", "nvidia-ml-py", "scikit-learn"]
DOWNLOADS = pytest.mark.skipif(
    not (os.environ.get("LAB_DOWNLOADS") and shutil.which("micromamba")),
    reason="it downloads programs; install micromamba, and set LAB_DOWNLOADS=1",
)

# Bash that changes /etc/slurm before the daemons start.
UNCONFINED = """
sed -i 's#^TaskPlugin=.*#TaskPlugin=task/none#; /^JobAcctGatherType=/d' /etc/slurm/slurm.conf
sed -i '/^Constrain/d' /etc/slurm/cgroup.conf
"""
VM_HARDWARE = (
    "sed -i 's/CoresPerSocket=16/CoresPerSocket=4/; s/RealMemory=[0-9]*/RealMemory=3000/' /etc/slurm/slurm.conf"
)
# Bash for root to run on a cluster that has started.
ACCOUNTING = r"""set -e
mkdir -p /run/mysqld && chown mysql /run/mysqld
mariadbd --user=mysql --skip-networking >/tmp/mariadb.log 2>&1 &
until mariadb -e 'create database if not exists slurm_acct_db' 2>/dev/null; do sleep 0.5; done
printf '%s\n' DbdHost=localhost SlurmUser=root StorageType=accounting_storage/mysql StorageUser=root \
  LogFile=/tmp/slurmdbd.log PidFile=/run/slurmdbd.pid >/etc/slurm/slurmdbd.conf
chmod 600 /etc/slurm/slurmdbd.conf
MYSQL_UNIX_PORT=/run/mysqld/mysqld.sock slurmdbd
echo AccountingStorageType=accounting_storage/slurmdbd >>/etc/slurm/slurm.conf
until sacctmgr -n show cluster >/dev/null 2>&1; do sleep 0.5; done
scontrol shutdown slurmctld
while pgrep -x slurmctld >/dev/null; do sleep 0.2; done
rm -f /var/spool/slurm/clustername
slurmctld
until [[ $(sinfo -h -p batch -o %t) == idle ]]; do sleep 0.5; done
"""


@functools.cache
def why_no_lab():
    """What this machine lacks to run the lab, or None."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not Path("/etc/debian_version").exists():
        return "the lab needs Debian on x86-64"
    if os.geteuid() != 0:
        return "the lab needs root"
    probe = subprocess.run(["unshare", "--mount", "--pid", "--net", "--fork", "true"], timeout=30, check=False)
    return "the lab needs namespaces, and unshare is refused here" if probe.returncode else None


def copy_sources(target):
    target.mkdir(parents=True)
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, target / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        else:
            shutil.copy(CHECKOUT / name, target)


def run_without_cluster(version, folder, script, kind="install"):
    """Run bash in that version's Debian root, with `folder` as /job and the host's network."""
    (folder / "script").write_text(script)
    argv = [LAB / "lab", version, kind, folder, "script"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, f"lab {version} {kind} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@functools.cache
def prepare(version):
    """Build that version's root if need be, and install in it what slurmkit and its tests depend on."""
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    requirements += settings["project"]["optional-dependencies"].get("cluster", [])
    requirements += PYTHON_PACKAGES
    with tempfile.TemporaryDirectory() as name:
        Path(name, "requirements").write_text("\n".join(requirements))
        Path(name, "packages").write_text("\n".join(DEBIAN_PACKAGES))
        run_without_cluster(version, Path(name), "/lab/prepare", kind="prepare")


def _digest_of_files(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha256(repr([(str(path.relative_to(folder)), path.read_bytes()) for path in files]).encode())


@functools.cache
def _built(version):
    """An archive of this checkout as that root's own Python and compiler build it. Every test process shares it."""
    prepare(version)
    BUILDS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILDS) as name, (BUILDS / f"{version}.lock").open("w") as lock:
        folder = Path(name)
        copy_sources(folder / "source")
        archive = BUILDS / f"{version}-{_digest_of_files(folder).hexdigest()[:16]}.tar"
        fcntl.flock(lock, fcntl.LOCK_EX)
        for old in BUILDS.glob(f"{version}-*.tar"):
            if time.time() - old.stat().st_mtime > BUILD_KEPT_SECONDS:
                old.unlink()
        if not archive.exists():
            options = "-q --no-index --no-deps --no-build-isolation --prefix /job/prefix"
            run_without_cluster(version, folder, f"/opt/venv/bin/pip install {options} ./source")
            Path(shutil.make_archive(str(folder / "prefix"), "tar", folder / "prefix")).rename(archive)
        archive.touch()
    return archive


@dataclasses.dataclass
class Cluster:
    version: str
    kind: str
    folder: Path  # /job inside
    process: subprocess.Popen
    _numbers: itertools.count = dataclasses.field(default_factory=itertools.count)

    def _wait_for(self, path, timeout):
        deadline = time.monotonic() + timeout
        while not path.exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(f"no {path.name} from the lab:\n{(self.folder / 'lab.log').read_text()[-3000:]}")
            time.sleep(0.01)

    def write(self, name, text):
        """Put an executable file in /job, and return its path inside the cluster."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return f"/job/{name}"

    def install_from_conda(self, *packages):
        """Make an environment of conda-forge's packages in /job/conda."""
        place = ["-p", self.folder / "conda", "--relocate-prefix", "/job/conda"]
        subprocess.run(
            ["micromamba", "create", "-qy", *place, "-c", "conda-forge", *packages], check=True, timeout=1800
        )

    def run(self, script, *, user="user1", timeout=120, check=True):
        """Run bash on the login node, in /job. A command that outlasts `timeout` ends with status 124."""
        number = next(self._numbers)
        inner = self.write(f"requests/{number}.sh", script)
        become = f"setpriv --reuid={user} --regid={user} --init-groups env HOME=~{user} USER={user} LOGNAME={user}"
        self.write(f"requests/{number}", f"exec timeout -k 5 {timeout} {become} bash {inner}")
        self.process.stdin.write(f"{number}\n".encode())
        self.process.stdin.flush()
        status, out, err = (self.folder / f"requests/{number}.{end}" for end in ("status", "out", "err"))
        self._wait_for(status, timeout + 60)
        while not status.read_text():
            time.sleep(0.01)
        done = subprocess.CompletedProcess(
            script, int(status.read_text()), out.read_text(errors="replace"), err.read_text(errors="replace")
        )
        assert not check or done.returncode == 0, f"{script}\nexit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def job(self, submission, body, *, user="user1", timeout=120):
        """Run `body` under sbatch, salloc or srun until the queue is empty, and return all that was printed.

        A job that it submits in turn can append to the file $OUT.
        """
        name = f"jobs/{next(self._numbers)}"
        script, out = self.write(f"{name}.sh", f"#!/bin/bash\n{body}\n"), self.write(f"{name}.out", "")
        (self.folder / f"{name}.out").chmod(0o666)
        command, *options = shlex.split(submission)
        if command == "sbatch":
            options = ["-o", out, "--open-mode=append", *options]
        submit = shlex.join([command, "-Q", *options, script])
        pause = 0.1 if self.kind == "wide" else 2  # each squeue costs the emulator half a second
        done = self.run(
            f"OUT={out} {submit} >>{out} 2>&1\nwhile [[ $(squeue -h -u {user}) ]]; do sleep {pause}; done",
            user=user,
            timeout=timeout,
            check=False,
        )
        printed = (self.folder / f"{name}.out").read_text(errors="replace")
        if done.returncode:
            self.run(f"scancel -u {user}", user=user)
            raise TimeoutError(f"`{submission}` running `{body}` did not end in {timeout} s:\n{printed}")
        return printed


@contextlib.contextmanager
def start(version, kind="wide", setup="", programs=None):
    """Yield a Cluster of a kind: wide, cgroup1 or cgroup2.

    `setup` is bash that runs before the daemons start. `programs`, as {name: text}, go on the cluster's PATH.
    """
    with tempfile.TemporaryDirectory(prefix="slurmkit-lab-") as name:
        folder = Path(name)
        (folder / "requests").mkdir()
        shutil.copy(_built(version), folder / "prefix.tar")
        shutil.copytree(CHECKOUT / "examples", folder / "examples")
        (folder / "setup").write_text(f"set -e\ntar -C /opt/venv -xf prefix.tar\n{setup}\n")
        for program, text in (programs or {}).items():
            (folder / program).write_text(text)
            with (folder / "setup").open("a") as file:
                file.write(f"install {program} /usr/local/bin\n")
        with (folder / "lab.log").open("w") as log:
            # Jobs would inherit the signals that nohup or a shell's `&` has this process ignore.
            argv = ["env", "--default-signal", LAB / "lab", version, kind, folder, "/lab/serve"]
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        try:
            cluster = Cluster(version, kind, folder, process)
            cluster._wait_for(folder / "requests/ready", 3600)
            yield cluster
        finally:
            try:
                process.communicate(b"stop\n", timeout=30)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, 9)
                process.wait()
