"""Times the whole-node scan beside psutil, ps and a bare C loop, on 500 to 5,000 processes in 100 real jobs.

As root, from the top of the checkout:  python -m benchmarks.scan
"""

from pathlib import Path

from tests.cluster import harness, monitoring

JOBS = 100
SIZES = (500, 1000, 2500, 5000)
# Each line that it reads is how many processes the job should have, counting this shell.
JOB = """
mkfifo /tmp/orders/$SLURM_JOB_ID
exec 3<>/tmp/orders/$SLURM_JOB_ID
count=1
while read -r wanted <&3; do
  for ((; count < wanted; count++)); do sleep 9999 & done
done
"""


def main():
    with monitoring.start(harness.VERSIONS[-1], setup="mkdir -m 777 /tmp/orders") as cluster:
        cluster.write("measure.py", Path(__file__).with_name("scan_measure.py").read_text())
        monitoring.submit(cluster, f"--array=1-{JOBS} --mem=60M", JOB)
        monitoring.until(lambda: len(cluster.run("ls /tmp/orders").stdout.split()) == JOBS, 900)
        for size in SIZES:
            cluster.run(f"for fifo in /tmp/orders/*; do echo {size // JOBS} >$fifo; done")
            monitoring.until(lambda size=size: int(cluster.run("pgrep -cx sleep || true").stdout) >= size - JOBS, 900)
            print(cluster.run(f"python3 measure.py {size} {JOBS}", timeout=1800).stdout, end="", flush=True)


if __name__ == "__main__":
    main()
