"""c_ext/reader in Python, for installs with no compiler. Change both together: a property test holds them equal."""

import os

from slurmkit.host.files import CPUSET, QUOTA, read_file

LONGEST_DIRECTORY = 4000
MOST_CPUS = 1 << 22


def parse_number(text: bytes) -> int:
    """Read 1 to 18 digits, or -1. That excludes "max", "-1" and the 19-digit number that is cgroup v1's "no limit"."""
    return int(text) if text.isdigit() and len(text) <= 18 else -1


def _count_cpus(text: bytes) -> int:
    count = 0
    for item in text.split(b","):
        low, dash, high = item.partition(b"-")
        first, last = parse_number(low), parse_number(high if dash else low)
        if not 0 <= first <= last < MOST_CPUS:
            return -1
        count += last - first + 1
    return count


def _unescape(field: bytes) -> bytes:
    for escape, byte in ((b"\\040", b" "), (b"\\011", b"\t"), (b"\\012", b"\n"), (b"\\134", b"\\")):
        field = field.replace(escape, byte)
    return field.rstrip(b"/")


def _exists(directory: bytes) -> bool:
    return len(directory) <= LONGEST_DIRECTORY and os.access(directory + b"/cgroup.procs", os.F_OK)


def _find_in_mountinfo(root: bytes, controller: bytes, path: bytes, v2: bool) -> "tuple[bytes, bytes] | None":
    for line in read_file(root + b"/proc/self/mountinfo").split(b"\n"):
        fields = line.split(b" ")
        if len(line) > LONGEST_DIRECTORY or b"\0" in line or b"-" not in fields[5:]:
            continue
        tail = fields[fields.index(b"-", 5) + 1 :]
        if len(tail) < 3 or tail[0] != (b"cgroup2" if v2 else b"cgroup"):
            continue
        # A container mounts only the subtree below `top`.
        top, mount = _unescape(fields[3]), root + _unescape(fields[4])
        below = path[len(top) :]
        if (
            (v2 or controller in tail[2].split(b","))
            and (path + b"/").startswith(top + b"/")
            and _exists(mount + below)
        ):
            return mount, below
    return None


def find_directory(root: bytes, membership: bytes, controller: bytes) -> "tuple[bytes, bytes, bool] | None":
    """The mount, the cgroup's path below it, and whether it is v2."""
    controllers = path = b""
    for line in membership.split(b"\n"):
        fields = line.split(b":", 2)
        if len(fields) == 3 and b"\0" not in line and (not fields[1] or controller in fields[1].split(b",")):
            _, controllers, path = fields
            if controllers:
                break
    if not path.startswith(b"/") or b".." in path.split(b"/"):  # ".." is outside this cgroup namespace
        return None
    path, v2 = path.rstrip(b"/"), not controllers
    usual = root + (b"/sys/fs/cgroup" if v2 else b"/sys/fs/cgroup/" + controllers)
    if not _exists(usual + path) and (found := _find_in_mountinfo(root, controller, path, v2)):
        return (*found, v2)
    return (usual, path, v2) if len(usual + path) <= LONGEST_DIRECTORY else None


def _limits_in(directory: bytes, resource: int, v2: bool) -> list[tuple[int, bytes]]:
    def contents(name: bytes) -> bytes:
        return read_file(directory + b"/" + name).rstrip(b"\n")

    if resource == CPUSET:
        name = b"cpuset.cpus.effective" if v2 else b"cpuset.cpus"
        return [(_count_cpus(contents(name)), name)]
    if resource == QUOTA:
        name = b"cpu.max" if v2 else b"cpu.cfs_quota_us"
        first, _, second = contents(name).partition(b" ")
        if (quota := parse_number(first)) <= 0:
            return []
        period = parse_number(second if v2 else contents(b"cpu.cfs_period_us"))
        return [(quota // period, name)] if period > 0 else []
    names = (b"memory.max", b"memory.high") if v2 else (b"memory.limit_in_bytes",)
    return [(parse_number(contents(name)), name) for name in names]


def _tightest(root: bytes, membership: bytes, resource: int) -> "tuple[int, str] | None":
    found = find_directory(root, membership, (b"cpuset", b"cpu", b"memory")[resource])
    if not found:
        return None
    mount, below, v2 = found
    tightest = None
    while True:
        for value, name in _limits_in(mount + below, resource, v2):
            if value >= 0 and (not tightest or value < tightest[0]):
                tightest = value, os.fsdecode(mount + below + b"/" + name)
        # The kernel keeps a cpuset inside its parent's, so the nearest one is the tightest.
        if not below or (tightest and resource == CPUSET):
            return tightest
        below = below.rpartition(b"/")[0]


def cgroup_limits(root: bytes, membership: bytes, first: int, last: int) -> "list[tuple[int, str] | None]":
    return [_tightest(root, membership, resource) for resource in range(first, last + 1)]
