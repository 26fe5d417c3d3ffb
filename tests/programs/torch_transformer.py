"""Trains a transformer of 124 million parameters in bf16, and prints as long_runs.cu does.

Arguments: the seconds, and the length of a sequence.
"""

import sys
import time

import torch
from torch import nn

WORDS, WIDTH, LAYERS, HEADS, BATCH = 50304, 768, 12, 12, 16
LENGTH = int(sys.argv[2])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.places
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.norm(hidden) @ self.words.weight.T


def main():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        tokens = torch.randint(WORDS, (BATCH, LENGTH + 1)).pin_memory().cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(3):
        step().item()
    began, steps = time.time(), 0
    while time.time() - began < float(sys.argv[1].removesuffix("s")):
        loss = step()
        steps += 1
        if steps % 10 == 0:
            loss.item()
    torch.cuda.synchronize()
    print(f"parameters {sum(it.numel() for it in model.parameters())}")
    print(f"steps {steps}\nseconds {time.time() - began:.6f}\nended {time.time():.6f}")


if __name__ == "__main__":
    main()
