"""A past job as it was submitted: from its submit line and script, or as far as its recorded request tells."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping

from slurmkit.model.defaults import NO_LIMIT, ClusterDefaults
from slurmkit.model.job import Job
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.directives import as_command_line, has_foreign_directives
from slurmkit.notation.options import (
    COMMANDS,
    GPU_OPTIONS,
    MEMORY_OPTIONS,
    TASK_COUNT_OPTIONS,
    CommandLine,
    all_option_names,
    as_word,
    parse_command_line,
)
from slurmkit.notation.releases import Release
from slurmkit.notation.submission import read_components
from slurmkit.notation.times import whole_minutes
from slurmkit.site.replay.history import PastJob
from slurmkit.site.simulator import Submission
from slurmkit.site.users import User
from slurmkit.slurm.sacctmgr import USUAL_QOS

_WRAPPED = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\n"
_WRAP = re.compile(r" --wra?p?[ =]")
_FREE_TEXT = ("wrap", "comment", "job-name", "extra", "export", "bb", "chdir", "output", "error", "constraint")
# What these come to depends on options that a lost script may have had, so the recorded totals replace them.
_NEED_THE_REST = {*TASK_COUNT_OPTIONS, "gpus-per-task", "gpus-per-socket", "tres-per-task", "cpus-per-gpu"} - {"ntasks"}
_GIVE_GPUS = {*GPU_OPTIONS, "tres-per-task", "ntasks-per-gpu"}
_EVERY_OPTION = frozenset(f"--{name}" for name in all_option_names())


def _submitter(record: Job) -> User:
    """The account and the QOS on record were the user's defaults, unless the job gave its own, which then win."""
    return User(record.user, account=record.account or "", qos=record.qos or USUAL_QOS)


def script_of(job: PastJob, options: Mapping[str, str]) -> str | None:
    """Its batch script. For that of --wrap, the submit line stands in, since it has all the script's text."""
    line = job.components[0].submit_line
    wrap = _WRAP.search(line) if "wrap" in options or job.components[0].name == "wrap" else None
    return job.script or (_WRAPPED + line[wrap.end() :] if wrap else None)


def typed_options(submission: Submission, release: Release) -> list[frozenset[str]] | None:
    """The names of the options that the user gave each component. None for a job that was rebuilt."""
    if submission.unrecorded:
        return None
    command, *words = submission.words
    typed = submission.components or read_components(
        os.path.basename(command), words, as_command_line(submission.script, release), {}, release
    )
    return [frozenset(one.options) for one in typed]


def _words(job: PastJob) -> list[str]:
    """Slurm joins the words with spaces and no quotes, so first take out the texts that are known to have some."""
    line, name = job.components[0].submit_line, job.components[0].name
    if job.script and job.script.startswith(_WRAPPED) and (wrap := _WRAP.search(line)):
        text, rest = job.script.removeprefix(_WRAPPED).rstrip("\n"), line[wrap.end() :]
        if rest.startswith(text):
            line = line[: wrap.end()] + "command" + rest.removeprefix(text).lstrip("\n")
    if " " in name:
        named = rf"( -J ?| --job[-a-z]*[ =]){re.escape(name)}(?= |$)"
        line = re.sub(named, lambda found: found[1] + "\0", line, count=1)
    return [word.replace("\0", name) for word in line.split(" ")]


def _is_read_right(line: CommandLine, job: PastJob, is_named: bool) -> bool:
    """Whether the options really end where the parser stopped, and not inside a value with a space."""
    last_option = next(reversed(line.options), None)
    may_have_more = any(word.startswith("-") for word in line.argv)
    if "wrap" in line.options:
        return (last_option == "wrap" and not may_have_more) or (job.script is not None and not line.argv)
    if line.argv and line.command != "salloc" and not is_named:
        return os.path.basename(line.argv[0]) == job.components[0].name
    return last_option not in _FREE_TEXT or not may_have_more


def _shape(request: Shape, known: Mapping[str, str], records_gpus: bool) -> tuple[dict[str, str], set[str]]:
    """Options that come to the recorded nodes, CPUs and GPUs, and the facts that they would only guess."""
    tasks = request.tasks or whole_number(known.get("ntasks", ""))
    if not tasks and (each := whole_number(known.get("cpus-per-task", ""))):
        tasks = max(request.cpus // each, 1)
    unknown = set() if tasks or request.cpus == request.nodes else {"tasks", "cpus_per_task"}
    tasks = tasks or request.cpus
    options = {"nodes": str(request.nodes), "ntasks": str(tasks), "cpus-per-task": str(max(request.cpus // tasks, 1))}
    if known.keys() & GPU_OPTIONS:
        return options, unknown
    if request.gpus:
        options["gpus"] = ":".join([*request.gpu_types[:1], str(request.gpus)])
        unknown |= {"gpu_type"} if len(request.gpu_types) != 1 else set()
    elif not records_gpus:
        unknown |= {"gpus", "gpus_per_node", "gpu_type"}
    return options, unknown


def _from_record(
    job: PastJob, record: Job, typed: Mapping[str, str], defaults: ClusterDefaults
) -> tuple[dict[str, str], set[str]]:
    """The options, and what is unknown: facts, and the --options that may or may not have been given."""
    known = {name: value for name, value in typed.items() if name not in _NEED_THE_REST}
    guessed, unknown = _shape(record.requested, known, defaults.records_gpus or job.is_from_queue)
    guessed |= {"account": record.account or "", "qos": record.qos, "job-name": record.name}
    minutes = whole_minutes(record.time_limit or NO_LIMIT)
    # Whether these were given is known too. An empty one was not.
    certain = {
        "partition": "" if record.partition == defaults.partition else record.partition,
        "time": "" if defaults.is_time(record) else str(minutes),
        "constraint": record.requested.constraint,
        "reservation": record.reservation,
        "array": ",".join(sorted(job.array_tasks)),
    }
    if record.qos == USUAL_QOS:
        certain["qos"] = ""
    if known.keys() & MEMORY_OPTIONS or defaults.is_memory(record):
        certain |= dict.fromkeys(MEMORY_OPTIONS, "")
    elif (mib := record.requested.tres.get("mem")) and mib / record.requested.nodes not in defaults.node_sizes_mib:
        guessed["mem"] = str(math.ceil(mib / record.requested.nodes))
    if not record.requested.gpus and "gpus" not in unknown:
        certain |= dict.fromkeys(set(GPU_OPTIONS) - {"gres"}, "")
    if job.array_tasks and job.is_from_queue:  # which forgets the tasks that have ended
        unknown.add("array_size")
    if "exclusive" not in known:
        unknown.add("exclusive")
    options = {name: value for name, value in (guessed | certain).items() if value} | known
    return options, unknown | (_EVERY_OPTION - {f"--{name}" for name in (*certain, *known)})


def _rebuilt(job: PastJob, command: str, typed: list[CommandLine], defaults: ClusterDefaults) -> Submission:
    words, unknown = [command], set[str]()
    for index, record in enumerate(job.components):
        known = typed[index].options if index < len(typed) else {}
        options, unknown_here = _from_record(job, record, known, defaults)
        words += [*(as_word(name, value) for name, value in options.items() if name != "wrap"), ":"]
        unknown |= unknown_here
    if command == "srun" and "--pty" in unknown:
        unknown.add("interactive")
    first = job.components[0]
    return Submission(words[:-1], user=_submitter(first), directory=first.directory, unrecorded=frozenset(unknown))


def _typed_before_doubt(words: list[str], job: PastJob) -> list[str]:
    """Without its script, nothing tells where the text of --wrap ends."""
    end = next((index for index, word in enumerate(words) if _WRAP.match(f" {word} ")), None)
    return words if job.script or end is None else words[:end]


def _had_more_than_typed(job: PastJob, typed: list[CommandLine]) -> bool:
    """As from SBATCH_GPUS, or from #PBS lines."""
    asked_for_gpus = any(
        "gpu" in name or "gpu" in value for one in typed for name, value in one.options.items() if name in _GIVE_GPUS
    )
    return (any(one.requested.gpus for one in job.components) and not asked_for_gpus) or has_foreign_directives(
        job.script or ""
    )


def submissions_of(job: PastJob, defaults: ClusterDefaults, release: Release) -> list[Submission]:
    """One for each command that could have submitted it."""
    first, words = job.components[0], _words(job)
    if (command := os.path.basename(words[0])) not in COMMANDS:
        is_batch = True if job.array_tasks else first.is_batch
        commands = COMMANDS if is_batch is None else ["sbatch"] if is_batch else ["salloc", "srun"]
        return [_rebuilt(job, command, [], defaults) for command in commands]
    line = parse_command_line(command, words[1:], release, unknown_takes_value=True)[-1]
    directives = as_command_line(job.script or "", release)
    sure_words = _typed_before_doubt(words[1:], job)
    typed = read_components(command, sure_words, directives, {}, release)
    is_whole = command != "sbatch" or job.script is not None or "wrap" in line.options
    is_named = any("job-name" in one.options for one in typed)
    if not is_whole or _had_more_than_typed(job, typed) or not _is_read_right(line, job, is_named):
        return [_rebuilt(job, command, typed, defaults)]
    # The record has the directory that --chdir led to, and a relative one must not apply twice.
    relative = any(not one.options.get("chdir", "/").startswith("/") for one in typed)
    chdir = [as_word("chdir", first.directory)] if relative else []
    end = len(words) - len(line.argv)
    known = typed if not chdir and len(sure_words) + 1 == len(words) else []
    words = [*words[:end], *chdir, *words[end:]]
    return [Submission(words, {}, job.script or "", _submitter(first), first.directory, components=known)]
