"""The files of release 0.1.0, and ways to describe today's slurmkit in the terms in which that one was recorded."""

import inspect
import json
import re
from pathlib import Path

from tests.command import run_slurmkit

STORED = Path(__file__).parents[1] / "fixtures/release-0.1.0"

# A batch script's variables, for the job that program.py describes.
IN_A_JOB = {
    "SLURM_JOB_ID": "1234",
    "SLURM_JOB_NODELIST": "n[09-10],a1",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_JOB_CPUS_PER_NODE": "1,4(x2)",
    "SLURM_JOB_END_TIME": "1893456000",
    "SLURM_CPUS_ON_NODE": "1",
    "SLURM_MEM_PER_NODE": "1000",
    "SLURMD_NODENAME": "n09",
}


def recorded(name):
    return json.loads((STORED / name).read_text(encoding="utf-8"))


def report_of(done):
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return json.loads(done.stdout)


def keys_of(value, path=""):
    """Every key in a report, at any depth, written like `jobs[].steps[].pids`."""
    keys = set()
    if isinstance(value, list):
        for item in value:
            keys |= keys_of(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if not key.isdigit():  # a CPU's number is data
                inner = f"{path}.{key}" if path else key
                keys |= {inner} | keys_of(item, inner)
    return keys


def parameters_of(function):
    """In order: {name: "KIND"}, or {name: "KIND = default"}."""
    return {
        name: parameter.kind.name + ("" if parameter.default is parameter.empty else f" = {parameter.default!r}")
        for name, parameter in inspect.signature(function).parameters.items()
    }


def flags_of(command):
    """From --help: `--json` for a switch, `--log VALUE` for a flag with a value, and `--where jobs` for each choice."""
    done = run_slurmkit(*command.split()[1:], "--help")
    assert done.returncode == 0, done.stderr
    flags = set()
    for term in re.findall(r"^  (-\S+(?: \S+)*)", done.stdout.partition("\nOptions:\n")[2], re.M):
        last = term.split()[-1]
        if last.startswith("-"):
            endings = [""]
        elif last.startswith("["):
            endings = [f" {choice}" for choice in last.strip("[]").split("|")]
        else:
            endings = [" VALUE"]
        flags |= {name + ending for name in re.findall(r"(?<!\S)-[\w-]+", term) for ending in endings}
    return flags
