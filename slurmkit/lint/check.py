"""Every rule, run on one script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.findings import Finding
from slurmkit.lint import nodes, steps, text
from slurmkit.lint.script import TYPOGRAPHIC_DASHES, Script, read_script
from slurmkit.notation.directives import LARGEST_SCRIPT
from slurmkit.notation.option_table import TASK_COUNT_OPTIONS
from slurmkit.notation.options import CommandLine, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.site.simulate import simulate
from slurmkit.slurm.batch_variables import predict_batch_variables
from slurmkit.textfile import decode, read_bytes, read_text

_BACKGROUND = {"/proc/self/status": "SigIgn:\t0000000000000006\n"}
_TASK_COUNTS = {*TASK_COUNT_OPTIONS, "multi-prog"}
# The directive that each of the filter's warnings is about.
_ABOUT = {"cpus_without_ntasks": "cpus-per-task", "gres_none_with_gpus": "gres", "mem_per_gpu": "mem-per-gpu"}


def _sruns(script: Script) -> dict[int, CommandLine]:
    """By index in the script's commands. Left out are those whose options cannot be known from the text."""
    found = {}
    for index, command in enumerate(script.commands):
        if command.program == "srun":
            line, *others = parse_command_line("srun", command.words[1:], script.release)
            # In `srun $OPTIONS prog` a variable stands where the program should; `srun $PROGRAM input` looks alike.
            opaque = (
                len(line.argv) > 1 and line.argv[0].startswith(("$", *TYPOGRAPHIC_DASHES)) and "/" not in line.argv[0]
            )
            # A plugin's option, such as `--container-name x`, may take the next word and have more options after it.
            other_reading = parse_command_line("srun", command.words[1:], script.release, unknown_takes_value=True)
            if line.argv and not others and not opaque and other_reading[0].options == line.options:
                found[index] = line
    return found


def _check_job_and_steps(script: Script, lua: bytes, installed: bool) -> list[Finding]:
    """The filter's warnings, and steps that block. The filter's changes count only where it is installed."""
    sruns, components, release = _sruns(script), script.job(), script.release
    job = components[0].options
    submitted = simulate(lua, ["sbatch", *script.sbatch_words()], {}, release)
    # The filter cannot see the script's body. Here, a script with no bare srun is known to be safe.
    has_bare_srun = any(not _TASK_COUNTS & set(line.options) for line in sruns.values())
    findings = [
        replace(finding, line=script.line_of(_ABOUT.get(finding.kind, "")))
        for finding in submitted.findings
        if finding.kind != "cpus_without_ntasks" or has_bare_srun
    ]
    if installed:
        job = job | submitted.added[0]
    environ = predict_batch_variables(job)
    environ |= {name: value for name, value in script.variables.items() if name.startswith(("SLURM", "SRUN"))}
    step_options = {}
    for index, line in sruns.items():
        command = script.commands[index]
        outcome = simulate(lua, command.words, environ, release, files=_BACKGROUND if command.in_background else {})
        # check_steps knows which steps really meet, so its finding replaces the filter's guess.
        findings += [replace(one, line=command.line) for one in outcome.findings if one.kind != "blocking_helper"]
        step_options[index] = line.options | outcome.added[0] if installed else line.options
    if len(components) == 1:
        findings += steps.check_steps(script.commands, step_options, job, environ, release)
    return findings


def check_script(
    data: bytes, lua: bytes, release: Release, *, installed: bool, read_beside: Callable[[str], str | None]
) -> list[Finding]:
    script = read_script(decode(data), release)
    findings = _check_job_and_steps(script, lua, installed)
    findings += [*text.check_bytes(data), *text.check_directives(script), *nodes.check_nodes(script, read_beside)]
    return sorted(set(findings), key=lambda finding: (finding.line, finding.kind, finding.message))


def _why_not_a_script(data: bytes) -> str | None:
    if len(data) > LARGEST_SCRIPT:
        return "is over sbatch's limit of 4 MiB"
    if not data.strip():
        return "is empty"
    return "is not text" if "\0" in decode(data) else None


def check_file(path: Path, lua: bytes, release: Release, *, installed: bool) -> list[Finding]:
    def read_beside(name: str) -> str | None:
        try:
            beside = path.parent / name
            return read_text(beside) if beside.is_file() and beside.stat().st_size < LARGEST_SCRIPT else None
        except (OSError, ValueError):
            return None

    data = read_bytes(path, LARGEST_SCRIPT + 1)
    if cause := _why_not_a_script(data):
        raise BadValueError(f"{path} {cause}; give the script that you would give to sbatch")
    return check_script(data, lua, release, installed=installed, read_beside=read_beside)
