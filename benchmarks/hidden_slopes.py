"""Audits of one network, with its gradient shown and hidden.

    python -m benchmarks.hidden_slopes FILE

FILE is a .npz of MNIST, with uint8 `x_train` and `x_test` and their `y_`.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dl2c
from examples.common.small_digits import digit_sets

RULE = dl2c.compile("""
    model N -> logits[10]  input x: real[D]  input y: int  param eps = 0.1
    constraint robust: forall z[D]: normInf(z - x) <= eps and z in [0, 1] -> class(N(z)) = y
""").robust
WRAPPERS: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "as it is": lambda net, z: net(z),
    "under no_grad": torch.no_grad()(lambda net, z: net(z)),
    "rounded to 8 bits": lambda net, z: net((z * 255).round() / 255),
    "through NumPy": lambda net, z: net(torch.tensor(z.detach().numpy())).detach(),
}


def compare(train: list[Tensor], test: list[Tensor], eps: float) -> None:
    (x, y), size = train, train[0].shape[1]
    net = nn.Sequential(
        nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimiser = torch.optim.Adam(net.parameters(), 2e-3)
    for rows in torch.randint(len(x), [1000, 64]):
        optimiser.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimiser.step()
    print(f"\n{size} inputs, radius {eps}, {len(test[0])} samples")
    for name, wrapper in WRAPPERS.items():
        began = time.perf_counter()
        report = dl2c.audit(RULE, tuple(test), N=lambda z, own=wrapper: own(net, z), eps=eps)
        print(
            f"  {name:<20}{report['robust'].satisfied:>7.1%}{time.perf_counter() - began:>7.1f} s"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(*(list(own.tensors) for own in digit_sets()), eps=0.1)
    data = np.load(sys.argv[1])
    train, test = (
        [
            torch.tensor(data[f"x_{part}"][:count] / 255).flatten(1).float(),
            torch.tensor(data[f"y_{part}"][:count]).long(),
        ]
        for part, count in (("train", None), ("test", 300))
    )
    compare(train, test, eps=0.05)
