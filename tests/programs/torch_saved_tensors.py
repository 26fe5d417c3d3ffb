"""Trains in bfloat16, saves some tensors with their addresses, and spoils a weight in step 13.

With a trace as its argument, it instead reads that with the Python package and compares.
"""

import sys
import warnings

import torch

import rewarp

SAVED, STEPS, BAD_STEP = "saved_tensors.pt", 20, 13


def train() -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)]
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer, marker, saved = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(1, device="cuda"), {}
    for step in range(STEPS):
        optimizer.zero_grad()
        output = model(torch.randn(32, 64, device="cuda", dtype=torch.bfloat16))
        loss = output.float().square().mean()
        loss.backward()
        optimizer.step()
        if step == BAD_STEP:
            with torch.cuda.nvtx.range("spoil"):
                model[0].weight.data[3].div_(0)
        with torch.cuda.nvtx.range(f"end of step {step};"):
            marker.add_(1)
        if step == 5:
            tensors = {
                "weight": model[0].weight,
                "grad": model[2].weight.grad,
                "output": output,
                "loss": loss,
            }
            saved = {name: (it.data_ptr(), it.detach().cpu()) for name, it in tensors.items()}
            print("snapshot", rewarp.snapshot())
    torch.save(saved, SAVED)


def compare(path: str) -> None:
    warnings.simplefilter("error", rewarp.TrustWarning)
    trace, saved = rewarp.open(path, device="gpu"), torch.load(SAVED)
    (end,) = trace.launches.filter(nvtx="end of step 5;")
    for name, (address, tensor) in saved.items():
        read = end.after.read(address, tensor.dtype, tensor.shape)
        assert torch.equal(read.torch(), tensor), name
        print(name, read.array.dtype, read.trust)

    for name, path in [("weight", "0.weight"), ("grad", "2.weight.grad")]:
        assert torch.equal(end.after.read(path).torch(), saved[name][1]), path
    products = trace.launches.filter(step=5, module="0", operator="aten::addmm")
    assert products and "0.weight" in [it.name for launch in products for it in launch.tensors]

    address, weight = saved["weight"]
    first = trace.launches[end.number :].bisect(
        lambda it: not it.after.read(address, weight.dtype, weight.shape).torch().isfinite().all()
    )
    assert first is not None and first.nvtx == ("spoil",), first
    debugger = trace.debug(first)
    start = debugger.where()
    assert debugger.stepi(3).step == start.step + 3 and debugger.stepi(3, reverse=True).step == start.step
    why = trace.explain()
    assert why.failure == "nan" and why.launch is not None and why.launch >= first.number, str(why)
    print("bisected to", first, "and explained launch", why.launch)


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else train()
