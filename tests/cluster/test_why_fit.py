"""Our rule for what fits a node, against Slurm's, on generated requests and a cluster that is partly taken."""

import random
import re
import time

import pytest

from slurmkit.diagnose.pending import fit
from slurmkit.model.resources import on_whole_cores
from slurmkit.slurm.scontrol import Controller
from tests.cluster import harness, monitoring
from tests.slurm import captures

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05")]

FEATURES = {"n1": "a,x", "n2": "a,y", "n3": "b,x", "n4": "b"}
SETUP = f"""{harness.VM_HARDWARE}
echo 'Name=gpu Type=big File=/dev/nvidia[0-1]' >/etc/slurm/gres.conf
sed -i 's/Gres=gpu:2/Gres=gpu:big:2/' /etc/slurm/slurm.conf"""
LOAD = ("-w n1 -c12 --mem=500 -G1", "-w n2 -c4 --mem=2500", "-w n3 -c8 --mem=1000 -G2")
CHOICES = (
    ("", "", "-N1", "-N2", "-N3"),
    ("", "", "--ntasks-per-node=2", "-n3", "-n12"),
    ("", "-c2", "-c6", "-c10"),
    ("", "--mem=400", "--mem=2200", "--mem=2800", "--mem-per-cpu=300", "--mem-per-cpu=1100"),
    ("", "", "--gres=gpu:1", "--gres=gpu:big:2", "--gpus=3"),
    ("", "", "-C a", "-C 'b&x'", "-C 'y|b'", "-C 'x&(a|b)'", "-C 'a|b&x'"),
    ("", "", "", "-w n1", "-w n3", "-x n4", "--exclusive"),
)


def starts_now(cluster, options):
    """None if Slurm refuses the request."""
    said = cluster.run(f"SLURM_TIME_FORMAT=%s sbatch --test-only -t 5 {options} --wrap true", check=False).stderr
    start = re.search(r"to start at (\d+)", said)
    return start and int(start[1]) < time.time() + 600


def changed(options, changes):
    for change in changes:
        word, option = change.split()
        flag = {"--nodelist": "-w", "--constraint": "-C"}.get(option, option)
        options = re.sub(rf"{flag}( '?[^ -]\S*)?", "", options) if word == "without" else f"{options} {option}"
    return options


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_a_shortfall_is_sure_and_the_advice_fits(monkeypatch, version):
    rng = random.Random(14)
    with harness.start(version, "wide", SETUP) as cluster:
        for node, features in FEATURES.items():
            cluster.run(
                f"scontrol update node={node} AvailableFeatures={features} ActiveFeatures={features}", user="root"
            )
        for options in LOAD:
            monitoring.submit(cluster, f"-t 60 {options}", "sleep 900")
        monitoring.until(lambda: cluster.run("squeue -h -o %t").stdout.split() == ["R"] * len(LOAD))

        def answer(line):
            done = cluster.run(line, check=False)
            return done.returncode, done.stdout, done.stderr

        captures.answer_commands(monkeypatch, answer)
        nodes = Controller().nodes(used_gres=True)
        free, whole = [*map(fit.free, nodes)], [*map(fit.whole, nodes)]
        waiting, unexplained, advised, wrong_advice = [], [], [], []
        for _ in range(120):
            options = " ".join(filter(None, map(rng.choice, CHOICES)))
            if (starts := starts_now(cluster, options)) is None:
                continue
            job_id = monitoring.submit(cluster, f"--hold -t 5 {options}", "true")
            request = on_whole_cores(Controller().jobs(str(job_id), details=True)[0].requested, nodes, "CR_Core_Memory")
            assert not fit.shortfall(request, whole), options
            short = fit.shortfall(request, free)
            assert not (starts and short), (options, short)
            if not starts:
                (waiting if short else unexplained).append(options)
            if changes := fit.changes_that_fit(request, free):
                (advised if starts_now(cluster, changed(options, changes)) else wrong_advice).append((options, changes))
        print(f"explained {len(waiting)}, not {len(unexplained)}; advice right {len(advised)}, not {len(wrong_advice)}")
        # Slurm has rules beyond the counts, so a few requests that fit by them still wait.
        assert len(waiting) >= 15 and len(unexplained) <= len(waiting) / 10, unexplained
        assert len(advised) >= 15 and len(wrong_advice) <= len(advised) / 10, wrong_advice
