"""Every rule, run on one script."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.lint import Finding, nodes, steps, text
from slurmkit.lint.script import TYPOGRAPHIC_DASHES, Script, read_script
from slurmkit.site import Version, options
from slurmkit.site.simulate import job_variables, simulate
from slurmkit.slurm import conf

LARGEST_SCRIPT = 4 << 20  # sbatch's own default limit
_BACKGROUND = {"/proc/self/status": "SigIgn:\t0000000000000006\n"}
_TASK_COUNTS = {"ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-core", "ntasks-per-socket", "multi-prog"}
# The directive that each of the filter's warnings is about.
_ABOUT = {"cpus_without_ntasks": "cpus-per-task", "gres_none_with_gpus": "gres", "mem_per_gpu": "mem-per-gpu"}


def _sruns(script: Script) -> dict[int, options.CommandLine]:
    """By index in the script's commands. Left out are those whose options cannot be known from the text."""
    found = {}
    for index, command in enumerate(script.commands):
        if command.program == "srun":
            line, *others = options.parse("srun", command.words[1:])
            # In `srun $OPTIONS prog` a variable stands where the program should; `srun $PROGRAM input` looks alike.
            opaque = (
                len(line.argv) > 1 and line.argv[0].startswith(("$", *TYPOGRAPHIC_DASHES)) and "/" not in line.argv[0]
            )
            if line.argv and not others and not opaque:
                found[index] = line
    return found


def _policy_findings(
    script: Script, lua: bytes, version: Version, installed: bool
) -> tuple[list[Finding], dict[int, dict[str, str]]]:
    """The filter's warnings, and each step's options. The filter's changes count only where it is installed."""
    sruns, job = _sruns(script), script.job()[0].options
    submitted = simulate(lua, ["sbatch", *script.sbatch_words()], {}, version)
    findings = [
        Finding(script.line_of(_ABOUT.get(rule, "")), rule, message, fix)
        for rule, message, fix in submitted.warnings()
        # The filter cannot see the script's body. Here, a script with no bare srun is known to be safe.
        if rule != "cpus_without_ntasks" or any(not _TASK_COUNTS & set(line.options) for line in sruns.values())
    ]
    environ = job_variables(job | submitted.added[0] if installed else job)
    environ |= {name: value for name, value in script.variables.items() if name.startswith(("SLURM", "SRUN"))}
    exported = {name: options.SET for name in ("overlap", "exact") if options.STEP_VARIABLES[name] in environ}
    step_options = {}
    for index, line in sruns.items():
        command = script.commands[index]
        outcome = simulate(lua, command.words, environ, version, files=_BACKGROUND if command.in_background else {})
        # check_steps knows which steps really meet, so its finding replaces the filter's guess.
        findings += [
            Finding(command.line, *warning) for warning in outcome.warnings() if warning[0] != "blocking_helper"
        ]
        step_options[index] = exported | line.options | (outcome.added[0] if installed else {})
    return findings, step_options


def check_script(
    data: bytes, lua: bytes, version: Version, *, installed: bool, read_beside: Callable[[str], str | None]
) -> list[Finding]:
    script = read_script(conf.decode(data))
    findings, step_options = _policy_findings(script, lua, version, installed)
    findings += [*text.check_bytes(data), *text.check_directives(script), *nodes.check_nodes(script, read_beside)]
    if len(job := script.job()) == 1:
        findings += steps.check_steps(script.commands, step_options, job[0].options, version)
    return sorted(set(findings))


def check_file(path: Path, lua: bytes, version: Version, *, installed: bool) -> list[Finding]:
    def read_beside(name: str) -> str | None:
        try:
            beside = path.parent / name
            return conf.read_text(beside) if beside.is_file() and beside.stat().st_size < LARGEST_SCRIPT else None
        except (OSError, ValueError):
            return None

    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST_SCRIPT or "\0" in conf.decode(data) or not data.strip():
        cause = (
            "is over sbatch's limit of 4 MiB"
            if len(data) > LARGEST_SCRIPT
            else "is not text"
            if data.strip()
            else "is empty"
        )
        raise BadValueError(f"{path} {cause}; give the script that you would give to sbatch")
    return check_script(data, lua, version, installed=installed, read_beside=read_beside)
