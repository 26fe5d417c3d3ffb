"""One training step, with NVTX ranges around its parts."""

import torch

model = torch.nn.Linear(64, 64).cuda()
batch = torch.ones(8, 64, device="cuda")
with torch.cuda.nvtx.range("step"):
    with torch.cuda.nvtx.range("forward"):
        loss = model(batch).sum()  # FORWARD
    loss.backward()
print(loss.isfinite().item())  # AFTER
