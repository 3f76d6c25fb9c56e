"""What programs print when they fail, and finding it in a job's output.

Each pattern must match from the start of a line, in the form that the program itself gives the message. So a line that
only mentions its words accuses nobody.
"""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from slurmkit.diagnose.next_steps import Next

COMMAND_FAILED, DISK_FULL = "command_failed", "disk_full"
LONGEST_MESSAGE = 1000
MOST_ALIKE = 20_000  # lines with one needle that are looked at


class Failure(NamedTuple):
    """One kind of message."""

    cause: str
    shows: str  # follows "Its output shows that"
    step: Next | None  # None for that of the signal which the line names
    needles: tuple[bytes, ...]  # each such line has one, so that only those lines meet the pattern
    pattern: str
    is_fatal: bool = True  # programs print the others and go on, too


_RAISED = r"(?:[\w.]*(?:Error|Exception)\w*:|what\(\):) +"
_REPORTED = r"(?:[\w./+-]+: |.*\b(?i:error|failed|fatal|cannot|could not|unable)\b)"
_SHELL = r"(?:\S+: line |(?:\S*/\S+|\S*sh): ?)\d+: "  # as bash, dash and zsh name a line of a script
_SRUN = r"srun: error: \S+ tasks? [\d,-]+: "
_STEPD = r"(?:slurmstepd\S*: )?error: "
_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "CPU time limit exceeded": signal.SIGXCPU,
    "File size limit exceeded": signal.SIGXFSZ,
    "Floating point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "User defined signal 1": signal.SIGUSR1,
    "User defined signal 2": signal.SIGUSR2,
}
_SIGNAL = "|".join(_SIGNALS)

# Of two that match one line, the first counts. tests/diagnose/ended/test_messages.py wants examples of each.
FAILURES = {
    "gpu_memory": Failure(
        "gpu_memory",
        "a GPU ran out of its own memory, which --mem does not change",
        Next.LESS_GPU_MEMORY,
        (b"ut of memory", b"OOM when", b"OUT_OF_MEMORY", b"_ALLOC_FAILED"),
        rf"{_RAISED}.*(?:(?:CUDA|HIP|cu[A-Z]\w+).*(?:out of memory|OUT_OF_MEMORY)|RESOURCE_EXHAUSTED: Out of memory"
        r"|OOM when allocating.*GPU|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED)|cupy\.\S+: Out of memory"
        r"|(?:CUDA|HIP|Cuda) (?:error|failure)\b.*out of memory|CUDA out of memory\. Tried to allocate",
    ),
    "no_gpu": Failure(
        "no_gpu",
        "the program found no GPU",
        Next.ASK_FOR_GPU,
        (b"o CUDA", b"no NVIDIA"),
        rf"(?:{_RAISED}|CUDA error).*(?:No CUDA GPUs are available|no CUDA-capable device|Found no NVIDIA driver)",
    ),
    "disk_full": Failure(
        DISK_FULL,
        "a file system or a quota was full",
        Next.FREE_SPACE,
        (b"o space left", b"uota exceeded"),
        rf"{_REPORTED}(?:.*[:\]] | ?\(|.*\()?(?:[Nn]o space left on device|[Dd]isk quota exceeded)(?:$|[.:,)]| \()",
    ),
    "allocation": Failure(
        "allocation_failed",
        "the program was refused memory",
        Next.RAISE_HEAP,
        (b"MemoryError", b"bad_alloc", b"cannot allocate"),
        r"(?:numpy\S+)?MemoryError(?:$|: )|(?:Exception in thread .*|Caused by: )?java\.lang\.OutOfMemoryError"
        r"|what\(\): +std::bad_alloc|Error\b.*: cannot allocate vector of size",
    ),
    "mpi_launch": Failure(
        "mpi_launch",
        "MPI could not start its ranks",
        Next.CHOOSE_MPI,
        (b"PMI", b"MPI_Init", b"ORTE "),
        r"(?:but )?OMPI was not built with SLURM's PMI|PMI2_Init failed to in|\*\*\* An error occurred in MPI_Init"
        r"|(?:Abort\(\d+\).*: )?Fatal error in (?:P?MPI|internal)_Init|An ORTE daemon has unexpectedly failed"
        r"|No PMIx server was reachable, but a PMI1/2",
    ),
    "mpi_slots": Failure(
        "mpi_launch",
        "mpirun was to start more ranks than the job has tasks",
        Next.MORE_TASKS,
        (b"enough slots",),
        r"There are not enough slots available in the system",
    ),
    "lost_rank": Failure(
        "lost_rank",
        "a rank could not reach the others",
        Next.FIND_FAILED_RANK,
        (b"NCCL", b"distributed.Dist"),
        rf"{_RAISED}NCCL (?:error|communicator was aborted)|torch\.distributed\.Dist(?:Store|Network|Backend)Error: "
        r"|.*ProcessGroupNCCL.*Watchdog caught collective operation timeout",
    ),
    "modulefile": Failure(
        "missing_module",
        "a module could not be loaded",
        Next.FIND_MODULE,
        (b"a modulefile", b"Lmod has"),
        r"\S*ERROR:(?:\d+:)? Unable to locate a modulefile for|Lmod has detected the following error",
    ),
    "not_set_up": Failure(
        "missing_module",
        "the script's shell was not set up for modules or conda",
        Next.LOGIN_SHELL,
        (b": not found", b"command not found"),
        rf"{_SHELL}(?:module|ml|conda|mamba): (?:command )?not found$",
    ),
    "conda_hook": Failure(
        "conda",
        "conda could not activate an environment",
        Next.CONDA_HOOK,
        (b"'conda activate'",),
        r"(?:CommandNotFoundError: Your shell has not been|CondaError: Run 'conda init' before)",
    ),
    "conda_environment": Failure(
        "conda",
        "conda has no such environment",
        Next.LIST_ENVIRONMENTS,
        (b"conda environment",),
        r"(?:Environment(?:Name|Location)NotFound: |Could not find conda environment: )",
    ),
    "library": Failure(
        "missing_module",
        "a shared library is missing or too old",
        Next.LOAD_LIBRARY,
        (b"shared object", b"not found (req"),
        rf"(?:\S+: error while loading shared libraries: |{_RAISED})\S+: cannot open shared object file"
        r"|\S+: \S+: version [`']\S+' not found \(required by",
    ),
    "package": Failure(
        "missing_module",
        "a package is missing",
        Next.ACTIVATE,
        (b"No module named", b"no package called", b"in @INC"),
        r"(?:ModuleNotFoundError|ImportError|\S*python[\d.]*): No module named |Can't locate \S+ in @INC"
        r"|(?:Error in .*: +)?there is no package called ",
    ),
    "interpreter": Failure(
        "bad_interpreter",
        "a script never ran",
        Next.CHECK_INTERPRETER,
        (b"execve()", b"bad interpreter", b"required file"),
        rf"{_STEPD}execve\(\): .*(?:slurm_script: No such file|bad interpreter)"
        r"|\S+: .*: (?:bad interpreter: |cannot execute: required file not found)",
    ),
    "directory": Failure(
        "missing_directory",
        "its working directory is not on the node, so it ran in /tmp",
        Next.CHECK_DIRECTORY,
        (b"couldn't chdir",),
        rf"{_STEPD}couldn't chdir to ",
        is_fatal=False,
    ),
    "srun_refused": Failure(
        "step_refused",
        "an srun was refused",
        Next.MEND_LINE,
        (b"srun: ",),
        r"srun: (?:fatal: |error: Unable to (?:create step|allocate resources)|unrecognized option)",
    ),
    "not_found": Failure(
        COMMAND_FAILED,
        "a command or a file was not found",
        Next.CHECK_SPELLING,
        (b": not found", b"ommand not found", b"No such file"),
        rf"(?:{_SHELL}|(?:/\S+/)?(?:ba)?sh: )(?:.+: (?:(?:command )?not found|No such file or directory)$"
        rf"|command not found: )|\S+: Command not found\.$|{_STEPD}execve\(\): .*: No such file"
        r"|\S*python[\d.]*: can't open file ",
    ),
    "not_executable": Failure(
        COMMAND_FAILED,
        "a command could not be run, or a file not be opened",
        Next.MAKE_EXECUTABLE,
        (b"ion denied", b"Exec format"),
        rf"(?:{_SHELL}|{_STEPD}execve\(\): )\S+: (?:Permission denied|.*Exec format error)$",
    ),
    "shell_error": Failure(
        COMMAND_FAILED,
        "the shell could not run a line",
        Next.MEND_LINE,
        (b"yntax error", b"unbound var", b"ad substitution", b"can't cd"),
        rf"{_SHELL}(?:(?:\S+: )?[Ss]yntax error[: ]|\S+: unbound variable$|.*[Bb]ad substitution$|cd: can't cd to )",
    ),
    "signal": Failure(
        COMMAND_FAILED,
        "a command was killed by {signal}",
        None,
        (
            b"Aborted",
            b"Bus error",
            b"limit exceeded",
            b"point exception",
            b"Illegal inst",
            b"Killed",
            b"Segmentation f",
        ),
        rf"(?:{_SHELL} *\d+ (?=[A-Z])|{_SRUN}|(?=[\w ]+(?: \(core dumped\))?$))(?P<name>{_SIGNAL})"
        r"(?:$| *\(core dumped\)|(?<=\w)  +\S|(?<=exceeded)\S|(?<=exception)\S)",
    ),
    "signal_in_child": Failure(
        COMMAND_FAILED,
        "a process was killed by {signal}",
        None,
        (b"ignal", b"SIGNAL", b"code: -"),
        rf"(?:\w+ noticed that process rank .* exited on signal|= +KILLED BY SIGNAL:"
        rf"|{_RAISED}.* died with <Signals\.\w+:"
        r"|traceback *: Signal|.*\b(?i:error|failed)\b.*\b(?:exit|err|return) ?code:) ?-?(?<!code: )(?P<number>\d\d?)\b"
        rf"|{_SRUN}(?P<name>User defined signal [12])",
    ),
    "srun_failed": Failure(
        COMMAND_FAILED, "one of its steps failed", Next.MEND_ERROR, (b"Exited with",), rf"{_SRUN}Exited with exit code"
    ),
    "error": Failure(
        "program_error",
        "the program reported an error",
        Next.MEND_ERROR,
        (b"Error", b"ERROR", b"Exception in", b"runtime error"),
        r"\W*(?:(?:FATAL|Fatal|fatal) )?(?:ERROR|Error)(?::| in |\]| -)|Exception in thread |\S+ runtime error: ",
        is_fatal=False,
    ),
}
# The last line of a traceback, where no row above has it.
TRACEBACK = Failure("program_error", "Python raised an exception", Next.MEND_ERROR, (), "")
# These say only that something failed, so they count where no other does.
_VAGUE = (FAILURES["srun_failed"], FAILURES["error"])

# What launchers and loggers put before a line: a rank, a worker's name, a time.
_LABELS = re.compile(r"^\ufeff?(?: *\d+: |\[[^]]{1,80}\](?:<std\w+>)?:? ?|\(\w[^)]{0,80}pid=[^)]*\) ){0,4}")
_ASIDE = re.compile(
    r"\W*(?:warn(?:ing)?|info|debug|note|tip|hint|help|usage)\b|\+"
    r"|.*\b(?:retrying|ignor(?:ed|ing)|if you|falling back)\b",
    re.I,
)
_LOGGED = re.compile(r"\b(?:WARN(?:ING)?|INFO|DEBUG|ERROR)\b|Exception ignored|(?i:retrying)")
_OUTERMOST = re.compile(r" +File .*, in (?:<module>|_run_module_as_main)$")
_EXCEPTION = re.compile(r"(?:[\w.]+\.)?[A-Z]\w*(?:: |:$|$)")
_OF_A_LAUNCHER = re.compile(r"\S*(?:ChildFailedError|CalledProcessError)")
# A start-up file's failure stops nothing, and libraries use sh to try for tools that they can do without.
_BESIDE_THE_SCRIPT = re.compile(r"\S*(?:\.bashrc|[./_]profile|/profile\.d/\S+):|(?:/bin/)?sh: ")
_SCRIPT = re.compile(r"\S*/job0*(\d{1,10})/slurm_script:")
_UNFINISHED_BAR = re.compile(r"^.*?\d%\|.*?\](?=/\S+/slurm_script:|srun: error: |[A-Z])")
_TRACEBACK = b"Traceback (most recent call last):"


class Message(NamedTuple):
    failure: Failure
    line: str
    offset: int
    is_fatal: bool
    """False where the program may have dealt with it."""
    signal: int = 0
    job_id: int | None = None
    """Of the script that the shell names."""
    path: str = ""
    line_number: int = 0


def _decoded(line: bytes) -> str:
    text = line[:LONGEST_MESSAGE].decode(errors="replace").rstrip()
    return _LABELS.sub("", _UNFINISHED_BAR.sub("", text, count=1) if "%|" in text else text, count=1)


def _lines_with(text: bytes, needle: bytes) -> Iterator[tuple[int, str]]:
    """Yield each line that has the needle, the last first, with its offset."""
    end = len(text)
    for _ in range(MOST_ALIKE):
        if (at := text.rfind(needle, 0, end)) < 0:
            return
        end = text.rfind(b"\n", 0, at) + 1
        yield end, _decoded(text[end : end + LONGEST_MESSAGE].partition(b"\n")[0])


def _exceptions(text: bytes) -> dict[int, Message]:
    """Find the last line of each traceback, by its offset."""
    found, end = {}, len(text)
    for start, _ in _lines_with(text, _TRACEBACK):
        header, *lines = text[start:end].split(b"\n", 2000)
        before = text[max(start - LONGEST_MESSAGE, 0) : start].rstrip(b"\n").rpartition(b"\n")[2]
        # The traceback of an exception that was caught begins where that was, and a logger announces it.
        is_fatal = any(_OUTERMOST.match(_decoded(line)) for line in lines[:1])
        is_fatal &= not _LOGGED.search(before.decode(errors="replace"))
        offset, end = start + len(header) + 1, start
        for line in lines:
            if _EXCEPTION.match(words := _decoded(line)):
                found[offset] = Message(TRACEBACK, words, offset, is_fatal)
                break
            offset += len(line) + 1
    return found


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _matches(failure: Failure, text: bytes, needle: bytes) -> Iterator[Message]:
    for offset, line in _lines_with(text, needle):
        if (found := _compiled(failure.pattern).match(line := line.lstrip())) and not _ASIDE.match(line):
            groups, script = found.groupdict(), _SCRIPT.match(line)
            number = _SIGNALS.get(groups.get("name") or "") or int(groups.get("number") or 0)
            is_fatal = failure.is_fatal and not _BESIDE_THE_SCRIPT.match(line)
            yield Message(failure, line, offset, is_fatal, number, int(script[1]) if script else None)


def _best(messages: Iterator[Message]) -> Message | None:
    """The first that is fatal, or else the first."""
    first = None
    for message in messages:
        if message.is_fatal or not message.failure.is_fatal:
            return message
        first = first or message
    return first


def find_messages(text: bytes, job_id: int) -> list[Message]:
    """Find the last message of each kind, in the order in which they were printed."""
    exceptions = _exceptions(text)
    # A script that stops an srun of its own, such as a monitor, has it killed.
    stops_steps = b"srun: forcing job termination" in text

    def as_meant(messages: Iterator[Message]) -> Iterator[Message]:
        for message in messages:
            is_caught = message.offset in exceptions and not exceptions[message.offset].is_fatal
            is_stopped = stops_steps and message.signal == signal.SIGKILL
            if message.job_id in (None, job_id):
                yield message._replace(is_fatal=False) if is_caught or is_stopped else message

    found: dict[int, Message] = {}
    for failure in FAILURES.values():
        if failure in _VAGUE and (exceptions or any(one.is_fatal for one in found.values())):
            break
        if needles := [needle for needle in failure.needles if needle in text]:
            messages = (one for needle in needles for one in _matches(failure, text, needle) if one.offset not in found)
            if message := _best(as_meant(messages)):
                found[message.offset] = message
    if not any(one.is_fatal and offset in exceptions for offset, one in found.items()):
        # A launcher's own traceback says only that its program failed.
        by_interest = sorted(exceptions.values(), key=lambda one: bool(_OF_A_LAUNCHER.match(one.line)))
        if (message := _best(iter(by_interest))) and not (found and _OF_A_LAUNCHER.match(message.line)):
            found.setdefault(message.offset, message)
    return [found[offset] for offset in sorted(found)]
