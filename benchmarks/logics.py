"""One rule under every logic, and one augmented layer. The peer is dl2c's own eager code."""

import torch
from torch import Tensor, nn

import dl2c
from benchmarks.clauses import LOGICS
from benchmarks.losses import through_autograd
from benchmarks.timing import DEVICE, report

HIERARCHY = """
input fine: logits[40]  input coarse: logits[8]
constraint nested: forall k in range(40): class(fine) = k -> class(coarse) = k % 8
"""
AUGMENT = """
model N -> logits[T, 9]  input x: real[T, 32]  input capital: bool[T]
augment names strength 3: forall t in range(T): capital[t] -> not class(N(x)[t]) = 0
"""


def logics(batch: int) -> None:
    given = {
        name: torch.randn(batch, size, device=DEVICE, requires_grad=True)
        for name, size in (("fine", 40), ("coarse", 8))
    }
    for logic in LOGICS:
        rules = {
            name: dl2c.compile(HIERARCHY, backend=name, logic=logic).nested
            for name in ("torch", "auto")
        }
        jobs = {
            name: through_autograd(lambda rule=rule: rule(**given).loss, list(given.values()))
            for name, rule in rules.items()
        }
        kernels = {"auto": rules["auto"].plan.stages[-1]}
        report(f"A hierarchy under {logic}, batch {batch:,}", jobs, 5, stages=kernels)


def augment(batch: int) -> None:
    with DEVICE:
        x, capital = torch.randn(batch, 30, 32), torch.rand(batch, 30) < 0.2
        plain, augmented, outside = nn.Linear(32, 9), nn.Linear(32, 9), torch.eye(9)[0]
    names = dl2c.compile(AUGMENT).names
    names.attach(augmented, capital=capital)

    def by_hand() -> Tensor:
        return plain(x) - 3 * capital[..., None] * outside

    jobs = {
        "by hand": through_autograd(by_hand, []),
        "dl2c": through_autograd(lambda: augmented(x), []),
    }
    kernels = {"dl2c": names.edits[0].addend.stages[-1]}
    report(f"A linear tagger with one `augment`, batch {batch:,}", jobs, 5, stages=kernels)


def main() -> None:
    for batch in (128, 5_000):
        logics(batch)
        augment(batch)
