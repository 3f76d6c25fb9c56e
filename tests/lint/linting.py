import functools
from pathlib import Path

from slurmkit.lint.linter import Linter
from slurmkit.lint.rules.site_policy import Policy
from slurmkit.notation.releases import Release
from slurmkit.site.config.settings import Settings
from slurmkit.site.filters.render import render
from slurmkit.site.simulator import Simulator


@functools.cache
def linter(slurm="24.11", installed=False):
    release = Release(slurm)
    return Linter(release, Policy(Simulator(render(Settings(), release).encode(), release), installed=installed))


def findings_of(data, slurm="24.11", installed=False, folder=Path("/nonexistent")):
    return linter(slurm, installed).check(data, folder)


def lint(*args, **kwargs):
    return [(finding.line, finding.kind) for finding in findings_of(*args, **kwargs)]


def script(options, body):
    return f"#!/bin/bash\n#SBATCH {options}\n{body}\n".encode()
