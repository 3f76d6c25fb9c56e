"""The option grammar. tests/cluster/test_options.py holds it to real Slurm on generated command lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.options import COMMANDS, options_of, parse_command_line
from slurmkit.notation.releases import NEWEST, RELEASES, Release
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE, inherited_options
from slurmkit.usage.live.probe import Srun


@pytest.mark.parametrize(
    ("words", "parsed", "argv"),
    [
        (
            "-ln2 -c 4 --mem 1G --ntasks-per-n=3 prog -N5",
            "label=set ntasks=2 cpus-per-task=4 mem=1G ntasks-per-node=3",
            2,
        ),
        ("--exclusive user --x", "exclusive=set", 2),
        ("--container-image=x -I3 -- -prog", "immediate=3", 1),
    ],
)
def test_command_lines_are_read_as_getopt_reads_them(words, parsed, argv):
    (line,) = parse_command_line("srun", words.split(), NEWEST)
    assert (line.options, len(line.argv)) == (dict(pair.split("=") for pair in parsed.split()), argv)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-n 2 -c4 --overlap prog --mem=1", {"ntasks": "2", "cpus-per-task": "4", "overlap": "set"}),
        (
            "-lvN1 --mem 1G -K prog -n 3",
            {"label": "set", "verbose": "set", "nodes": "1", "mem": "1G", "kill-on-bad-exit": "set"},
        ),
        ("--overl --job-name --exact -- --gres=none", {"overlap": "set", "job-name": "--exact"}),
        ("--bcast --overlap p", {"bcast": "set", "overlap": "set"}),
        ("--compress -n 4 p", {"compress": "set", "ntasks": "4"}),
        ("--container-image ubuntu --tasks-per-node 2 p -n3", {"ntasks-per-node": "2"}),
    ],
)
def test_srun_options_end_at_the_program(line, options):
    assert Srun(["srun", *line.split()], {}).options(Release("24.11")) == options


@pytest.mark.parametrize(
    ("command", "release", "word", "options"),
    [
        ("sbatch", "24.11", "--wra=x", {"wrap": "x"}),
        ("srun", "24.11", "--wra=x", {}),
        ("sbatch", "24.11", "-QW", {"quiet": "set", "wait": "set"}),
        ("srun", "24.11", "-QW5", {"quiet": "set", "wait": "5"}),
        ("salloc", "24.11", "-K9", {"kill-command": "9"}),
        ("sbatch", "20.11", "--se=1", {}),
        ("sbatch", "24.11", "--se=1", {"segment": "1"}),
        ("sbatch", "20.11", "--pr=1", {}),
        ("srun", "20.11", "--overlap=force", {}),
        ("srun", "22.05", "--overlap=force", {"overlap": "force"}),
        ("srun", "24.11", "--mem", {}),
    ],
)
def test_a_word_means_what_that_command_and_release_make_of_it(command, release, word, options):
    (line,) = parse_command_line(command, [word], Release(release))
    assert (line.options, line.not_understood) == (options, [] if options else [word])


@given(st.sampled_from(COMMANDS), st.sampled_from(RELEASES), st.lists(st.text("-nKmex=: ", max_size=6), max_size=6))
def test_any_words_give_only_the_commands_own_options(command, release, words):
    for line in parse_command_line(command, words, release):
        assert set(line.options) <= set(options_of(command, release))
        assert set(line.argv + line.not_understood) <= set(words)


def test_every_variable_is_for_an_option_of_sruns():
    assert set(OPTION_OF_VARIABLE.values()) <= set(options_of("srun", NEWEST))


def test_an_option_replaces_its_variable_and_any_memory_option_replaces_all_three():
    environ = {"SLURM_NTASKS": "4", "SLURM_MEM_PER_CPU": "100", "SLURM_GPUS": "1", "SLURM_EXACT": ""}
    assert inherited_options({"ntasks": "1", "mem": "0"}, environ, NEWEST) == {"gpus": "1"}
