"""A few training steps whose batches come from pinned memory on a stream of their own, properly ordered."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.cuda.Stream()


def fetch() -> tuple[torch.Tensor, torch.cuda.Event]:
    with torch.cuda.stream(loader):
        batch = torch.randn(256, 64).pin_memory().cuda(non_blocking=True) * 0.5
    return batch, loader.record_event()


batch, ready = fetch()
for _ in range(4):
    torch.cuda.current_stream().wait_event(ready)
    batch.record_stream(torch.cuda.current_stream())
    loss = model(batch).square().mean()
    batch, ready = fetch()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}")
