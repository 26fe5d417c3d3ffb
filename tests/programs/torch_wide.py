"""One training step of a model that is wide enough for the libraries' largest kernels."""

import os

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
stem = nn.Sequential(nn.Conv2d(64, 512, 3, padding=1), nn.BatchNorm2d(512), nn.ReLU(), nn.MaxPool2d(2)).cuda()
block = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True).cuda()
optimizer = torch.optim.AdamW([*stem.parameters(), *block.parameters()])
images = torch.randn(8, 64, 32, 32).cuda().to(memory_format=torch.channels_last).requires_grad_()
with torch.autocast("cuda", torch.bfloat16):
    tokens = block(stem(images).flatten(2).transpose(1, 2))
    loss = nn.functional.cross_entropy(tokens.mean(dim=1), torch.arange(8).cuda())
loss.backward()
optimizer.step()
print(f"loss {loss.item():.9f}")
