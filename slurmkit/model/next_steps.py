"""Every next step that `why` can print.

tests/cluster/test_why_next_steps.py follows each that has something to type, and fails if one is left out.
"""

from __future__ import annotations

from enum import Enum, unique
from typing import NewType

NextStep = NewType("NextStep", str)  # so that mypy refuses a sentence that is not from the table

_SHELL_PROFILE = "shell profile (~/.bash_profile, ~/.bashrc) and home directory"


@unique
class Next(Enum):
    """Call one with its blanks. A `command` comes with its backquotes, and `options` are sbatch's."""

    def __call__(self, **blanks: object) -> NextStep:
        return NextStep(self.value.format(**blanks))

    ASK_ADMINS = "Ask the admins why."
    ASK_FOR_MORE = "Ask the admins or the account's coordinator for more."
    ASK_AGAIN = "Ask again in a minute. If it stays so, tell the admins."

    # A job that is held, or waits for a time or for other jobs.
    RELEASE = "Release it: {command}."
    RELEASE_AFTER_CHANGE = "After a change, release it: {command}."
    ADMINS_RELEASE = "Ask the admins why. Only they can release it, with {command}."
    CHECK_PROFILE = f"Check your {_SHELL_PROFILE}: `bash -l -c env` must work, with no prompt and no exit."
    START_NOW = "To let it start now: {command}."
    LATER_DEADLINE = "Submit it again with a later --deadline."
    ASK_ABOUT_OTHER = "`slurmkit why {job}` says more about that job."
    DEPEND_ON_NEW = "Submit that job again, and point job {job} at the new one: {command}."
    DEPEND_ON_RERUN = (
        "Tasks that still wait or run may fail too. When all have ended, `slurmkit why {array}` gives the option that "
        "runs every failed task again. Submit those, and point job {job} at both arrays: {command}."
    )
    CANCEL_UNNEEDED = "If job {job} was only meant to follow a failure, cancel it."
    DROP_DEPENDENCY = "To go on without it: {command}."

    # Limits.
    SHORTEN = "If it can end sooner, shorten its time limit: {command}."
    FIT_LIMIT = "Submit it again with {amount} ({options})."
    FIT_OTHER_LIMIT = "Submit it again with {amount}."
    FIT_BILLING = "If less will do, submit it again with {options}, which costs at most {amount}."
    NOT_EXCLUSIVE = "Submit it again without --exclusive."
    OTHER_ACCOUNTS = "`sacctmgr show assoc user={user} format=account,partition,qos` lists other accounts and QOS."
    SET_ACCOUNT = "Give it one of the accounts that `sacctmgr show assoc user={user}` lists: {set_account}."
    SET_QOS = "Give it a QOS that `sacctmgr show assoc user={user} format=account,qos` lists: {set_qos}."
    ASK_COORDINATOR = "The account's coordinator or an admin can see it, with this same command."
    WIDEN_ARRAY = "To run more at once: {command}."

    # Partitions, nodes, reservations and licenses.
    ASK_FOR_ACCESS = "Ask the admins for access."
    GAIN_ACCESS = "If you have that {noun}: {command}."
    FEWER_NODES = "Submit it again with --nodes={nodes}."
    LOWER_MEMORY = "If less will do: {command}."
    LESS_FOR_EACH_CPU = "Submit it again with --mem-per-cpu={mib}M, and more CPUs if it needs the memory."
    FIT_THE_NODES = "If less will do, submit it again {options}."
    FIT_WHAT_IS_UP = "To run on the nodes that are up, submit it again {options}."
    FIT_WHAT_IS_FREE = "To fit what is free now, submit it again {options}."
    NAME_MEMORY = "Ask for the memory that it needs, so that jobs can share a node. If so little will do: {command}."
    MOVE = "Partition {partition} {takes_it}: {command}.{others}"
    SUBMIT_THERE = "Partition {partition} {takes_it}: submit it again with --partition={partition}.{others}"
    COMPARE_WITH_NODES = "Compare `scontrol show job {job}` with `scontrol show partition` and `sinfo -N -l`."
    BACKFILL = "If it can end sooner, a shorter time limit lets Slurm fit it into an earlier gap: {command}."
    SHOW_FREE = (
        "A gap must also have the {memory} that it asks for on a node, so less memory may help more than less time. "
        "{command} shows each node's memory and how much is taken, in MiB."
    )
    SHOW_PRIORITY = "`sprio -j {job}` shows what makes up its priority, and `sshare -U` your fair share."
    END_BEFORE = "If it can end before then, shorten its time limit: {command}."
    FIT_A_GAP = "To fit into a gap, shorten its time limit: {command}."
    USE_RESERVATION = "You may use that reservation: {command}."
    LEAVE_RESERVATION = "To run it outside the reservation: {command}."
    ASK_LICENSE_HOLDERS = "Slurm cannot see who has the others. The license server can, so ask its admins."
    SHOW_BURST_BUFFER = "`scontrol show burstbuffer` shows the buffers, and who uses them."
    CHECK_BURST_BUFFER = "Check its #BB or #DW lines, and ask the admins."

    # A job that runs.
    UNBLOCK_STEP = "To let that srun start, {options}."
    SHOW_STEPS = "`slurmkit steps {job}` shows what each step holds."
    SHOW_STEPS_THERE = "To see the cause, run `slurmkit steps {job}` on {node} as {user}."
    SHOW_USE = "`slurmkit top {job}` shows what it is doing."
    FIND_THE_WAIT = (
        "See in its output how far it got, and find what it waits for, such as a rank or a worker that died, a server, "
        "or input. If that will not come, cancel it."
    )
    CONTINUE = "`scancel --signal=CONT {job}` lets it go on."

    # A job that Slurm ended.
    MORE_TIME = "Submit it again with more time, such as {options}."
    MORE_TIME_IF_BUSY = "If it was still at work, submit it again with more time, such as {options}."
    SAVE_AND_GO_ON = "It may not have longer here. Have it save its work as it goes, and go on in another job."
    FIND_THE_HANG = (
        "More time will not help a job that hangs. Find what it waited for, such as a worker that died or a server "
        "that did not answer. Only a job that is meant to wait, as for other jobs, needs longer."
    )
    FIND_THE_HANG_IF_STUCK = (
        "See in its output how far it got. If it had stopped getting further, more time will not help: find what it "
        "waited for."
    )
    MORE_MEMORY_FIRST = "Submit it again with more memory, before you give it more time."
    MORE_TIME_FOR_STEP = "Raise the --time of that srun, or leave it out."
    MORE_MEMORY = "Submit it again with more memory, such as {options}."
    MORE_MEMORY_FOR_STEP = "The job had {memory}, so give that srun more of it, such as {options}."
    RAISE_STEPS_MEMORY = "If that srun has a --mem of its own, raise that too."
    LARGER_NODES = "It may not have more memory here. Use a partition with larger nodes, or make the program need less."
    USE_SBATCH = "Use sbatch, or keep the terminal alive with tmux."
    AVOID_PREEMPTION = "Use a partition or QOS that is not preempted, or have it save its work as it goes."
    REQUEUE_NEXT_TIME = "Submit it again. With --requeue, Slurm does that by itself."
    SUBMIT_AND_TELL = "Submit it again, and tell the admins."
    SUBMIT_ELSEWHERE = "Submit it to another partition."
    SUBMIT_BOTH = "Mend that job, and submit both again."
    LINT = "`slurmkit lint --test-only SCRIPT` checks the script against this cluster."
    RERUN = "To run the failed tasks again, submit the script with {options}."
    CHECK_TASKS_FIRST = (
        "That includes {tasks}, which exited with 0 and may have expected or mended what failed. "
        "Check the results, and leave out any task whose work is done."
    )
    KEEP_ARRAY_SIZE = (
        "Another --array changes SLURM_ARRAY_TASK_COUNT, _MIN, _MAX and _STEP, so a program that divides its work by "
        "them would do other work. For such a program, first set the old values below the script's #SBATCH lines. "
        "If the array had only the tasks that are counted here, that is `export {values}`."
    )

    # A script or a program that failed.
    MAKE_DIRECTORY = "Make the directory before you submit: {command}."
    WRITABLE_OUTPUT = "Give --output and --error paths that you can write to on the nodes, and submit it again."
    READABLE_INPUT = "Give --input a file that the nodes can read, and submit it again."
    CHECK_DIRECTORY = "Give --chdir a directory that the nodes have."
    CHECK_INTERPRETER = "Check that its #! line names a program that the nodes have."
    MAKE_EXECUTABLE = "Make it executable with `chmod +x`, and check its #! line and that it is built for these nodes."
    CHECK_PERMISSION = (
        "If that line writes or reads the file, as with > or <, give it a path that you may use. "
        "If it runs the file, make that executable."
    )
    USE_BASH = "Begin that script with `#!/bin/bash`, and do not start it with sh."
    CHECK_SPELLING = "Check its spelling, and that the script loads the module or environment that has it."
    MEND_LINE = "Mend that line of the script."
    MEND_ERROR = "Mend that error, and submit it again."
    MEND_IF_CAUSE = "Mend what that line reports. If it is harmless, look in the end of its output, below."
    READ_OUTPUT = "Look for the program's own error in the end of its output, below."
    TRACE = "It printed nothing. With `set -x` at its top, the script shows each command that it runs."
    CHECK_RESULTS = "Check its results first. If they are whole, nothing needs to change."
    STOP_AT_FAILURE = (
        "If no command in it is meant to fail, `set -e` stops the script at one that does. A pipe also needs "
        "`set -o pipefail`, and a command in the background needs a wait for its own process id."
    )
    WAIT_FOR_BACKGROUND = (
        'If that command has work to finish, put `pids="$pids $!"` after its &, and `wait $pids` at the end of the '
        "same shell. A pipe or brackets around it make another shell. A server or a monitor needs no change."
    )
    GUARD_MAIN = 'Put the code that starts the workers under `if __name__ == "__main__":`.'
    CHECK_NAME = (
        "Check the name's spelling, and that no file of yours has the module's name or imports it in a circle. If the "
        "module is an installed one, install versions that match."
    )
    UNIX_LINE_ENDS = "Save the script, and the files that it reads, with Unix line ends."
    CHECK_PATH = (
        "Check that path as the node sees it: a relative one starts at the job's working directory, each node has its "
        "own /tmp, and a container has only what is bound into it. If it is a program, load its module or put it on "
        "PATH."
    )
    WRITE_ELSEWHERE = (
        "Check that file's permissions. If the program writes it, name a directory that you may write to on the nodes."
    )
    CHECK_LOCK = (
        "Give each job its own copy of that file or directory, and remove a lock that a killed job left. If the file "
        "system has no locks, use another, or turn the program's locking off."
    )
    CHECK_CONTAINER = (
        "Check the path of the image, and that the nodes have each directory that you or the site bind into it. "
        "Pull the image before you submit."
    )
    MEND_SUBMISSION = "Mend the request that it gives sbatch, as in a workflow's profile or template."
    CHECK_LICENSE = "Check that a license is free and valid for these nodes, and that they can reach its server."
    NO_DISPLAY = "A job has no display. Use the program's batch or headless mode, and write plots to files."
    NO_TERMINAL = "A job has no terminal. Give the program its answers as options or in a file, or log in beforehand."
    OWN_PORT = "Jobs on a node share its ports. Give each job a port of its own, as from its id, and start one server."
    DOWNLOAD_FIRST = (
        "At many sites the nodes cannot reach the internet. Download what it needs before you submit, or ask the "
        "admins for a proxy."
    )
    ONE_ENVIRONMENT = (
        "Load only the modules or the environment that it was installed with, or install versions that match."
    )
    FEWER_THREADS = "Have it start only as many threads and workers as the job has CPUs, as with OMP_NUM_THREADS."
    MORE_OPEN_FILES = "Put `ulimit -n hard` in the script before the program, or have it open fewer files at once."
    TRY_ANOTHER_NODE = "Submit it again to another node, and tell the admins which node it was."
    BUILD_FOR_GPU = "Use a build of it for this GPU's model and the node's driver, or ask for another kind of GPU."
    MATCH_GPUS = (
        "Start as many processes on a node as the job has GPUs there, and number those from 0. Leave "
        "CUDA_VISIBLE_DEVICES as Slurm sets it."
    )
    CHECK_STACK = "That is a bug in the program, or a stack that is too small, which `ulimit -s unlimited` cures."
    CHECK_MAPPED_FILES = "Check for a full disk or /dev/shm, and for a file that changed while it was mapped."
    BUILD_FOR_NODES = "Build the program on these nodes, since it uses instructions that their CPUs lack."
    SUSPECT_MEMORY = (
        "The kernel sends SIGKILL when memory runs out, which Slurm does not always record, but so can a person or a "
        "script. If it was not you or the script, try more memory. If it is killed again, ask the admins what the node "
        "logged at that time."
    )
    TRAP_SIGNAL = (
        "If --signal sent it, put `trap 'echo warned' {signal}` in the script, with what saves its work in place of "
        "the echo. Start the program with `&` and end the script with `wait $! || wait $!`, since the trap cuts one "
        "wait short."
    )
    SUSPECT_WARNING = (
        "A --signal sends that shortly before the time limit. If the job has one and ended then, it needs more time. "
        "Otherwise a person or a script sent it."
    )
    HANDLE_SIGNAL = (
        "Unless it begins with B:, --signal sends {signal} to the programs that srun started, and no trap in the "
        "script protects those. Have the program itself handle {signal}, or submit it again without --signal."
    )
    LIFT_ULIMIT = "sbatch passes on the limits of your shell, so submit it from one where `ulimit -{flag}` is larger."
    FREE_SPACE = "Free some space or inodes there, or write to another file system. A quota may limit both."
    LESS_SHARED_MEMORY = (
        "Use fewer loader workers or a smaller batch, or give /dev/shm more room, as a container may need. "
        "What /dev/shm holds counts toward the job's memory."
    )
    LESS_GPU_MEMORY = "Use a smaller batch or model, or a GPU with more memory."
    ASK_FOR_GPU = "If the job has no GPU, ask for one with --gres=gpu:1. If it has, tell the admins."
    RAISE_HEAP = (
        "Unless a wrong size made it ask for more than a node has, raise the job's memory, and the program's own limit "
        "if it has one, such as Java's heap."
    )
    MEND_SIZE = (
        "More memory will not help, as Slurm shows no node here with over {largest}. Check the sizes and shapes that "
        "led to that request. If they are right, have the program work in pieces."
    )
    CHOOSE_MPI = "Start it with its own MPI's mpirun, or give srun an --mpi that it knows; `srun --mpi=list` has them."
    MORE_TASKS = "Ask for as many --ntasks as there are ranks. mpirun counts tasks, and not their CPUs."
    FIND_FAILED_RANK = "Look further up for a rank that failed first, and check that the nodes can reach each other."
    FIND_MODULE = "`module avail` lists this cluster's modules. Load those that it needs first."
    LOGIN_SHELL = "Begin the script with `#!/bin/bash -l`, so that it is set up as your login shell is."
    CONDA_HOOK = 'Put `eval "$(conda shell.bash hook)"` in the script before it activates the environment.'
    LIST_ENVIRONMENTS = "`conda env list` has the names and paths of your environments."
    ACTIVATE = (
        "If it is a package to install, have the script load the module or activate the environment that has it, or "
        "install it there. If it is your own code, check its name, and that it is where the program searches."
    )
    SEARCH_OWN_FILES = (
        "That seems to be your own {path}, which the program did not find. Put {command} in the script before the "
        "program. If you meant another package of that name, install that."
    )
    BUILD_FOR_SYSTEM = "Install a version of it that is built for this system, build it here, or run it in a container."
    LOAD_LIBRARY = "Load the modules that it was built with. If only the login node has that library, tell the admins."

    # Requeues and failed nodes, mostly for admins.
    RELEASE_IF_HELD = "If squeue shows the job as held: `scontrol release {job}`."
    CHECK_USERS_PROFILE = (
        f"Check the user's {_SHELL_PROFILE} on {{node}}: `su - USER -c env` must work there. Slurm loads them for "
        "--get-user-env, and for --export without ALL."
    )
    RUN_PROLOG = "Run the prolog by hand to see why. If it drained the node: {resume}."
    FIND_UNKILLABLE = (
        "An admin should look on {node} for processes in state D, which wait for a file system or a device. "
        "When they are gone: {resume}."
    )
    CHECK_SLURMD = "Read slurmd's log on {node}; check its spool directory, munge and the user's account."
    READ_SLURMD_LOG = "Read slurmd's log on {node}."
    ADD_SLURMD_LOG = "Add slurmd's log of {node} with --log, which tells more."
    ASK_THE_CONTROLLER = "On the cluster, `slurmkit why {job}` without --log asks the controller."
    SHOW_REQUEUE_EXIT = "See `scontrol show config | grep RequeueExit`. To end for good, exit with another status."
    FORBID_REQUEUE = "Look for a requeue in the job's script and in admins' tools. `sbatch --no-requeue` forbids it."
    CHECK_RESUME = "Read the log of ResumeProgram. If {node} only boots slowly, raise ResumeTimeout."
    ASK_ABOUT_REASON = "Ask the admins about that reason: a person or a tool, such as a health check, gave it."
    READ_KERNEL_LOG = "Read the kernel's log of the previous boot on {node}."
    CHECK_SILENCE = "Check whether {node} crashed or lost its network. If it was only slow, raise SlurmdTimeout."
    SHOW_NODE = "{show} gives the reason while the node is down, and `sacctmgr show event` afterwards."
    CHECK_ADDRESSES = "Make each node's NodeAddr lead to that node. {show} has the one that the controller uses."
    FIND_KILLER = "The launch was not late. Find out what killed slurmstepd on {node}, or emptied slurmd's spool there."
    RAISE_START_TIMEOUT = (
        "Raise BatchStartTimeout in slurm.conf (default 10 s; the log calls it BatchStartTime){above}."
    )
    CHECK_STALLS = "Check {node} for a slurmd restart, memory pressure and slow user look-ups: `time id USER` there."
    GUARD = "Check the output for a second writer. `slurmkit guard || exit` stops such a copy early."
