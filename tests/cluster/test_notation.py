"""Slurm's little languages, on generated inputs, with each Slurm version as the judge."""

import random
import re
import shlex
from datetime import timedelta

import pytest

from slurmkit import expand_hostlist
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.gres import count_gres_gpus, count_typed_gpus, gpu_indices, gpu_types, parse_gres
from slurmkit.notation.hostlist import find_in_hostlist
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration, whole_minutes
from slurmkit.notation.values import is_valid
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.filters.render import render
from slurmkit.site.simulator import Simulator, Submission
from slurmkit.slurm.step_gres import parse_granted
from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

TWO_TYPES = """
for gpu in 2 3 4; do mknod -m 666 /dev/nvidia$gpu c 240 $gpu; done
printf 'Name=gpu Type=%s File=/dev/nvidia%s\\n' a100 '[0-1]' v100 '[2-4]' >/etc/slurm/gres.conf
sed -i 's/Gres=gpu:2/Gres=gpu:a100:2,gpu:v100:3/' /etc/slurm/slurm.conf
"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", TWO_TYPES) as cluster:
        yield cluster


def random_hostlist(rng):
    def numbers():
        first, width = rng.choice([0, 1, 8, 9, 98]), rng.randint(1, 3)
        return f"{first:0{width}}" + rng.choice(["", f"-{first + rng.randint(0, 2):0{width}}"])

    def name():
        brackets = [",".join(numbers() for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(0, 4))]
        return "".join(f"{rng.choice(['r', 'a-b', 'x1n'])}[{inside}]" for inside in brackets) or "login"

    return ",".join(name() for _ in range(rng.randint(1, 3)))


def test_hostlists_expand_in_scontrols_order(cluster):
    rng = random.Random(1)
    lists = ["r[0-1]s[0-1]n[0-1]", *(random_hostlist(rng) for _ in range(300))]
    printed = cluster.run("\n".join(f"echo $(scontrol show hostnames {shlex.quote(text)})" for text in lists)).stdout
    assert len(printed.splitlines()) == len(lists)
    for text, names in zip(lists, map(str.split, printed.splitlines())):
        assert expand_hostlist(text) == names, text
        name = rng.choice(names)
        assert find_in_hostlist(text, name) == (names.index(name), len(names)), text


def held_jobs(cluster, options, column):
    """What squeue shows of a job with each of these options."""
    submit = "".join(f"sbatch -Q -H {option} --wrap true\n" for option in options)
    shown = cluster.run(f"set -e\n{submit}squeue -h --noconvert -S i -o {column}; scancel -u user1").stdout.split()
    assert len(shown) == len(options)
    return shown


def test_times_mean_what_they_mean_to_sbatch(cluster):
    rng = random.Random(2)
    clocks = [":".join(str(rng.randint(1, 59)) for _ in range(rng.randint(1, 3))) for _ in range(60)]
    texts = [rng.choice(["", "", "0-", "3-"]) + clock for clock in clocks]
    for text, shown in zip(texts, held_jobs(cluster, [f"--time={text}" for text in texts], "%l")):
        # Slurm rounds up to a minute.
        assert 0 <= (parse_duration(shown) - parse_duration(text)).total_seconds() < 60, (text, shown)
        assert shown.endswith(":00")


def test_any_spelling_of_a_time_has_one_meaning_to_sbatch_lint_preview_and_the_filter(cluster):
    rng, release = random.Random(6), Release(cluster.version)
    pieces = ["0", "00", "1", "7", "59", "120", "0100", ":", ":", ":", "-"]
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(400)}
    texts = ["00:120:00", "0-0:120", "1-", *sorted(text for text in texts if not re.search(r"\d{5}|^-\d+$", text))]
    texts = [text for text in texts if (parse_duration(text) or timedelta()).days < 365]  # squeue shows no longer one
    settings = 'rules = [{ name = "time", warn = "{time_minutes} minutes" }]'
    install = f"slurmkit policy install --config {cluster.write('site.toml', settings)}"
    cluster.run(f"{install} && echo CliFilterPlugins=lua >>/etc/slurm/slurm.conf", user="root")
    submit = "job=$(sbatch -H --parsable --time={} --wrap true 2>/tmp/said)"
    submit += " && echo $(squeue -h -j $job -o %l; cat /tmp/said)"
    try:
        printed = cluster.run("".join(f"{submit.format(text)} || echo\n" for text in texts)).stdout.splitlines()
    finally:
        cluster.run("scancel -u user1; sed -i /^CliFilterPlugins/d /etc/slurm/slurm.conf", user="root")
    simulator = Simulator(render(parse_settings(settings), release).encode(), release)
    assert len(printed) == len(texts) and min(printed.count(""), sum(map(bool, printed))) >= 40
    for text, line in zip(texts, printed):
        assert is_valid("time", text, release) == (parse_duration(text) is not None) == bool(line), text
        if line:
            limit, _, said = line.partition(" ")
            assert whole_minutes(parse_duration(text)) == whole_minutes(parse_duration(limit) or timedelta()), text
            assert simulator.submit(Submission(["sbatch", f"--time={text}", "--wrap=true"])).messages == [said], text


def test_sizes_mean_what_they_mean_to_sbatch(cluster):
    rng = random.Random(3)
    texts = [f"{rng.randint(1, 200)}{rng.choice(['', 'm', 'M', 'g', 'G', '000K'])}" for _ in range(40)]
    for text, shown in zip(texts, held_jobs(cluster, [f"--mem={text}" for text in texts], "%m")):
        assert 0 <= parse_slurm_memory(shown) - parse_slurm_memory(text) < MIB, (text, shown)  # Slurm rounds up


@pytest.mark.parametrize("gres", ["gpu", "gpu:3", "gpu:v100", "gpu:a100:2,gpu:v100:2", "gpu:v100:3,gpu:a100"])
def test_gres_counts_the_gpus_that_a_job_gets(cluster, gres):
    layout = cluster.job(f"sbatch --gres={gres}", "scontrol -d show job $SLURM_JOB_ID | grep CPU_IDs")
    indexes = parse_cpu_list(",".join(re.findall(r"IDX:([\d,-]+)", layout)))
    assert count_gres_gpus(gres) == count_gres_gpus(layout.partition("GRES=")[2].strip()) == len(indexes), layout


# The GPUs are bound to sockets, so a node shows (S:0-1). Seats have no device files, so a job shows (CNT:2).
SOCKETS_AND_COUNTS = """
printf '%s\\n' 'Name=gpu File=/dev/nvidia0 Cores=0-15' 'Name=gpu File=/dev/nvidia1 Cores=16-31' \\
  'Name=seat Type=a100 Count=4 Flags=CountOnly' >/etc/slurm/gres.conf
sed -i 's/Gres=gpu:2/Gres=gpu:2,seat:a100:4/; s/^GresTypes=gpu/&,seat/' /etc/slurm/slurm.conf
"""


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_every_reader_agrees_on_sockets_and_on_gres_without_devices(version):
    with harness.start(version, "wide", SOCKETS_AND_COUNTS) as cluster:
        body = "scontrol -d show job $SLURM_JOB_ID | grep CPU_IDs; scontrol -d show node $SLURMD_NODENAME"
        printed = cluster.job("sbatch --gres=gpu:2,seat:a100:2", body)
    granted, node, used = (re.search(rf" {name}=(\S+)", printed)[1] for name in ("GRES", "Gres", "GresUsed"))
    assert "gpu:2(S:0-1)" in node and "seat:a100(CNT:2)" in granted
    assert parse_gres(node) == {"gpu": 2, "seat": 4, "seat:a100": 4}
    assert parse_gres(granted) == parse_gres(used) == {"gpu": 2, "seat": 2, "seat:a100": 2}
    assert parse_granted(granted) == {"gpu": {"": 2}, "seat": {"a100": 2}}
    assert [(count_gres_gpus(text), gpu_types(text)) for text in (granted, node, used)] == [(2, ())] * 3
    assert gpu_indices(granted) == gpu_indices(used) == [0, 1]


def test_generated_requests_for_gpus_count_what_the_job_gets(cluster):
    rng = random.Random(7)
    for _ in range(6):
        kinds = rng.choice([[""], ["a100"], ["v100"], ["a100", "v100"]])
        asked = ",".join(":".join(filter(None, [kind, rng.choice(["1", "2", "" if kind else "3"])])) for kind in kinds)
        layout = cluster.job(f"sbatch --gpus-per-node={asked}", "scontrol -d show job $SLURM_JOB_ID | grep CPU_IDs")
        granted = layout.partition("GRES=")[2].strip()
        assert count_typed_gpus(asked) == len(gpu_indices(granted)) == parse_gres(granted)["gpu"], (asked, layout)
