"""The C reader and its Python twin."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given

from slurmkit.host import BUILT, Host
from slurmkit.host.files import CPUSET, MEMORY
from tests.host.trees import cgroup_trees
from tests.replay import write_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity are Linux's")
needs_c = pytest.mark.skipif(not BUILT and os.environ.get("CI") != "true", reason="the C reader was not built")
both = pytest.mark.parametrize("native", [pytest.param(True, marks=needs_c), False], ids=["c", "twin"])


def values(root, files, native):
    write_tree(root, files)
    host = Host(str(root), native)
    assert host.native == native
    return [limit and limit[0] for limit in host.cgroup_limits(CPUSET, MEMORY)]


@needs_c
@given(cgroup_trees())
def test_c_equals_its_twin(files):
    with tempfile.TemporaryDirectory() as root:
        write_tree(root, files)
        c, twin = Host(root, native=True), Host(root, native=False)
        assert c.native and not twin.native
        assert c.cgroup_limits(CPUSET, MEMORY) == twin.cgroup_limits(CPUSET, MEMORY)


@both
def test_v2_takes_the_tightest_over_all_ancestors(tmp_path, native):
    files = {
        "/proc/self/cgroup": "0::/a/b/c\n",
        "/sys/fs/cgroup/a/b/c/cgroup.procs": "",
        "/sys/fs/cgroup/a/b/c/cpu.max": "max 100000\n",
        "/sys/fs/cgroup/a/b/c/memory.max": "max\n",
        "/sys/fs/cgroup/a/b/c/memory.low": "1\n",
        "/sys/fs/cgroup/a/b/cpu.max": "800000 100000\n",
        "/sys/fs/cgroup/a/b/cpuset.cpus.effective": "0-3,2000\n",
        "/sys/fs/cgroup/a/b/memory.max": "9000\n",
        "/sys/fs/cgroup/a/cpu.max": "125000 50000\n",
        "/sys/fs/cgroup/a/memory.high": "8000\n",
    }
    assert values(tmp_path, files, native) == [5, 2, 8000]


@both
def test_hybrid_resolves_each_controller_by_itself(tmp_path, native):
    files = {
        "/proc/self/cgroup": "0::/u\n3:cpuset:/j\n2:cpu,cpuacct:/j/k\n",
        "/proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
        "/sys/fs/cgroup/cpuset/j/cpuset.cpus": "1-2\n",
        "/sys/fs/cgroup/cpu,cpuacct/j/k/cpu.cfs_quota_us": "-1\n",
        "/sys/fs/cgroup/cpu,cpuacct/j/cpu.cfs_quota_us": "300000\n",
        "/sys/fs/cgroup/cpu,cpuacct/j/cpu.cfs_period_us": "100000\n",
        "/sys/fs/cgroup/unified/u/cgroup.procs": "",
        "/sys/fs/cgroup/unified/u/memory.max": "4096\n",
    }
    assert values(tmp_path, files, native) == [2, 3, 4096]


@both
def test_a_container_that_mounts_only_its_own_subtree(tmp_path, native):
    files = {
        "/proc/self/cgroup": "4:memory:/docker/abc/inner\n",
        "/proc/self/mountinfo": "1 0 0:1 /docker/abc /my\\040cgroups rw master:2 - cgroup cgroup rw,memory\n",
        "/my cgroups/inner/cgroup.procs": "",
        "/my cgroups/inner/memory.limit_in_bytes": "9223372036854771712\n",
        "/my cgroups/memory.limit_in_bytes": "8192\n",
        "/memory.limit_in_bytes": "1\n",
    }
    assert values(tmp_path, files, native) == [None, None, 8192]


@both
def test_affinity_is_the_kernels(native):
    assert Host(native=native).affinity() == sorted(os.sched_getaffinity(0))
    assert Host(native=native).affinity(2**31 - 1) == []


KERNEL_OF_4096_CPUS = """
#include <errno.h>
#include <string.h>
int sched_getaffinity(int pid, size_t size, char *mask) {
    if (size < 512) return errno = EINVAL, -1;
    memset(mask, 0, size);
    memset(mask + 100, 0xff, 300);
    return 0;
}
"""


@both
@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_affinity_of_more_than_1024_cpus(tmp_path, native):
    shim = tmp_path / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=KERNEL_OF_4096_CPUS.encode(), check=True)
    code = f"from slurmkit.host import Host; assert Host(native={native}).affinity() == list(range(800, 3200))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"LD_PRELOAD": str(shim)}, check=True)
