"""Two phases and a combining step. The same code runs on a laptop, in a job, or in jobs that it submits.

python examples/pipeline.py [auto | local | allocation | jobs]
sbatch --nodes=2 --ntasks-per-node=2 --wrap 'python examples/pipeline.py'
"""

import random
import statistics
import sys

import slurmkit

SAMPLES = range(8)


def measure(sample):
    generator = random.Random(sample)
    return [generator.gauss(100, 15) for _ in range(20_000)]


def count_outliers(readings, mean, spread):
    return sum(abs(reading - mean) > 3 * spread for reading in readings)


where = sys.argv[1] if len(sys.argv) > 1 else "auto"
with slurmkit.Executor(4, where=where, progress=True) as pool:
    samples = list(pool.map(measure, SAMPLES))

    # Results live here, in the driver. If this step were long, idle workers' jobs would be given back meanwhile.
    everything = [reading for readings in samples for reading in readings]
    mean, spread = statistics.fmean(everything), statistics.pstdev(everything)

    outliers = sum(pool.map(lambda readings: count_outliers(readings, mean, spread), samples))

print(f"{outliers} outliers among {len(everything)} readings")
print(pool.summary(), file=sys.stderr)
