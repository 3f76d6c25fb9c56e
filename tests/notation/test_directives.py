import shlex

from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.directives import as_command_line, read_directives
from slurmkit.notation.releases import NEWEST, Release

words = st.lists(st.text("ab-=é #'\":", min_size=1, max_size=5).filter(lambda word: word[0] != ":"), max_size=3)


@given(st.lists(words, max_size=4))
def test_quoted_words_come_back_up_to_the_first_command(lines):
    header = "".join(f"#SBATCH {shlex.join(line)}\n\n # a comment\n" for line in lines)
    directives = read_directives(f"#!/bin/sh\n{header}true\n#SBATCH --late\n", NEWEST)
    found = {directive.line: [word.text for word in directive.words] for directive in directives}
    assert found == {2 + 3 * index: line for index, line in enumerate(lines)}


def test_a_backslash_escapes_even_in_single_quotes():
    assert as_command_line(r"#SBATCH -J 'a\'b\\c'", NEWEST) == ["-J", "a'b\\c"]


def test_a_backslash_escapes_a_space_only_in_newer_releases():
    assert as_command_line(r"#SBATCH -J a\ b", Release("24.11")) == ["-J", "a b"]
    assert as_command_line(r"#SBATCH -J a\ b", Release("22.05")) == ["-J", "a", "b"]


def test_a_heterogeneous_script_reads_like_a_command_line():
    assert as_command_line("#SBATCH -n1 # one\n#SBATCH HetJob\n#SBATCH-n2", NEWEST) == ["-n1", ":", "-n2"]
