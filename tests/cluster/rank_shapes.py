"""Generated jobs and steps for `ranks()`, and a site at which only rank 0's own node has the master's address."""

import json
import random
from typing import NamedTuple

NODES, GPUS = ["n1", "n2", "n3", "n4"], 4
# Open MPI 5 wants an interface that is not loopback. It leads nowhere.
SITE = """echo 127.0.0.1 localhost login >/etc/hosts
for n in 1 2 3 4; do echo 127.0.1.$n n$n >>/etc/hosts; done
for gpu in 2 3; do mknod -m 666 /dev/nvidia$gpu c 240 $gpu; done
echo 'Name=gpu File=/dev/nvidia[0-3]' >/etc/slurm/gres.conf
sed -i 's/NodeAddr=127.0.0.1/NodeAddr=127.0.1.[1-4]/; s/Gres=gpu:2/Gres=gpu:4/' /etc/slurm/slurm.conf
ip link add d0 type veth peer name d1 2>/dev/null || ip tuntap add d0 mode tap
ip addr add 10.9.9.1/24 dev d0 && ip link set d0 up && { ip link set d1 up 2>/dev/null || true; }
"""
NO_RESERVED_PORTS = "sed -i /^MpiParams/d /etc/slurm/slurm.conf"
# It meets by torchrun's variables alone. Rank 0 writes what each rank had into the folder $SEEN.
MEET = """#!/opt/venv/bin/python
import json, os, socket, time
import slurmkit
env = os.environ
mine = {"host": socket.gethostname(), "environ": dict(env), "ranks": slurmkit.ranks().to_dict()}
port, deadline = int(env["MASTER_PORT"]), time.monotonic() + 60
if env["RANK"] == "0":
    server = socket.create_server((socket.gethostname(), port))
    server.settimeout(60)
    others = [json.load(server.accept()[0].makefile()) for _ in range(int(env["WORLD_SIZE"]) - 1)]
    time.sleep(float(env.get("HOLD", 0)))
    with open(f"{env['SEEN']}/{port}-{os.getpid()}", "w") as file:
        json.dump([mine, *others], file)
else:
    while (client := socket.socket()).connect_ex((env["MASTER_ADDR"], port)):
        assert time.monotonic() < deadline, "no master"
        time.sleep(0.1)
    client.sendall(json.dumps(mine).encode())
"""
PROGRAM = "slurmkit exec --distributed -- meet"


class Shape(NamedTuple):
    kind: str
    job: str
    body: str
    tasks: int
    has_gpus: bool = False
    keeps_numbers: bool = True  # whether a task's rank is its SLURM_PROCID


def _nodes(draw, least, most=4):
    return draw.sample(NODES, draw.randint(least, most))


def _even(draw):
    nodes, each = _nodes(draw, 1, 3), draw.randint(1, 2)
    return f"-w {','.join(nodes)} --ntasks-per-node={each}", f"srun {PROGRAM}", len(nodes) * each


def _uneven(draw):
    nodes = draw.randint(2, 3)
    tasks, order = nodes + draw.randint(1, nodes - 1), draw.choice(["block", "cyclic", "plane=2", "cyclic:block"])
    return f"-N{nodes} -n{tasks * 2}", f"srun -N{nodes} -n{tasks} -m {order} {PROGRAM}", tasks


def _some_nodes(draw):
    nodes = draw.sample(NODES[1:], draw.randint(1, 3))
    return "-N4 -n8", f"srun -w {','.join(nodes)} -N{len(nodes)} -n{len(nodes) + 1} {PROGRAM}", len(nodes) + 1


def _order(draw):
    nodes = _nodes(draw, 2)
    nodes.sort(reverse=True)
    return [*nodes, draw.choice(nodes)]


def _hostfile(draw):
    order = _order(draw)
    step = f"SLURM_HOSTFILE=$SEEN.hosts srun -m arbitrary -n{len(order)}"
    return "-N4 -n8", f"printf '%s\\n' {' '.join(order)} >$SEEN.hosts; {step} {PROGRAM}", len(order)


def _listed(draw):
    order = _order(draw)
    step = f"srun -m arbitrary -w {','.join(order)} -n{len(order)}"
    return "-N4 -n8", f"{step} {PROGRAM}", len(order), False, len(set(order)) == 2


def _heterogeneous(draw):
    nodes, counts = draw.sample(NODES, 3), [draw.randint(1, 2) for _ in range(3)]
    job = " : ".join(f"-N1 -w {node} -n{count}" for node, count in zip(nodes, counts))
    groups = draw.choice([(0, 1, 2), (0, 1, 2), (1, 2), (2,)])
    return job, f"srun --het-group={','.join(map(str, groups))} {PROGRAM}", sum(counts[group] for group in groups)


GPU_REQUESTS = [
    ("--ntasks-per-node=2 --gres=gpu:2", "", 2),
    ("--ntasks-per-node=2 --gpus-per-task=1", "", 2),
    ("--ntasks-per-node=2 --gpus-per-task=2", "", 2),
    ("--ntasks-per-node=3 --gpus-per-node=2", "", 3),
    ("--ntasks-per-node=1 --gpus-per-node=3", "", 1),
    ("--ntasks-per-node=2 --gres=gpu:4", "--gpu-bind=map_gpu:3,1", 2),
    ("--ntasks-per-node=3 --gres=gpu:4", "--gpu-bind=mask_gpu:0x3,0xc", 3),
    ("--ntasks-per-node=2 --gres=gpu:2", "--gpu-bind=single:1", 2),
    ("--ntasks-per-node=2 --gres=gpu:2", "--gpu-bind=closest", 2),
]


def _gpus(draw, request):
    (job, binding, each), nodes = request, draw.randint(1, 2)
    return f"-N{nodes} {job}", f"srun {binding} {PROGRAM}", nodes * each, True


def _mpirun(draw, launcher):
    nodes = sorted(_nodes(draw, 2, 3) if draw.random() < 0.8 else _nodes(draw, 1, 1))
    job = f"-w {','.join(nodes)} --ntasks-per-node=2 --gres=gpu:2"
    return job, f"{launcher} {PROGRAM}", len(nodes) * 2, True, False


def generate(seed):
    """One shape of each kind, and one for each way of asking for GPUs."""
    draw = random.Random(seed)
    kinds = {
        "even": _even,
        "uneven": _uneven,
        "some nodes": _some_nodes,
        "hostfile": _hostfile,
        "listed nodes": _listed,
        "heterogeneous": _heterogeneous,
    }
    return [
        *(Shape(kind, *make(draw)) for kind, make in kinds.items()),
        *(Shape("GPUs", *_gpus(draw, request)) for request in GPU_REQUESTS),
        Shape("mpirun", *_mpirun(draw, "mpirun.mpich")),
        Shape("mpirun", *_mpirun(draw, "mpirun.openmpi --bind-to none")),
        Shape("no srun", "-N2 -n4", PROGRAM, 1),
    ]


def meetings(cluster, submission, body):
    """Run a job, and return what the ranks of each of its meetings had, with all that the job printed."""
    seen = cluster.folder / f"seen{len(list(cluster.folder.glob('seen*')))}"
    seen.mkdir()
    seen.chmod(0o777)
    printed = cluster.job(submission, f"export SEEN=/job/{seen.name}\n{body}", timeout=240)
    return [json.loads(path.read_text()) for path in sorted(seen.iterdir())], printed


def devices_of(task):
    """The node's GPUs that a task reaches as devices 0, 1 and so on."""
    return list(filter(str.isdigit, task["environ"].get("CUDA_VISIBLE_DEVICES", "").split(",")))
