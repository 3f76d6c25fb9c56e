"""What a release of Linux can do."""

from __future__ import annotations

import glob
import re

from slurmkit.host import Host


def keeps_memory_peak(release: str, host: Host) -> bool:
    """Tell whether that kernel, as `uname -r` names it, is known to have cgroup v2's memory.peak.

    The file came with 5.19. Vendors add it to older kernels, which shows if this machine runs the same one.
    """
    version = re.match(r"(\d{1,3})\.(\d{1,3})", release, re.A)
    if version and (int(version[1]), int(version[2])) >= (5, 19):
        return True
    is_the_same = bool(release) and release == host.read("/proc/sys/kernel/osrelease").strip()
    return is_the_same and bool(glob.glob(f"{glob.escape(host.root)}/sys/fs/cgroup/*/memory.peak"))
