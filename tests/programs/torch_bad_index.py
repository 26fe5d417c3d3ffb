"""A job with over 1 GiB resident whose last launch fails on small tensors.

Symptom: a device-side assert, reported at the next synchronise.
Truth: row 700 of the index is 5000, and the table has 1000 rows.
"""

import torch

torch.manual_seed(0)
weights = [torch.randn(64 << 20, device="cuda", dtype=torch.float16) for _ in range(9)]
table = torch.randn(1000, 64, device="cuda")
left, right = (torch.randn(256, 256, device="cuda", dtype=torch.bfloat16) for _ in range(2))
for step in range(3):
    product = left @ right
    index = torch.arange(1000, device="cuda")
    index[700] = 5000 if step == 2 else 0
    print(f"step {step}: {torch.cuda.memory_allocated()} bytes resident", flush=True)
    rows = table[index]
    torch.cuda.synchronize()
