import pytest

from tests.lint import generated
from tests.lint.linting import findings_of, lint, script


@pytest.mark.parametrize(
    ("options", "rule", "right"),
    [
        ("--time=90min", "bad_value", "--time=1:30:00"),
        ("-t 1.5d", "bad_value", "-t 1-12:00:00"),
        ("--time=2:00:00:00", "bad_value", "--time=2-00:00:00"),
        ("--time=2 hours", "stray_word", "--time=2:00:00"),
        ("--mem=1.5G", "bad_value", "--mem=1536M"),
        ("--mem=4GiB", "bad_value", "--mem=4G"),
        ("--mem=4 G", "stray_word", "--mem=4G"),
        ("--mem=\u201c4G\u201d", "bad_value", "--mem=4G"),
        ("--array=1..4", "bad_value", "--array=1-4"),
        ("--array={1..4}", "bad_value", "--array=1-4"),
        ("--mail-type=FINISH", "bad_value", "--mail-type=END"),
        ("--mail-type=BEGIN, END", "stray_word", "--mail-type=BEGIN,END"),
        ("--dependency=afterOK=12", "bad_value", "--dependency=afterok:12"),
        ("--hint=nomultithreading", "bad_value", "--hint=nomultithread"),
        ("--ntasks=$N", "bad_value", "sbatch --ntasks=$N"),
        ("--walltime=5", "unknown_option", "--time=5"),
        ("--partiton gpu", "unknown_option", "--partition"),
        ("--exact", "unknown_option", "take it out"),
        ("--exclusive user", "stray_word", "--exclusive=user"),
        ("--no-requeue=yes", "bad_value", "--no-requeue alone"),
        ("time=5", "stray_word", "--time=5"),
        ("-n=4", "misplaced_equals", "-n 4"),
        ("-N2 --gpus=1", "conflicting_options", "--gpus-per-node=1"),
        ("--mem=16,000", "bad_value", "--mem=16000M"),
        ("--mem=1,5G", "bad_value", "--mem=1536M"),
        ("--gres=gpu: 2", "stray_word", "--gres=gpu:2"),
        ("--gres=gpu 2", "stray_word", "--gres=gpu:2"),
        ("--gres=2", "bad_value", "--gres=gpu:2"),
        ("--gres:gpu:1", "unknown_option", "--gres=gpu:1"),
        ("--time=1 00:00:00", "stray_word", "--time=1-00:00:00"),
        ("--signal=USR1:90", "bad_value", "--signal=USR1@90"),
        ("--mem-per-task=4G", "unknown_option", "--mem-per-cpu=4G"),
        ("-l walltime=1:00:00", "unknown_option", "--time"),
        ("--gpus-per-task=1 --ntasks-per-node=4", "conflicting_options", "--nodes=1"),
        ("--gpus=1 --gres=gpu:v100:1", "conflicting_options", "v100 in both"),
        ("--gpus-per-task=1", "conflicting_options", "--ntasks=1"),
    ],
)
def test_each_error_shows_the_right_spelling(options, rule, right):
    (found,) = findings_of(script(options, "srun -n1 a"))
    assert (found.kind, found.level) == (rule, "error") and right in found.fix


def test_an_error_depends_on_the_release():
    (found,) = findings_of(script("--prefer=fast", "a"), "20.11")
    assert "came with Slurm 22.05" in found.message
    assert lint(script("--prefer=fast", "a"), "22.05") == []


def test_every_faulty_line_is_reported_with_its_column():
    found = findings_of(b"#!/bin/sh\n#SBATCH -n1  --tim=x\n#SBATCH -J a b\n#SBATCH --mem=1.5G\n")
    assert [(one.line, one.column, one.level) for one in found] == [(2, 14, "error"), (3, 14, "error"), (4, 9, "error")]


@pytest.mark.parametrize("options", ["-partition=gpu", "-p=gpu", "--job-name =a", "--partition=gpu\u00a0"])
def test_a_slip_that_sbatch_accepts_is_a_warning(options):
    assert [found.level for found in findings_of(script(options, "a"))] == ["warning"]


@pytest.mark.parametrize(
    "options", ["--container-image=a --container-mounts /a:/b", "-J a\u00a0b", '-J "a \u2013b = c"']
)
def test_plugins_options_and_the_authors_own_text_pass(options):
    assert lint(script(options, "a")) == []


def test_a_suggested_value_is_one_that_lint_takes():
    tried = 0
    for text in generated.scripts(1500, seed=5):
        for found in findings_of(text.encode()):
            if found.kind == "bad_value" and found.fix.startswith("write -") and not found.fix.endswith("alone"):
                tried += 1
                assert "bad_value" not in dict(map(reversed, lint(script(found.fix.removeprefix("write "), "a"))))
    assert tried > 30


@pytest.mark.parametrize("options", ["--gpus-per-task=.", "--gpus-per-task=..5", "-n1 --ntasks-per-gpu=2"])
def test_odd_gpu_requests_that_sbatch_accepts_get_no_error(options):
    assert [found for found in findings_of(script(options, "true")) if found.level == "error"] == []
