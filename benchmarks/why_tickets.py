"""Public tickets of users whose job failed or waited, staged on real Slurm. Would `slurmkit why` have closed them?

The scenes are written for this project, after the tickets that they credit. What closes each is model-labelled: the
answer must show the cause somewhere, and its summary or next steps must have the remedy.

There are three batches. docs/figures.md has the score of each before `why` was changed for it.

Run it as root from the top of the checkout: python -m benchmarks.why_tickets [first | second | third]... [--verbose]
"""

import re
import sys
import time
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
PartitionName=closed Nodes=n2 State=DOWN
PartitionName=patched Nodes=n4
CONF"""
ENFORCED = "printf '%s\\n' AccountingStorageEnforce=limits,qos AccountingStorageType"
PREPARE = f"""{harness.ACCOUNTING.replace("echo AccountingStorageType", ENFORCED)}
sacctmgr -i add qos cheap MaxTRESPerJob=billing=2; sacctmgr -i add account lab qos=normal,cheap defaultqos=normal
sacctmgr -i add account tight GrpJobs=1; sacctmgr -i add user user1,user2 account=lab,tight defaultaccount=lab
scontrol create reservation=repair start=now+60minutes duration=60 nodes=n2 users=root flags=maint
mkdir /mnt/late /mnt/small; mount -t tmpfs -o size=64k,mode=1777 none /mnt/small
cd /tmp; echo 'int f(void) {{ return 0; }}' >f.c; echo 'int f(void); int main(void) {{ return f(); }}' >main.c
gcc -shared -o libheadnode.so f.c; gcc -o /usr/local/bin/solver main.c -L. -lheadnode; rm libheadnode.so
scontrol update nodename=n4 state=drain reason='kernel update'"""
BASH = "#!/bin/bash\n"
WAITS = "PENDING (?!None)"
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


FIRST = [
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
        "`wait",
    ),
    Ticket("ArjunaCluster/ArjunaUsers/issues/207", "-p busy -t 5", "true", "ahead", "sprio|sshare", "Priority"),
    Ticket("ArjunaCluster/ArjunaUsers/issues/67", "-p patched", "true", "kernel update", "admins", WAITS),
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


def raises(exception):
    return says("Traceback (most recent call last):", '  File "main.py", line 9, in <module>', exception) + "exit 1"


def fails(*lines):
    return says(*lines) + "exit 1"


SECOND = [
    Ticket(
        "ArjunaCluster/ArjunaUsers/issues/139",
        "",
        """python -c 'import subprocess; subprocess.run("qbatch")'""",
        "qbatch",
        "PATH|module",
    ),
    Ticket("ArjunaCluster/ArjunaUsers/issues/137", "", "kill -9 $$", "SIGKILL", "admins"),
    Ticket("ArjunaCluster/ArjunaUsers/issues/21", "", "#!/home/user1/gone/python", "execve", "#! line"),
    Ticket(
        "ArjunaCluster/ArjunaUsers/issues/123",
        "",
        fails("slurmstepd: error: container_g_join failed: 119383"),
        "container_g_join",
        "admins",
    ),
    Ticket("marbits-icm/marbits-public/issues/132", "-o /mnt/late/out", "true", "could not open", "nodes"),
    Ticket(
        "PacificBiosciences/FALCON/issues/707",
        "",
        says("2020-04-13 11:31:50,050 - root - ERROR - Was waiting for '../reads.fofn'") + f"{NOISE}; exit 1",
        "reads.fofn",
        "Mend|path",
    ),
    Ticket(
        "marbl/verkko/issues/295",
        "",
        f"""echo 'sh -c "kill -9 \\$\\$"; :' >graph.sh\nprintf 'try k=1119' >&2; bash ./graph.sh; {NOISE}; exit 1""",
        "Killed",
        "memory",
    ),
    Ticket("jade-hpc-gpu/jade-hpc-gpu.github.io/issues/136", "", "seq 50; sh -c 'kill -9 $$'", "Killed", "memory"),
    Ticket(
        "ComparativeGenomicsToolkit/cactus/issues/843",
        "",
        raises("FileNotFoundError: [Errno 2] No such file or directory: 'scontrol'"),
        "scontrol",
        "PATH|container",
    ),
    Ticket(
        "harvardinformatics/cactus-snakemake/issues/11",
        "",
        says("FATAL:   container creation failed: mount /buffer->/buffer error: mount source /buffer doesn't exist")
        + f"{NOISE}; exit 1",
        "mount source",
        "(?i)bind",
    ),
    Ticket(
        "areal-project/AReaL/issues/328",
        "",
        fails("FATAL:   While checking container encryption: could not open image /python3: no such file or directory"),
        "could not open image",
        "(?i)path of (the|its) image|image's path",
    ),
    Ticket(
        "JuliaParallel/ClusterManagers.jl/issues/164",
        "",
        says(
            "ERROR: LoadError: TaskFailedException",
            "    nested task error: IOError: could not spawn `srun -n 2 julia`: no such file or directory (ENOENT)",
        )
        + f"{NOISE}; exit 1",
        "could not spawn",
        "PATH|container",
    ),
    Ticket(
        "uabrc/uabrc.github.io/issues/207",
        "-t 1 --mem=100M",
        "python -c 'import time; data = bytes([1]) * 88_000_000; time.sleep(900)'",
        "memory",
        "more memory",
        "TIMEOUT",
    ),
    Ticket(
        "ai4d-iasc/trixie/issues/58",
        "",
        fails("srun: error: Task launch for 36.0 failed on node n1: Job credential expired"),
        "credential expired",
        "admins",
    ),
    Ticket(
        "PrincetonUniversity/multi_gpu_training/issues/3", "-t 20 -N 2", f"srun {SLEEP}", "idle", "waits for", "RUNNING"
    ),
    Ticket(
        "SeisSol/SeisSol/issues/215",
        "",
        says("Assertion failed in file nemesis/netmod/tcp/socksm.c at line 2988: (it_plfd->revents & POLLERR) == 0")
        + f"{NOISE}; exit 1",
        "socksm",
        "rank that failed|reach each other",
    ),
    Ticket(
        "SmileiPIC/Smilei/issues/96",
        "",
        "srun bash <<'RANK'\n"
        + fails(
            "Assertion failed in file nemesis/netmod/dapl/dapl_poll_ud.c at line 478: 0",
            "internal ABORT - process 0",
        )
        + "\nRANK",
        "dapl",
        "reach each other|admins",
    ),
    Ticket(
        "gafusion/gacode/issues/449",
        "",
        fails("srun: error: Unable to create step for job 7: Zero Bytes were transmitted or received"),
        "Zero Bytes",
        "admins",
    ),
    Ticket(
        "DataBiosphere/toil/issues/4706",
        "-t 1",
        "while :; do seq 300000 >/dev/null; sleep 0.05; done",
        "time limit",
        "--time=",
        "TIMEOUT",
    ),
    Ticket(
        "nf-core/eager/issues/68",
        "",
        says(
            "ERROR ~ Error executing process > 'fastqc (1)'",
            "Command exit status:",
            "  127",
            "Command error:",
            "  .command.sh: line 2: fastqc: command not found",
        )
        + f"{NOISE}; exit 1",
        "fastqc: command not found",
        "module|PATH",
    ),
]
THIRD = [
    Ticket("RobertsLab/resources/issues/2199", "-p hourly -t 600", "true", "maintenance", "shorten", "Avail|Reserv"),
    Ticket(
        "RobertsLab/resources/issues/2094", "-A tight", "true", "allowed 1 running job", "have ended", "AssocGrpJobs"
    ),
    Ticket(
        "jade-hpc-gpu/jade-hpc-gpu.github.io/issues/118", "-q cheap -c 4", "true", "billing", "again with", "QOSMax"
    ),
    Ticket("BSC-ES/autosubmit/issues/308", "-p closed -t 5", "true", "closed is DOWN", "admins|batch", WAITS),
    Ticket("lyulyul/shine-cluster/issues/170", "-p busy -w n3 -t 5", "true", "ahead|free", "sprio|start", WAITS),
    Ticket("reframe-hpc/reframe/issues/2411", "-w n3 -t 5", "true", "ahead|free", "sprio|--nodelist", WAITS),
    Ticket(
        "DataBiosphere/toil/issues/5177",
        "-t 2 --signal=B:INT@60",
        "exec python -c 'import signal, time; signal.signal(2, signal.default_int_handler); time.sleep(900)'",
        "--signal",
        "more time",
    ),
    Ticket("nipreps/fmriprep/issues/2043", "-t 1", f"echo finished; {SLEEP}", "idle", "waited for", "TIMEOUT"),
    Ticket(
        "USCbiostats/slurmR/issues/29",
        "",
        fails(
            "Slurm accounting storage is disabled",
            "Error: An error has occurred when calling `silent_system2`:",
            "Execution halted",
        ),
        "storage is disabled",
        "admins",
    ),
    Ticket(
        "mlr-org/batchtools/issues/230",
        "",
        fails("Error: Listing of jobs failed (exit code 127);", "command not found", "Execution halted"),
        "not found",
        "PATH|module",
    ),
    Ticket(
        "JuliaParallel/ClusterManagers.jl/issues/140",
        "-a 1",
        fails("ERROR: LoadError: TaskFailedException:", "IOError: unlink: no such file or directory (ENOENT)"),
        "unlink",
        "(?i)each (job|task) its own|other tasks",
    ),
    Ticket(
        "scalableminds/webknossos-libs/issues/1237",
        "-t 20",
        says(
            "Exception in thread Thread-3:",
            "Traceback (most recent call last):",
            '  File "threading.py", line 9, in _bootstrap_inner',
            "tools.CommandError: 'sbatch: error: Batch job submission failed: Invalid feature specification'",
        )
        + SLEEP,
        "Invalid feature",
        "Mend|sbatch's",
        "RUNNING",
    ),
    Ticket(
        "nanoporetech/dorado/issues/356",
        "-t 1",
        says("[2023-09-02 10:00:00.000] [error] The model is for another sample rate") + SLEEP,
        "sample rate",
        "Mend",
        "TIMEOUT",
    ),
    Ticket(
        "lanl/PyBNF/issues/118",
        "--mem=1G",
        'echo "slurmstepd: error: Detected 2 oom-kill event(s) in step $SLURM_JOB_ID.batch cgroup."; exit 1',
        "out of memory",
        "--mem=",
    ),
    Ticket(
        "nextflow-io/nextflow/issues/5932",
        "--mem=1G",
        'srun true; echo "slurmstepd: error: Detected 1 oom_kill event in StepId=$SLURM_JOB_ID.0."; exit 1',
        "out of memory",
        "--mem=",
    ),
    Ticket(
        "chaos/slurm/issues/65",
        "",
        says("slurmstepd: Exceeded step memory limit at some point."),
        "memory limit",
        "more memory",
    ),
    Ticket("ArjunaCluster/ArjunaUsers/issues/48", "", "srun sh -c 'kill -9 $$'", "SIGKILL", "more memory"),
    Ticket(
        "flux-framework/flux-core/issues/5218",
        "",
        "echo true >bare; chmod +x bare; srun ./bare",
        "Exec format",
        "#! line",
    ),
    Ticket(
        "ComputationalRadiationPhysics/picongpu/issues/198",
        "",
        "srun true; srun pkill -x absent; true",
        r"\(pkill\)",
        "nothing needs to change|meant to fail",
    ),
    Ticket(
        "aidenlab/juicer/issues/207", "", "no-host n1; [ $? -eq ]; exit 1", "no-host: command not found", "module|PATH"
    ),
]
BATCHES = {"first": FIRST, "second": SECOND, "third": THIRD}


def closes(ticket, verdict):
    said = "\n".join([verdict["summary"], *verdict["next_steps"]])
    shown = "\n".join([said, *verdict["evidence"], *(verdict["output"] or {}).get("last_lines", ())])
    return bool(re.search(ticket.cause, shown) and re.search(ticket.remedy, said))


def main():
    tickets = [ticket for name in [name for name in sys.argv if name in BATCHES] or BATCHES for ticket in BATCHES[name]]
    with harness.start(harness.WITH_ACCOUNTING, "wide", SETUP) as cluster:
        cluster.run(PREPARE, user="root")
        scenes = Scenes(cluster)
        for name in ("running", "ahead"):
            scenes.submit(name, "-p busy --exclusive -t 20", SLEEP, user="user2")
        scenes.submit("colleague", "-A tight -w n1 -t 20", SLEEP, user="user2")
        for number, ticket in enumerate(tickets):
            script = cluster.write(f"{number}.sh", f"{'' if ticket.script[:2] == '#!' else BASH}{ticket.script}\n")
            scenes.ids[ticket.address] = cluster.run(f"cd; sbatch --parsable {ticket.options} {script}").stdout.strip()
        time.sleep(70)  # so that a hang shows
        cluster.run("chmod 777 /mnt/late", user="root")  # as if only the node had lacked it
        still_open = 0
        for ticket in tickets:
            scenes.wait_until(ticket.address, ticket.state, 150)
            verdict = scenes.verdict(ticket.address)
            still_open += not closes(ticket, verdict)
            print("closed" if closes(ticket, verdict) else "OPEN  ", f"https://github.com/{ticket.address}")
            if "--verbose" in sys.argv:
                print(verdict["summary"], *verdict["next_steps"], *verdict["evidence"], sep="\n    ")
    print(f"{len(tickets) - still_open} of {len(tickets)} closed")
    return report(("of the tickets stay open", still_open / len(tickets), 0.1))


if __name__ == "__main__":
    sys.exit(main())
