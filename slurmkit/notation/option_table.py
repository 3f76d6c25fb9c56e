"""Every option of sbatch, salloc and srun, by release. tests/cluster/test_options.py holds it to real Slurm."""

# Each row is: commands, the first release that has the options, the first that lacks them, and the options.
# `c|name` has a short letter. `name=` needs a value. `name[=]` may have one, but only attached to it.
_ALL = "sbatch salloc srun"
ROWS = [
    (
        _ALL,
        None,
        None,
        """A|account= acctg-freq= bb= bbf= b|begin= D|chdir= cluster= cluster-constraint= M|clusters= comment=
        C|constraint= contiguous S|core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c|cpus-per-task= deadline=
        delay-boot= d|dependency= m|distribution= x|exclude= exclusive[=] B|extra-node-info= gpu-bind= gpu-freq=
        G|gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h|help hint= H|hold J|job-name=
        L|licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network=
        nice[=] k|no-kill[=] F|nodefile= w|nodelist= N|nodes= n|ntasks= ntasks-per-core= ntasks-per-gpu=
        ntasks-per-node= ntasks-per-socket= ntasks-per-tres= O|overcommit s|oversubscribe p|partition= priority=
        profile= q|qos= Q|quiet reboot reservation= signal= sockets-per-node= spread-job switches= tasks-per-node=
        thread-spec= threads-per-core= t|time= time-min= tmp= usage use-min-nodes v|verbose V|version wckey=""",
    ),
    (_ALL, None, "24.05", "power="),
    (_ALL, "21.08", None, "container= context="),
    (_ALL, "22.05", None, "prefer="),
    (_ALL, "23.02", None, "autocomplete= container-id= extra= tres-per-task="),
    (_ALL, "23.11", None, "tres-bind="),
    (_ALL, "24.05", None, "resv-ports[=] segment= stepmgr"),
    (_ALL, "24.11", None, "oom-kill-step[=]"),
    (_ALL, "25.11", None, "consolidate-segments resources= spread-segments"),
    (_ALL, "26.05", None, "container-type= mem-update="),
    ("sbatch salloc", None, None, "wait-all-nodes="),
    ("sbatch srun", None, None, "e|error= export= i|input= open-mode= o|output= propagate[=] test-only"),
    ("salloc srun", None, None, "I|immediate[=]"),
    ("salloc srun", None, "23.02", "gid= uid="),
    ("sbatch", None, None, "a|array= batch= export-file= gid= ignore-pbs kill-on-invalid-dep= no-requeue parsable"),
    ("sbatch", None, None, "uid= W|wait wrap="),
    ("sbatch", None, "25.05", "get-user-env[=]"),
    ("sbatch", "25.05", None, "external get-user-env"),
    ("sbatch", None, "25.11", "requeue"),
    ("sbatch", "25.11", None, "requeue[=]"),
    ("salloc", None, None, "bell K|kill-command[=] no-bell no-shell"),
    ("salloc", None, "24.11", "get-user-env[=]"),
    (
        "srun",
        None,
        None,
        """accel-bind= bcast[=] compress[=] cpu-bind= cpu_bind= debugger-test X|disable-status epilog= exact
        het-group= interactive jobid= K|kill-on-bad-exit[=] l|label mpi= msg-timeout= multi-prog Z|no-allocate
        pack-group= E|preserve-env prolog= quit-on-interrupt r|relative= resv-ports[=] slurmd-debug= task-epilog=
        task-prolog= T|threads= u|unbuffered W|wait= whole""",
    ),
    ("srun", "21.08", None, "bcast-exclude= send-libs[=]"),
    ("srun", None, "22.05", "overlap"),
    ("srun", "22.05", None, "overlap[=]"),
    ("srun", None, "23.02", "pty"),
    ("srun", "23.02", None, "pty[=]"),
    ("srun", "23.11", None, "treewidth="),
    ("srun", "23.11", "24.05", "external-launcher"),
    ("srun", "24.05", None, "external-launcher[=]"),
    ("srun", "25.05", None, "wait-for-children"),
    ("srun", "26.05", None, "async ignore-signals= parsable"),
]

# Older names that Slurm still takes.
ALIASES = {
    "cluster": "clusters",
    "cpu_bind": "cpu-bind",
    "pack-group": "het-group",
    "tasks-per-node": "ntasks-per-node",
}

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
TASK_COUNT_OPTIONS = ("ntasks", "ntasks-per-node", "ntasks-per-core", "ntasks-per-socket", "ntasks-per-gpu")
# Some release refuses any two options of a group together, or drops one of them.
CONFLICTS = [
    MEMORY_OPTIONS,
    ("cpus-per-task", "cpus-per-gpu", "tres-per-task"),
    ("hint", "threads-per-core", "ntasks-per-core", "extra-node-info", "cpu-bind"),
    ("exclusive", "oversubscribe", "overlap"),
    ("requeue", "no-requeue"),
]

# In a heterogeneous job, each component starts without these. It keeps any other option from the component before.
RESET_FOR_EACH_COMPONENT = frozenset(
    """accel-bind bb bcast bcast-exclude compress consolidate-segments constraint contiguous core-spec cores-per-socket
    cpu-bind cpu-freq cpus-per-gpu cpus-per-task distribution exclusive extra-node-info gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint ignore-signals licenses mail-type mail-user
    mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket ntasks-per-tres overcommit oversubscribe partition power relative resources
    resv-ports segment send-libs sockets-per-node spread-job spread-segments switches thread-spec threads-per-core tmp
    tres-bind tres-per-task use-min-nodes""".split()
)
