"""One rank of data-parallel training on the CPU, which finds its place from Slurm's variables."""

import os
from pathlib import Path

import torch
from torch import distributed

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
# PyTorch's own store over TCP would listen on every address.
store = f"file://{Path.cwd()}/store-{os.environ['SLURM_JOB_ID']}"
distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
# Each rank's own gradient is its input, so the shared one is the mean of them all.
model(torch.tensor([[float(rank)]])).sum().backward()
node, local_rank = os.environ["SLURMD_NODENAME"], os.environ["SLURM_LOCALID"]
Path(f"rank-{rank}").write_text(f"{node} {local_rank} {model.module.weight.grad.item()}")
distributed.barrier()
distributed.destroy_process_group()
