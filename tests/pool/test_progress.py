"""Progress where there is no terminal."""

import json
import re
import subprocess
import sys
import time

import pytest

import slurmkit
from slurmkit.pool.driver import display

NOTEBOOK = """import json, time, slurmkit
from IPython import InteractiveShell
shell, shown = InteractiveShell.instance(), []
shell.kernel = None
shell.display_pub.publish = lambda data, update=False, **_: shown.append([update, data["text/html"]])
with slurmkit.Executor(1, progress=True) as pool:
    list(pool.map(time.sleep, [0.4] * 3))
print(json.dumps(shown))"""


@pytest.mark.parametrize("progress", [True, False])
def test_a_file_gets_a_line_now_and_then_and_a_count_when_the_pool_is_cut_short(monkeypatch, capsys, progress):
    monkeypatch.setattr(display, "FIRST_LINE_SECONDS", 0.2)
    with pytest.raises(KeyError), slurmkit.Executor(1, progress=progress) as pool:
        pool.submit(int, "x").exception()
        futures = [pool.submit(time.sleep, seconds) for seconds in (2, 600, 600, 600)]
        futures[0].result()
        raise KeyError
    lines = capsys.readouterr().err.splitlines()
    if not progress:
        assert lines == []
        return
    assert lines.pop() == "slurmkit: stopped with 1 done, 1 failed, 3 left" and 1 <= len(lines) <= 7
    assert any(re.fullmatch(r"slurmkit: at [\d:]{8}, 0 done, 1 failed, 4 left, 1 worker", line) for line in lines)


def test_the_rest_of_a_map_that_raised_is_left(capsys):
    with pytest.raises(ValueError, match="negative"), slurmkit.Executor(1, progress=True) as pool:
        list(pool.map(time.sleep, [0, -1, *[600] * 8], chunksize=1))
    assert capsys.readouterr().err == "slurmkit: stopped with 1 done, 1 failed, 8 left\n"


def test_a_notebook_gets_one_bar_that_fills(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, timeout=120, check=True)
    first, *updates = json.loads(done.stdout)
    assert not first[0] and all(is_update for is_update, _ in updates) and done.stderr == ""
    assert updates[-1][1].startswith('<progress value="3" max="3">')
