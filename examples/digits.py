"""Trains a classifier on 8x8 digits without the rule in digits.dl2, against its adversary, and on
its bounds. It then attacks all three, and proves the rule for the last.
"""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from common.small_digits import digit_sets, network

EPS, EPOCHS, BATCH, WEIGHT = 0.1, 40, 64, 0.3
# For training on bounds. They were chosen on the last 300 training digits, held out.
STEPS, RATE, TRAINED_EPS, RAMP = 4000, 0.01, 0.14, 0.3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
console = Console(stderr=True)


def compile_rule(folder: str) -> Any:
    # On a GPU, `auto` would start eagerly and switch to the kernels after a second.
    backend = "triton" if DEVICE == "cuda" else "auto"
    spec = Path(__file__).with_suffix(".dl2")
    console.print(f"dl2c compile {spec.name} -o loss.py --backend {backend}", highlight=False)
    command = ["dl2c", "compile", str(spec), "-o", f"{folder}/loss.py", "--backend", backend]
    subprocess.run([sys.executable, "-m", *command], check=True)
    sys.path.insert(0, folder)
    return importlib.import_module("loss").robust


def train(name: str, images: Tensor, labels: Tensor, rule: Callable[..., Any] | None) -> nn.Module:
    torch.manual_seed(0)
    model = network().to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in track(range(EPOCHS), f"training {name:<17}", console=console):
        for chosen in torch.randperm(len(images)).split(BATCH):
            x, y = images[chosen], labels[chosen]
            loss = F.cross_entropy(model(x), y)
            if rule:
                loss = loss + WEIGHT * rule(N=model, x=x, y=y, eps=EPS).loss.mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return model.eval()


def train_on_bounds(images: Tensor, labels: Tensor, rule: Any) -> nn.Module:
    torch.manual_seed(0)
    model = network().to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    # Under `product`, the loss is the cross-entropy of the worst logits that the bounds allow.
    bound = rule.using("product").options(certify=1.0)
    for step in track(range(STEPS), f"training {'with certify':<17}", console=console):
        chosen, eps = torch.randint(len(images), [BATCH]), TRAINED_EPS * min(1, step / STEPS / RAMP)
        optimiser.zero_grad()
        bound(N=model, x=images[chosen], y=labels[chosen], eps=eps).loss.mean().backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def survives_attack(model: nn.Module, x: Tensor, y: Tensor, steps: int = 100) -> Tensor:
    """Plain PGD on cross-entropy, which shares no code with dl2c."""
    lower, upper = (x - EPS).clamp(0, 1), (x + EPS).clamp(0, 1)
    z, survives = torch.lerp(lower, upper, torch.rand_like(x)), model(x).argmax(1) == y
    for _ in range(steps):
        (slope,) = torch.autograd.grad(F.cross_entropy(model(z.requires_grad_()), y), z)
        z = (z.detach() + EPS / 4 * slope.sign()).clamp(lower, upper)
        survives &= model(z).argmax(1) == y
    return survives


def main() -> None:
    (train_x, train_y), (test_x, test_y) = ([x.to(DEVICE) for x in own[:]] for own in digit_sets())
    with tempfile.TemporaryDirectory() as folder:
        rule = compile_rule(folder)
        rules = {"without the rule": None, "with the rule": rule}
        models = {name: train(name, train_x, train_y, own) for name, own in rules.items()}
        certified = models["with certify"] = train_on_bounds(train_x, train_y, rule)
        proof = rule.options(timeout=10, seed=0).prove(N=certified, x=test_x, y=test_y, eps=EPS)

    print(f"\n{'':<18}{'accuracy':>10}{f'robust at {EPS}':>16}")
    for name, model in models.items():
        accuracy = (model(test_x).argmax(1) == test_y).float().mean()
        robust = survives_attack(model, test_x, test_y).float().mean()
        print(f"{name:<18}{accuracy:>10.1%}{robust:>16.1%}")
    proved, refuted = proof.proved.float().mean(), proof.refuted.float().mean()
    print(
        f"\nWith certify, {proved:.1%} of the digits are proved robust, and {refuted:.1%} refuted."
    )


if __name__ == "__main__":
    main()
