"""`slurmkit lint` as scripts grow, and beside shellcheck: python -m benchmarks.lint [FILE_OF_PATHS]

The 500 scripts are the first that the file lists, or else copies of the manual's examples, joined to a usual length.
Exits 1 if ten times the script costs over ten times the time or memory, or if shellcheck is faster.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.goals import report
from tests.lint import documented

ROUNDS = 3
HEADER = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks=8\n"
LINT = [sys.executable, "-m", "slurmkit", "lint", "--slurm-version=24.11"]
SIZE = 1000
SHAPES = {
    "commands": lambda size: "".join(f'./run --input "$DATA/{n}" >out.{n}\n' for n in range(size)),
    "an && chain": lambda size: " && ".join(f"./run $DATA/{n}" for n in range(size)),
    "a pipeline": lambda size: " |\n".join(f"./run {n}" for n in range(size)),
    "an elif chain": lambda size: "if a; then b\n" + "elif a; then srun b &\n" * size + "fi; wait",
    "steps in the background": lambda size: "".join(f"srun -N1 -n1 -J {n} a &\n" for n in range(size)) + "wait",
    "faulty directives": lambda size: "".join(f"#SBATCH \u2013tmie = {n}h\n" for n in range(size)),
    "one line of arguments": lambda size: "srun ./run" + ' --input "$A" $(b)' * size,
    "here-documents": lambda size: "cat <<END\n$A\nEND\n" * size,
    "depth of nesting, 10 and 100": lambda size: nested(size // 100),
}
MEASURE = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
print(json.dumps([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, status]))
"""


def nested(depth):
    return ("if a; then\nsrun -n1 b &\n" * depth + "fi\n" * depth + "wait\n") * 20


def measure(argv):
    """Seconds and MiB, of the whole process."""
    done = subprocess.run([sys.executable, "-c", MEASURE, *argv], capture_output=True, check=True)
    seconds, mib, status = json.loads(done.stdout)
    assert status in (0, 1), f"{argv[:6]} exited with {status}"
    return seconds, mib


def growth(folder):
    for name, body in SHAPES.items():
        results = []
        for size in (SIZE, 10 * SIZE):
            (folder / "job").write_text(f"{HEADER}{body(size)}\n")
            results.append(min(measure([*LINT, folder / "job"]) for _ in range(ROUNDS)))
        (seconds, mib), (more_seconds, more_mib) = results
        print(f"{name:30} {seconds:5.2f} s {mib:4.0f} MiB, then {more_seconds:5.2f} s {more_mib:4.0f} MiB")
        yield f"times the cost for ten times the size: {name}", max(more_seconds / seconds, more_mib / mib), 10


def sample_scripts(folder):
    rng, examples = random.Random(1), [text for rule, text in documented.ACCEPTED.items() if rule != "shell_syntax"]
    for number in range(500):
        path = folder / f"{number}.sh"
        path.write_text("".join(rng.choices(examples, k=12)))
        yield path


def beside_shellcheck(paths):
    shellcheck = [Path(sys.executable).with_name("shellcheck"), "--shell=bash"]
    rounds = [[measure([*argv, *paths])[0] for argv in (LINT, shellcheck)] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds))
    print(f"{len(paths)} scripts: lint {ours:.2f} s, shellcheck {theirs:.2f} s")
    return "times as long as shellcheck", ours / theirs, 1


def main():
    with tempfile.TemporaryDirectory() as name:
        listed = Path(sys.argv[1]).read_text().splitlines()[:500] if sys.argv[1:] else None
        goals = [*growth(Path(name)), beside_shellcheck(listed or list(sample_scripts(Path(name))))]
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main())
