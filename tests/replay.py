"""Machines made of files: those captured from real jobs, and those that a test makes up."""

import gzip
import json
import os
from pathlib import Path

from slurmkit.context import Variables, find_place
from slurmkit.host import Host

FIXTURES = Path(__file__).parent / "fixtures/sizing"


def load(version, site):
    path = FIXTURES / f"{version}-{site}.json.gz"
    return json.loads(gzip.decompress(path.read_bytes())) if path.exists() else {}


def store(version, site, shape, captures):
    text = json.dumps(load(version, site) | {shape: captures}, indent=1, sort_keys=True)
    (FIXTURES / f"{version}-{site}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def write_tree(root, files):
    for name, content in files.items():
        path = Path(f"{root}{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else os.fsencode(content))


class FileHost(Host):
    """The real readers on a tree of files. Only the answers of system calls are given."""

    def __init__(self, root, affinities, cpus, native):
        super().__init__(str(root), native)
        self.affinities, self.cpus = affinities, cpus

    def affinity(self, pid=0):
        return list(self.affinities.get(pid, []))

    def machine_cpus(self):
        return self.cpus


def place_in(root, environ=None, files=None, affinity=None, *, others=None, cpus=16, native=None):
    """A Place on a made-up machine. `others` has the affinity of other processes, by PID."""
    write_tree(root, {"/proc/meminfo": "MemTotal: 67108864 kB\n", **(files or {})})
    affinities = {0: range(cpus) if affinity is None else affinity, **(others or {})}
    return find_place(Variables(environ or {}), FileHost(root, affinities, cpus, native))


def place_of(root, capture, native):
    for path, allowed in capture["devices"].items():
        Path(f"{root}/dev").mkdir(parents=True, exist_ok=True)
        # A dangling link is listed but cannot be opened, even by root, like a device that the cgroup denies.
        Path(f"{root}{path}").symlink_to(os.devnull if allowed else "denied")
    others = {int(pid): cpus for pid, cpus in capture["affinity"].items()}
    return place_in(root, capture["environ"], capture["files"], others=others, native=native)
