"""What programs print when they fail.

Each pattern must match from the start of a line, in the form that the program itself gives the message. So a line that
only mentions its words accuses nobody.
"""

from __future__ import annotations

import signal
from typing import NamedTuple

from slurmkit.model.next_steps import Next

COMMAND_FAILED, DISK_FULL = "command_failed", "disk_full"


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
FROM_SRUN = r"srun: error: \S+ tasks? [\d,-]+: "
_STEPD = r"(?:slurmstepd\S*: )?error: "
SIGNALS = {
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
ANY_SIGNAL = "|".join(SIGNALS)
HALTED = b"Execution halted"  # R prints this after an error that nothing caught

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
        rf"(?:{_SHELL} *\d+ (?=[A-Z])|{FROM_SRUN}|(?=[\w ]+(?: \(core dumped\))?$))(?P<name>{ANY_SIGNAL})"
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
        rf"|{FROM_SRUN}(?P<name>User defined signal [12])",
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
            *(b"ERROR STOP", b"Assertion", b"panic", b"what():", b"function or variable", HALTED),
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
        COMMAND_FAILED,
        "a task of an srun failed",
        Next.MEND_ERROR,
        (b"Exited with",),
        rf"{FROM_SRUN}Exited with exit code",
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
