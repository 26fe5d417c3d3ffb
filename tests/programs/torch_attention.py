"""Trains a small Llama, in which attention's backward pass adds its gradient with float atomics.

No two runs end with the same weights. Arguments: flash|cudnn STEPS LENGTH [varying]. With `varying`, each batch is
padded to a length of its own.
"""

import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
WIDTH, VOCABULARY, BATCH, WARM_UP = 768, 32000, 4, 5

backend, steps, length = BACKENDS[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3])
is_varying = "varying" in sys.argv[4:]


class Tokens(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return steps * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        own_length = length - (index // BATCH * 37 % 200 if is_varying else 0)
        return torch.randint(VOCABULARY // 10, (own_length,), generator=torch.Generator().manual_seed(index))


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=WIDTH * 8 // 3,
    num_hidden_layers=4,
    num_attention_heads=6,
    attn_implementation="sdpa",
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
loader = torch.utils.data.DataLoader(Tokens(), batch_size=BATCH, num_workers=1, pin_memory=True)

for step, batch in enumerate(loader):
    if step == WARM_UP:
        torch.cuda.synchronize()
        began = time.time()
    tokens = batch.to("cuda", non_blocking=True)
    with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(backend):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.6f}", flush=True)

torch.cuda.synchronize()
ended = time.time()
print(f"steps {steps - WARM_UP}\nseconds {ended - began}\nended {ended}")
