"""ranks() and --distributed on imitated variables. tests/cluster/test_ranks.py has real steps."""

import os
import pickle
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.context import Variables, find_place
from slurmkit.host import Host
from slurmkit.sizing.ranks import VARIABLES, Launch
from tests.command import run_slurmkit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm's steps run on Linux")


def task(rank=0, nodes=2, each=2, **more):
    """The variables of a task of a step on nodes n1 and up."""
    node = rank // each
    variables = {
        "JOB_ID": 7,
        "STEP_ID": 0,
        "PROCID": rank,
        "LOCALID": rank % each,
        "NODEID": node,
        "GTIDS": ",".join(str(node * each + local) for local in range(each)),
        "STEP_NUM_TASKS": nodes * each,
        "STEP_NUM_NODES": nodes,
        "STEP_NODELIST": f"n[1-{nodes}]",
        "STEP_TASKS_PER_NODE": f"{each}(x{nodes})",
        "CPUS_ON_NODE": each,
        "CONF": os.devnull,
    }
    named = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return named | {"SLURMD_NODENAME": f"n{node + 1}"} | {name: str(value) for name, value in more.items()}


def launch(environ, root="/no/such/root"):
    return Launch(find_place(Variables(environ), Host(str(root))))


def test_outside_a_job_there_is_one_rank_on_a_free_port_that_stays():
    found = slurmkit.ranks()
    assert (found.rank, found.world_size, found.local_rank, found.nodes, found.master_addr) == (0, 1, 0, 1, "127.0.0.1")
    with socket.create_server(("", found.master_port)):
        assert slurmkit.ranks() == found == pickle.loads(pickle.dumps(found))
    program = "import os, slurmkit; print(slurmkit.ranks().master_port == int(os.environ['MASTER_PORT']))"
    assert run_slurmkit("exec", "--distributed", "--", sys.executable, "-c", program).stdout == "True\n"


def test_a_step_of_4096_nodes():
    found = launch(task(4095 * 8 + 3, 4096, 8)).ranks
    assert list(found.to_dict().values())[:7] == [32763, 32768, 3, 8, 4095, 4096, "n1"]


def test_near_jobs_steps_and_runs_never_share_a_port():
    ports = [
        launch(task(SLURM_JOB_ID=job, SLURM_STEP_ID=step, SLURM_RESTART_COUNT=run)).ranks.master_port
        for job in range(9_999_990, 10_000_020)
        for run in range(3)
        for step in range(0, 90, 11)
    ]
    assert len(set(ports)) == len(ports)


def test_no_two_sruns_of_a_machine_share_a_port_on_it():
    ports = [launch(task(0, 1, SLURM_SRUN_COMM_PORT=port)).ranks.master_port for port in range(32769, 46884, 14)]
    assert len(set(ports)) == len(ports) and max(ports) < launch(task()).ranks.master_port < 29400


@pytest.mark.parametrize(("reserved", "port"), [("12000", 12000), ("12000-12004", 12001), ("12099,12000-12001", 12099)])
def test_a_reserved_port(reserved, port):
    assert launch(task(SLURM_STEP_RESV_PORTS=reserved)).ranks.master_port == port


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1, 0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "3", "SLURM_GPUS_PER_TASK": 1}, [0, 0, 0, 0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_TRES_BIND": "gres/gpu:per_task:2"}, [0, 0, 0, 0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_TRES_BIND": "gres/gpu:verbose,mask_gpu:0xC,3"}, [0, 0, 1, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3, 2, 3]),  # the user's list has other jobs' GPUs
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, [None] * 4),
        ({"CUDA_VISIBLE_DEVICES": ""}, [None] * 4),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, [0, 1, 0, 1]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, [0, 0, 0, 0]),
        ({}, [2, 3, 2, 3]),
    ],
)
def test_the_gpu_is_one_that_was_granted(tmp_path, variables, gpus):
    (tmp_path / "dev").mkdir()
    for card in range(4):
        (tmp_path / f"dev/nvidia{card}").touch()
    granted = {"SLURM_GPUS_ON_NODE": 2, "SLURM_STEP_GPUS": "2,3"}
    found = [launch(task(rank, 1, 4, **granted, **variables), tmp_path) for rank in range(4)]
    assert [one.ranks.gpu for one in found] == gpus
    assert [one.variables()["LOCAL_RANK"] for one in found] == [
        str(rank if gpu is None else gpu) for rank, gpu in enumerate(gpus)
    ]


def test_tasks_that_alternate_between_sockets_use_each_of_their_closest_gpus(tmp_path):
    for cpu in range(4):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu // 2}\n")
    bound = {"SLURM_TRES_BIND": "gres/gpu:closest", "SLURM_CPU_BIND_LIST": "0x1,0x4,0x2,0x8"}
    tasks = [task(rank, 1, 4, SLURM_GPUS_ON_NODE=4, CUDA_VISIBLE_DEVICES="0,1", **bound) for rank in range(4)]
    assert [launch(environ, tmp_path).ranks.gpu for environ in tasks] == [0, 0, 1, 1]


def test_torchruns_values_stay_even_where_they_equal_ours():
    outer = task(1, 2, 1, SLURM_GPUS_ON_NODE=2, CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK=2)
    outer |= launch(outer).variables()
    torchruns = dict(zip(VARIABLES.values(), ["3", "4", "1", "2", "1", "2", "n1", outer["MASTER_PORT"]]))
    inner = launch(outer | torchruns | {"TORCHELASTIC_RUN_ID": "none"})
    assert list(map(str, inner.ranks.to_dict().values())) == [*torchruns.values(), "1"]
    assert not (inner.errors or inner.remarks or inner.variables().keys() & torchruns)


def test_the_program_sees_its_true_local_rank_beside_the_device():
    outer = task(3, SLURM_GPUS_ON_NODE=2, CUDA_VISIBLE_DEVICES="1")
    outer |= launch(outer).variables()
    assert (outer["LOCAL_RANK"], launch(outer).ranks.local_rank) == ("0", 1)


def test_our_local_world_size_does_not_divide_a_later_step():
    os.environ.update(launch(task(0, 1, 4)).variables() | task(0, 1, 1, SLURM_CPUS_ON_NODE=64))
    assert "ranks" not in str(slurmkit.explain())


def test_an_empty_value_is_replaced_and_a_malformed_one_is_refused():
    assert launch(task(MASTER_ADDR="")).variables()["MASTER_ADDR"] == "n1"
    for variables, cause in (({"MASTER_PORT": "1x"}, "MASTER_PORT='1x'"), ({"RANK": "4"}, "rank 4 does not fit 4")):
        done = run_slurmkit("exec", "--distributed", "--", "echo", "ran", env=os.environ | task(**variables))
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize("lost", ["SLURM_PROCID", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS"])
def test_a_task_without_its_variables_says_so(lost):
    os.environ.update({name: value for name, value in task(3).items() if name != lost})
    with pytest.warns(RuntimeWarning, match=lost):
        slurmkit.ranks()
    done = run_slurmkit("env", "--distributed")
    assert (done.returncode, done.stdout) == (2, "(exit 2)\n") and lost in done.stderr


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"MASTER_ADDR": "localhost"}, "on each node is that node itself"),
        ({"MASTER_ADDR": "n2", "SLURM_JOB_NODELIST": "n[1-2]"}, "though rank 0 is on n1"),
        ({"MASTER_ADDR": "n1:29500"}, "is no address"),
        ({"GROUP_RANK": 1}, "kept your GROUP_RANK=1, though srun gave 0"),
        ({"LOCAL_WORLD_SIZE": 1}, "kept your LOCAL_WORLD_SIZE=1, though srun gave 2"),
    ],
)
def test_a_value_of_the_users_that_cannot_be_right_is_named(variables, words):
    found = launch(task(**variables))
    assert words in "".join(found.errors + found.remarks)


@pytest.mark.parametrize("address", ["n1", "n1-ib", "10.0.0.1", "fd00::1"])
def test_a_master_of_the_users_that_may_be_right_gets_no_remark(address):
    found = launch(task(MASTER_ADDR=address, SLURM_JOB_NODELIST="n[1-2]"))
    assert (found.ranks.master_addr, found.errors, found.remarks) == (address, [], [])


def test_values_that_stand_in_for_lost_variables_get_no_remark():
    found = launch(task(3, SLURM_PROCID="", RANK=3, WORLD_SIZE=4, LOCAL_RANK=1, MASTER_ADDR="n1"))
    assert (found.ranks.rank, found.errors, found.remarks) == (3, [], [])


def test_the_named_master_is_node_0():
    found = launch(task(2, 3, 1, SLURM_DISTRIBUTION="arbitrary", SLURM_PROCID=0, MASTER_ADDR="n3"))
    assert (found.ranks.rank, found.ranks.node_rank) == (0, 0)


def test_the_components_of_a_job_have_one_port_whichever_id_they_are_given():
    groups = {"SLURM_JOB_ID_HET_GROUP_0": 7, "SLURM_JOB_ID_HET_GROUP_1": 8}
    first, second = launch(task(0, **groups)), launch(task(2, SLURM_JOB_ID=8, **groups))
    assert (first.ranks.master_port, first.name) == (second.ranks.master_port, second.name)


def test_a_hostfile_that_has_changed_is_not_believed(tmp_path):
    environ = task(2, 3, 1, SLURM_DISTRIBUTION="arbitrary", SLURM_HOSTFILE=tmp_path / "hosts")
    (tmp_path / "hosts").write_text("# order\nn2*2\r\nn3\n")
    assert (launch(environ).ranks.master_addr, launch(environ).errors) == ("n2", [])
    (tmp_path / "hosts").write_text("n3\nn1\nn2\n")
    assert "SLURM_HOSTFILE" in launch(environ).errors[0]


def test_the_master_is_named_by_the_address_in_an_included_file(tmp_path):
    (tmp_path / "etc/slurm").mkdir(parents=True)
    (tmp_path / "etc/slurm/slurm.conf").write_text("ClusterName=Big\nInclude %c.conf\ninclude slurm.conf.none")
    (tmp_path / "etc/slurm/big.conf").write_text("NodeName=n[0-3] NodeAddr=10.0.0.[10-13]")
    assert launch(task(3), tmp_path).ranks.master_addr == "10.0.0.11"


def test_a_taken_port_is_an_error_in_rank_0():
    with socket.create_server(("", 0)) as other:
        environ = os.environ | task(SLURM_STEP_RESV_PORTS=other.getsockname()[1])
        done = run_slurmkit("exec", "--distributed", "--", "echo", "ran", env=environ)
    assert (done.returncode, done.stdout) == (2, "") and "another program has port" in done.stderr


def test_a_taken_port_of_the_users_stays_and_is_named_unless_torchrun_holds_it():
    with socket.create_server(("", 0)) as other:
        environ = os.environ | task(MASTER_PORT=other.getsockname()[1])
        done = run_slurmkit("exec", "--distributed", "--", "echo", "ran", env=environ)
        assert done.stdout == "ran\n" and "kept your MASTER_PORT, though another program has" in done.stderr
        done = run_slurmkit("exec", "--distributed", "--check", "echo", env=environ | {"TORCHELASTIC_RUN_ID": "none"})
        assert (done.returncode, done.stderr) == (0, "")


def test_env_prints_text_as_text(tmp_path):
    environ = os.environ | task(2, SLURM_STEP_NODELIST="$(>made)'`,n2")
    script = f'eval "$({sys.executable} -m slurmkit env --distributed)"; echo "$MASTER_ADDR $RANK $OMP_NUM_THREADS"'
    done = subprocess.run(["sh", "-c", script], env=environ, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "$(>made)'` 2 1\n" and not list(tmp_path.iterdir())


def test_it_loads_nothing_slow():
    program = (
        "import sys; before = set(sys.modules); import slurmkit; slurmkit.ranks(); print(*set(sys.modules) - before)"
    )
    environ = os.environ | task(3, SLURM_GPUS_ON_NODE=2, PYTHONPATH=os.path.dirname(slurmkit.__path__[0]))
    loaded = subprocess.check_output([sys.executable, "-S", "-c", program], env=environ, text=True).split()
    assert not {"re", "typing", "collections", "enum", "socket", "subprocess"} & set(loaded)


NAMES = [*task(), *VARIABLES.values(), "SLURM_DISTRIBUTION", "SLURM_TRES_BIND", "SLURM_STEP_RESV_PORTS", "PMI_SIZE"]
VALUES = st.sampled_from(["arbitrary", "gpu:mask_gpu:*", "gpu:closest", "n[", "0", "3"]) | st.text("n019[]-,(x) *")


@given(st.dictionaries(st.sampled_from(NAMES), VALUES))
def test_no_variable_makes_it_fail(damage):
    found = launch(task(3, 3, SLURM_GPUS_ON_NODE=2) | damage)
    assert found.errors or 0 <= found.ranks.rank < found.ranks.world_size
    assert found.errors or 0 < found.ranks.master_port < 65536
