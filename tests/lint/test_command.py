import json
import os
import re
import resource
import shlex
from pathlib import Path

import pytest

from tests.command import run_slurmkit
from tests.lint.linting import script

CHECKOUT = Path(__file__).parents[2]
FAULTY = script("--mem=16", "a")


def files_with_findings(*arguments, cwd):
    return [
        found["file"] for found in json.loads(run_slurmkit("lint", "--json", *arguments, cwd=cwd).stdout)["findings"]
    ]


@pytest.fixture
def project(tmp_path):
    for name, data in {
        "jobs/a.sh": FAULTY,
        "jobs/deep/b.sbatch": b"true\n",
        "jobs/windows": FAULTY.replace(b"--mem=16", b"-n1").replace(b"\n", b"\r\n"),
        "jobs/plain.sh": b"#!/bin/sh\nif\n",
        "jobs/writes_jobs.py": b"#!/usr/bin/python3\nTEXT = '''\n#SBATCH --mem={}\n'''\n",
        "jobs/README.md": b"# Jobs\n\n#SBATCH --mem=16\n",
        "jobs/.git/c.sbatch": FAULTY,
        "jobs/program": b"\x7fELF\0#SBATCH",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_a_folder_is_searched_for_job_scripts(project):
    assert files_with_findings("jobs", cwd=project) == ["jobs/a.sh", "jobs/windows", "jobs/deep/b.sbatch"]


def test_the_pre_commit_hook_skips_other_files(project):
    entry = re.search(r"entry: slurmkit lint (.*)", (CHECKOUT / ".pre-commit-hooks.yaml").read_text())[1]
    names = ["jobs/a.sh", "jobs/plain.sh", "jobs/README.md"]
    assert files_with_findings(*shlex.split(entry), *names, cwd=project) == ["jobs/a.sh"]


def test_the_pre_commit_hook_leaves_templates_alone_and_takes_a_name_with_a_dash(tmp_path):
    templates = {"t.sh.j2": "--time=2h", "a.sbatch": "--time={{ time }}", "b.sh": "--time={time}", "c.sh": "-t @TIME@"}
    for name, option in {**templates, "-x.sh": "--time=${TIME}"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n#SBATCH {option}\n")
    assert files_with_findings("--only-jobs", *templates, "-x.sh", cwd=tmp_path) == ["-x.sh"]
    assert files_with_findings("a.sbatch", cwd=tmp_path)[:1] == ["a.sbatch"]


def test_standard_input():
    done = run_slurmkit("lint", "-", input=FAULTY.decode())
    assert done.returncode == 1 and done.stdout.startswith("-:2:9: warning: ")
    assert run_slurmkit("lint", "--fix", "-", input="#!/bin/sh\n#SBATCH -n = 1\n").stdout == "#!/bin/sh\n#SBATCH -n 1\n"


def test_a_note_does_not_fail():
    done = run_slurmkit("lint", "-", input=script("-N1 -c4", "srun a").decode())
    assert done.returncode == 0 and ": note: " in done.stdout


def test_disable():
    assert run_slurmkit("lint", "--disable=memory_without_unit", "-", input=FAULTY.decode()).returncode == 0
    done = run_slurmkit("lint", "--disable=memory_no_unit", "-", input=FAULTY.decode())
    assert done.returncode == 2 and "write memory_without_unit" in done.stderr


def test_a_plugins_option_can_be_named_here_or_in_the_settings(tmp_path):
    (tmp_path / "site.toml").write_text('[lint]\nplugin_options = ["colour"]\n')
    for options, status in [([], 1), (["--plugin-option=colour"], 0), (["--config=site.toml"], 0)]:
        done = run_slurmkit("lint", *options, "-", input=script("--colour red", "a").decode(), cwd=tmp_path)
        assert done.returncode == status


def test_a_scripts_text_cannot_drive_the_terminal():
    done = run_slurmkit("lint", "-", input=script("--time=\x1b[2J", "a").decode())
    assert "\\x1b[2J" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(("start", "end"), [("if a; then\n", "fi\n"), ("( ", " )"), ("a $(", ")"), ("{ ", "\n}")])
def test_nesting_is_refused_past_its_limit(start, end):
    def status(depth):
        done = run_slurmkit("lint", "-", input=script("-n1", f"{start * depth}a\n{end * depth}").decode())
        return done.returncode, "limit of 100 levels" in done.stderr

    assert (status(100), status(101), status(5000)) == ((0, False), (2, True), (2, True))


@pytest.mark.parametrize("body", ["a && " * 5000 + "b", "{\U000e0001", "{ \U000e0001; }"])
def test_a_long_chain_and_odd_characters_crash_nothing(body):
    done = run_slurmkit("lint", "--slurm-version=24.11", "-", input=script("-n1", body).decode())
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("piece", ["<<E\n", "<<<a ", "f() ", "a[1]"])
def test_text_that_the_parser_would_read_thousands_of_times_is_refused(piece):
    done = run_slurmkit("lint", "-", input=script("-n1", piece * 50_000).decode())
    assert done.returncode == 2 and "too tangled to read" in done.stderr


@pytest.mark.parametrize("pipe", ["|", "|&"])
def test_a_syntax_error_in_a_long_pipeline_takes_little_memory(pipe):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    done = run_slurmkit("lint", "-", input=script("-n1", f"a {pipe}\n" * 20_000).decode(), preexec_fn=limit_memory)
    assert done.returncode == 1 and "[shell_syntax]" in done.stdout


def test_accents_in_an_ascii_locale(tmp_path):
    (tmp_path / "job.sh").write_bytes(script("-J café --time=2é", "python é.py\nif é"))
    environ = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run_slurmkit("lint", "--slurm-version=24.11", tmp_path / "job.sh", env=environ)
    assert (done.returncode, done.stderr) == (1, "")
    assert "[bad_value]" in done.stdout and "[shell_syntax]" in done.stdout
