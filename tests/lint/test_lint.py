import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.command import run_slurmkit
from tests.lint.linting import findings_of, lint, script

EXAMPLES = Path(__file__).parents[2] / "examples"
GPU_JOB = "--nodes=1 --gpus-per-node=1 --cpus-per-gpu=6 --mem-per-gpu=64G"
SERVERS = (
    'srun {0} --resv-ports=1 "$HOME"/board.srun "$LOGS" &\nBOARD=$!\nsrun {0} --resv-ports=1 notebook\nkill $BOARD'
)


def test_two_servers_on_one_gpu():
    assert lint(script(GPU_JOB, SERVERS.format("--overlap")), "20.11") == [(2, "mem_per_gpu"), (5, "blocked_step")]
    assert lint(script(GPU_JOB, SERVERS.format("--overlap")), "22.05") == []
    assert lint(script(GPU_JOB, SERVERS.format(""))) == [(5, "blocked_step")]
    assert lint(script(GPU_JOB, SERVERS.format("")), installed=True) == []


@pytest.mark.parametrize(
    ("options", "body", "found"),
    [
        ("-N 2 -n 64  # two nodes", "python3 pool.py  # not srun", [(2, "unused_nodes")]),
        ("-N 1-4", "python3 pool.py", []),
        *(("-N2", body, []) for body in ("mpirun a", "$LAUNCH a", "./run.sh", "slurmkit run f", "x=$(srun a)")),
        ("-c1", "time srun a", [(2, "cpus_without_ntasks")]),
        ("-c1", "srun -n1 a; b", []),
        ("-n1", "module load a\n#SBATCH -t5\n##SBATCH -t6", [(4, "late_directive")]),
        ("-n1", "sbatch <<EOF\n#!/bin/sh\n#SBATCH -t5\nsrun a &\nsrun b\nEOF", []),
        ("\u2013-mem=1G", "srun \u2014ntasks=1 a\necho \u2014a", [(2, "typographic_dash"), (3, "typographic_dash")]),
        ("-n1 --gpus=1 --cpus-per-gpu=2", "srun --gres=none a", [(3, "gres_none_with_gpus")]),
        ("-N1 -n4", "for i in 1 2; do\n srun -n1 a >$i &\ndone\nwait", [(4, "blocked_step")]),
        ("-N1 -n4", "for i in 1 2; do\n (cd $i; srun a | tee b) &\ndone; wait", [(4, "blocked_step")]),
        ("-N1 -n4", "for i in 1 2; do srun a & wait; done", []),
        ("-N1 -n4", "for i in 1 2; do srun a; done & wait", []),
        ("-N1 -n4", "for i in 1 2; do srun --exact -n1 a & done; wait", []),
        ("-N1 -n4", "if x; then srun a & else srun b; fi", []),
        ("-N1 -n4", "srun $SHARE a &\nsrun $SHARE b", []),
        ("-N1 -n4", "srun a &\nsrun --container-name x --overlap b", []),
        ("-N1 -n4", "srun a &\nsrun --container-name x b", [(4, "blocked_step")]),
        ("-N1 --exclusive", "for i in 1 2; do srun -n16 --exact --mem=1G --gres=gpu:1 a & done; wait", []),
        ("-N1 -n4", "export SLURM_OVERLAP=1\nsrun a &\nsrun b", []),
        ("-N2 -n4 --mem=1G", "srun -N1 -n2 a &\nsrun -N1 -n2 b", []),
        ("-N1 -n4 --mem=1G", "srun --exact -n1 a &\nsrun --exact -n1 b", [(4, "blocked_step")]),
    ],
)
def test_rules(options, body, found):
    assert lint(script(options, body)) == found


def test_a_program_beside_the_script_may_reach_other_nodes(tmp_path):
    (tmp_path / "a.py").write_text("with slurmkit.Executor() as pool:")
    (tmp_path / "a.sh").write_text("python b.py")
    assert lint(script("-N2", "python a.py"), folder=tmp_path) == []
    assert lint(script("-N2", "./a.sh"), folder=tmp_path) == [(2, "unused_nodes")]


def test_a_bom_crlf_and_accents_hide_nothing():
    clean = script("-N2 -J café", "echo é\n#SBATCH -t5\npython a.py")
    assert len(lint(clean)) == 2
    assert lint(clean.decode().encode("cp1252")) == lint(clean)
    assert lint(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")) == [(1, "bom"), (1, "crlf"), *lint(clean)]


PIECES = (
    "#SBATCH |-N2|-c|:|srun|srun -n|wait|&|;|\n|\n|for i in a; do|done|if|then|fi|f() {|}|<<E|'|\"|$(|)|\\|time|\r|é"
)


@given(st.lists(st.sampled_from(PIECES.split("|")), max_size=14).map(" ".join).map(str.encode) | st.binary())
def test_any_text_gives_findings_on_its_own_lines(data):
    data = b"#!/bin/bash\n" + data.replace(b"\0", b"")
    assert all(1 <= line <= data.count(b"\n") + 1 for line, _ in lint(data))


@pytest.mark.parametrize("version", ["20.11", "26.05"])
def test_the_examples_are_clean(version):
    done = run_slurmkit("lint", "--slurm-version", version, *EXAMPLES.glob("*.sbatch"))
    assert (done.returncode, done.stdout) == (0, "")


def test_an_unreadable_file_does_not_hide_the_others(tmp_path):
    (tmp_path / "a").write_bytes(script("-N2", "python a.py"))
    (tmp_path / "binary").write_bytes(b"\x7fELF\0")
    assert run_slurmkit("lint", "a", cwd=tmp_path).returncode == 1
    done = run_slurmkit("lint", "--json", "missing", "binary", "a", cwd=tmp_path)
    assert done.returncode == 2 and "cannot read missing" in done.stderr and "binary is not text" in done.stderr
    (finding,) = json.loads(done.stdout)["findings"]
    assert set(finding) == {"file", "line", "column", "level", "rule", "message", "fix"}


@pytest.mark.parametrize(
    ("options", "body", "found"),
    [
        ("-J a #SBATCH --time=5", "a", [(2, "ignored_directive")]),
        ("-J a ##SBATCH --time=5", "a", []),
        ("-p \u201cgpu\u201d", "a", [(2, "typographic_quote")]),
        ("-n1", "A=\u201cb\u201d\na '\u201cb\u201d'; B='\u201cb'", [(3, "typographic_quote")]),
        ("-n1", "a --rate \u22120.5", [(3, "typographic_dash")]),
        ("-n1", "rm run\u00a0old", [(3, "invisible_character")]),
        ("-n1", "a \\\n  #--fast \\\n  b.dat", [(4, "broken_continuation")]),
        ("-n1 \\", "  --mem=1G", [(3, "broken_continuation")]),
        ("-n1", "srun --gpus=1 a", [(3, "gpu_not_requested")]),
        ("-N2", "apptainer exec --nv a.sif torchrun --nnodes 2 a.py", [(3, "one_node_launcher")]),
        ("--array=1-2", "a $SLURM_TASK_ID", [(3, "unset_variable")]),
        ("-A YOUR_ACCOUNT", "a", [(2, "placeholder")]),
    ],
)
def test_slips_of_pasting_and_editing(options, body, found):
    assert lint(script(options, body)) == found


def test_zsh_counts_the_items_of_a_list_from_one():
    assert lint(b"#!/bin/zsh\n#SBATCH --array=1-2\nfiles=(a b)\nrun ${files[$SLURM_ARRAY_TASK_ID]}\n") == []


def test_a_mistyped_first_line_is_one_finding():
    assert lint(b"!/bin/bash\n#SBATCH -t5\n#SBATCH -n1\nrun\n") == [(1, "no_shebang")]


@pytest.mark.parametrize(
    ("options", "body", "rule", "level", "fix"),
    [
        ("--signal=B:SIGUSR1@120", "trap a USR2\n./simulate", "signal_not_trapped", "warning", "exec"),
        ("--signal=USR1@120", "trap a 10\nsrun a &\nwait", "signal_misses_script", "warning", "--signal=B:USR1@120"),
        ("--signal=USR1@120", "./simulate", "signal_misses_script", "note", "srun"),
        ("--signal=B:USR1", "save() { a; }\ntrap save USR1\nsrun a", "trap_delayed", "warning", "wait"),
        ("-n1", "trap 'rm -r $tmp' EXIT\na &", "no_wait", "warning", "add `wait` at the end"),
        ("-n1", "start() { a & }\nstart", "no_wait", "warning", "add `wait` at the end"),
        ("-n1", "trap 'rm -r $tmp' 0 INT\nif a; then trap report EXIT; fi", "exit_trap_replaced", "warning", "one"),
        ("-n1", 'eval "$(slurmkit usage --trap)"\ntrap tidy EXIT', "exit_trap_replaced", "warning", "move that line"),
        ("--signal=B:USR1@120", "./simulate\ntrap a USR1", "signal_not_trapped", "warning", "exec"),
        ("-n1", "trap 'echo in prep' EXIT\na\ntrap 'echo in run' EXIT", "exit_trap_replaced", "note", "one"),
        ("--gpus=1", "env A=1 CUDA_VISIBLE_DEVICES=3 a", "gpu_outside_grant", "warning", "take it out"),
        ("--gpus=1", '[ -z "$SLURM_JOB_ID" ] && export CUDA_VISIBLE_DEVICES=3', "gpu_outside_grant", "note", "take"),
        ("--gres=gpu:2", "export CUDA_VISIBLE_DEVICES=2,3", "gpu_outside_grant", "warning", "take it out"),
        ("--gres=gpu:1", "export CUDA_VISIBLE_DEVICES=0", "gpu_outside_grant", "note", "take it out"),
        ("--gres=gpu:8", "torchrun --standalone --nproc_per_node=8 fit.py", "too_many_threads", "note", "--cpus"),
        ("-c4", "make -j 40", "too_many_threads", "note", "$SLURM_CPUS_ON_NODE"),
        ("-t5", "micromamba activate a\npython fit.py", "conda_without_hook", "note", "micromamba shell hook"),
        ("-N3 --ntasks-per-node=8", "srun --ntasks-per-node=1 ./stage", "step_task_count", "warning", "--ntasks=3"),
        ("-n8 --ntasks-per-node=2", "srun -N6 -n6 ./solve", "step_larger_than_job", "warning", "ask for more"),
        ("-N2 --ntasks-per-node=4", "python fit.py --num_nodes 2", "unused_nodes", "warning", "put srun before"),
        ("-N2 -n8", "module load adf\nadf -n $SLURM_NTASKS", "unused_nodes", "note", "srun"),
        ("-N2 -n8", "srun slurmkit run list", "launcher_per_task", "warning", "take out srun"),
        ("-t5\n#SLURM_NTASKS=4", "./solve", "stray_word", "error", "#SLURM as a directive"),
    ],
)
def test_a_finding_has_its_level_and_its_fix(options, body, rule, level, fix):
    (found,) = findings_of(script(options, body))
    assert (found.kind, found.level) == (rule, level) and fix in found.fix


@pytest.mark.parametrize(("where", "rules"), [("", ["launcher_per_task"]), ("where='local'", [])])
def test_a_pool_in_each_rank(tmp_path, where, rules):
    (tmp_path / "a.py").write_text(f"import slurmkit\nwith slurmkit.Executor({where}) as pool: pass\n")
    assert [rule for _, rule in lint(script("-N2 -n4", "srun python a.py"), folder=tmp_path)] == rules


@pytest.mark.parametrize(
    ("line", "is_bash"),
    [
        *((line, True) for line in ("if [[ a ]]; then b; fi", "a=(b c)", "a &>log", "diff <(a) b", "echo ${a/b/c}")),
        *((line, True) for line in ("function f { a; }", "for n in {1..3}; do a; done", "a <<<b", "((n += 1))")),
        *((line, True) for line in ("trap a SIGUSR1", "trap 'a b' ERR", '[ "$a" == b ]')),
        *((line, False) for line in ("echo $((n + 1)) ${a%/*} ${b:-/c}", "echo 'source a' # [[ b", "grep [[:digit:]]")),
    ],
)
def test_syntax_that_only_bash_has(line, is_bash):
    assert lint(f"#!/bin/sh\n{line}\n".encode()) == ([(2, "bash_under_sh")] if is_bash else [])
    assert lint(f"#!/bin/bash\n{line}\n".encode()) == []
