"""What the cli_filter adds to a submission and to a step, on real Slurm. Needs the lab: python -m benchmarks.policy

A whole sbatch varies by more than a millisecond from run to run, so this takes many, in turns. Exits 1 if the
default policy adds more than 1 ms to a submission over an empty filter, if 20 site rules add more than 1 ms to that, or
if either starts a process or makes a connection.
"""

import json
import sys

from benchmarks.twenty_rules import TWENTY_RULES
from tests.cluster import harness

SETUP = f"""
cat >rules.toml <<'TOML'{TWENTY_RULES}TOML
for name in none empty slurmkit rules; do cp -r /etc/slurm /etc/slurm-$name; done
echo CliFilterPlugins=lua | tee -a /etc/slurm-{{empty,slurmkit,rules}}/slurm.conf >/dev/null
printf 'function slurm_cli_%s() return 0 end\\n' setup_defaults pre_submit post_submit >/etc/slurm-empty/cli_filter.lua
slurmkit policy install --conf-dir /etc/slurm-slurmkit
slurmkit policy install --conf-dir /etc/slurm-rules --config /job/rules.toml
"""
MEASURE = """
import json, os, re, statistics, subprocess, sys, time
ROUNDS = 500 if sys.argv[1] == "sbatch" else 150
def submit(name, *before):
    argv, variables = [*before, *sys.argv[1:]], {**os.environ, "SLURM_CONF": f"/etc/slurm-{name}/slurm.conf"}
    began = time.perf_counter()
    done = subprocess.run(argv, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    return (time.perf_counter() - began) * 1e3, done.stderr.decode()
names = ("none", "empty", "slurmkit", "rules")
rounds = [{name: submit(name)[0] for name in names} for _ in range(ROUNDS)]
traced = {name: submit(name, "strace", "-f", "-e", "execve,connect")[1] for name in names}
print(json.dumps({name: [
    statistics.quantiles(one[name] for one in rounds)[0],
    len(re.findall(r"(execve|connect)\\(", traced[name])),
] for name in names}))
"""
COMMANDS = {
    "sbatch": "python measure.py sbatch --test-only -n1 -c2 -t5 --wrap true",
    "routed": "python measure.py sbatch --test-only -n1 -c2 -t5 --gpus=1 --wrap true",  # a rule sets two options
    "step": "salloc -Q -n1 -c2 python measure.py srun true",
}


def main():
    missed = False
    print(
        "Slurm         no filter, ms   empty filter adds   slurmkit adds   20 rules add   more processes or connections"
    )
    for version in ("22.05", "24.11", "26.05"):  # 20.11 reads the filter from one fixed path
        with harness.start(version, "wide", SETUP) as cluster:
            cluster.write("measure.py", MEASURE)
            for name, command in COMMANDS.items():
                results = json.loads(cluster.run(command, timeout=900).stdout)
                (none, calls), (empty, _), (ours, our_calls), (rules, rules_calls) = results.values()
                more = max(our_calls, rules_calls) - calls
                figures = f"{none:14.2f}{empty - none:20.2f}{ours - empty:16.2f}{rules - ours:15.2f}{more:32}"
                print(f"{version} {name:7}{figures}")
                missed |= (name != "step" and ours - empty > 1) or rules - ours > 1 or more > 0
    return missed


if __name__ == "__main__":
    sys.exit(main())
