"""The line of `slurmkit usage --trap` in real shells. tests/cluster/test_usage.py runs it in jobs."""

import os
import shlex
import shutil
import signal
import subprocess

import pytest

from slurmkit.usage.totals.exit_trap import trap_code
from tests.command import run_slurmkit

SHELLS = [shell for shell in ("bash", "bash --posix", "dash") if shutil.which(shell.split()[0])]
BASHES = [shell for shell in SHELLS if shell != "dash"]
LINE = 'eval "$CODE"'
# The script, with @ for the line; then its exit status, and the lines that it prints.
SCRIPTS = {
    "good": ("@; echo work", 0, ["work", "report 0"]),
    "failing": ("set -e; @; (exit 3); echo more", 3, ["report 3"]),
    "PATH is emptied": ("set -eu; @; PATH=/none; cd /", 0, ["report 0"]),
    "its own trap": (
        "set -eu; trap 'echo \"it'\\''s $?\"\necho two' EXIT; @; exit 3",
        3,
        ["it's 3", "two", "report 3"],
    ),
    "its trap is a comment": ("trap 'echo own # note' EXIT; @", 0, ["own", "report 0"]),
    "a later trap": ("@; trap 'echo own' EXIT", 0, ["own"]),
    "twice": ("trap 'echo own' EXIT; @; @", 0, ["own", "report 0"]),
    "its own trap for TERM": ("trap 'echo term; exit 5' TERM; @; kill $$; echo more", 5, ["term", "report 5"]),
    "a failure in its trap": ("trap 'false; echo own' EXIT; @", 0, ["own", "report 0"]),
    "a signal that it survives": ("trap 'echo warned' USR1; @; kill -s USR1 $$", 0, ["warned", "report 0"]),
    "no folder for temporary files": ("export TMPDIR=/none; @", 0, ["report 0"]),
    "no clobbering": ("set -C; @", 0, ["report 0"]),
}


def run(shell, script, report='echo "report $1"; exit 9'):
    code = trap_code(["sh", "-c", report], os.environ)
    argv = [*shell.split(), "-c", script.replace("@", LINE)]
    done = subprocess.run(
        argv, env=os.environ | {"CODE": code}, capture_output=True, text=True, timeout=60, check=False
    )
    assert not done.stderr
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(("script", "status", "lines"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_script_keeps_its_status_and_its_traps(shell, script, status, lines):
    assert run(shell, script) == (status, lines)


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(("ending", "status"), [("exit", 3), ("exit 4", 4), ("(exit 7); exit 0", 0)])
def test_a_trap_that_exits_keeps_its_say(shell, ending, status):
    printed = ["own", f"report {status}"] if shell == "bash" else ["own"]
    assert run(shell, f"own() {{ echo own; {ending}; }}; trap own EXIT; @; exit 3") == (status, printed)


@pytest.mark.parametrize("shell", SHELLS)
def test_a_script_that_is_stopped_does_not_wait_for_its_command(shell):
    gone = "for _ in $(seq 50); do grep -qs 'State:.[RS]' /proc/$PPID/status || exit; sleep 0.1; done; echo waited"
    status, lines = run(shell, f"@; sh -c {shlex.quote(f'kill $PPID; {gone}')}; echo more")
    assert (status, lines) == (-15, [] if shell == "dash" else ["report 128"])


@pytest.mark.parametrize("shell", BASHES)
@pytest.mark.parametrize("name", ["TERM", "USR1", "HUP", "XCPU"])
@pytest.mark.parametrize("work", ["sleep 3 >&- 2>&-", "sleep 3 >&- 2>&- & wait", "while :; do :; done"])
def test_a_script_that_a_signal_kills_dies_of_it_and_reports_a_failure(shell, name, work):
    script = f"ulimit -c 0; trap 'echo own' EXIT; @; (sleep 0.05; kill -s {name} $$) & {work}; echo more"
    assert run(shell, script) == (-signal.Signals[f"SIG{name}"], ["own", "report 128"])


@pytest.mark.parametrize("shell", BASHES)
@pytest.mark.parametrize(
    "traps",
    [
        "trap 'echo own; false; echo more' EXIT",
        "own() { echo own; [ -d /none ] && :; }; trap own EXIT",
        "own() { echo own; (false); echo more; }; trap own EXIT",
        "trap 'echo error $?' ERR; trap 'echo own; false' EXIT",
    ],
)
def test_a_trap_that_fails_under_set_e_still_reports(shell, traps):
    status, lines = run(shell, f"set -e; {traps}; exit 3")
    assert run(shell, f"set -e; {traps}; @; exit 3") == (status, [lines[0], "report 1", *lines[1:]])


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("place", ["(@; :) 2>&1", "@ 2>&1 | cat", 'echo "$(@ 2>&1)"'])
def test_in_a_subshell_it_says_so_and_leaves_the_traps_alone(shell, place):
    status, (said, *lines) = run(shell, f"trap 'echo own' EXIT; {place}; echo after")
    assert (status, lines) == (0, ["after", "own"]) and "is in a subshell" in said


def test_outside_a_job_there_is_no_code():
    done = run_slurmkit("usage", "--trap")
    assert (done.returncode, done.stdout) == (0, "")
