"""Trains a small Llama with one of two bugs.

Arguments: the bug, and the step at or near which it strikes.
  label     one label of that step's batch is 32005, which is past the vocabulary, so the loss asserts
  overflow  a learned gain grows until a cast to fp16 overflows
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BUG, BAD_STEP = sys.argv[1], int(sys.argv[2])
WIDTH, WORDS, LENGTH, BATCH = 768, 32000, 512, 4
BAD_SAMPLE, BAD_POSITION = 2, 77


class Gain(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.log_gain = inner, torch.nn.Parameter(torch.zeros((), device="cuda"))

    def forward(self, hidden):
        scaled = (hidden.float() * self.log_gain.exp()).half()  # CAUSE
        return self.inner(scaled.float())


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * BAD_STEP * BATCH

    def __getitem__(self, index):
        tokens = torch.randint(WORDS // 10, (LENGTH,), generator=torch.Generator().manual_seed(index))
        labels = tokens.clone()
        if BUG == "label" and index == BAD_STEP * BATCH + BAD_SAMPLE:
            labels[BAD_POSITION] = WORDS + 5
        return tokens, labels


def main():
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": WIDTH * 8 // 3}
    with torch.device("cuda"):
        model = LlamaForCausalLM(
            LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=6, use_cache=False)
        )
    groups = [{"params": list(model.parameters())}]
    if BUG == "overflow":
        layer = model.model.layers[2]
        gain = layer.post_attention_layernorm = Gain(layer.post_attention_layernorm)
        groups.append({"params": [gain.log_gain], "lr": 9 / BAD_STEP, "weight_decay": 0})
    optimizer = torch.optim.AdamW(groups, lr=3e-4)
    loader = torch.utils.data.DataLoader(Tokens(), batch_size=BATCH, num_workers=1, pin_memory=True)
    for step, (tokens, labels) in enumerate(loader):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens.cuda(non_blocking=True), labels=labels.cuda(non_blocking=True)).loss
        (loss - 0.1 * gain.log_gain if BUG == "overflow" else loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and (value := loss.item()) != value:
            sys.exit(f"loss is NaN at step {step}")


if __name__ == "__main__":
    main()
