"""Tasks of mixed sizes, and of sizes that nobody has given. Prints JSON: python sizes.py SCENE [WHERE]"""

import json
import os
import sys
import time

import slurmkit

MIB = 1 << 20
SHARE_MIB = 10
PAUSE = float(os.environ.get("PAUSE", "0.5"))


def hold(mib, seconds=PAUSE):
    data = [b"x" * MIB for _ in range(mib)]
    time.sleep(seconds)
    return sum(map(len, data)) // MIB


def look(label):
    began = time.time()
    time.sleep(0.5)
    names = ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")
    return {
        "label": label,
        "node": os.environ["SLURMD_NODENAME"],
        "has": [slurmkit.cpus(), slurmkit.memory() // MIB, slurmkit.gpus()],
        "times": [began, time.time()],
        **{name: os.environ.get(name) for name in names},
    }


def refusal(pool, **options):
    try:
        return repr(pool.options(**options).submit(int).exception())
    except ValueError as error:
        return str(error)


def mixed(where):
    with slurmkit.Executor(None if where == "allocation" else 3, where=where, linger=0) as pool:
        views = {
            "small": pool.options(cpus=1, memory="300M", gpus=0),
            "wide": pool.options(cpus=8, memory="400M", gpus=0),
            "large": pool.options(memory="1500M", gpus=0),
            "gpu": pool.options(cpus=2, memory="300M", gpus=1),
        }
        labels = [*views, "small", "gpu"] * (3 if where == "allocation" else 1)
        futures = [views[label].submit(look, label) for label in labels]
        refusals = [refusal(pool, cpus=99), refusal(pool, memory="9T"), refusal(pool, gpus=3)]
        return {"tasks": [future.result() for future in futures], "refusals": refusals}


def skewed(where):
    shares = [20, 1, 17, 20, 2, 1, 9, 20, 1, 3, 1, 14]
    with slurmkit.Executor(where=where) as pool:
        is_right = list(pool.map(hold, [SHARE_MIB * each for each in shares])) == [SHARE_MIB * each for each in shares]
        summary, endless = pool.summary(), pool.submit(hold, 10**6).exception()
        return {
            "is_right": is_right,
            "endless": repr(endless),
            "after": pool.submit(hold, 1).result(),
        } | summary.to_dict()


def note_and_hold(number):
    with open(f"ran.{os.environ['SLURM_JOB_ID']}", "a") as file:
        print(number, file=file)
    return hold(20 * SHARE_MIB)


def once(where):
    with slurmkit.Executor(where=where, retries=0) as pool:
        outcomes = list(pool.map(note_and_hold, range(8), return_exceptions=True))
    with open(f"ran.{os.environ['SLURM_JOB_ID']}") as file:
        return {"outcomes": list(map(str, outcomes)), "ran": sorted(map(int, file))}


def hold_in_a_job(mib):
    return hold(mib), slurmkit.memory() // MIB


def growing():
    with slurmkit.Executor(2, where="jobs", sbatch=["--mem-per-cpu=100M", "--partition=small"], linger=0) as pool:
        *results, endless = pool.map(hold_in_a_job, [1, 170, 1, 1, 10**6], return_exceptions=True)
    return {"results": results, "endless": repr(endless)}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
