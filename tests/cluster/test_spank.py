"""The SPANK plugin, at a site that does not bind tasks."""

import json

import pytest

from tests.cluster import harness
from tests.shapes import NEST, SHAPES, UNCONFINED

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

SETTINGS = """printf '%s\\n' '[spank]' 'variables = ["JULIA_CPU_THREADS"]' \\
  'thread_variables = ["OMP_NUM_THREADS", "MKL_NUM_THREADS"]' >/etc/slurm/slurmkit.toml"""
INSTALL = f"{SETTINGS}\nCFLAGS='-Wall -Wextra -Werror' slurmkit spank install"
PROBE = '#!/bin/sh\necho "$SLURMKIT_TASK_CPUS=$(slurmkit cpus)"'
# Makes slurmd and all below it see 16 CPUs, since a share is capped by affinity and this machine may have only two.
SIXTEEN_CPUS = """cc -shared -fPIC -xc -o /usr/lib/sixteen.so - <<'C'
#include <string.h>
int sched_getaffinity(int pid, size_t size, char *mask) { memset(mask, 0, size); memset(mask, 0xff, 2); return 0; }
C
echo /usr/lib/sixteen.so >/etc/ld.so.preload"""
NARROW_THEMSELVES = ("batch-taskset", "hydra", "open-mpi", "open-mpi-bound")
AGREEING = [shape for shape in SHAPES if "salloc" not in shape.name and shape.name not in NARROW_THEMSELVES]


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    setup = f"{harness.VM_HARDWARE}\n{INSTALL}\n{SIXTEEN_CPUS}"
    with harness.start(request.param, "wide", setup, {"probe": PROBE}) as cluster:
        yield cluster


def assert_agrees(cluster, shape):
    lines = [
        line for line in cluster.job(shape.submission, shape.body, timeout=300).splitlines() if line[:1] in "=123456789"
    ]
    assert lines and all(line.split("=")[0] == line.split("=")[1] for line in lines), (shape.name, lines)


def test_the_plugin_and_cpus_agree(cluster):
    for shape in AGREEING:
        if not shape.needs_vm:
            assert_agrees(cluster, shape)


def test_the_batch_scripts_values_do_not_stick_and_the_users_do(cluster):
    show = "sh -c 'echo $SLURMKIT_TASK_CPUS $PYTHON_CPU_COUNT $LOKY_MAX_CPU_COUNT $JULIA_CPU_THREADS $OMP_NUM_THREADS $MKL_NUM_THREADS'"  # noqa: E501
    step = "srun -n1 -c2 --exact"
    body = f"""{show}; {step} {show}
        PYTHON_CPU_COUNT=5 OMP_NUM_THREADS=1 {step} {show}
        SLURMKIT_POLICY_SKIP=spank {step} {show}
        {step} python -c 'import slurmkit; print([n for n in slurmkit.clean_env() if "CPU" in n or "THR" in n])'
        {step} {NEST} -n1 -c6 --wrap "$(printf 'echo $%s ' PYTHON_CPU_COUNT)"'$OMP_NUM_THREADS'"""
    printed = cluster.job("sbatch -n1 -c8", body).splitlines()
    assert printed == ["8 8 8 8", "2 2 2 2 2 2", "2 5 2 2 1", "", "[]", "6"]


def test_runtimes_get_each_tasks_count_unless_mpirun_may_bind_it(cluster):
    show = """sh -c 'echo "$GOMAXPROCS,$JAVA_TOOL_OPTIONS,$GNUMAKEFLAGS,$MC_CORES"'"""
    step = "srun -n1 -c2 --exact"
    body = f"""export JAVA_TOOL_OPTIONS=-Xmx1g; {show}; {step} {show}
        eval "$(slurmkit env --runtime=java,make,r)"; {show}
        GNUMAKEFLAGS="-s $GNUMAKEFLAGS -k" MC_CORES=5 {step} {show}
        SLURMKIT_POLICY_SKIP=spank {step} {show}"""
    assert cluster.job("sbatch -n1 -c8", body).splitlines() == [
        *("8,-Xmx1g,,", "2,-Xmx1g,,"),
        *("8,-XX:ActiveProcessorCount=8 -Xmx1g,-j8,8", "2,-XX:ActiveProcessorCount=2 -Xmx1g,-j2 -s -k,5"),
        ",-Xmx1g,,",
    ]
    assert cluster.job("sbatch -N1 -n4 -c2", f"{show}; {step} {show}").splitlines() == [",,,", "2,,,"]


UNMODIFIED = """import json, multiprocessing, os, joblib
def threads(): return int(os.environ["OMP_NUM_THREADS"])
if __name__ == "__main__":
    with multiprocessing.Pool() as pool:
        workers = len(multiprocessing.active_children())
    count = joblib.effective_n_jobs(-1)
    print(json.dumps([workers, count * joblib.Parallel(-1)([joblib.delayed(threads)()])[0]]))
"""


def assert_unmodified_programs_fit(cluster):
    program = f"python {cluster.write('unmodified.py', UNMODIFIED)}"
    body = f"{program}; srun -c2 env -u OMP_NUM_THREADS {program}"
    printed = cluster.job("sbatch -N1 -n2 -c2", body, timeout=600)
    workers, joblib_threads = zip(*map(json.loads, printed.splitlines()))
    assert joblib_threads == (4, 2, 2)
    assert workers == (4, 2, 2)


def test_unmodified_programs_size_themselves(cluster):
    if cluster.version < "24.11":
        pytest.skip("multiprocessing reads PYTHON_CPU_COUNT from Python 3.13")
    assert_unmodified_programs_fit(cluster)


def test_check_repeat_and_uninstall(cluster):
    def as_root(command):
        return cluster.run(command, user="root", check=False)

    assert as_root("slurmkit spank check").returncode == 0
    assert "wrong_version" in as_root("slurmkit spank check --json --slurm-version 23.11").stdout
    assert "headers are" in as_root("slurmkit spank install --slurm-version 23.11").stderr
    assert "install gcc" in as_root("CC=/none slurmkit spank install").stderr
    as_root("printf '# theirs' >>/etc/slurm/plugstack.conf; slurmkit spank install")
    assert as_root("cut -d' ' -f1 /etc/slurm/plugstack.conf").stdout.endswith("optional\n#\n")
    as_root("echo damaged >/tmp/x; mv /tmp/x /etc/slurm/slurmkit-spank.so")
    assert "missing or damaged" in as_root("slurmkit spank check").stdout
    assert "ran" in cluster.job("sbatch", "srun echo ran")
    left = as_root("slurmkit spank uninstall >/dev/null; cat /etc/slurm/plugstack.conf").stdout
    assert left.endswith("# theirs\n") and "slurmkit" not in left


@pytest.mark.vm(quick=False)
@pytest.mark.parametrize("version", harness.VERSIONS)
def test_on_real_cpus(version):
    """Without the stand-in for affinity, on the shapes that need real topology, and with real binding on 26.05."""
    with harness.start(version, "wide", INSTALL) as builder:
        builder.run("tar -C /etc/slurm -cf - plugstack.conf slurmkit-spank.so | base64 >/job/built", user="root")
        built = f"base64 -d <<'EOF' | tar -C /etc/slurm -xf -\n{(builder.folder / 'built').read_text()}EOF"
    site = "" if version == "26.05" else harness.UNCONFINED
    with harness.start(version, harness.VM_KIND[version], f"{site}\n{built}", {"probe": PROBE}) as cluster:
        for shape in AGREEING:
            if UNCONFINED in shape.sites and ("nomultithread" in shape.name or shape.name == "step-exclusive-n4"):
                assert_agrees(cluster, shape)
        if version == "24.11":
            assert_unmodified_programs_fit(cluster)
