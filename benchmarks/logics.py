"""First-order rules under t-norm logics, beside hand-vectorised code."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dl2c
from benchmarks import losses
from benchmarks.losses import Case
from benchmarks.timing import DEVICE, EXAMPLES, seconds


def transitivity(batch: int) -> Case:
    def by_hand(*logits: Tensor) -> Tensor:
        first, second, third = (x.log_softmax(1) for x in logits)
        given = first[:, [0, 0, 1, 1]] + second[:, [0, 2, 0, 2]]
        then = torch.cat([third[:, [0, 2]], (-third[:, [2, 0]].exp()).log1p()], 1)
        return (given - then).relu().sum(1)

    def bindings(*logits: Tensor) -> dict[str, Any]:
        parts = dict(zip(["ph", "hz", "pz"], logits, strict=True))
        return {"NLI": lambda a, b: parts[a + b], "p": "p", "h": "h", "z": "z"}

    return Case(
        "nli", "transitivity", torch.randn(3, batch, 3) * 2, by_hand, bindings, several_calls=True
    )


def digit_sum(batch: int) -> Case:
    x1, x2 = (torch.zeros(()).expand(batch, 1, 28, 28) for _ in range(2))
    table = (torch.arange(10)[:, None] + torch.arange(10)) % 10

    def by_hand(*logits: Tensor) -> Tensor:
        first, second, total = (x.log_softmax(1) for x in logits)
        return (first[:, :, None] + second[:, None] - total[:, table]).relu().sum((1, 2))

    def bindings(*logits: Tensor) -> dict[str, Any]:
        first, second, total = logits
        return {
            "Digit": lambda x: first if x is x1 else second,
            "Sum": lambda *_: total,
            "x1": x1,
            "x2": x2,
        }

    return Case(
        "digit_sum",
        "coherent",
        torch.randn(3, batch, 10) * 2,
        by_hand,
        bindings,
        several_calls=True,
    )


def unique_roles(batch: int) -> Case:
    batch = max(32, batch // 400)
    verb, token, core = torch.rand(batch, 4) < 0.8, torch.rand(batch, 50) < 0.9, torch.arange(1, 7)
    others = (token[:, None] & ~torch.eye(50, dtype=torch.bool))[:, None, :, :, None]

    def by_hand(logits: Tensor) -> Tensor:
        logp = logits.log_softmax(3)[..., core]
        absent = torch.where(others, (-logp.exp()).log1p()[:, :, None], 0).amin(3)
        return ((logp - absent).relu() * (verb[:, :, None] & token[:, None])[..., None]).sum(
            (1, 2, 3)
        )

    def bindings(logits: Tensor) -> dict[str, Any]:
        return {"SRL": lambda x: x, "sentence": logits, "verb": verb, "token": token, "core": core}

    return Case(
        "unique_roles", "unique_roles", torch.randn(batch, 4, 50, 60) * 2, by_hand, bindings
    )


def overlap() -> None:
    """In a process of its own, so that the peak is this rule's."""
    rule = dl2c.load(EXAMPLES / "srl.dl2").overlap
    with DEVICE:
        logits = (torch.randn(32, 8, 100, 121) * 3).requires_grad_()
        given = {"verb": torch.ones(32, 8).bool(), "token": torch.ones(32, 100).bool()}
        given |= {"B": torch.arange(1, 121, 2), "I": torch.arange(2, 121, 2)}

    def peak() -> float:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        # getrusage would include the peak of the process that started this one.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10

    before = peak()
    time = seconds(lambda: rule(SRL=lambda x: x, sentence=logits, **given).loss.sum().backward())
    print("\nThe overlap rule on 32 sentences of 100 tokens, 8 verbs and 60 roles")
    print(f"  {time:.1f} s; peak memory {peak():.0f} MB, of which {before:.0f} MB before the call")


def main() -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.logics"], check=True)
    losses.main([transitivity, digit_sum, unique_roles])


if __name__ == "__main__":
    overlap()
