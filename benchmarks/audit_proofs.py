"""What an audit's default proofs cost and prove, beside the same audit with `prove=0`."""

import time
from itertools import pairwise

import torch
from torch import nn

import dl2c

BALL = "forall z like x: normInf(z - x) <= {} -> class(N(z)) = y"
TURN = "forall a[] in [-2, 2]: class(N(rotate(x, a))) = y"


def dense(*widths: int) -> nn.Module:
    layers = [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convolutional(depth: int) -> nn.Module:
    blocks = [x for _ in range(depth) for x in (nn.LazyConv2d(16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*blocks, nn.AvgPool2d(4), nn.Flatten(), nn.LazyLinear(10))


def main() -> None:
    torch.manual_seed(0)
    cases = {
        "dense, small ball": (dense(784, 128, 128, 10), [500, 784], BALL.format(0.001)),
        "dense and deep": (dense(100, *[100] * 10, 10), [2000, 100], BALL.format(0.5)),
        "convolutional": (convolutional(6), [64, 3, 16, 16], BALL.format(0.03)),
        "convolutional, turned": (convolutional(6), [64, 3, 16, 16], TURN),
    }
    for name, (model, shape, formula) in cases.items():
        x = torch.rand(shape)
        data = x, model(x).argmax(1)
        rule = dl2c.compile(
            f"model N -> logits[10] input x: real{shape[1:]} input y: int constraint c: {formula}"
        )
        dl2c.audit(rule, tuple(part[:2] for part in data), N=model)  # builds the kernels
        for prove in (0, None):
            began = time.process_time()
            found = dl2c.audit(rule, data, N=model, prove=prove)["c"]
            print(f"{name}, prove={prove}: {time.process_time() - began:.2f} CPU s, {found}")


if __name__ == "__main__":
    main()
