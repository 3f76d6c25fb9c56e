"""Ask other tools for a task's place. benchmarks/ranks.py runs this in a Python that has them.

It reads a list of environments as JSON, and prints each tool's answer for each. Every tool's recipe takes the
local rank as the device. submitit's default would also overwrite CUDA_VISIBLE_DEVICES, which is not held against it.
"""

import json
import multiprocessing
import os
import sys
import warnings
from importlib.metadata import version

import idr_torch
import submitit
from jax._src.clusters import OmpiCluster, SlurmCluster
from lightning.fabric.plugins.environments import SLURMEnvironment


def ask_submitit():
    os.environ["SUBMITIT_EXECUTOR"] = "slurm"  # as in a job of its own
    told = submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    place = told.rank, told.world_size, told.local_rank, told.local_world_size
    return *place, told.master_addr, told.master_port


def ask_idr_torch():
    place = idr_torch.rank, idr_torch.world_size, idr_torch.local_rank, idr_torch.local_world_size
    return *place, idr_torch.master_addr, idr_torch.master_port


def ask_lightning():
    told = SLURMEnvironment()
    return told.global_rank(), told.world_size(), told.local_rank(), None, told.main_address, told.main_port


def ask_jax():
    # Its own search would also look for clouds.
    if not (told := next((one for one in (OmpiCluster, SlurmCluster) if one.is_env_present()), None)):
        return 0, 1, 0, None, "localhost", 0
    address, port = told.get_coordinator_address(None, None).rsplit(":", 1)
    return told.get_process_id(), told.get_process_count(), told.get_local_process_id(), None, address, int(port)


PEERS = {"submitit": ask_submitit, "idr_torch": ask_idr_torch, "lightning": ask_lightning, "jax": ask_jax}
FIELDS = ("rank", "world_size", "local_rank", "local_world_size", "master_addr", "master_port")


def answer(name, environ):
    os.environ.clear()
    os.environ.update(environ)
    try:
        told = dict(zip(FIELDS, PEERS[name]()))
    except Exception:
        return None
    return told | {"gpu": told["local_rank"]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    environs = json.load(sys.stdin)
    # A process for each answer, since some tools keep theirs.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        answers = {
            f"{name} {version(name)}": pool.starmap(answer, [(name, one) for one in environs], chunksize=1)
            for name in PEERS
        }
    json.dump(answers, sys.stdout)
