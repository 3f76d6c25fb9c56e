"""What a pool in a job does to the driver's own handling of signals. The job is only its variables."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
IN_A_STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURMD_NODENAME": "n1"}
PRELUDE = """import asyncio, faulthandler, os, signal, sys, threading, time
from slurmkit.pool.placements.driver_signals import GATHER_SECONDS, DriverSignals
warned = threading.Event()
def pool(): return DriverSignals(lambda *_: warned.set(), needs_a_step=False)
"""


def run(program):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + program]
    return subprocess.run(command, env=os.environ | IN_A_STEP, capture_output=True, text=True, timeout=60, check=False)


def test_a_driver_without_a_handler_survives_only_while_it_has_a_pool():
    done = run("""signals = pool()
signal.raise_signal(signal.SIGUSR1)
print(warned.wait(30), flush=True)
signals.close()
signal.raise_signal(signal.SIGUSR1)""")
    assert (done.stdout, done.returncode) == ("True\n", -signal.SIGUSR1)


def test_so_it_does_with_a_pool_of_another_thread_which_the_main_one_waits_for():
    done = run("""def work():
    pool()
    while signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGUSR1)
    print(warned.wait(30))
timer = threading.Timer(0.1, work)
timer.start()
timer.join()""")
    assert (done.stdout, done.returncode) == ("True\n", 0)


def test_a_forks_signal_is_its_own():
    done = run("""signals = pool()
if not (pid := os.fork()):
    signal.raise_signal(signal.SIGUSR1)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), warned.wait(2 * GATHER_SECONDS))""")
    assert done.stdout == f"{-signal.SIGUSR1} False\n"


def test_an_event_loop_gets_its_signals_during_a_pool_and_after_it():
    done = run("""async def main():
    caught = asyncio.Queue()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, caught.put_nowait, "caught")
    signals = pool()
    signal.raise_signal(signal.SIGUSR1)
    print(await caught.get(), warned.wait(30))
    await asyncio.to_thread(signals.close)
    signal.raise_signal(signal.SIGUSR1)
    print(await caught.get(), caught.qsize())
asyncio.run(main())""")
    assert done.stdout == "caught True\ncaught 0\n"


def test_a_handler_that_c_code_set_is_kept():
    done = run("faulthandler.register(signal.SIGUSR1); pool(); signal.raise_signal(signal.SIGUSR1)")
    assert done.returncode == 0 and "most recent call first" in done.stderr
