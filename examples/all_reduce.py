"""A PyTorch program that knows nothing of Slurm: it reads torchrun's variables. See all_reduce.sbatch."""

import os

import torch
import torch.distributed as dist

has_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
if has_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu else "gloo")
total = torch.tensor(dist.get_rank() + 1, device=device)
dist.all_reduce(total)
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks add up to {total.item()}")
dist.destroy_process_group()
