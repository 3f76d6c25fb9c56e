import shlex

from hypothesis import given
from hypothesis import strategies as st

from slurmkit.notation.directives import as_command_line, read_directives

words = st.lists(st.text("ab-=é #'\"\\:", min_size=1, max_size=5), max_size=3)


@given(st.lists(words, max_size=4))
def test_quoted_words_come_back_up_to_the_first_command(lines):
    header = "".join(f"#SBATCH {shlex.join(line)}\n\n # a comment\n" for line in lines)
    directives = read_directives(f"#!/bin/sh\n{header}true\n#SBATCH --late\n")
    assert directives == {2 + 3 * index: line for index, line in enumerate(lines)}


def test_a_heterogeneous_script_reads_like_a_command_line():
    assert as_command_line(read_directives("#SBATCH -n1 # one\n#SBATCH HetJob\n#SBATCH-n2").values()) == [
        "-n1",
        ":",
        "-n2",
    ]
