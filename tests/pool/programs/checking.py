"""What the programs in this folder share. Each is a script, as users write them: python PROGRAM.py WHERE

They run on a cluster too, which has no pytest.
"""

import os
import sys
import tempfile
import time
from contextlib import contextmanager

import slurmkit

WHERE = sys.argv[1] if sys.argv[1:] else "local"


@contextmanager
def pool_in_a_folder(workers=2, **options):
    """The folder is the working directory, and is shared by the nodes."""
    top = os.getcwd()
    with tempfile.TemporaryDirectory(dir=top) as folder:
        os.chdir(folder)
        try:
            with slurmkit.Executor(workers, where=WHERE, **options) as pool:
                yield pool
        finally:
            os.chdir(top)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not os.path.exists(path):
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.01)


@contextmanager
def held_up(pool):
    """What is submitted in this block starts only after it."""
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
        busy = [pool.submit(wait_for, f"{folder}/go") for _ in range(pool.max_workers)]
        try:
            yield
        finally:
            open(f"{folder}/go", "w").close()
            for future in busy:
                future.result()


def results(futures):
    return [future.result() for future in futures]


def same(got, expected):
    assert got == expected, f"got {got!r:.500}, and not {expected!r:.500}"


def refused(action, *words):
    try:
        got = action()
    except slurmkit.TransferError as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"it gave {got!r:.500}")
