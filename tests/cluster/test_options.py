"""The option grammar, on generated command lines, with each Slurm version's own commands as the judge."""

import json
import random
import re
import shlex

import pytest

from slurmkit.notation.options import ALIASES, COMMANDS, CONFLICTS, all_option_names, options_of, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE, inherited_options
from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

# A filter that prints what the command made of its words, and ends it there.
SHOW = """
function slurm_cli_setup_defaults() return 0 end
function slurm_cli_post_submit() return 0 end
function slurm_cli_pre_submit(options)
  print("read " .. slurm.json_cli_options(options))
  os.exit(0)
end
"""
GETOPT_REFUSES = re.compile(r"unrecognized option|is ambiguous|invalid option|doesn't allow an arg|requires an arg")
# Options that Slurm shows to a filter as they were given, each with a value that it takes.
VALUES = dict.fromkeys("account comment constraint job-name licenses partition qos reservation wckey".split(), "-x")
VALUES |= dict.fromkeys("cpus-per-task ntasks ntasks-per-node tasks-per-node nodes mem wait time nice".split(), "2")
VALUES |= dict.fromkeys("immediate kill-on-bad-exit gpus gpus-per-node resv-ports".split(), "1")
VALUES |= {
    "bcast": "/tmp/x",
    "compress": "lz4",
    "exclusive": "user",
    "output": "o",
    "no-kill": "set",
    "overlap": "force",
}
FLAGS = "contiguous hold label overcommit unbuffered exact spread-job no-requeue disable-status".split()


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    setup = f"cat >/etc/slurm/cli_filter.lua <<'END'{SHOW}END\necho CliFilterPlugins=lua >>/etc/slurm/slurm.conf"
    with harness.start(request.param, "wide", setup) as cluster:
        yield cluster


def run_each(cluster, commands):
    """What each printed."""
    script = "\n".join(f"{command} 2>&1 </dev/null | head -c 2000; echo '<end>'" for command in commands)
    return cluster.run(script, timeout=600).stdout.split("<end>\n")[:-1]


def options_in(printed):
    read = re.search(r"^read (.*)", printed, re.M)
    return read and {ALIASES.get(name, name): value for name, value in json.loads(read[1]).items()}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_option_of_any_release_exists_and_takes_a_value_exactly_where_we_say(cluster, command):
    """Alone, an option that needs a value is refused. With one, a flag is."""
    names = sorted(all_option_names())
    words = [f"--{name}{value}" for name in names for value in ("", "=1")]
    words += [f"-{letter}" for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    rng = random.Random(command)
    words += [f"--{name[: rng.randint(1, len(name))]}=1" for name in rng.sample(names, 60)]
    for word, printed in zip(words, run_each(cluster, [f"{command} {word}" for word in words])):
        (line,) = parse_command_line(command, [word], Release(cluster.version))
        assert bool(line.not_understood) == bool(GETOPT_REFUSES.search(printed)), (word, printed)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_has_no_option_that_we_lack(cluster, command):
    """getopt lists every option that begins with an ambiguous letter."""
    printed = run_each(cluster, [f"{command} --{letter}" for letter in "abcdeghimnopqrstuw"])
    listed = {name for text in printed for name in re.findall(r"'--([\w-]{2,})'", text)}
    assert len(listed) > 70 and listed <= set(options_of(command, Release(cluster.version)))


def random_words(rng, known):
    words = []
    for name in rng.sample([name for name in (*VALUES, *FLAGS) if name in known], rng.randint(1, 4)):
        option, value = known[name], VALUES.get(name, "")
        long = f"--{name[: rng.choice([len(name), len(name), len(name) - 1, 5])]}"
        spellings = [[long], [f"{long}={value}"]] if option.takes_value else [[long]]
        if option.needs_value:
            spellings[0].append(value)
        if option.letter:
            short = rng.choice(["-", "-O"]) + option.letter
            spellings += [[short, value] if option.needs_value else [short], [short + value * option.takes_value]]
        words += rng.choice(spellings)
    return [*words, *rng.choice([[], ["--"]]), "/job/program", "-n9"]


@pytest.mark.parametrize("command", COMMANDS)
def test_generated_command_lines_give_the_options_that_slurm_reads(cluster, command):
    release, rng = Release(cluster.version), random.Random(command)
    cluster.write("program", "#!/bin/sh\n")
    cases = [random_words(rng, options_of(command, release)) for _ in range(150)]
    compared, watched = 0, {ALIASES.get(name, name) for name in (*VALUES, *FLAGS)}
    for words, printed in zip(cases, run_each(cluster, [shlex.join([command, *words]) for words in cases])):
        (line,) = parse_command_line(command, words, release)
        assert bool(line.not_understood) == bool(GETOPT_REFUSES.search(printed)), (words, printed)
        if slurms := options_in(printed):
            compared += 1
            assert set(line.options) & watched == set(slurms) & watched, (words, printed)
            assert all(slurms[name] == value for name, value in line.options.items() if value == "-x"), words
            assert slurms.get("argv") in (None, [], line.argv), (words, printed)
    assert compared > 75


def test_srun_takes_these_options_from_variables(cluster):
    release = Release(cluster.version)
    values = {"bcast": "/tmp/x", "compress": "lz4", "cpu-bind": "none", "distribution": "block", "exclusive": "user"}
    values |= {"gres": "gpu:1", "gres-flags": "enforce-binding", "mem-bind": "none", "open-mode": "append"}
    values |= {"profile": "none", "signal": "USR1@9", "gpu-bind": "closest", "cpu-freq": "High", "no-kill": "set"}
    values |= {"tres-per-task": "cpu=1", "external-launcher": "yes", "send-libs": "yes", "hint": "multithread"}
    values["overlap"] = "1" if cluster.version == "20.11" else "force"
    cases = {name: values.get(option, "1") for name, option in OPTION_OF_VARIABLE.items()}
    printed = run_each(cluster, [f"{name}={value} srun true" for name, value in cases.items()])
    ours = {name: set(inherited_options({}, {name: value}, release)) for name, value in cases.items()}
    slurms = {name: {OPTION_OF_VARIABLE[name]} & set(options_in(text) or ()) for name, text in zip(cases, printed)}
    assert ours == slurms


def test_two_memory_options_are_refused(cluster):
    mem, per_cpu, per_gpu = CONFLICTS[0]
    pairs = [f"--{one}=1 --{other}=1" for one, other in ((mem, per_cpu), (mem, per_gpu), (per_cpu, per_gpu))]
    commands = [f"SLURM_CONF=/job/plain.conf sbatch -H --gpus=1 {pair} --wrap true" for pair in pairs]
    cluster.run("grep -v CliFilter /etc/slurm/slurm.conf >/job/plain.conf")
    assert all("mutually exclusive" in printed for printed in run_each(cluster, commands))
