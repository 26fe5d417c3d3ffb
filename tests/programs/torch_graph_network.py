"""Trains a graph network of three layers, each of whose scatters writes 100 MB. Arguments: seconds, and an exit status."""

import sys
import time

import torch

NODES, WIDTH, EDGES, WARM_UP = 200_000, 128, 1_000_000, 10
torch.manual_seed(0)
features = torch.randn(NODES, WIDTH, device="cuda")
labels = torch.randint(0, WIDTH, (NODES,), device="cuda")
sources, targets = torch.randint(0, NODES, (2, EDGES), device="cuda")
layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)).cuda()
optimiser = torch.optim.Adam(layers.parameters())
began = time.time()
for step in range(10**7):
    if step == WARM_UP:
        began = time.time()
    hidden = features
    for layer in layers:
        messages = layer(hidden).index_select(0, sources)
        hidden = torch.zeros_like(hidden).index_add_(0, targets, messages).mul(0.2).relu()
    loss = torch.nn.functional.cross_entropy(hidden, labels)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    loss.item()
    if step > WARM_UP and time.time() - began > float(sys.argv[1]):
        break
print(f"steps {step + 1 - WARM_UP}\nall_steps {step + 1}\nseconds {time.time() - began}\nended {time.time()}")
sys.exit(int(sys.argv[2]) if len(sys.argv) > 2 else 0)
