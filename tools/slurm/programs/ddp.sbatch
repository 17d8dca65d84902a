#!/bin/bash
#SBATCH --job-name=ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=10:00
#SBATCH --output=ddp.out

export GLOO_SOCKET_IFNAME=lo
srun python ddp.py
