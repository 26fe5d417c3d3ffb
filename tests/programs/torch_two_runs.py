"""Trains a small language model for 300 steps, on batches that the host makes.

Arguments: `math` or `flash` for the attention, whose backward pass then does not repeat; and the step at which one token of one
sample is another, if any.
"""

import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKEND = SDPBackend.FLASH_ATTENTION if sys.argv[1] == "flash" else SDPBackend.MATH
ODD_STEP = int(sys.argv[2]) if sys.argv[2:] else None
STEPS, BATCH, LENGTH, WORDS, WIDTH, LAYERS = 300, 8, 256, 16000, 768, 6


def main():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True, norm_first=True)
    encoder = torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH), encoder, torch.nn.Linear(WIDTH, WORDS)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(STEPS):
        batch = torch.randint(WORDS - 1, (BATCH, LENGTH))
        batch[5, 100] += step == ODD_STEP
        tokens = batch.cuda()  # UPLOADS
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(BACKEND):
            loss = torch.nn.functional.cross_entropy(
                model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 49:
            print(step, loss.item())


if __name__ == "__main__":
    main()
