"""lint gives an error exactly when real sbatch refuses a script for its form."""

import json
import os
import re

import pytest

from tests.cluster import harness
from tests.lint import generated
from tests.lint.linting import findings_of, lint, script

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11")]

CASES = 1000
SEED = int(os.environ.get("LINT_SEED", "1"))
SUBMIT_EACH = """
import json, subprocess, sys
answers = []
for script in json.load(open(sys.argv[1])):
    try:
        done = subprocess.run(["sbatch", "--hold"], input=script.encode(), capture_output=True, timeout=5, cwd="/tmp")
        answers.append([done.returncode == 0, done.stderr.decode(errors="replace")])
    except subprocess.TimeoutExpired as waiting:  # --wait
        answers.append([b"Submitted" in (waiting.stdout or b""), "timed out"])
subprocess.run(["scancel", "--user=user1"], check=True)
json.dump(answers, sys.stdout)
"""
# What another site, with other hardware, names, files or plugins, would accept.
OF_THIS_SITE = """node configuration is not available|invalid partition|Invalid feature|Invalid preferred feature
    |Invalid license|Invalid qos|Node count specification invalid|More processors requested
    |specification can not be satisfied|CPU count per node can not|reservation is invalid|Core specialization is not
    |No cluster|can't be reached now|permission denied|[Bb]urst [Bb]uffer|Unable to open file|Invalid --[ug]id
    |only permitted by root|Invalid user id|not supported|mcs_label|Invalid --nodefile|Invalid --bbf
    |user environment file|must be enabled|in your slurm.conf|is disabled on this system|Invalid time-min
    |Invalid --nice value|for external job|Invalid accounting frequency|choose a governor""".replace("\n    ", "")
# The lab's only GRES is gpu.
ANOTHER_GRES = r"--gres[= ]+['\"]?(?!gpu[^\w.+/-])[\w.+/-]+(:[\w.+-]+)?(:\d+)?['\",\s]|GPU:|gres/(?!gpu)"


def is_of_this_site(text, said):
    if "Invalid node name" in said:
        return not re.search(r"\[(?!(1[-,])?\d+\])", text)  # with no sound range, no site has such nodes
    if re.search("Invalid (generic resource|Trackable)", said):
        return bool(re.search(ANOTHER_GRES, text))
    return bool(re.search(OF_THIS_SITE, said)) and "is ambiguous" not in said


def compare(cluster, scripts):
    """The scripts with a false error, and those on which lint and sbatch differ otherwise."""
    cases = cluster.write("cases.json", json.dumps(scripts))
    printed = cluster.run(f"python3 {cluster.write('submit.py', SUBMIT_EACH)} {cases}", timeout=500).stdout
    false_errors, others, refused = [], [], 0
    for text, (is_accepted, said) in zip(scripts, json.loads(printed)):
        errors = [found.message for found in findings_of(text.encode(), cluster.version) if found.level == "error"]
        is_refused_for_form = not is_accepted and not is_of_this_site(text, said)
        refused += is_refused_for_form
        if bool(errors) != is_refused_for_form:
            (false_errors if is_accepted else others).append((text[12:-6], said, errors))
    return false_errors, others, refused


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_errors_are_sbatchs_refusals(version):
    with harness.start(version) as cluster:
        false_errors, others, refused = compare(cluster, list(generated.scripts(CASES, SEED)))
    print(f"{version}: {refused} of {CASES} refused for form, {len(false_errors)} false errors, {len(others)} differ")
    assert CASES * 0.25 < refused < CASES * 0.75
    assert false_errors == []
    assert len(others) <= CASES * 0.01, others


COMBINED = """--time=10 --time-min=10:30
--time=10:10 --time-min=10:30
--time=0 --time-min=20
-w n[1-2] -x n2
-w n1 -x n2
-N1 -w n1,n2
-N2 -w n1,n2
--gres=2
--gres=gpu,gpu:v100:1
--gpus=v100:1 --gres=gpu:1
-n1 --gpus=1 --gpus-per-task=v100:1
-n1 --tres-per-task=4G
-N1 --mem=1G : -N1 : -N1 --mem-per-cpu=100M
-N1 --mem-per-cpu=1G : -N1 --mem=100M
-N1 : -N1 --array=1-2""".splitlines()


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_options_that_are_judged_together(version):
    """Nothing in these depends on the site, so lint must know of every refusal."""
    with harness.start(version) as cluster:

        def is_refused(data):
            return cluster.run(f"sbatch -b tomorrow {cluster.write('job', data.decode())}", check=False).returncode != 0

        for options in COMBINED:
            data = script(options.replace(" : ", "\n#SBATCH hetjob\n#SBATCH "), "true")
            assert any(found.level == "error" for found in findings_of(data, version)) == is_refused(data), options
        for options in ("-N0", "-N2 -n5 --ntasks-per-node=2", "-N2 -n4 --ntasks-per-node=2"):
            data = script(options, "srun true")
            assert ((2, "never_starts") in lint(data, version)) == is_refused(data), options
