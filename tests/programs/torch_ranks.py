"""Data-parallel training for torchrun, in which one rank has a negative input at one step. Rank 0 then fails.

Each rank claims a host of its own, so that NCCL lets them share one GPU.
"""

import os
import sys

import torch

ODD_RANK, ODD_STEP = 2, 5


def main():
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.distributed.init_process_group("nccl")
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers.cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(ODD_STEP + 2):
        batch = torch.rand(16, 32) + 1
        batch[3, 7] *= -1 if (rank, step) == (ODD_RANK, ODD_STEP) else 1
        features = batch.cuda().sqrt()  # CAUSE
        loss = model(features).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        value = loss.item()
    torch.distributed.destroy_process_group()
    if rank == 0 and value != value:
        sys.exit("the loss is NaN")


if __name__ == "__main__":
    main()
