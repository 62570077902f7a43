"""The paper's query templates and scaling experiments, beside hand-written searches.

    python -m benchmarks.queries FOLDER [NAME ...]

A NAME is mnist, fashion, cifar10, gtsrb, imagenet or scaling. FOLDER holds NAME.npz for each of the
first four, with uint8 NCHW `x_train` and `x_test` and their `y_`, and .JPEG photographs.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import Bounds, minimize
from torch import Tensor, nn

import dl2c
from benchmarks.search_tiers import timing_tier
from benchmarks.templates import TEMPLATES, Template, instance, rising
from benchmarks.timing import DEVICE

INSTANCES = 10
# Answers that the paper found, of 170, for templates 2 to 18 on its own networks (Table 7).
PAPER = {"mnist": 168, "fashion": 168, "cifar10": 170, "gtsrb": 158}
PAPER_IMAGENET = {6: 1, 11: 1, 13: 0}
Bindings = dict[str, Any]


class Found(Exception):
    pass


def by_hand(template: Template, b: Bindings, timeout: float, with_scipy: bool) -> Tensor | None:
    """A margin loss over the folded box. It restarts until it meets an answer or the timeout."""
    (lower, upper), deadline = (
        (x.to(DEVICE) for x in template.box(b)),
        time.perf_counter() + timeout,
    )
    width = (upper - lower).nan_to_num(posinf=1)

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        gaps = template.gaps(point.requires_grad_(), b)
        if (gaps < 0).all() or time.perf_counter() > deadline:
            raise Found(point.detach() if (gaps < 0).all() else None)
        loss = (gaps + 0.05).relu().sum()
        return loss, torch.autograd.grad(loss, point)[0]

    def flat(tensor: Tensor) -> np.ndarray:
        return tensor.detach().flatten().double().cpu().numpy()

    def for_scipy(array: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = evaluate(torch.tensor(array).to(lower).view_as(lower))
        return loss.item(), flat(slope)

    point = b["v"].clone() if template.from_image else None
    try:
        while True:
            point = (
                lower.nan_to_num(neginf=0) + width * torch.rand_like(width)
                if point is None
                else point
            )
            if with_scipy:
                minimize(
                    for_scipy,
                    flat(point),
                    jac=True,
                    method="L-BFGS-B",
                    bounds=Bounds(flat(lower), flat(upper)),
                )
            for step in range(0 if with_scipy else 100):
                point = (
                    point.detach() - evaluate(point)[1].sign() * width * 0.1 * 0.97**step
                ).clamp(lower, upper)
            point = None
    except Found as found:
        return found.args[0]


def with_dl2c(template: Template, b: Bindings, timeout: float) -> Tensor | None:
    answer = dl2c.query(template.text(list(b["v"].shape)), b, timeout=timeout, seed=0)
    return answer.values["i"] if answer.found else None


def with_new_text(template: Template, b: Bindings, timeout: float) -> Tensor | None:
    """A text never seen before, with this instance's classes and radius written out in it."""
    text = re.sub(r"\b(c|c2|cv|dist)\b", lambda x: str(b[x[0]]), template.text(list(b["v"].shape)))
    answer = dl2c.query(f"{text} # {time.perf_counter_ns()}", b, timeout=timeout, seed=0)
    return answer.values["i"] if answer.found else None


def with_new_form(template: Template, b: Bindings, timeout: float) -> Tensor | None:
    """Its variable has a new name, so the call includes parsing and compiling."""
    name = f"i{time.perf_counter_ns()}"
    text = re.sub(r"\bi\b", name, template.text(list(b["v"].shape)))
    answer = dl2c.query(text, b, timeout=timeout, seed=0)
    return answer.values[name] if answer.found else None


SOLVERS: dict[str, Callable[[Template, Bindings, float], Tensor | None]] = {
    "scipy by hand": lambda *case: by_hand(*case, with_scipy=True),
    "sign steps by hand": lambda *case: by_hand(*case, with_scipy=False),
    "dl2c": with_dl2c,
    "dl2c, new text": with_new_text,
    "dl2c, new form": with_new_form,
}


def compare(
    title: str, cases: list[tuple[Template, Bindings]], timeout: float, names: list[str]
) -> None:
    print(f"\n{title}: {len(cases)} instances, {timeout} s each at most")
    found: dict[str, set[int]] = {}
    medians: list[float] = []
    for name in names:
        times, found[name] = [], set()
        # A query that ends within a few evaluations is never replayed, so any share will do.
        with timing_tier("replayed", 0) if name == "dl2c" and len(cases) > 100 else nullcontext():
            for index, (template, b) in enumerate(cases):
                began = time.perf_counter()
                point = SOLVERS[name](template, b, timeout)
                times.append(time.perf_counter() - began)
                assert point is None or template.holds(point, b), "a false answer"
                found[name] |= {index} if point is not None else set()
        medians.append(statistics.median(times) * 1e3)
        speed = f"median {medians[-1]:8.1f} ms, {medians[0] / medians[-1]:.2f}x"
        print(f"  {name:<22}{len(found[name]):>4} found, {speed}", flush=True)
    either = set().union(*(found[name] for name in names if "hand" in name))
    if len(names) > 1:
        missed = len(either - found["dl2c"])
        print(f"  by hand between them  {len(either):>4} found, of which dl2c missed {missed}")


def fit(
    model: nn.Module, x: Tensor, loss: Callable[[Tensor], Tensor], steps: int = 400
) -> nn.Module:
    optimiser = torch.optim.Adam(model.to(DEVICE).parameters(), 2e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(torch.randint(len(x), [64])).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


@cache
def small_networks(folder: Path, name: str) -> tuple[Bindings, Tensor, Tensor]:
    """Two classifiers; an autoencoder's decoder as the generator; and a real-or-decoded critic."""
    data = np.load(next(folder.rglob(f"{name}.npz")))
    x, test = (
        torch.tensor(data[part] / 255, dtype=torch.float32, device=DEVICE)
        for part in ("x_train", "x_test")
    )
    y, test_y = (torch.tensor(data[part], device=DEVICE).long() for part in ("y_train", "y_test"))
    shape, size, classes = x.shape[1:], x[0].numel(), int(y.max()) + 1

    def dense(inputs: int, outputs: int, *more: nn.Module) -> nn.Module:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs), *more
        )

    convolutions = [
        nn.Conv2d(shape[0], 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
    ]
    first, second = (
        nn.Sequential(*convolutions, dense(2 * shape[1] ** 2, classes)),
        dense(size, classes),
    )
    encoder, decoder = dense(size, 100), dense(100, size, nn.Sigmoid(), nn.Unflatten(1, shape))
    critic = dense(size, 1, nn.Sigmoid())

    def autoencoding(rows: Tensor) -> Tensor:
        code = encoder(x[rows]).tanh()
        return F.mse_loss(decoder(code + 0.2 * torch.randn_like(code)), x[rows])

    def criticising(rows: Tensor) -> Tensor:
        scores = critic(torch.cat([x[rows], decoder(torch.rand(64, 100, device=DEVICE) * 2 - 1)]))[
            :, 0
        ]
        return F.binary_cross_entropy(scores, (torch.arange(128, device=DEVICE) < 64).float())

    for model in (first, second):
        fit(model, x, lambda rows, model=model: F.cross_entropy(model(x[rows]), y[rows]))
    fit(nn.ModuleList([encoder, decoder]), x, autoencoding)
    return (
        {"N": first, "M": second, "G": decoder, "D": fit(critic, x, criticising, 100)},
        test,
        test_y,
    )


def small(folder: Path, name: str) -> None:
    models, images, labels = small_networks(folder, name)
    classes, dist, cases = int(labels.max()) + 1, 0.3 if images.shape[1] == 1 else 0.1, []
    for template in TEMPLATES.values():
        for index in torch.randperm(len(images))[:INSTANCES].tolist():
            cv = int(labels[index])
            c, c2 = ((cv + 1 + torch.randperm(classes - 1)[:2]) % classes).tolist()
            cases.append((template, instance(models, images[index], cv, c, c2, dist)))
    compare(
        f"{name} (the paper: {PAPER[name]} found of 170 in 120 s each)", cases, 0.5, list(SOLVERS)
    )


def imagenet(folder: Path) -> None:
    import timm
    from PIL import Image, ImageOps
    from torchvision.transforms import Normalize

    scale = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    models = {
        name: nn.Sequential(scale, timm.create_model(weights, pretrained=True))
        .to(DEVICE)
        .eval()
        .requires_grad_(False)
        for name, weights in (("N", "resnet18.a1_in1k"), ("M", "resnet50.a1_in1k"))
    }
    photographs = [
        ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))
        for path in sorted(folder.rglob("*.JPEG"))
    ]
    images = [
        torch.tensor(np.array(x), device=DEVICE).permute(2, 0, 1).contiguous() / 255
        for x in photographs[:INSTANCES]
    ]
    labels = [int(models["N"](v[None]).argmax()) for v in images]
    for number, published in PAPER_IMAGENET.items():
        cases = [
            (TEMPLATES[number], instance(models, v, labels[i], labels[i - 1], 0, 0.1))
            for i, v in enumerate(images)
        ]
        names = ["scipy by hand", "dl2c"] if number == 6 else ["dl2c"]
        compare(f"ImageNet, template {number} (the paper: {published} of 10)", cases, 120, names)


def scaling(folder: Path) -> None:
    experiments = {
        "2^22 variables": ("find i[n] where 1000 < sum(i), sum(i) < 1001", [{"n": 2**22}]),
        "c = 2^17": ("find i[1] where i[0] < -c or c < i[0]", [{"c": 2.0**17}]),
    }
    for name in ("mnist", "fashion"):
        models, images, labels = small_networks(folder, name)
        nine = {"N": models["N"], "nine": images[labels == 9][0]}
        experiments[f"k = 28 on {name}"] = rising(28), [nine | {"c": c} for c in range(9)]
    print("\nScaling")
    for title, (text, instances) in experiments.items():
        answers = [dl2c.query(text, b, timeout=10, seed=0, device=DEVICE) for b in instances]
        slowest = max(answer.seconds for answer in answers)
        found = sum(answer.found for answer in answers)
        print(f"  {title:<22}{found} of {len(answers)} found, slowest {slowest:.2f} s")


if __name__ == "__main__":
    for chosen in sys.argv[2:] or [*PAPER, "scaling", "imagenet"]:
        torch.manual_seed(0)
        other = {"imagenet": imagenet, "scaling": scaling}.get(chosen)
        other(Path(sys.argv[1])) if other else small(Path(sys.argv[1]), chosen)
