"""A small training loop with convolutions, attention in bf16, and Adam. Every run prints the same losses."""

import os

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), nn.BatchNorm2d(128), nn.GELU())
        self.block = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        return self.head(self.block(tokens).mean(dim=1))


def main():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    model = Model().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(20):
        images = torch.randn(16, 3, 8, 8).pin_memory().cuda(non_blocking=True)
        targets = torch.randn(16, 10).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(images).float() - targets).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 4:
            print(f"step {step}: loss {loss.item():.9f}")


if __name__ == "__main__":
    main()
