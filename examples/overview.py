"""Draws the README's picture: a response to a dose that must rise, and stay within [0, 1]."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import dl2c

SPEC = dl2c.load(Path(__file__).with_suffix(".dl2"))
DOSES = torch.linspace(-2, 2, 200)[:, None]
SAMPLES = DOSES[2::5]


def measurements() -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 16)[:, None]
    return x, 1.2 * torch.sigmoid(2 * x[:, 0]) - 0.1 + 0.13 * torch.randn(16)


def trained(steps: int, weight: float) -> nn.Module:
    x, y = measurements()
    model = nn.Sequential(
        nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0)
    )
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        loss = F.mse_loss(model(x), y)
        if weight:
            loss = loss + weight * SPEC.rising(N=model, x=4 * torch.rand(64, 1) - 2).loss.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model.requires_grad_(False)


def draw_verdicts(axes: Axes, model: nn.Module) -> None:
    proof = SPEC.rising.options(timeout=10).prove(N=model, x=SAMPLES)
    axes.plot(DOSES, model(DOSES), color="0.2", linewidth=1)
    for verdict, style in {"proved": "go", "refuted": "rX", "undecided": "ys"}.items():
        if len(x := SAMPLES[getattr(proof, verdict)]):
            axes.plot(x, model(x), style, markersize=5, label=f"{len(x)} {verdict}")
    print(proof)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output", "-o", type=Path, default=Path("overview.png"))
    given = parser.parse_args(argv)
    plain, ruled = trained(given.steps, weight=0), trained(given.steps, weight=10)

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    draw_verdicts(panels[0], plain)
    draw_verdicts(panels[1], ruled)
    panels[2].plot(DOSES, ruled(DOSES), ":", color="0.2", linewidth=1, label="the model")
    panels[2].plot(DOSES, SPEC.bounded.project(N=ruled, x=DOSES).values["N"], label="projected")
    titles = ["Audit: does the response rise?", "Train with the rule, and prove it"]
    for axes, title in zip(panels, [*titles, "Guarantee outputs in [0, 1]"], strict=True):
        axes.plot(*measurements(), "+", color="0.6", label="data")
        axes.set(title=title, xlabel="x", xticks=[-2, 0, 2], yticks=[0, 1])
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(given.output, dpi=90)


if __name__ == "__main__":
    main()
