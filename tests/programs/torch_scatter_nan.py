"""A graph network whose index_add makes each run different, until the gradient of a square root is 0 * inf.

It prints the step and the nodes of that as the truth. With an argument it goes on for so many seconds, and exits 0.
"""

import sys
import time

import torch

NODES = 5000
torch.manual_seed(0)
features = torch.randn(NODES, 64).cuda()
sources, targets = torch.randint(0, NODES, (2, 10 * NODES)).cuda()
wanted = torch.randn(NODES, 64).cuda()
weights = (torch.randn(64, 64) / 8).cuda().requires_grad_()
end = None
for step in range(10**7):
    hidden = features @ weights
    hidden = hidden.index_add(0, targets, hidden.index_select(0, sources))
    hidden = torch.nn.functional.layer_norm(hidden, (64,))
    kept = hidden * (hidden.abs() > step * 0.005)
    size = kept.pow(2).sum(-1).sqrt()  # The bug: it has no gradient once a node has no feature left.
    loss = (kept - wanted).pow(2).mean() + 1e-4 * size.mean()
    loss.backward()
    weights.data.sub_(0.5 * weights.grad / weights.grad.norm())
    weights.grad = None
    if size.min().item() == 0:
        print(f"truth: step {step} nodes {(size == 0).nonzero().flatten().tolist()}", flush=True)
    if loss.isnan().item() and end is None:
        if len(sys.argv) == 1:
            sys.exit(f"loss is NaN at step {step}")
        end = time.monotonic() + float(sys.argv[1])
    if end is not None and time.monotonic() > end:
        break
