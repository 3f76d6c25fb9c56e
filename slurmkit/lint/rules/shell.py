"""Faults that show as the shell runs the script: its syntax, its background commands and its variables.

bash itself judges the syntax, since our own parser rejects some scripts that bash takes.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator

from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.lint.catalog import Position, brief, finding
from slurmkit.lint.parse.script import MPI_LAUNCHERS, JobScript
from slurmkit.lint.spelling import CURLY_QUOTES
from slurmkit.model.step_request import count
from slurmkit.notation.background import unawaited
from slurmkit.notation.directives import Word
from slurmkit.notation.options import TASK_COUNT_OPTIONS
from slurmkit.notation.run_order import LONE_AMPERSAND, RunOrder
from slurmkit.notation.shell import Expansion, is_shell
from slurmkit.slurm.commands import run, run_on_text

_OWN_FOLDER = re.compile(r"""dirname\b[^\n;|&]{0,60}?\$\{?(0\b|BASH_SOURCE)|\$\{(0|BASH_SOURCE(\[0\])?)%/\*\}""")
_ONLY_IN_BASH = re.compile(
    r"(?:^|(?<=[;&|])|(?<=\bthen)|(?<=\bdo)|(?<=\bif))[ \t]{0,80}"
    r"(?:(?:source|declare|shopt|let|pushd|mapfile|readarray|function|\[\[)(?= )|(?:for ?)?\(\((?=[ \w]))"
    r"|\btrap .{1,200} (?:SIG[A-Z]+\d?|ERR)\b|(?<=\[ ).{1,80}? ==(?= )"
    r"|\b\w{1,80}\+?=\(|\$\{\w{1,80}(?:\[|/|:\d)|<\(|<<<|&>|\{\d{1,9}\.\.\d{1,9}\}",
    re.M,
)
_OPENING_QUOTE = re.compile(rf"([\w-]+=)?[{CURLY_QUOTES}]")
_KNOWS_OF_THE_COPY = re.compile(r"SLURM_SUBMIT_DIR|scontrol|\bsbatch\b|\[.{0,20}SLURM_JOB_?ID")


def _place(text: str, offset: int) -> Position:
    return Position(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def bad_interpreter(script: JobScript) -> Iterator[Finding]:
    first_line = script.text.partition("\n")[0]
    if not first_line.startswith("#!"):
        return
    path, *arguments = first_line[2:].split() or [""]
    name = os.path.basename(path.rstrip("/")) or "bash"
    if not path.startswith(("/", "./", "../")) or path.endswith("/"):
        message = f"{brief(first_line)} is not a program's full path, so the job fails as it starts"
        fix = "write #!/bin/bash" if name in ("bash", "env") else f"write #!/usr/bin/env {brief(name)}"
        yield finding("bad_interpreter", Position(), message, fix)
    elif name in ("bash", "sh", "env") and len(arguments) > 1 and not arguments[0].startswith("-S"):
        message = f"Linux passes {brief(' '.join(arguments))!r} to {name} as one word, so the job fails as it starts"
        yield finding("bad_interpreter", Position(), message, "keep one word after the path, and use `set` for options")


def bash_under_sh(script: JobScript, *, sh_is_not_bash: bool) -> Iterator[Finding]:
    if re.match(r"#! ?\S*(/|/env +)sh\b", script.text) and (found := _ONLY_IN_BASH.search(script.shell.bare_code)):
        start = found.end() - len(found[0].lstrip("\n\t ;&|("))
        where = "this cluster's sh lacks" if sh_is_not_bash else "sh lacks on Debian and Ubuntu"
        message = f"the script asks for sh, but {found[0].split()[-1]} is syntax of bash, which {where}"
        yield finding("bash_under_sh", _place(script.text, start), message, "write #!/bin/bash", is_sure=sh_is_not_bash)


def conda_without_hook(script: JobScript) -> Iterator[Finding]:
    if not script.header.lines or re.match(r"#!.* -(\w*[li]|-login)", script.text) or "get-user-env" in script.job:
        return
    for command in script.shell.commands:
        if command.program in ("source", ".", "eval", "module", "ml") or command.scope.function:
            return
        if command.program in ("conda", "mamba", "micromamba") and command.words[1:2] == ["activate"]:
            name = command.program
            hook = "conda shell.bash hook" if name == "conda" else f"{name} shell hook --shell bash"
            message = f"a job does not read ~/.bashrc, so `{name} activate` fails unless the site sets it up"
            yield finding("conda_without_hook", command, message, f'put eval "$({hook})" before it')
            return


def broken_continuations(script: JobScript) -> Iterator[Finding]:
    if not script.shell.is_understood:
        return
    lines = script.shell.bare_code.split("\n")
    programs = [command.typed[0] for command in script.shell.commands]
    # The parser takes --name=value for an assignment, and bash does not.
    programs += [Word(one.name, one.line, one.column) for one in script.shell.assignments]
    for word in programs:
        if word.column > 200 or not re.match("--?[A-Za-z]", word.text):
            continue
        above = lines[word.line - 2] if word.line > 1 else ""
        if not lines[word.line - 1][: word.column - 1].strip() and not above.rstrip().endswith("\\"):
            message = f"the command above has ended, so the shell runs {brief(word.text)} as a program"
            fix = "end each line of the command with a backslash, and leave no comment or blank line between them"
            yield finding("broken_continuation", word, message, fix)
    for number, (line, below) in enumerate(zip(lines, lines[1:]), start=1):
        code = line.rstrip(" \t")
        if code != line and code.endswith("\\") and not code.endswith("\\\\") and below.strip():
            message = "there is a space after this backslash, so the command ends here"
            yield finding("broken_continuation", Position(number, len(code)), message, "delete all that follows it")


def comments_inside_commands(script: JobScript) -> Iterator[Finding]:
    """Find a comment that cuts a continued command short.

    Where an option follows the comment, `broken_continuations` finds it.
    """
    code = script.shell.bare_code.split("\n")
    for comment in script.shell.comments:
        if not 1 < comment.line < len(code) or not comment.text.endswith("\\"):
            continue
        above, here, below = code[comment.line - 2 : comment.line + 1]
        if above.endswith("\\") and not here.strip() and re.match(r"\s+[^\s-]", below):
            message = "this comment ends the command above, so the shell runs the next line by itself"
            yield finding("broken_continuation", comment, message, "move it above the command")


def typographic_quotes(script: JobScript) -> Iterator[Finding]:
    words = [word for command in script.shell.commands if not command.only_prints for word in command.typed]
    words += [Word(one.value, one.line, one.column) for one in script.shell.assignments]
    words += [Word(given.value or "", given.line, given.column) for given in script.header.all_given()]
    code, directive_lines = script.shell.bare_code.split("\n"), set(script.header.lines)
    for word in {word.line: word for word in reversed(words) if _OPENING_QUOTE.match(word.text)}.values():
        if word.line in directive_lines or set(code[word.line - 1]) & set(CURLY_QUOTES):
            message = f"{brief(word.text)} has a typographic quote, which quotes nothing and stays in the text"
            yield finding("typographic_quote", word, message, "type plain quotes in their place")


def _is_unused(place: Position, script: JobScript) -> bool:
    """Tell whether this line only sets a variable that nothing reads."""
    names = [one.name for one in script.shell.assignments if one.line == place.line and one.column == 1]
    is_read = names and script.shell.code.count(names[0]) > 1
    return bool(names) and not is_read and not any(one.sources_own_code for one in script.shell.commands)


def script_folder(script: JobScript) -> Iterator[Finding]:
    code = script.shell.code
    if script.header.lines and not _KNOWS_OF_THE_COPY.search(code) and (match := _OWN_FOLDER.search(code)):
        place = _place(code, match.start())
        if "_" not in script.shell.bare_code[match.start() : match.start() + 1] and not _is_unused(place, script):
            message = "Slurm runs a copy of the script from its spool folder, so this is not the script's own folder"
            yield finding("script_folder", place, message, "use $SLURM_SUBMIT_DIR, the folder where sbatch was run")


def no_wait(script: JobScript) -> Iterator[Finding]:
    if not script.header.lines or not LONE_AMPERSAND.search(script.shell.bare_code):
        return
    order = RunOrder(script.shell)
    if not order.unread and (found := next((one for one in unawaited(order.calls) if one.is_cut_off), None)):
        message = "the script ends while this runs in the background, and Slurm then kills it"
        fix = "add `wait` at the end of the script"
        if found.command.scope.started_in >= 0:
            fix = "add `wait` inside the brackets or the stage of the pipe that starts it, as that is another shell"
        elif any(one.scope.in_background and one.line < found.command.line for one in script.shell.commands):
            # A plain `wait` would never end if one of the others is a monitor.
            fix = 'put `pids="$pids $!"` after each & that starts work, and `wait $pids` at the end of the script'
        yield finding("no_wait", found.command, message, fix)


def loop_input_eaten(script: JobScript) -> Iterator[Finding]:
    for step in script.steps:
        if step.command.scope.shares_loop_input and "input" not in step.options:
            message = "srun reads the rest of the loop's input, so the loop skips lines or stops after one"
            yield finding("loop_input_eaten", step.command, message, "add --input=none to this srun")
    for command in script.shell.commands:
        if command.program in MPI_LAUNCHERS and command.scope.shares_loop_input and "none" not in command.words:
            message = f"{command.program} reads the rest of the loop's input, so the loop stops after one line"
            yield finding("loop_input_eaten", command, message, "add </dev/null to this command")


_PLAIN_BASH = {"BASH_ENV": "", "LC_ALL": "C"}
_OTHER_SHELLS = re.compile(r"#!.*\b[zk]sh\b")
_COMPLAINT = re.compile(r"^.*?: line (\d+): (warning: here-document at line (\d+))?(.*)", re.M)


@functools.cache
def _has_modern_bash() -> bool:
    """Tell whether bash is 4 or later. macOS has bash 3, which rejects syntax that every cluster takes."""
    try:
        return run(["bash", "-c", "echo $((BASH_VERSINFO >= 4))"], variables=_PLAIN_BASH).strip() == "1"
    except SlurmCommandError:
        return False


def _ask_bash(text: str) -> str:
    """Return bash's complaints about a script. With -n, bash runs nothing."""
    try:
        return run_on_text(["bash", "-O", "extglob", "-n"], text.encode(), _PLAIN_BASH, timeout=10)
    except SlurmCommandError as error:
        return error.stderr


def _last_line_read(script: JobScript) -> int | None:
    lines = script.text.split("\n")
    exits = (command.line for command in script.shell.commands if command.is_plain_exit)
    return next((line for line in exits if not lines[line - 2].endswith(("&&", "||", "\\"))), None)


def syntax_errors(script: JobScript) -> Iterator[Finding]:
    if not is_shell(script.text) or _OTHER_SHELLS.match(script.text):
        return
    lines = script.text.rstrip("\n").split("\n")[: _last_line_read(script)]
    if not (complaint := _COMPLAINT.search(_ask_bash("\n".join(lines) + "\n"))) or not _has_modern_bash():
        return
    place = Position(max(1, min(int(complaint[3] or complaint[1]), len(lines))))
    if complaint[2]:
        message, fix = "this here-document never ends", "put its closing word alone on a line, with no space around it"
    else:
        message = f"bash stops here: {brief(complaint[4])}"
        fix = "look at this line and above it for a quote, a bracket or a block that is not closed"
    yield finding("shell_syntax", place, message, fix)


# Slurm sets each variable only for a job with one of its options. The first is the one to add.
_SET_ONLY_BY = {
    "SLURM_CPUS_PER_TASK": ("cpus-per-task", "tres-per-task"),
    "SLURM_NTASKS": TASK_COUNT_OPTIONS,
    "SLURM_NPROCS": TASK_COUNT_OPTIONS,
    "SLURM_NTASKS_PER_NODE": ("ntasks-per-node",),
    "SLURM_GPUS": ("gpus",),
    "SLURM_GPUS_PER_NODE": ("gpus-per-node",),
    "SLURM_GPUS_PER_TASK": ("gpus-per-task", "tres-per-task"),
    "SLURM_ARRAY_TASK_ID": ("array",),
    "SLURM_ARRAY_JOB_ID": ("array",),
}
_OTHERS_THAT_SLURM_SETS = """SLURM_JOB_ID SLURM_JOBID SLURM_JOB_NAME SLURM_SUBMIT_DIR SLURM_JOB_NODELIST SLURM_NODELIST
    SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE SLURM_GPUS_ON_NODE SLURM_PROCID
    SLURM_LOCALID SLURM_NODEID SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_TASKS_PER_NODE SLURM_ARRAY_TASK_COUNT
    SLURMD_NODENAME""".split()
_FROM_PBS = {
    "PBS_O_WORKDIR": "SLURM_SUBMIT_DIR",
    "PBS_JOBID": "SLURM_JOB_ID",
    "PBS_ARRAYID": "SLURM_ARRAY_TASK_ID",
    "PBS_NODEFILE": "SLURM_JOB_NODELIST",
    "SGE_TASK_ID": "SLURM_ARRAY_TASK_ID",
    "NSLOTS": "SLURM_CPUS_ON_NODE",
}


def _skeleton(name: str) -> str:
    """Reduce a name to what its misspellings share. Most add or drop an underscore or a plural."""
    return re.sub("[_S]", "", name.upper())


_NAMES = [*_OTHERS_THAT_SLURM_SETS, *_SET_ONLY_BY]
_NAME_OF_SKELETON = {_skeleton(name): name for name in reversed(_NAMES)}
_NAME_OF_SKELETON |= {_skeleton(name): "SLURM_ARRAY_TASK_ID" for name in ("SLURM_TASK_ID", "SLURM_ARRAY_ID")}


def _relied_on(script: JobScript) -> list[Expansion]:
    """Return the first use of each variable that the script neither sets nor checks."""
    expansions = script.shell.expansions
    safe = {*script.variables, *(one.name for one in expansions if one.is_checked)}
    return list({one.name: one for one in reversed(expansions) if one.name not in safe and not one.is_printed}.values())


def _without_its_option(use: Expansion, script: JobScript) -> Finding:
    option, tasks = _SET_ONLY_BY[use.name][0], count(script.job, "ntasks") or count(script.job, "ntasks-per-node") or 1
    message = f"${use.name} is empty, since the job has no --{option}"
    if option == "cpus-per-task" and tasks > 1:
        fix = f"for one program with threads, ask for --ntasks=1 --cpus-per-task={tasks}; for MPI, add -c 1"
        return finding("tasks_for_threads", use, f"{message}: it asks for {tasks} tasks, which are processes", fix)
    # The size of an array is often given on the command line.
    return finding("unset_variable", use, message, f"add #SBATCH --{option}=N", is_sure=option != "array")


def unset_variables(script: JobScript) -> Iterator[Finding]:
    for use in _relied_on(script):
        if use.name in _SET_ONLY_BY:
            if script.knows_job and not any(option in script.job for option in _SET_ONLY_BY[use.name]):
                yield _without_its_option(use, script)
        elif use.name in _FROM_PBS and script.knows_job:
            message = f"${use.name} is another scheduler's, and empty unless your site sets it"
            yield finding("unset_variable", use, message, f"use ${_FROM_PBS[use.name]}", is_sure=False)
        elif use.name not in _NAMES and (meant := _NAME_OF_SKELETON.get(_skeleton(use.name))):
            yield finding("unset_variable", use, f"Slurm sets no ${use.name}", f"write ${meant}")


def environment_not_exported(script: JobScript) -> Iterator[Finding]:
    exported = script.job.get("export", "ALL")
    if "ALL" in exported.upper().split(",") or "_EXPORT_ENV" in script.shell.code:
        return
    if step := next((step for step in script.steps if "export" not in step.options), None):
        message = f"srun inherits {script.given['export']}, so its tasks lose the script's variables and modules"
        fix = "add `export SLURM_EXPORT_ENV=ALL` above, unless your site's profile does"
        yield finding("environment_not_exported", step.command, message, fix)
