import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.command import run_slurmkit
from tests.lint.linting import lint, linter

CLEAN = "#!/bin/bash\n\n#SBATCH --cpus-per-task=2 -n 1 -J café\n#SBATCH --array=1-3\nsrun --exact -n1 a --fast é\n"
PASTED = (
    "#!/bin/bash\n\u00a0\n#SBATCH\u00a0\u2014cpus\u2013per-task = 2 \u2013n=1 -J café\n#SBATCH --array=1\u20133\n"
    "srun \u2013exact \u2013n1\u00a0a \u2013\u2013fast é\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_pasted_script_comes_out_clean(encoding, line_end):
    assert linter().fix(PASTED.replace("\n", line_end).encode(encoding)) == CLEAN.encode()
    assert lint(CLEAN.encode()) == []


def test_an_old_windows_encoding_is_kept():
    assert linter().fix(PASTED.replace("\n", "\r\n").encode("cp1252")) == CLEAN.encode("cp1252")


@pytest.mark.parametrize(
    "text",
    [
        '#SBATCH -J "a \u2013b = c\u00a0" # \u2013x = y\u00a0z',
        "#SBATCH -J 2024\u20132025",
        "echo \u2013a\u00a0b; a '\u2013\u2013b' \"c\u00a0d\" # \u2013\u2013e",
        "cat <<E\n#SBATCH \u2013\u2013a = b\nE",
        "java \u2013jar a",  # one dash or two: only its author knows
        "#SBATCH --mem = 2G # slurmkit: disable=misplaced_equals",
        "tr -d '\r'",
        "rm -r run\u00a0old --log=a\u202fb",
        "exit\ndata\u00a0data",
    ],
)
def test_what_may_be_meant_is_left_alone(text):
    data = f"#!/bin/bash\n{text}\n".encode()
    assert linter().fix(data) == data


PIECES = ["#SBATCH", " ", "\u00a0", "\u200b", "\u2013", "-", "mem", "n", "=", "2", "\n", "\r\n", "'", "#", "srun", "é"]


@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join))
def test_a_repair_changes_only_dashes_spaces_and_equals_signs(text):
    def letters(data):
        return [character for character in data.decode() if character.isalnum() or character in "\n'#"]

    data = f"#!/bin/bash\n{text}".encode()
    assert letters(linter().fix(data)) == letters(data)


def test_fix_keeps_the_mode_and_a_link_and_reports_what_is_left(tmp_path):
    real = tmp_path / "real"
    real.write_text("#!/bin/sh\n#SBATCH --mem = 16\n")
    real.chmod(0o750)
    (tmp_path / "link").symlink_to("real")
    done = run_slurmkit("lint", "--fix", "link", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.startswith("link:2:9: warning: ") and "fixed link" in done.stderr
    assert real.read_text() == "#!/bin/sh\n#SBATCH --mem=16\n" and real.stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "link").is_symlink() and sorted(os.listdir(tmp_path)) == ["link", "real"]


def test_diff_shows_invisible_characters_and_changes_nothing(tmp_path):
    text = "#!/bin/sh\n#SBATCH\u00a0-n1\ntrue\n"
    (tmp_path / "a").write_text(text)
    done = run_slurmkit("lint", "--diff", "a", cwd=tmp_path)
    assert done.stdout == "--- a\n+++ a (fixed)\n@@ -2,1 +2,1 @@\n-#SBATCH\\xa0-n1\n+#SBATCH -n1\n"
    assert done.returncode == 1 and (tmp_path / "a").read_text() == text
