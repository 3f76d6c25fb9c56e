"""Public tickets of users whose job failed or waited, staged on real Slurm. Would `slurmkit why` have closed them?

The scenes are written for this project, after the tickets that they credit. What closes each is model-labelled: the
answer must show the cause somewhere, and its summary or next steps must have the remedy.

Run it as root from the top of the checkout: python -m benchmarks.why_tickets [--verbose]
"""

import re
import sys
from typing import NamedTuple

from benchmarks.goals import report
from tests.cluster import harness
from tests.cluster.asking_why import SLEEP, Scenes

SETUP = """cat >>/etc/slurm/slurm.conf <<CONF
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
MinJobAge=900
PriorityType=priority/multifactor
PartitionName=hourly Nodes=n2 DefaultTime=1
PartitionName=busy Nodes=n3
PartitionName=patched Nodes=n4
CONF"""
PREPARE = f"""{harness.ACCOUNTING}
sacctmgr -i add account lab; sacctmgr -i add user user1,user2 account=lab
mkdir /mnt/small; mount -t tmpfs -o size=64k,mode=1777 none /mnt/small
cd /tmp; echo 'int f(void) {{ return 0; }}' >f.c; echo 'int f(void); int main(void) {{ return f(); }}' >main.c
gcc -shared -o libheadnode.so f.c; gcc -o /usr/local/bin/solver main.c -L. -lheadnode; rm libheadnode.so
scontrol update nodename=n4 state=drain reason='kernel update'"""
NOISE = "seq -f 'launcher summary, line %g' 30 >&2"


class Ticket(NamedTuple):
    address: str  # on github.com
    options: str
    script: str
    cause: str
    remedy: str
    state: str = "COMPLETED|FAILED"


def says(*lines):
    """Bash that prints what a program would, where the lab lacks the program."""
    return "cat >&2 <<'END'\n" + "\n".join(lines) + "\nEND\n"


TICKETS = [
    Ticket("mknoxnv/ubuntu-slurm/issues/5", "-D /opt -o out -e err", "hostname", "not write to /opt", "--output"),
    Ticket("edsgard/geneiase/issues/1", "-D /home/usre1", "hostname", "/home/usre1 does not exist", "--chdir|mkdir"),
    Ticket(
        "desihub/desispec/issues/2744",
        "-n 4",
        f"srun -K bash -c '[ $SLURM_PROCID = 2 ] && kill -SEGV $$; sleep 20'\n{NOISE}\necho done",
        "SIGSEGV|Segmentation",
        "set -e",
    ),
    Ticket(
        "RobertsLab/resources/issues/858",
        "-c 4",
        "for i in 1 2 3; do (sleep 20; echo $i) & done\nsleep 1; echo 4",
        "background",
        "`wait`",
    ),
    Ticket("ArjunaCluster/ArjunaUsers/issues/207", "-p busy -t 5", "true", "ahead", "sprio|sshare", "Priority"),
    Ticket("ArjunaCluster/ArjunaUsers/issues/67", "-p patched", "true", "kernel update", "admins", "PENDING (?!None)"),
    Ticket("ArjunaCluster/ArjunaUsers/issues/230", "", "solver", r"libheadnode\.so", "(?i)library"),
    Ticket(
        "ArjunaCluster/ArjunaUsers/issues/160",
        "-n 4",
        "srun bash <<'RANK'\n"
        + says("Abort(1091087) on node 0 (rank 0 in comm 0): Fatal error in PMPI_Init: Other MPI error, error stack:")
        + f"{NOISE}; exit 15\nRANK",
        "PMPI_Init",
        "--mpi|mpirun",
    ),
    Ticket(
        "access-ci-org/Jetstream_Cluster/issues/18",
        "",
        "mpirun-of-the-site hostname\necho ended",
        "mpirun-of-the-site: command not found",
        "module|PATH",
    ),
    Ticket("idaholab/moose/issues/21125", "-n 1 -c 8", "mpirun.openmpi -n 8 true", "not enough slots", "--ntasks"),
    Ticket(
        "CosmoStat/shapepipe/issues/744",
        "",
        says(
            'The application appears to have been direct launched using "srun",',
            "but OMPI was not built with SLURM's PMI support and therefore cannot",
        )
        + f"{NOISE}; exit 1",
        "PMI support",
        "--mpi|mpirun",
    ),
    Ticket(
        "huggingface/accelerate/issues/1519",
        "--gres=gpu:1",
        says(
            "[rank3]: Traceback (most recent call last):",
            '[rank3]:   File "train.py", line 9, in <module>',
            "[rank3]: torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 64.00 MiB",
            "Traceback (most recent call last):",
            '  File "torchrun", line 8, in <module>',
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        )
        + f"{NOISE}; exit 1",
        "CUDA out of memory",
        "batch",
    ),
    Ticket(
        "conda/conda/issues/9193",
        "",
        says("CommandNotFoundError: Your shell has not been properly configured to use 'conda activate'.")
        + f"{NOISE}\npython -c 'import package_of_the_environment'",
        "conda activate",
        r"conda\.sh|shell\.bash hook",
    ),
    Ticket(
        "ai4d-iasc/trixie/issues/17",
        "",
        says("ModuleCmd_Load.c(213):ERROR:105: Unable to locate a modulefile for 'tools'") + "srun echo hello",
        "modulefile",
        "module (avail|spider)",
    ),
    Ticket(
        "marbl/canu/issues/237",
        "",
        says("gzip: stdout: Disk quota exceeded") + f"{NOISE}; exit 1",
        "quota exceeded",
        "quota",
    ),
    Ticket("marbl/canu/issues/1052", "-p hourly", "while :; do :; done", "time limit of 1 min", "--time=", "TIMEOUT"),
    Ticket("c3nl-neuraldynamics/c3nl_cluster/issues/20", "", "sh -c 'kill -9 $$'", "SIGKILL", "memory"),
    Ticket(
        "jade-hpc-gpu/jade-hpc-gpu.github.io/issues/196",
        "",
        "sh -c 'kill -BUS $$'\necho ended",
        "Bus error|SIGBUS",
        "/dev/shm|--exclude",
    ),
    Ticket(
        "shandley/hecatomb/issues/9",
        "-D /mnt/small",
        "for i in 1 2 3; do head -c 40k /dev/zero >sample$i; done 2>/dev/null; true",
        "is full",
        "(?i)free",
    ),
    Ticket(
        "ablab/spades/issues/1356",
        "",
        says("== Error ==  system call for: \"['assembler-core']\" finished abnormally, err code: -9")
        + f"{NOISE}; exit 1",
        "code: -9",
        "memory",
    ),
]


def closes(ticket, verdict):
    said = "\n".join([verdict["summary"], *verdict["next_steps"]])
    shown = "\n".join([said, *verdict["evidence"], *(verdict["output"] or {}).get("last_lines", ())])
    return bool(re.search(ticket.cause, shown) and re.search(ticket.remedy, said))


def main():
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(PREPARE, user="root")
        scenes = Scenes(cluster)
        for name in ("running", "ahead"):
            scenes.submit(name, "-p busy --exclusive -t 20", SLEEP, user="user2")
        for number, ticket in enumerate(TICKETS):
            script = cluster.write(f"{number}.sh", f"#!/bin/bash\n{ticket.script}\n")
            scenes.ids[ticket.address] = cluster.run(f"cd; sbatch --parsable {ticket.options} {script}").stdout.strip()
        still_open = 0
        for ticket in TICKETS:
            scenes.wait_until(ticket.address, ticket.state, 150)
            verdict = scenes.verdict(ticket.address)
            still_open += not closes(ticket, verdict)
            print("closed" if closes(ticket, verdict) else "OPEN  ", f"https://github.com/{ticket.address}")
            if "--verbose" in sys.argv:
                print(verdict["summary"], *verdict["next_steps"], *verdict["evidence"], sep="\n    ")
    print(f"{len(TICKETS) - still_open} of {len(TICKETS)} closed")
    return report(("of the tickets stay open", still_open / len(TICKETS), 0.1))


if __name__ == "__main__":
    sys.exit(main())
