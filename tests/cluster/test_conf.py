"""slurm.conf's Include, and the uninstall that depends on it, on each Slurm version."""

import json
import random
import re

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

READ = """
import json, pathlib, sys
from slurmkit.slurm.conf import SlurmConf
confs = [SlurmConf(pathlib.Path(folder)) for folder in sys.argv[1:]]
print(json.dumps([[conf.value("CliFilterPlugins"), conf.is_whole] for conf in confs]))
"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def lab(request):
    with harness.start(request.param, "wide", "cp /etc/slurm/slurm.conf /job/plain.conf") as cluster:
        yield cluster


@pytest.fixture
def cluster(lab):
    yield lab
    lab.run("cp plain.conf /etc/slurm/slurm.conf; rm -rf /etc/slurm/{cli_filter.*,lab,conf.d}", user="root")


def random_tree(rng, top):
    """A chain of Includes. Wherever any rule could lead, there is a file that names a plugin after its own path."""
    files, including = {}, ["slurm.conf"]
    for depth in range(rng.randint(1, 3)):
        name = rng.choice(["", "d/", "%c/", "d/%c-", f"{top}/d/"]) + f"f{depth}.conf"
        line = f"{rng.choice(['Include', 'include', 'INCLUDE'])} {name}{rng.choice(['', ' # more', '  '])}"
        files |= dict.fromkeys(including, line)
        target = name.replace("%c", "lab").removeprefix(f"{top}/")
        beside = [] if name.startswith("/") else [re.sub("[^/]*$", "", path) + target for path in including]
        including = sorted({target, *beside})
    return files | {path: f"CliFilterPlugins=x-{path.replace('/', '-')}" for path in including}


def test_generated_includes_lead_where_slurms_do(cluster):
    rng, plain = random.Random(1), (cluster.folder / "plain.conf").read_text().replace("=lab", "=LAB")
    folders = [f"/job/trees/{number}" for number in range(40)]
    for folder in folders:
        for name, text in random_tree(rng, folder).items():
            cluster.write(f"{folder.removeprefix('/job/')}/{name}", f"{plain * (name == 'slurm.conf')}{text}\n")
    # sbatch names the plugin that it cannot find.
    asked = "".join(f"echo $(SLURM_CONF={folder}/slurm.conf sbatch --wrap true 2>&1)\n" for folder in folders)
    said = cluster.run(asked).stdout.splitlines()
    assert all("cli_filter/x-" in line for line in said), said
    slurms = [[re.search(r"x-[\w.-]+conf", line)[0], True] for line in said]
    assert json.loads(cluster.run(f"python {cluster.write('read.py', READ)} {' '.join(folders)}").stdout) == slurms


@pytest.mark.parametrize("how", ["by the cluster's name", "nested"])
def test_uninstall_breaks_no_submission_when_an_include_enables_the_filter(cluster, how):
    if how == "nested":
        name = "filter.conf" if cluster.version < "23.02" else "conf.d/filter.conf"
        files = f"echo Include conf.d/all.conf >>slurm.conf; echo Include {name} >conf.d/all.conf; enable conf.d"
    else:
        files = "echo Include %c/filter.conf >>slurm.conf; enable lab"
    cluster.run(
        f"""cd /etc/slurm; mkdir lab conf.d; slurmkit policy install
        enable() {{ echo CliFilterPlugins=lua >$1/filter.conf; }}; {files}""",
        user="root",
    )
    submit = "sbatch -H -c2 --wrap true"
    assert "[cpus_without_ntasks]" in cluster.run(submit).stderr
    assert "enabled and up to date" in cluster.run("slurmkit policy check").stdout
    assert "does nothing" in cluster.run("slurmkit policy uninstall", user="root").stdout
    assert not cluster.run(submit).stderr


def test_uninstall_believes_a_controller_that_still_enables_the_filter(cluster):
    def restart_controller():
        cluster.run("pkill -x slurmctld; while pgrep -x slurmctld; do sleep 0.1; done; slurmctld", user="root")
        cluster.run("until squeue; do sleep 0.1; done")

    cluster.run("slurmkit policy install | tail -1 >>/etc/slurm/slurm.conf", user="root")
    restart_controller()
    cluster.run("cp plain.conf /etc/slurm/slurm.conf", user="root")
    assert "scontrol reconfigure" in cluster.run("slurmkit policy uninstall", user="root").stdout
    restart_controller()
    assert "removed" in cluster.run("slurmkit policy uninstall", user="root").stdout
