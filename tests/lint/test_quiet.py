"""Scripts that look like a fault and are none, and faults that depend on the site."""

import pytest

from tests.lint.linting import findings_of, lint, script


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ("-N2", "jupyter lab --no-browser"),
        ("-N2", "python -m my.driver"),
        ("-N2", "mpi-pvbatch a.py"),
        ("-N2 --ntasks-per-node=1 -c4", "srun torchrun --nproc_per_node=4 a.py"),
        ("-N2 -n8", "srun -n2 --ntasks-per-node=1 torchrun --nproc_per_node=4 a.py"),
        ("-N1 -n2", "srun -n $N a"),
        ("-N1 -n2", "srun -n8 --overcommit a"),
        ("-N2", "srun -n64 a"),
        ("-N1 -n2 --exclusive", "srun -n8 a"),
        ("-n4", "export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}\nsrun a"),
        ("-n4", 'if [ -n "$SLURM_CPUS_PER_TASK" ]; then n=$SLURM_CPUS_PER_TASK; fi\nsrun a'),
        ("-n1", 'echo "cpus: $SLURM_CPUS_PER_TASK"'),
        ("-n1", "cat >b <<'E'\n$SLURM_CPUS_PER_TASK\n--x \\ \n(\nE"),
        ("-n1 --signal=B:USR1@60", "exec python train.py"),
        ("-n1 --signal=B:USR1@60", "trap save EXIT\nwork"),
        ("-n1 --signal=B:USR1@60", "source handlers.sh\nwork"),
        ("-n1 --signal=B:10@60", "trap 'save' SIGUSR1 TERM\nwork &\nwait"),
        ("-n1 --signal=B:USR1@60", "trap 'stop=1' USR1\nfirst\n[ $stop ] || second"),
        ("-n1 --signal=B:USR1@60", "trap save USR1\nfor n in 1 2; do work $n; done"),
        ("-n1 --signal=B:USR1@60", "trap '' USR1\nwork"),
        ("-n1 --signal=USR1@60", "srun work"),
        ("-n1 --signal=TERM@60", "trap save TERM\nsrun work"),
        ("-n1", "trap 'rm $a' EXIT\ntrap 'rm $a $b' EXIT"),
        ("-n1", 'trap tidy EXIT\neval "$(slurmkit usage --trap)"'),
        ("-n1", "trap first EXIT\ntrap ' ' EXIT"),
        ("-n1", "trap first EXIT\ntrap - EXIT\ntrap second EXIT"),
        ("-n1", "trap first EXIT\n( trap second EXIT )"),
        ("-n1", "trap first EXIT\nboth() { first; second; }\ntrap both EXIT"),
        ("-n1", "trap 'kill $pid' EXIT\nkill $pid\ntrap second EXIT"),
        ("-n1", "if a; then trap first EXIT; else trap second EXIT; fi"),
        ("-n1", 'eval "$(conda shell.bash hook)"\nconda activate a'),
        ("-n1", "module load miniforge\nconda activate a"),
        ("--gpus=1", "CUDA_VISIBLE_DEVICES=-1 a\nCUDA_VISIBLE_DEVICES=$n b"),
        ("--gpus=1 --exclusive", "CUDA_VISIBLE_DEVICES=3 a"),
        ("-n1 -c8", "make -j8\ntorchrun --nproc_per_node=8 a.py"),
        ("-N1 -n2", "srun slurmkit run --where local list.$SLURM_PROCID"),
        ("-N2 --ntasks-per-node=4", "srun -N2 --ntasks-per-node=1 a"),
        ("-n1", "monitor &\nwork"),
        ("-n1", 'HERE="$(dirname "$0")"\nwork'),
        ("--gpus=1", "echo env CUDA_VISIBLE_DEVICES=3 a\nenv a CUDA_VISIBLE_DEVICES=3"),
        ("-n1", "server &\nsleep 3600"),
        ("-n1", "a &\nwhile [ ! -e done ]; do sleep 1; done"),
        ("-n1", "finish() { wait; }\na &\nfinish"),
        ("-n1", "while read a; do srun b </dev/null; done <list"),
        ("-n1", "while read a; do srun -i none b; done <list"),
        ("-n1", "while read -u 3 a; do srun b; done 3<list"),
        ("-n1", "while read a; do echo $a | srun b; done <list"),
        ("-n1", "ls !(a|b)\nexit 0\nnotes (for later"),
        ("-n1", "tr -d '\r' <a >b"),
        ("-n1", "a \\\n  --b \\\n  --c"),
        ("-n1", "echo 'dirname $0'"),
        ("-n1\n##SBATCH -n2\n#xSBATCH -n3\n# sbatch -n4 this.sh", "a"),
        ("--mail-type=BEGIN\n#SBATCH --mail-type=END", "a"),
        ("-a 1-3 -o %A_%a.out -e /dev/null", "a"),
        ("-a 1-3 -o all.out --open-mode=append", "a"),
        ("-a 0-1", "files=(a b)\nc ${files[$SLURM_ARRAY_TASK_ID]}"),
        ("-a 1-2", "files=(*.dat)\nc ${files[$SLURM_ARRAY_TASK_ID]}"),
        ("--mem=0 --time=30:00", "a"),
        ("-n1 -o logs/%j.out", "a"),
        ("-n1\n#SBATCH hetjob\n#SBATCH -n8", "srun -n8 --het-group=1 a"),
    ],
)
def test_silent(options, body):
    assert lint(script(options, body)) == []


@pytest.mark.parametrize(
    ("options", "body", "rule"),
    [
        ("-N1 -c4", 'srun -c "$SLURM_CPUS_PER_TASK" a', "cpus_without_ntasks"),
        ("-n8", "a", "tasks_may_spread"),
        ("-N1 --ntasks-per-node=4", "srun -c 32 a", "step_larger_than_job"),
        ("-n1", "a $SLURM_ARRAY_TASK_ID", "unset_variable"),
        ("-n1\n# SBATCH -t5", "a", "ignored_directive"),
    ],
)
def test_only_a_note(options, body, rule):
    assert [(found.kind, found.level) for found in findings_of(script(options, body))] == [(rule, "note")]


def test_a_script_with_no_directives_gets_its_shape_from_its_caller():
    assert lint(b"#!/bin/bash\nsrun -N4 -n8 a $SLURM_CPUS_PER_TASK\n") == []


def test_a_comment_turns_a_rule_off_for_a_line_or_the_file():
    two = "--mem=16{}\n#SBATCH --job-name=$A"
    assert lint(script(two.format(""), "a")) == [(2, "memory_without_unit"), (3, "unexpanded_text")]
    assert lint(script(two.format(" # slurmkit: disable=memory_without_unit,unexpanded_text"), "a")) == [
        (3, "unexpanded_text")
    ]
    assert lint(script(two.format("\n# slurmkit: disable=unexpanded_text"), "a")) == [(2, "memory_without_unit")]
    assert lint(script(two.format(""), "a\n# slurmkit: disable-file=memory_without_unit, unexpanded_text")) == []


def test_a_pool_on_several_nodes_is_pointed_to_the_executor():
    (found,) = findings_of(script("-N2 -n64", "python3 pool.py"))
    assert "slurmkit.Executor" in found.fix and "--nodes=1" in found.fix


def test_a_program_that_is_told_the_jobs_size_may_start_its_own_ranks():
    (found,) = findings_of(script("-N4 --ntasks-per-node=40", "python3 drive.py 160 4"))
    assert (found.kind, found.level) == ("unused_nodes", "note")


@pytest.mark.parametrize("start", ["env", "srun /usr/bin/env -u A 'B=1 2'", "time env -i"])
def test_a_variable_that_env_sets_is_seen(start):
    assert lint(script("-n1 --gpus=1", f"{start} CUDA_VISIBLE_DEVICES='3' a")) == [(3, "gpu_outside_grant")]
