import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.model.failure_messages import find_messages
from slurmkit.model.failures import FAILURES, TRACEBACK

SCRIPT = "/var/spool/slurmd/job00007/slurm_script"
EXAMPLES = {
    "gpu_memory": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "RuntimeError: CUDA error: out of memory",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes",
        "CUDA error at kernel.cu:12: out of memory",
    ],
    "no_gpu": ["RuntimeError: No CUDA GPUs are available"],
    "shared_memory": [
        "RuntimeError: DataLoader worker (pid 46794) is killed by signal: Bus error. It is possible that",
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "RuntimeError: unable to write to file </torch_12_34>: No space left on device (28)",
    ],
    "disk_full": [
        "OSError: [Errno 28] No space left on device",
        "OSError: [Errno 122] Disk quota exceeded: '/home/a/cache'",
        "gzip: stdout: Disk quota exceeded",
        "cp: error writing 'b': No space left on device",
        f"{SCRIPT}: line 3: echo: write error: No space left on device",
        "java.io.IOException: No space left on device",
        "Error: No space left on device (os error 28)",
    ],
    "allocation": [
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        'Exception in thread "main" java.lang.OutOfMemoryError: Java heap space',
        "  what():  std::bad_alloc",
        "Error: cannot allocate vector of size 7.5 Gb\nExecution halted",
    ],
    "mpi_launch": [
        "but OMPI was not built with SLURM's PMI support and therefore cannot",
        "*** An error occurred in MPI_Init_thread",
        "Abort(1091087) on node 0 (rank 0 in comm 0): Fatal error in PMPI_Init: Other MPI error, error stack:",
    ],
    "mpi_slots": ["There are not enough slots available in the system to satisfy the 8"],
    "lost_rank": ["torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients."],
    "modulefile": [
        "ERROR: Unable to locate a modulefile for 'gcc/99'",
        'Lmod has detected the following error: The following module(s) are unknown: "gcc/99"',
    ],
    "not_set_up": [f"{SCRIPT}: line 2: module: command not found", f"{SCRIPT}: 2: conda: not found"],
    "conda_hook": ["CondaError: Run 'conda init' before 'conda activate'"],
    "conda_environment": ["EnvironmentNameNotFound: Could not find conda environment: torch"],
    "library": [
        "./a.out: error while loading shared libraries: libx.so.1: cannot open shared object file: No such file",
        "ImportError: libGL.so.1: cannot open shared object file: No such file or directory",
        "vasp: /a/libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by vasp)",
        "ImportError: /a/libstdc++.so.6: version `CXXABI_1.3.9' not found",
    ],
    "old_glibc": [
        "ImportError: /lib64/libc.so.6: version `GLIBC_2.28' not found (required by /a/b.so)",
        "ImportError: /lib64/libc.so.6: version `GLIBC_2.14' not found",
    ],
    "package": [
        "ModuleNotFoundError: No module named 'x'",
        "python: Error while finding module specification for 'x.y' (ModuleNotFoundError: No module named 'x')",
        "Error in library(x) : there is no package called 'x'\nExecution halted",
    ],
    "interpreter": [f"{SCRIPT}: ./a.sh: /bin/bashh: bad interpreter: No such file or directory"],
    "directory": ["slurmstepd: error: couldn't chdir to `/a': No such file or directory: going to /tmp instead"],
    "slurm_fault": [
        "srun: error: Task launch for StepId=36.0 failed on node n1: Job credential expired",
        "slurmstepd: error: container_g_join failed: 7",
    ],
    "container": [
        "FATAL:   container creation failed: mount /a->/a error: mount source /a doesn't exist",
        "slurmstepd: error: pyxis: couldn't start container",
    ],
    "line_ends": [r"./a.sh: line 2: $'\r': command not found"],
    "srun_refused": ["srun: error: Unable to create step for job 7: More processors requested than permitted"],
    "not_bash": [
        f"{SCRIPT}: 2: source: not found",
        f'{SCRIPT}: 2: Syntax error: "(" unexpected',
        f"{SCRIPT}: 2: set: Illegal option -o pipefail",
    ],
    "not_found": [
        f"{SCRIPT}: line 2: solver: command not found",
        f"{SCRIPT}: 4: solver: not found",
        f"{SCRIPT}:4: command not found: solver",
        f"{SCRIPT}: line 2: cd: /no/where: No such file or directory",
        "slurmstepd-n1: error: execve(): solver: No such file or directory",
        "python: can't open file '/a/b.py': [Errno 2] No such file or directory",
    ],
    "not_executable": [
        "slurmstepd: error: execve(): ./a.out: Permission denied",
        f"{SCRIPT}: line 2: ./a.out: cannot execute binary file: Exec format error",
    ],
    "refused": [f"{SCRIPT}: line 2: ./a.out: Permission denied", f"{SCRIPT}: 2: cannot create /a: Permission denied"],
    "shell_error": [f"{SCRIPT}: line 9: syntax error: unexpected end of file", "a.sh: line 1: X: unbound variable"],
    "signal": [
        f"{SCRIPT}: line 9:  4727 Killed                  python a.py",
        f"{SCRIPT}: line 9: 4727 Segmentation fault      (core dumped) ./a.out",
        f"{SCRIPT}: line 9: 4727 Floating point exception(core dumped) ./a.out",
        f" 41%|####      | 41/100 [00:41<00:59,  1.00it/s]{SCRIPT}: line 9: 4727 Killed  python a.py",
        "Illegal instruction (core dumped)",
        "Killed",
        "srun: error: n1: tasks 0-3: Bus error (core dumped)",
    ],
    "main_guard": ["        An attempt has been made to start a new process before the"],
    "signal_in_child": [
        "xargs: python: terminated by signal 11",
        "mpirun noticed that process rank 1 with PID 0 on node n1 exited on signal 9 (Killed).",
        "prterun noticed that process rank 1 with PID 6474 on node n2 exited on\nsignal 11 (Segmentation fault).",
        "mpiexec.openmpi noticed that process rank 1 with PID 6474 on node a-long-name\nexited on signal 9 (Killed).",
        "subprocess.CalledProcessError: Command 'a' died with <Signals.SIGSEGV: 11>.",
        "E0102 api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 12) of binary: python",
    ],
    "arguments": ["train.py: error: unrecognized arguments: --lr 3", "a b: error: argument -n: invalid int value: 'x'"],
    "crash": [
        "SyntaxError: Missing parentheses in call to 'print'. Did you mean print(...)?",
        "IndentationError: expected an indented block after 'if' statement on line 1",
        'Exception in thread "main" java.lang.NullPointerException',
        "Error occurred during initialization of VM",
        "Error: Unable to access jarfile picard.jar",
        "# A fatal error has been detected by the Java Runtime Environment:",
        "forrtl: severe (174): SIGSEGV, segmentation fault occurred",
        "Fortran runtime error: End of file",
        "Program received signal SIGSEGV: Segmentation fault - invalid memory reference.",
        "ERROR STOP 1",
        "a.out: a.c:3: main: Assertion `n > 0' failed.",
        "ERROR: LoadError: UndefVarError: `x` not defined",
        "Error using load",
        "Unrecognized function or variable 'x'.",
        "thread 'main' panicked at src/main.rs:2:5:",
        "panic: runtime error: index out of range [5] with length 3",
        "fatal error: all goroutines are asleep - deadlock!",
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  vector::_M_range_check",
        "Error: object 'x' not found\nExecution halted",
    ],
    "mpi_failed": [
        "MPI_ABORT was invoked on rank 0 in communicator MPI_COMM_WORLD",
        "prterun detected that one or more processes exited with non-zero status,",
        "mpirun.openmpi detected that one or more processes exited with non-zero",
        "MPICH ERROR [Rank 1] [job id 7.0] [n1] - Abort(2695311) (rank 1 in comm 0): Fatal error in PMPI_Allreduce: x",
        "application called MPI_Abort(MPI_COMM_WORLD, 1) - process 0",
        "*** An error occurred in MPI_Recv",
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    ],
    "gave_up": [
        "make[1]: *** [Makefile:2: all] Error 1",
        "Exiting because a job execution failed. Look above for error message",
        "ERROR ~ Error executing process > 'ALIGN (1)'",
        "terminate called without an active exception",
    ],
    "logged_error": [
        "[36402] [2020-11-04 13:31:44.510] [GLnexus] [error] Failed to initialize database",
        "2026-01-01 10:00:00,123 - ERROR - no such sample",
    ],
    "srun_failed": ["srun: error: n1: task 0: Exited with exit code 1"],
    "error": ["ERROR: Lost atoms: original 9 current 8", "Error in f(x) : object 'y' not found"],
}
MENTIONS = [
    "Tip: if you see CUDA out of memory, lower the batch size",
    "WARNING: CUDA out of memory, retrying with a smaller batch",
    "checking for No space left on device errors: none",
    "note: the last run ended with: Disk quota exceeded",
    "+ grep 'No space left on device' log",
    "+ echo 'line 2: solver: command not found'",
    "Killed 3 mutants",
    "Aborted reads: 0",
    "Segmentation fault handler installed",
    "test_command_not_found PASSED",
    "optional plugin: not found",
    "12:30: cache entry: not found",
    "results.txt:12: key: not found in index",
    "    raise ModuleNotFoundError('No module named x')",
    "mean squared error: 0.5",
    "0 failed, exit code: 0",
    "failed attempts: 2, last exit code: 1",
    "make: [Makefile:2: clean] Error 1 (ignored)",
    "forrtl: warning (406): fort: (1): In call to F, an array temporary was created",
    "NOTE: invoking MPI_ABORT causes Open MPI to kill all MPI processes.",
    "[2026-01-01] [info] 0 lines with [error]",
    "checking that a SyntaxError: is raised",
]
UNCAUGHT = 'Traceback (most recent call last):\n  File "a.py", line 9, in <module>\n    main()\n{}\n'
CAUGHT = UNCAUGHT.replace("<module>", "try_a_batch")


def found(text):
    return [(message.failure, message.is_fatal) for message in find_messages(text.encode(), 7)]


@pytest.mark.parametrize("label", ["", " 3: ", "[rank3]: ", "[1,0]<stderr>:", "[2026-01-01T00:00:00.000] "])
@pytest.mark.parametrize("name", FAILURES)
def test_each_row_finds_its_examples(name, label):
    for line in EXAMPLES[name]:
        assert found(f"before\n{label}{line}\nafter\n") == [(FAILURES[name], FAILURES[name].is_fatal)], line


UNFINISHED = [" 12/100 [==>....] - ETA: 5s - loss: 0.4312", "Loading data... ", "Progress: 45%", "." * 5000]
DEATHS = [
    f"{SCRIPT}: line 5:  8777 Killed                  python train.py",
    "./run.sh: line 5:  8777 Segmentation fault      (core dumped) ./solver",
    "srun: error: n1: task 0: Killed",
]


@pytest.mark.parametrize("before", UNFINISHED, ids=lambda text: text[:9])
@pytest.mark.parametrize("line", DEATHS)
def test_a_death_is_found_after_an_unfinished_line(before, line):
    assert found(f"{before}{line}\ndone\n") == [(FAILURES["signal"], True)]


@pytest.mark.parametrize("line", MENTIONS)
def test_a_mention_accuses_nobody(line):
    assert found(f"{line}\n") == []


def test_an_exception_that_was_caught_is_not_fatal():
    full = EXAMPLES["gpu_memory"][0]
    assert found(UNCAUGHT.format("KeyError: 'a'")) == [(TRACEBACK, True)]
    assert found(CAUGHT.format("KeyError: 'a'")) == [(TRACEBACK, False)]
    assert found("ERROR:root:skipped\n" + UNCAUGHT.format("KeyError: 'a'")) == [(TRACEBACK, False)]
    assert found(CAUGHT.format(full) + UNCAUGHT.format("KeyError")) == [
        (FAILURES["gpu_memory"], False),
        (TRACEBACK, True),
    ]


def test_a_launchers_traceback_gives_way_to_its_programs():
    text = UNCAUGHT.format("ValueError: bad") + UNCAUGHT.format("torch.distributed.errors.ChildFailedError: ")
    assert [message.line for message in find_messages(text.encode(), 7)] == ["ValueError: bad"]


def test_another_jobs_line_and_one_from_a_profile_accuse_nobody():
    assert found(f"{SCRIPT.replace('7', '8')}: line 2: solver: command not found") == []
    assert found("/home/a/.bashrc: line 2: fortune: command not found") == [(FAILURES["not_found"], False)]


LINES = st.sampled_from([*itertools.chain(*EXAMPLES.values()), *MENTIONS, *UNCAUGHT.splitlines()]).map(str.encode)


@given(st.lists(LINES | st.binary(max_size=30), max_size=7), st.sampled_from([b"\n", b""]))
def test_any_text_gives_messages_that_are_in_it(lines, separator):
    text = separator.join(lines)
    for message in find_messages(text, 7):
        assert message.line in text[message.offset :].partition(b"\n")[0].decode(errors="replace")
