"""What programs print when they fail, and finding it in a job's output.

Each pattern must match from the start of a line, in the form that the program itself gives the message. So a line that
only mentions its words accuses nobody.
"""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from slurmkit.model.next_steps import Next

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
    needs_labels: bool = False  # whether the pattern is of the whole line, with what a logger put first


_RAISED = r"(?:[\w.]*(?:Error|Exception)\w*:|what\(\):) +"
_REPORTED = r"(?:[\w./+-]+: |.*\b(?i:error|failed|fatal|cannot|could not|unable)\b)"
_SHELL = r"(?:\S+: line |(?:\S*/\S+|\S*sh): ?)\d+: "  # as bash, dash and zsh name a line of a script
_DASH = r"(?!/bin/sh:)(?:\S*/\S+|\S+\.sh): \d+: "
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
_HALTED = b"Execution halted"  # R prints this after an error that nothing caught

# Of two that match one line, the first counts. tests/model/test_failure_messages.py wants examples of each.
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
    "shared_memory": Failure(
        "shared_memory",
        "a data loader seems to have run out of shared memory",
        Next.LESS_SHARED_MEMORY,
        (b"us error", b"</torch_"),
        rf"{_RAISED}(?:DataLoader worker .* killed by signal: Bus error|unable to write to file </torch_)"
        r"|ERROR: Unexpected bus error encountered in worker",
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
    "old_glibc": Failure(
        "missing_module",
        "a program was built for a newer C library than the node has",
        Next.BUILD_FOR_SYSTEM,
        (b"GLIBC_",),
        rf"(?:{_RAISED}|\S+: )\S+: version [`']GLIBC_[\d.]+' not found",
    ),
    "library": Failure(
        "missing_module",
        "a shared library is missing or too old",
        Next.LOAD_LIBRARY,
        (b"shared object", b"' not found"),
        rf"(?:\S+: error while loading shared libraries: |{_RAISED})\S+: cannot open shared object file"
        r"|\S+: \S+: version [`']\S+' not found \(required by"
        rf"|{_RAISED}\S+: version [`']\S+' not found",
    ),
    "package": Failure(
        "missing_module",
        "a package is missing",
        Next.ACTIVATE,
        (b"No module named", b"no package called", b"in @INC"),
        r"(?:ModuleNotFoundError|ImportError|\S*python[\d.]*): No module named |Can't locate \S+ in @INC"
        r"|\S*python[\d.]*: Error while finding module specification .*No module named "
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
    "slurm_fault": Failure(
        "slurm_fault",
        "Slurm or a node had a fault of its own",
        Next.SUBMIT_AND_TELL,
        (b"launch f", b"_join", b"spank", b"TaskProlog", b"task_p_"),
        r"srun: error: (?:Task launch for \S+ failed on node|Application launch failed)"
        rf"|{_STEPD}(?:\w+_join\b.*failed|spank: required plugin|TaskProlog failed|task_p_pre_launch)",
    ),
    "container": Failure(
        "container",
        "a container could not start",
        Next.CHECK_CONTAINER,
        (b"FATAL:  ", b"pyxis: "),
        r"FATAL: {3}(?:container creation|While (?:checking|making|pulling|performing)|could not open image"
        rf"|Unable to handle)|{_STEPD}pyxis: (?:couldn't start|container start failed|failed to import)",
    ),
    "line_ends": Failure(
        COMMAND_FAILED,
        "a script has Windows line ends",
        Next.UNIX_LINE_ENDS,
        (b"\\r'",),
        rf"{_SHELL}.*\$'.*\\r'",
    ),
    "srun_refused": Failure(
        "step_refused",
        "an srun was refused",
        Next.MEND_LINE,
        (b"srun: ",),
        r"srun: (?:fatal: |error: Unable to (?:create step|allocate resources)|unrecognized option)",
    ),
    "not_bash": Failure(
        COMMAND_FAILED,
        "sh ran a script that is written for bash",
        Next.USE_BASH,
        (b": not found", b"yntax error", b"ad substitution", b"-o pipefail"),
        rf"{_DASH}(?:(?:source|\[\[|shopt|declare|typeset|let|pushd|popd|function|mapfile|readarray): not found$"
        r'|Syntax error: (?:"\(" unexpected|redirection unexpected|Bad for loop)|Bad substitution$'
        r"|set: Illegal option -o pipefail)",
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
        "a command could not be run",
        Next.MAKE_EXECUTABLE,
        (b"ion denied", b"Exec format"),
        rf"{_STEPD}execve\(\): \S+: Permission denied$|(?:{_SHELL}|{_STEPD}execve\(\): )\S+: .*Exec format error$",
    ),
    # bash has the same words for a command and for a redirection.
    "refused": Failure(
        COMMAND_FAILED,
        "the shell was refused a file",
        Next.CHECK_PERMISSION,
        (b"ion denied",),
        rf"{_SHELL}(?:cannot (?:create|open) )?\S+: Permission denied$",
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
        (b"noticed that", b"ignal", b"SIGNAL", b"code: -"),
        rf"(?:\S+ noticed that process rank .* exited on signal|= +KILLED BY SIGNAL:"
        rf"|{_RAISED}.* died with <Signals\.\w+:"
        r"|xargs: \S+: terminated by signal"
        r"|traceback *: Signal|.*\b(?i:error|failed)\b.*\b(?:exit|err|return) ?code:) ?-?(?<!code: )(?P<number>\d\d?)\b"
        rf"|{_SRUN}(?P<name>User defined signal [12])",
    ),
    "main_guard": Failure(
        "program_error",
        "a worker ran the program's own start again",
        Next.GUARD_MAIN,
        (b"An attempt has been",),
        r"An attempt has been made to start a new process before the",
    ),
    "arguments": Failure(
        "program_error",
        "a program refused its arguments",
        Next.MEND_LINE,
        (b"argument",),
        r"\S+(?: [\w-]+)?: error: (?:unrecognized arguments: |the following arguments are required: |argument \S+: )",
    ),
    "crash": Failure(
        "program_error",
        "a program stopped at an error",
        Next.MEND_ERROR,
        (
            *(b"Error", b"Exception in", b"fatal error", b"forrtl", b"runtime error", b"received signal"),
            *(b"ERROR STOP", b"Assertion", b"panic", b"what():", b"function or variable", _HALTED),
        ),
        r"(?:Syntax|Indentation|Tab)Error: "  # Python, which prints no traceback for the script itself
        r'|Exception in thread "main" |Error occurred during initialization of |# +A fatal error has been detected'
        r"|Error: (?:Unable to access jarfile|Invalid or corrupt jarfile|Could not find or load main class)"
        r"|forrtl: severe |Fortran runtime error: |Program received signal SIG\w+: |ERROR STOP\b"
        r"|Assertion failed in file |\S+: \S+:\d+: .*: Assertion .* failed\.$"  # MPICH and C
        r"|ERROR: LoadError: "  # Julia
        r"|\W*(?:Error using [\w./]+(?: \(line \d+\))?$|(?:Unrecognized|Undefined) function or variable ')"  # MATLAB
        r"|thread '.*' (?:\(\d+\) )?panicked at "  # Rust
        r"|panic: |fatal error: (?:runtime: |all goroutines|concurrent map)"  # Go
        r"|what\(\):  |Execution halted$",  # C++ and R
    ),
    "mpi_failed": Failure(
        "program_error",
        "an MPI rank failed",
        Next.MEND_ERROR,
        (b"MPI_A", b"one or more proc", b"Fatal error in", b"occurred in MPI_", b"BAD TERM"),
        r"MPI_ABORT was invoked on rank|\S+ detected that one or more processes exited with"
        r"|(?:MPICH ERROR .*|Abort\(\d+\).*: )?(?:Fatal error in (?:P?MPI|internal)_|application called MPI_Abort)"
        r"|\*\*\* An error occurred in MPI_|= +BAD TERMINATION OF ONE OF YOUR",
    ),
    "gave_up": Failure(
        "program_error",
        "a program gave up",
        Next.MEND_ERROR,
        (b": *** ", b"Exiting because", b"Error executing", b"terminate called"),
        r"g?make(?:\[\d+\])?: \*\*\* |Exiting because a job execution failed|(?:ERROR ~ )?Error executing process > "
        r"|terminate called (?:after throwing|without an active)",
    ),
    "srun_failed": Failure(
        COMMAND_FAILED, "a task of an srun failed", Next.MEND_ERROR, (b"Exited with",), rf"{_SRUN}Exited with exit code"
    ),
    "error": Failure(
        "program_error",
        "the program reported an error",
        Next.MEND_ERROR,
        (b"Error", b"ERROR", b"Exception in", b"runtime error"),
        r"\W*(?:(?:FATAL|Fatal|fatal) )?(?:ERROR|Error)(?::| in |\]| -)|Exception in thread |\S+ runtime error: ",
        is_fatal=False,
    ),
    "logged_error": Failure(
        "program_error",
        "the program logged an error",
        Next.MEND_ERROR,
        (b"[error]", b"[critical]", b"[fatal]", b"ERROR", b"FATAL", b"CRITICAL"),
        r"(?:\[[^]]{1,80}\](?:<std\w+>)?:? ?|[\d:.,/TZ+-]+ +){0,7}"
        r"(?:\[(?i:error|fatal|critical)\]|(?<= )(?:ERROR|FATAL|CRITICAL)[: ])",
        is_fatal=False,
        needs_labels=True,
    ),
}
# The last line of a traceback, where no row above has it.
TRACEBACK = Failure("program_error", "Python raised an exception", Next.MEND_ERROR, (), "")
# These say only that something failed, so they count where no other does.
_VAGUE = (FAILURES["mpi_failed"], FAILURES["gave_up"], FAILURES["srun_failed"])
_ERRORS = (FAILURES["error"], FAILURES["logged_error"])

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
# A program that dies may leave any line unfinished, such as "loss: 0.43", and what reports its death goes on there.
_UNFINISHED_LINE = re.compile(
    r"^.*?(?=/\S*job\d+/slurm_script: (?:line )?\d+: |srun: error: \S+ tasks? \d|(?<![\w./-])\S+: line \d+: +\d+ [A-Z])"
)
_TRACEBACK = b"Traceback (most recent call last):"
_OF_A_PROCESS = re.compile(r"Process \S+:$")  # multiprocessing's heading for an exception that ended one
_WRAPPED = re.compile(r"\S+ noticed that process rank (?!.*\)\.$)|Error in .* :$")  # by Open MPI and R
_OF_R = re.compile(r"Error in .* : |Error: cannot allocate vector|there is no package called ")
_R_ERROR = re.compile(r"Error(?: in |: )")
MONITORS = ("sleep", "watch", "tail", "top", "vmstat", "iostat", "nvidia-smi")
_KILLED_MONITOR = re.compile(rf".*\d Killed +(?:\( *)?(?:{'|'.join(MONITORS)}|while (?:true|:);) ")
SURVIVED = f"{_BESIDE_THE_SCRIPT.pattern}|{_KILLED_MONITOR.pattern}"
_OF_AN_ERROR = b"""error,fatal,fail,abort,exception,cannot,can't,could not,couldn't,unable,invalid,denied,killed,panic\
,no such,not found,not exist,exceeded,insufficient,not enough,out of memory,too many,illegal,interrupt""".split(b",")
_NOT_AN_ERROR = re.compile(
    r"srun: (?!error: (?!\S+ tasks? ))|slurmkit: |(?:.*stepd\S*: )?error:(?:$| \*\*\* )"  # passed on by Slurm
    r'|\s+(?:File "|at |raise |except )'  # a traceback's frames
    r"|\W*(?:set|see|for more|please|website) "  # where to find help
    r"|.*(?:\b(?:no|0|without) (?:errors?|fail)|\b(?:errors?|failed|failures?)(?: rate)?\W+[\d.e+-]+(?:$|[,%]))",
    re.I,
)
_LOW_LEVEL = re.compile(r"\[(?i:warn(?:ing)?|info|debug)\]|\b(?:WARN(?:ING)?|INFO|DEBUG)\b|Warning: |^[IW]\d{4} ")
_MOST_ERROR_LIKE = 20  # lines for each word
_NEARBY_BYTES = 4000
_EVERY_BYTE = bytes(range(256))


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
    rest: str = ""
    """The next line, if the message goes on there."""
    is_raised: bool = False
    """Whether it ends a traceback."""

    @property
    def whole(self) -> str:
        return f"{self.line} {self.rest}".rstrip()

    @property
    def is_vague(self) -> bool:
        return self.failure in _VAGUE

    @property
    def status(self) -> int | None:
        """The exit status that this failure gives, where that is known."""
        return 1 if self.is_raised else 127 if self.line.endswith("command not found") else None

    @property
    def is_of_a_step(self) -> bool:
        return bool(_compiled(_SRUN).match(self.line))


def fatal_lines() -> list[tuple[tuple[bytes, ...], str]]:
    """List the needles and the pattern of each whole line that may show a crash. The plugin looks for these."""
    before = f"(?:{_UNFINISHED_BAR.pattern[1:]})?{_LABELS.pattern[1:]}\\s*"
    rows = [(row.needles, row.pattern) for row in FAILURES.values() if row.is_fatal]
    rows += [((_TRACEBACK,), r".*Traceback \(most"), ((b"noticed that",), _WRAPPED.pattern)]
    rows += [(FAILURES["signal"].needles, rf".*(?:\S: line \d+: +\d+ |{_SRUN})(?:{_SIGNAL})")]
    rows += [((b"not found", b"Exited with"), rf".*(?:/slurm_script: line \d+: .* not found$|{_SRUN}Exited with)")]
    return [(needles, f"{before}(?:{pattern})") for needles, pattern in rows]


def _decoded(line: bytes, keeps_labels: bool = False) -> str:
    text = line[:LONGEST_MESSAGE].decode(errors="replace").rstrip()
    if keeps_labels:
        return text
    text = _UNFINISHED_BAR.sub("", text, count=1) if "%|" in text else text
    if (": line " in text or "slurm_script: " in text or "srun: error: " in text) and not _ASIDE.match(text):
        text = _UNFINISHED_LINE.sub("", text, count=1)
    return _LABELS.sub("", text, count=1)


def _lines_with(text: bytes, needle: bytes, keeps_labels: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line that has the needle, the last first, with its offset."""
    end = len(text)
    for _ in range(MOST_ALIKE):
        if (at := text.rfind(needle, 0, end)) < 0:
            return
        end = text.rfind(b"\n", 0, at) + 1
        start = end if at - end < LONGEST_MESSAGE - len(needle) else at - LONGEST_MESSAGE // 2  # as after many dots
        yield end, _decoded(text[start : start + LONGEST_MESSAGE].partition(b"\n")[0], keeps_labels)


def error_like_lines(text: bytes) -> list[str]:
    """List the lines that have an error's words, the last first. Only a job that failed may be judged by them."""
    lowered = text.lower()
    found = (islice(_lines_with(lowered, word), _MOST_ERROR_LIKE) for word in _OF_AN_ERROR if word in lowered)
    offsets = sorted({offset for lines in found for offset, _ in lines}, reverse=True)
    whole = (text[at : at + LONGEST_MESSAGE].partition(b"\n")[0] for at in offsets)
    lines = (_decoded(line) for line in whole if not _LOW_LEVEL.search(_decoded(line, keeps_labels=True)))
    return [
        line.lstrip()
        for line in lines
        if not (_ASIDE.match(line) or _NOT_AN_ERROR.match(line) or _BESIDE_THE_SCRIPT.match(line))
    ]


def _line_before(text: bytes, offset: int) -> bytes:
    return text[max(offset - LONGEST_MESSAGE, 0) : offset].rstrip(b"\n").rpartition(b"\n")[2]


def _rest_of(text: bytes, offset: int, line: str) -> str:
    if not _WRAPPED.match(line):
        return ""
    return _decoded(text[offset : offset + _NEARBY_BYTES].partition(b"\n")[2].partition(b"\n")[0]).lstrip()


def _error_above(text: bytes, offset: int) -> tuple[int, str] | None:
    """Find the error at which R halted, with its offset."""
    start = max(offset - _NEARBY_BYTES, 0)
    lines = _lines_with(text[start:offset], b"Error")
    return next(((start + at, line) for at, line in lines if _R_ERROR.match(line)), None)


def _was_survived(text: bytes, offset: int, line: str) -> bool:
    """Whether the line or those around it show that the work went on."""
    if _OF_R.match(line):
        halt = text.find(_HALTED, offset, offset + _NEARBY_BYTES)
        return halt < 0 or (_error_above(text, halt) or (0, ""))[0] > offset
    if line.startswith("java.lang."):  # one that nothing caught follows "Exception in thread"
        return b"WARN" in _line_before(text, offset)
    return bool(_BESIDE_THE_SCRIPT.match(line) or (" Killed " in line and _KILLED_MONITOR.match(line)))


def _exceptions(text: bytes) -> dict[int, Message]:
    """Find the last line of each traceback, by its offset."""
    found, end = {}, len(text)
    for start, _ in _lines_with(text, _TRACEBACK):
        header, *lines = text[start:end].split(b"\n", 2000)
        before = _line_before(text, start)
        # The traceback of an exception that was caught begins where that was, and a logger announces it.
        is_fatal = any(_OUTERMOST.match(_decoded(line)) for line in lines[:1])
        is_fatal &= not _LOGGED.search(before.decode(errors="replace"))
        is_fatal |= bool(_OF_A_PROCESS.match(_decoded(before)))
        offset, end = start + len(header) + 1, start
        for line in lines:
            if _EXCEPTION.match(words := _decoded(line)):
                found[offset] = Message(TRACEBACK, words, offset, is_fatal, is_raised=True)
                break
            offset += len(line) + 1
    return found


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _matches(failure: Failure, text: bytes, needle: bytes) -> Iterator[Message]:
    pattern = _compiled(failure.pattern)
    for offset, line in _lines_with(text, needle, failure.needs_labels):
        rest = _rest_of(text, offset, line := line.lstrip())
        if (found := pattern.match(f"{line} {rest}" if rest else line)) and not _ASIDE.match(line):
            groups, script = found.groupdict(), _SCRIPT.match(line)
            number = _SIGNALS.get(groups.get("name") or "") or int(groups.get("number") or 0)
            is_fatal = failure.is_fatal and not _was_survived(text, offset, found.string)
            if needle == _HALTED and (error := _error_above(text, offset)):
                yield Message(failure, error[1], error[0], is_fatal, rest=_rest_of(text, *error))
            else:
                yield Message(failure, line, offset, is_fatal, number, int(script[1]) if script else None, rest=rest)


def _best(messages: Iterator[Message]) -> Message | None:
    """The first that is fatal, or else the first."""
    first = None
    for message in messages:
        if message.is_fatal or not message.failure.is_fatal:
            return message
        first = first or message
    return first


@functools.lru_cache(maxsize=256)
def _rows_without(absent: bytes) -> list[tuple[Failure, list[bytes]]]:
    """The rows, each with those of its needles that have none of these bytes. An array's outputs lack the same."""
    rows = ((row, [one for one in row.needles if one.translate(None, absent) == one]) for row in FAILURES.values())
    return [(row, needles) for row, needles in rows if needles]


def find_messages(text: bytes, job_id: int) -> list[Message]:
    """Find the last message of each kind, in the order in which they were printed."""
    exceptions = _exceptions(text)
    # A script that stops an srun of its own, such as a monitor, has it killed. A shell in it may report that.
    stops_steps = b"srun: forcing job termination" in text

    def as_meant(messages: Iterator[Message]) -> Iterator[Message]:
        for message in messages:
            is_caught = message.offset in exceptions and not exceptions[message.offset].is_fatal
            is_stopped = stops_steps and (message.signal == signal.SIGKILL or message.line.endswith("exit code 137"))
            if message.job_id in (None, job_id):
                message = message._replace(is_raised=message.offset in exceptions)  # noqa: PLW2901
                yield message._replace(is_fatal=False) if is_caught or is_stopped else message

    found: dict[int, Message] = {}
    for failure, possible in _rows_without(_EVERY_BYTE.translate(None, text)):
        if failure in _VAGUE and any(one.is_fatal for one in (*found.values(), *exceptions.values())):
            continue
        if failure in _ERRORS and (
            exceptions
            or any(one.failure in _ERRORS or (one.is_fatal and one.failure not in _VAGUE) for one in found.values())
        ):
            break
        if needles := [needle for needle in possible if needle in text]:
            messages = (one for needle in needles for one in _matches(failure, text, needle) if one.offset not in found)
            if message := _best(as_meant(messages)):
                # An error that a launcher's report of a failure follows is likely to be its cause.
                reports = (one for one in found.values() if one.failure in _VAGUE and not one.is_of_a_step)
                is_borne_out = failure in _ERRORS and any(one.offset > message.offset for one in reports)
                found[message.offset] = message._replace(is_fatal=True) if is_borne_out else message
    # A launcher's own traceback says only that its program failed.
    by_interest = sorted(exceptions.values(), key=lambda one: bool(_OF_A_LAUNCHER.match(one.line)))
    known = max((one.offset for one in found.values() if one.is_fatal and one.is_raised), default=-1)
    last = _best(one for one in by_interest if known < 0 or (one.is_fatal and one.offset > known))
    if last and not (found and _OF_A_LAUNCHER.match(last.line)):
        found.setdefault(last.offset, last)
    return [found[offset] for offset in sorted(found)]
