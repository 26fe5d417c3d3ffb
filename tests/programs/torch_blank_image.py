"""Trains a ResNet-50 with cuDNN's autotuning, whose trials compute on garbage. One blank image makes a NaN.

Argument: the step that has that image.
"""

import sys

import torch
import torchvision

BAD_STEP, BAD_IMAGE = int(sys.argv[1]), 5
BATCH, SIDE, CLASSES = 32, 128, 1000


def main():
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(BAD_STEP + 100):
        pixels = torch.randint(256, (BATCH, 3, SIDE, SIDE), dtype=torch.uint8)
        pixels[BAD_IMAGE] *= step != BAD_STEP
        images = pixels.cuda().float()
        images = images / images.amax((1, 2, 3), keepdim=True)  # CAUSE
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, torch.randint(CLASSES, (BATCH,)).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 9 and (value := loss.item()) != value:
            sys.exit(f"loss is NaN at step {step}")


if __name__ == "__main__":
    main()
