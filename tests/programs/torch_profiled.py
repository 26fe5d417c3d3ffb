"""Trains a Llama or a ResNet for four steps, and prints as JSON what a recording must leave as it is.

With `profile` it adds the kernels of step 2, each with the operator that torch.profiler gives it.
"""

import contextlib
import json
import sys
import tempfile

import torch

PROFILED_STEP = 2


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 3200, "hidden_size": 256, "intermediate_size": 688}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4, use_cache=False)
    )

    def loss():
        tokens = torch.randint(3200, (4, 128)).cuda()
        return model(input_ids=tokens, labels=tokens).loss  # LLAMA

    return model.cuda(), torch.optim.AdamW(model.parameters()), loss


def resnet():
    import torchvision

    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)

    def loss():
        images = torch.rand(8, 3, 64, 64).cuda().contiguous(memory_format=torch.channels_last)
        return torch.nn.functional.cross_entropy(model(images), torch.randint(1000, (8,)).cuda())  # RESNET

    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), loss


def kernels_of(profile):
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as written:
            events = json.load(written)["traceEvents"]
    operators = {it["args"]["External id"]: it["name"] for it in events if it.get("cat") == "cpu_op"}
    kernels = sorted(
        (it for it in events if it.get("cat") == "kernel"), key=lambda it: it["args"]["correlation"]
    )
    return [[it["name"], operators.get(it["args"].get("External id"))] for it in kernels]


def main():
    torch.manual_seed(0)
    model, optimizer, loss_of = {"llama": llama, "resnet": resnet}[sys.argv[1]]()
    profile, losses = torch.profiler.profile() if sys.argv[2:] == ["profile"] else None, []
    for step in range(4):
        with profile if profile and step == PROFILED_STEP else contextlib.nullcontext():
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    parameters = {name: [list(it.shape), list(it.stride())] for name, it in model.named_parameters()}
    report = {
        "first_loss": losses[0],
        "allocations": torch.cuda.memory_stats()["allocation.all.allocated"],
        "most_bytes": torch.cuda.max_memory_allocated(),
        "random": [torch.rand(()).item(), torch.rand((), device="cuda").item()],
        "modules": [name for name, _ in model.named_modules()],
        "parameters": parameters,
    }
    json.dump({"program": report, "kernels": profile and kernels_of(profile)}, sys.stdout)


if __name__ == "__main__":
    main()
