"""`exec --distributed --check`, with ranks on this machine."""

import os
import socket
import subprocess
import sys

import pytest

from slurmkit.context.master import try_port
from slurmkit.sizing.rank_check import Arrival, describe_missing
from tests.sizing.test_ranks import task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm's steps run on Linux")


def run_ranks(*environs, seconds=60):
    argv = [sys.executable, "-m", "slurmkit", "exec", "--distributed", f"--check-timeout={seconds}"]
    argv += ["printenv", "MASTER_PORT"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(argv, env=os.environ | environ, **pipes) for environ in environs]
    return [(*process.communicate(timeout=120), process.returncode) for process in processes]


def test_ranks_move_to_a_free_port_and_send_nothing_to_the_program_on_theirs():
    with socket.create_server(("", 0)) as other:
        taken = other.getsockname()[1]
        ends = run_ranks(*(task(rank, 1, 2, SLURM_STEP_RESV_PORTS=taken, MASTER_ADDR="127.0.0.1") for rank in (0, 1)))
        assert other.accept()[0].recv(100) == b""
    assert ends[0] == ends[1] and ends[0][1:] == ("", 0) and int(ends[0][0]) != taken
    assert try_port(int(ends[0][0]))


def test_a_missing_master_is_named():
    ((out, err, status),) = run_ranks(task(3, MASTER_ADDR="127.0.0.1", MASTER_PORT=try_port(0)), seconds=1)
    assert (out, status) == ("", 1) and "rank 3 on n2 did not reach rank 0 at 127.0.0.1" in err and "refused" in err


@pytest.mark.parametrize(
    ("second", "cause"), [({"RANK": 1}, "rank 1 is both on"), ({"WORLD_SIZE": 4}, "rank 2 on n3 counts 4 ranks")]
)
def test_ranks_that_disagree_do_not_start(second, cause):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": try_port(0)}
    others = [task(1, 3, 1, **shared)] if "RANK" in second else []
    ends = run_ranks(task(0, 3, 1, **shared), task(2, 3, 1, **shared, **second), *others)
    assert all((out, status) == ("", 1) and cause in err for out, err, status in ends)


def test_many_missing_ranks_are_named_briefly():
    arrived = {rank: Arrival(rank, 100_000, 2, f"n{rank // 2}") for rank in (0, 1, 2)}
    described = describe_missing(arrived, [f"n{number}" for number in range(50_000)])
    assert described == "ranks 3-99999 on n1, n2, n3, n4, n5, n6, n7, n8, n9, n10 and 49989 more"
