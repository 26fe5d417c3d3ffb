"""A small network in which a blank sample gives a square root no gradient, in step 12.

Argument: `eager`; `graph`, which captures the whole step; or `compiled`, with torch.compile's own graphs.
"""

import sys

import torch

BAD_STEP, BAD_SAMPLE, WARM_UP = 12, 5, 3


class Length(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(24))

    def forward(self, rows):
        squares = (rows * self.gain).pow(2).sum(-1)
        return squares.sqrt()  # CAUSE


def main():
    net = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(torch.nn.ReLU(), Length())).cuda()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    model = torch.compile(net, mode="reduce-overhead") if sys.argv[1] == "compiled" else net
    samples, graph = torch.ones(16, 24).cuda(), None

    def train():
        optimizer.zero_grad()
        loss = model(samples).mean()  # FORWARD
        loss.backward()
        optimizer.step()
        return loss.detach()

    for step in range(BAD_STEP + 5):
        fresh = torch.rand(16, 24)
        fresh[BAD_SAMPLE] *= step != BAD_STEP
        samples.copy_(fresh)
        if sys.argv[1] == "graph" and step == WARM_UP:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loss = train()
        if graph:
            graph.replay()
        else:
            loss = train()
        if (value := loss.item()) != value:
            sys.exit(f"loss is NaN at step {step}")


if __name__ == "__main__":
    main()
