"""Mixed-precision training in which one blank sample makes a NaN. The first steps overflow too, which is GradScaler's
way of finding its scale, and does no harm.

Argument: the step that has the blank sample.
"""

import sys

import torch

BAD_STEP, BAD_SAMPLE = int(sys.argv[1]), 5


class Descent:
    """In place of torch.optim, which takes seconds to import."""

    def __init__(self, parameters):
        self.param_groups = [{"params": list(parameters)}]

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(1e-3 * parameter.grad)


def main():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).cuda()
    optimizer, scaler = Descent(net.parameters()), torch.amp.GradScaler()
    for step in range(BAD_STEP + 100):
        samples = torch.rand(16, 64)
        samples[BAD_SAMPLE] *= step != BAD_STEP
        samples = samples.cuda()
        samples = samples / samples.amax(1, keepdim=True)  # CAUSE
        with torch.autocast("cuda", torch.float16):
            loss = (net(samples).float() - 10).pow(2).mean()
        net.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if (value := loss.item()) != value:
            sys.exit(f"loss is NaN at step {step}")


if __name__ == "__main__":
    main()
