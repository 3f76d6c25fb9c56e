import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from slurmkit.cli.top_metrics import write_metrics
from slurmkit.errors import BadValueError
from slurmkit.escaping import printable
from slurmkit.usage.live.report import build_report
from tests.usage.machines import job, usage, working


def samples_of(report):
    with tempfile.TemporaryDirectory() as folder:
        write_metrics(report, f"{folder}/slurmkit.prom")
        (written,) = Path(folder).iterdir()
        families = text_string_to_metric_families(written.read_bytes().decode())
        return {sample.name: sample for family in families for sample in family.samples}


@given(st.text(min_size=1))
@example('a"} 1\nslurmkit_job_cpus{job_name="\\n\\')
@example("\x1b[2J\r\x9b")
def test_any_name_comes_back_from_prometheus_parser(name):
    cpus = samples_of(build_report({"n1": usage(working())}, [job(name=name)]))["slurmkit_job_cpus"]
    assert (cpus.labels["job_name"], cpus.labels["job_id"], cpus.value) == (printable(name), "7", 4)
    assert cpus.labels["job_name"].isprintable()


def test_a_name_that_is_not_utf8_and_a_value_that_is_unknown():
    samples = samples_of(build_report({"n1": usage(working(busy_cpus=None))}, [job(name="caf\udce9")]))
    assert samples["slurmkit_job_cpus"].labels["job_name"] == "caf\\xe9"
    assert not {"slurmkit_job_busy_cpus", "slurmkit_job_memory_peak_bytes"} & set(samples)


def test_the_clients_multiprocess_mode_changes_nothing(tmp_path):
    code = """from slurmkit.cli.top_metrics import TopReport, write_metrics; write_metrics(TopReport(), "m.prom")"""
    environ = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "missing")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environ, check=True, timeout=60)
    assert "slurmkit_top_complete 1" in (tmp_path / "m.prom").read_text()


def test_only_a_plain_file_is_replaced(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for path in (tmp_path, tmp_path / "link", tmp_path / "no/such.prom"):
        with pytest.raises(BadValueError, match=r"no plain file|check its directory"):
            write_metrics(build_report({}, []), str(path))
    assert [path.name for path in tmp_path.iterdir() if path.is_symlink()] == ["link"]
