"""A line's pipelines fail when any stage does, except by SIGPIPE."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmkit.pool.run import commands
from slurmkit.pool.run.commands import run_command
from tests.command import run_slurmkit
from tests.pool.behaviour import is_gone, wait_until


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


IN_ANY_SHELL = [
    ("sh -c 'kill -9 $$' | gzip >a.gz", 137, ""),
    ("yes | head -1", 0, "y\n"),
    ("yes|cat|head -1 # a | b", 0, "y\n"),
    ("while :; do echo y; done | head -1", 0, "y\n"),
    ("exit 141", 141, ""),
    ("yes | head -1; exit 141", 141, "y\n"),
    ("yes | (exit 141)", 141, ""),
    ("(exit 3) | yes | head -1", 3, "y\n"),
    ("yes | head -1 | (cat; exit 4)", 4, "y\n"),
    ("false | cat && echo next", 1, ""),
    ("yes | head -1 && echo next", 0, "y\nnext\n"),
    ("false | cat || echo mended", 0, "mended\n"),
    ("(exit 3) | cat; echo $?", 0, "3\n"),
    ("(exit 3); echo $? | cat", 0, "3\n"),
    ("echo a && false >f 2>&1 | cat >g && echo b", 1, "a\n"),
    ("cd / && pwd >/dev/null | cat; pwd", 0, "/\n"),
    ("(false | cat) >f", 1, ""),
    ("{ false | cat; } | cat", 1, ""),
    ('x="$(false | cat)"', 1, ""),
    ("x=`yes | head -1` && echo $x", 0, "y\n"),
    ("! false | cat", 0, ""),
    ("! yes | head -1", 1, "y\n"),
    ("if yes | grep -q y; then echo found; fi", 0, "found\n"),
    ("f() { false | cat; }; f", 1, ""),
    ("set -eu; yes | head -1; false | cat; echo no", 1, "y\n"),
    ("set -e; { false; echo no; } | cat", 1, ""),
    ("echo a | grep b | wc -l", 1, "0\n"),
    ("echo a | { grep b || [ $? = 1 ]; } | wc -l", 0, "0\n"),
    ("""echo 'a | b' "c | d" e\\|f $((1|2)) é | cat""", 0, "a | b c | d e|f 3 é\n"),
    ("case a in a|b) echo a >|f; false | cat;; esac", 1, ""),
    ("X=1 printenv X | cat", 0, "1\n"),
    ("false | cat & wait $!", 1, ""),
]
IN_BASH = [
    ("set +o pipefail; false | cat", 0, ""),
    ("set -o pipefail; yes | head -1", 141, "y\n"),
    ("(exit 3) | (exit 4); echo ${PIPESTATUS[@]}", 0, "3 4\n"),
    ("eval 'false | cat'", 1, ""),
    ("false |& cat", 1, ""),
    ("echo `echo a | cat` `echo b | cat` && false | cat", 1, "a b\n"),
    ("n=07; (exit $((10#$n))) | cat", 7, ""),
    ("time yes | head -1", 0, "y\n"),
    ("time for n in 1; do yes | head -1; done", 0, "y\n"),
    ("f() { yes | head -1 && false | cat; }; export -f f; bash -c f", 1, "y\n"),
    ("[[ a =~ a|b ]] && cat <(yes | head -1) <<<x | cat", 0, "y\n"),
    ("false | cat; )", 2, ""),
]


@pytest.mark.parametrize(("line", "status", "printed"), IN_ANY_SHELL)
def test_status_and_output(shell, capfd, line, status, printed):
    assert (run_command(line.encode()).status, capfd.readouterr().out) == (status, printed)


@pytest.mark.parametrize(("line", "status", "printed"), IN_BASH)
def test_status_and_output_in_bash(capfd, line, status, printed):
    assert (run_command(line.encode()).status, capfd.readouterr().out) == (status, printed)


def test_a_background_pipeline_can_be_ended_by_its_process_id():
    assert (
        run_command(b"true | sh -c 'echo $$ >pid; exec sleep 600' & until [ -s pid ]; do :; done; kill $!").status == 0
    )
    wait_until(lambda: is_gone(int(Path("pid").read_text())))


def joined(parts):
    """Each is a command and its status."""

    def pipeline(stages):
        failures = [status for _, status in stages if status]
        return " | ".join(f"{{ {text}; }}" if " | " in text or "&&" in text else text for text, _ in stages), min(
            failures, default=0
        )

    return st.one_of(
        st.lists(parts, min_size=2, max_size=3).map(pipeline),
        st.tuples(parts, parts).map(lambda two: (f"{two[0][0]} && {two[1][0]}", two[0][1] or two[1][1])),
        parts.map(lambda part: (f"( {part[0]} ) 2>&1", part[1])),
        parts.map(lambda part: (f'x="$( {part[0]} )"', part[1])),
        parts.map(lambda part: (f"for n in 1; do {part[0]}; done </dev/null", part[1])),
    )


SIMPLE = [("true", 0), ("false", 1), ("true >f", 0), ("false 2>&1 '|'", 1), ("yes | head -1 >f", 0), ("[ a = b ]", 1)]


@pytest.mark.parametrize("name", ["bash", "sh"])
@settings(max_examples=100)
@given(st.recursive(st.sampled_from(SIMPLE), joined, max_leaves=8))
def test_nested_pipelines_fail_exactly_when_a_command_does(name, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commands, "_shell", lambda: name)
        assert run_command(case[0].encode()).status == case[1]


def test_resume_runs_a_pipeline_again_whose_first_stage_failed():
    Path("todo").write_text("cat input | gzip >a.gz\nyes | head -1\n")
    assert run_slurmkit("run", "todo").returncode == 1
    Path("input").write_text("data")
    done = run_slurmkit("run", "--resume", "todo")
    assert (done.returncode, done.stdout, gzip.decompress(Path("a.gz").read_bytes())) == (0, "", b"data")
