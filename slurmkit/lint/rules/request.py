"""Requests that sbatch takes, and that are not what their author meant."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import brief, finding
from slurmkit.lint.parse.header import GivenOption
from slurmkit.lint.parse.script import JobScript
from slurmkit.lint.rules.refusals import PLACEHOLDER, PLACEHOLDER_FIX, SHELL_EXPANSION
from slurmkit.model.step_request import count
from slurmkit.notation import whole_number
from slurmkit.notation.devices import VISIBLE_DEVICES
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.options import GPU_OPTIONS, MEMORY_OPTIONS
from slurmkit.notation.values import is_valid

_PATHS = ("output", "error", "input", "chdir")
_READ_BY_OTHERS = ("comment", "wrap", "bb", "extra")  # a site's own scripts may expand these
_PATTERN_OF_VARIABLE = {
    "SLURM_JOB_ID": "%j",
    "SLURM_JOBID": "%j",
    "SLURM_ARRAY_JOB_ID": "%A",
    "SLURM_ARRAY_TASK_ID": "%a",
    "SLURM_JOB_NAME": "%x",
    "USER": "%u",
}
_PLAIN_LIST = re.compile(r"""\([\w\s./,:+"'-]*\)""")
_USES_A_GPU = re.compile(r"^(srun .*)?nvidia-smi\b| --(device|accelerator)[= ](cuda|gpu)\b")
_NUMBERS = re.compile(r"\d{1,4}(,\d{1,4})*")
_YOURS = re.compile(r"your[-_]?(account|project|allocation|partition|queue)", re.I)
_TOO_FEW_MIB = 100  # for even a shell and a small program
_ROUND_HOURS = ("12", "24", "36", "48", "72", "96", "168")


def _unexpanded_variable(given: GivenOption, value: str) -> Finding:
    message = f"sbatch expands no variable or command in an #SBATCH line, so it takes {given} as it stands"
    with_patterns = re.sub(r"\$\{?(\w+)\}?", lambda match: _PATTERN_OF_VARIABLE.get(match[1], match[0]), value)
    if given.name in ("output", "error", "input") and not SHELL_EXPANSION.search(with_patterns):
        fix = f"write {given.with_value(with_patterns)}"
    else:
        fix = "write the value out, or give this option on sbatch's command line"
    # Some sites hand the address to a shell.
    return finding("unexpanded_text", given, message, fix, is_sure=given.name != "mail-user")


def unexpanded_text(script: JobScript) -> Iterator[Finding]:
    for given in script.header.all_given():
        value = given.value or ""
        if given.name in _READ_BY_OTHERS or not is_valid(given.name, value, script.release):
            continue
        if SHELL_EXPANSION.search(value):
            yield _unexpanded_variable(given, value)
        elif given.name in _PATHS and value.startswith("~"):
            message = f"sbatch does not expand ~, so {given} names a folder called ~"
            yield finding("unexpanded_text", given, message, "write your home folder's path out")
        elif given.name in ("chdir", "job-name") and (pattern := re.search("%[jJAaxuN]", value)):
            message = f"sbatch expands {pattern[0]} only in --output, --error and --input, so it stays in {given}"
            yield finding("unexpanded_text", given, message, "take it out", is_sure=given.name == "chdir")


def placeholders(script: JobScript) -> Iterator[Finding]:
    for given in script.header.all_given():
        value = given.value or ""
        if given.name not in _READ_BY_OTHERS and (PLACEHOLDER.match(value) or _YOURS.match(value)):
            yield finding("placeholder", given, f"{given} still has a template's placeholder", PLACEHOLDER_FIX)


def array_one_output(script: JobScript) -> Iterator[Finding]:
    indexes = script.job.get("array", "").partition("%")[0]
    if len(set(re.findall(r"\d+", indexes))) < 2 or script.job.get("open-mode", "").lower().startswith("a"):
        return
    for given in filter(None, map(script.given.get, ("output", "error"))):
        name = given.value or "none"
        if not re.search(r"%\d*[ajJb]|^/dev/|^(?i:none)$", name) and not SHELL_EXPANSION.search(name):
            better = re.sub(r"(\.\w+)?$", r"_%a\1", name, count=1)
            message = f"every task of the array writes over the same file, {given}"
            yield finding("array_one_output", given, message, f"write {given.with_value(better)}")


def memory_without_unit(script: JobScript) -> Iterator[Finding]:
    for given in script.header.all_given():
        if given.name in MEMORY_OPTIONS and 0 < (mib := whole_number(given.value or "") or 0) < _TOO_FEW_MIB:
            fix = f"write {given.with_value(f'{mib}G')}, or {mib}M if that is what you mean"
            yield finding("memory_without_unit", given, f"{given} has no unit, so it asks for {mib} MiB", fix)


def fractional_gpus(script: JobScript) -> Iterator[Finding]:
    for given in script.header.all_given():
        if given.name in GPU_OPTIONS and (match := re.fullmatch(r"(?:gpu:)?(-\d+|\d*\.\d+)", given.value or "")):
            message = f"Slurm takes {match[1]} for the name of a kind of GPU, which no node has"
            yield finding("never_starts", given, message, "ask for a whole number of GPUs")


def too_few_nodes(script: JobScript) -> Iterator[Finding]:
    """Find a job whose nodes cannot hold its tasks. The controller refuses it, unless it is submitted held."""
    nodes, tasks, per_node = script.shape.most_nodes, count(script.job, "ntasks"), count(script.job, "ntasks-per-node")
    if not (given := script.given.get("nodes")):
        return
    if given.value == "0" and not re.search("^#(BB|DW)", script.text, re.M) and not {"bb", "bbf"} & set(script.job):
        yield finding("never_starts", given, "Slurm runs no job on 0 nodes", "write --nodes=1")
    elif nodes and tasks and per_node and tasks > nodes * per_node:
        message = f"{tasks} tasks do not fit {given} with {per_node} on each, so Slurm will not run the job"
        fix = f"write --ntasks={nodes * per_node}, or --nodes={math.ceil(tasks / per_node)}"
        yield finding("never_starts", script.given["ntasks"], message, fix)


def output_is_folder(script: JobScript) -> Iterator[Finding]:
    for given in filter(None, map(script.given.get, ("output", "error"))):
        if given.value == "" or (given.value or "").endswith("/"):
            fix = f"write {given.with_value(f'{given.value}%j.out')}"
            yield finding("output_is_folder", given, f"{given} names no file, so the job fails with no output", fix)


def time_in_minutes(script: JobScript) -> Iterator[Finding]:
    if given := script.given.get("time"):
        number, _, rest = (given.value or "").partition(":")
        if number in _ROUND_HOURS and rest == "00":
            fix = f"write {given.with_value(f'{number}:00:00')} for hours, or 0:{number}:00 for minutes"
            yield finding("time_in_minutes", given, f"{given} is {number} minutes", fix)


def fewer_tasks_than_nodes(script: JobScript) -> Iterator[Finding]:
    nodes, tasks = count(script.job, "nodes"), count(script.job, "ntasks")
    if nodes and tasks and tasks < nodes:
        message = f"{script.given['ntasks']} counts the tasks on all nodes, so the job gets {tasks} of {nodes} nodes"
        fix = f"write --ntasks-per-node={tasks} in its place, or --nodes={tasks}"
        yield finding("fewer_tasks_than_nodes", script.given["ntasks"], message, fix)


def array_past_list(script: JobScript) -> Iterator[Finding]:
    """Find an array that is longer than the list that it indexes, if the script writes that out in plain words."""
    indexes = re.fullmatch(r"\d{1,9}-(\d{1,9})(%\d+)?", script.job.get("array", ""))
    names = set(re.findall(r"\$\{(\w+)\[\$?\{?SLURM_ARRAY_TASK_ID\}?\]\}", script.shell.code))
    counts_from_one = re.match(r"#!.*\bzsh", script.text)
    if not indexes or counts_from_one or "SLURM_ARRAY_TASK_ID" in script.variables:
        return
    times_set = Counter(re.split(r"\W", one.name)[0] for one in script.shell.assignments)
    for one in script.shell.assignments:
        if one.name in names and times_set[one.name] == 1 and _PLAIN_LIST.fullmatch(one.value):
            length = len(one.value[1:-1].split())
            if 0 < length <= int(indexes[1]):
                message = f"{one.name} has items 0 to {length - 1}, so task {indexes[1]} of the array finds none"
                yield finding("array_past_list", script.given["array"], message, f"write --array=0-{length - 1}")


def gpu_not_requested(script: JobScript) -> Iterator[Finding]:
    may_get_one = (*GPU_OPTIONS, "tres-per-task", "exclusive")
    if not script.knows_job or any(option in script.job for option in may_get_one):
        return
    asking = {step.command.line for step in script.steps if gpus_per_node(step.options, 1, 1)}
    for command in script.shell.commands:
        if command.line in asking or (not command.only_prints and _USES_A_GPU.search(" ".join(command.words))):
            message = "this uses a GPU, but the job asks for none, and most sites then give none"
            yield finding("gpu_not_requested", command, message, "add #SBATCH --gpus-per-node=1")
            return


def gpus_by_number(script: JobScript) -> Iterator[Finding]:
    """Find the first variable that names GPUs by number, where Slurm has chosen them."""
    granted = script.knows_job and "exclusive" not in script.job and script.shape.most_gpus_per_node
    named = [
        one
        for one in (*script.shell.assignments, *script.shell.given_to_env)
        if one.name in VISIBLE_DEVICES and _NUMBERS.fullmatch(one.value)
    ]
    if not granted or not named:
        return
    beyond = next((one for one in named if int(one.value.partition(",")[0]) >= granted), None)
    one = beyond or named[0]
    may_be_elsewhere = any(use.is_checked and use.name.startswith("SLURM_JOB") for use in script.shell.expansions)
    if beyond:
        message = f"the job has {granted} of a node's GPUs, so {one.name}={one.value} gives it none, or another job's"
    else:
        message = f"{one.name}={one.value} may name another job's GPU, unless the site hides those"
    yield finding(
        "gpu_outside_grant",
        one,
        message,
        "take it out, as Slurm sets this variable",
        is_sure=bool(beyond) and not may_be_elsewhere,
    )


def missing_output_folders(
    script: JobScript, is_missing: Callable[[str], bool], *, knows_release: bool
) -> Iterator[Finding]:
    if script.release.makes_output_folder and knows_release:
        return
    seen = set()
    for given in filter(None, map(script.given.get, ("output", "error"))):
        folder = os.path.dirname(given.value or "")
        path = os.path.join(script.job.get("chdir", ""), folder)
        if folder and folder not in seen and not re.search("[$`~%]", path) and is_missing(path):
            seen.add(folder)
            message = f"there is no folder {brief(path)}, and before Slurm 23.02 the job then fails with no output"
            fix = "make the folder before you submit; a mkdir in the script comes too late"
            yield finding("output_folder_missing", given, message, fix, is_sure=knows_release)
