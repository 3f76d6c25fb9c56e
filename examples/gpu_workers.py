"""One worker for each GPU of the job. Each loads its model once, and a task that gets stuck is ended.

sbatch --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=2 --wrap 'python examples/gpu_workers.py'
"""

import os
import time

import slurmkit

model = None


def load_model(name):
    """To CUDA, a worker's own GPU is device 0. A real model would go there with `.to("cuda")`."""
    global model  # noqa: PLW0603
    model = f"{name} on {os.environ.get('SLURMD_NODENAME', 'this machine')}, GPU {os.environ['CUDA_VISIBLE_DEVICES']}"


def predict(sample):
    time.sleep(3600 if sample == 5 else 0.5)
    return model


with slurmkit.Executor(gpus_per_worker=1, initializer=load_model, initargs=("resnet",), task_timeout=5) as pool:
    futures = {sample: pool.submit(predict, sample) for sample in range(12)}
    for sample, future in futures.items():
        try:
            print(f"sample {sample}: {future.result()}")
        except slurmkit.TaskTimeoutError:
            print(f"sample {sample}: timed out")
