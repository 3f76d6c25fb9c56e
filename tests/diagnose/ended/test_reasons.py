import pytest

from slurmkit.diagnose.ended.reasons import OWN_ERROR, REASONS, own_error
from tests.model.test_failure_messages import found

EXAMPLES = {
    "slurm": ["srun: error: Unable to create step for job 7: Zero Bytes were transmitted or received"],
    "submission": ["CommandError: 'sbatch: error: Batch job submission failed: Invalid feature specification'"],
    "interrupt": ["KeyboardInterrupt"],
    "no_command": ["Error: Listing of jobs failed (exit code 127);"],
    "gpu_memory": ["GPUassert: error, out of memory kernel.cu 12"],
    "gpu_fault": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"],
    "gpu_build": ["RuntimeError: CUDA error: no kernel image is available for execution on the device"],
    "gpu_number": ["RuntimeError: CUDA error: invalid device ordinal"],
    "no_gpu": [
        "Fatal: no compatible GPU was detected",
        "NotImplementedError: cannot find an accelerator. You need a GPU.",
    ],
    "disk_full": ["samtools sort: failed to write: No space left on device"],
    "killed": ["k=1119./graph.sh: line 41: 3668 Killed   graph -t 4", "BrokenProcessPool: terminated, error"],
    "threads": ["OpenBLAS blas_thread_init: pthread_create failed for thread 9 of 64"],
    "memory": ["OSError: [Errno 12] Cannot allocate memory", "EXITING: fatal error, not enough memory for sorting"],
    "open_files": ["OSError: [Errno 24] Too many open files: 'a'"],
    "file_system": ["OSError: [Errno 116] Stale file handle"],
    "lock": ["BlockingIOError: [Errno 11] Unable to open file (unable to lock file, errno = 11)"],
    "container": ["ERROR: Failed to pull singularity image"],
    "license": ["License checkout failed."],
    "display": ["_tkinter.TclError: no display name and no $DISPLAY environment variable"],
    "input": ["EOFError: EOF when reading a line"],
    "port": ["RuntimeError: The server socket has failed to listen. Address already in use"],
    "interconnect": ["ib_mlx5_log.c:145  UCX  ERROR Transport retry count exceeded"],
    "internet": ["urllib.error.URLError: <urlopen error [Errno 101] Network is unreachable>"],
    "versions": ["ImportError: /a/b.so: undefined symbol: _ZN2at"],
    "missing_name": [
        "AttributeError: module 'os' has no attribute 'makedir'",
        "ImportError: cannot import name 'lod' from 'utils'",
    ],
    "refused": ["PermissionError: [Errno 13] Permission denied: '/data'"],
    "missing_file": ["cp: cannot stat 'a': No such file or directory", "Error: input file a.fq does not exist"],
}
MENTIONS = [
    "WARNING: cannot open the cache, going on without it",
    "[info] 3 downloads failed and were repeated",
    "epoch 3, error: 0.25",
    "finished with no errors",
    "Error        1.099116765E+00",
    "Set the parameter aggregate to 0 to see all error messages",
    "9it [35:34,  7.00s/it]slurmstepd: error: ",
    "+ grep 'Permission denied' log",
    "    raise FileNotFoundError(path)",
    "/home/a/.bashrc: line 2: fortune: command not found",
    "srun: error: n1: task 0: Exited with exit code 1",
]


@pytest.mark.parametrize("name", REASONS)
def test_each_reason_is_found_in_its_examples(name):
    for line in EXAMPLES[name]:
        error = own_error(f"before\n{line}\nafter\n".encode(), "out")
        assert (error.line, error.failure.shows) == (line, REASONS[name].shows)


@pytest.mark.parametrize("line", MENTIONS)
def test_a_mention_is_no_error(line):
    assert own_error(f"{line}\n".encode(), "out") is None


def test_a_reasons_words_alone_accuse_nobody():
    assert (
        found("too many open files\nLicense checkout failed.\ncp: cannot stat 'a': No such file or directory\n") == []
    )


def test_a_known_reason_comes_before_a_later_error():
    assert own_error(b"cannot open a.fq\nstage 2 failed\n", "out").line == "cannot open a.fq"
    assert own_error(b"Fatal error: bad mesh\nstage 2 failed\n", "out").line == "Fatal error: bad mesh"
    error = own_error(b"stage 1 failed\ninvalid header in a.fq\nbye\n", "out")
    assert (error.line, error.failure) == ("invalid header in a.fq", OWN_ERROR)
