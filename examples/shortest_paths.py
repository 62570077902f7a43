"""Distances from vertex 0 in random graphs, learned from their defining rule with no labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import shortest_path
from torch import Tensor, nn

from common import experiment, networks
from common.experiment import DEVICE, Curve, Scores

VERTICES = 15
LOGICS = {"dl2": "dl2", "min": "dl2(or = min)", "qll": "qll"}
Graphs = tuple[Tensor, Tensor]  # edges and distances


@dataclass(frozen=True)
class Scale:
    graphs: int = 300
    steps: int = 1200
    batch: int = 32
    width: int = 1000
    mlp_rate: float = 1e-3
    passing_rate: float = 3e-3


SCALES = {
    "smoke": Scale(graphs=8, steps=8, batch=8, width=16),
    "small": Scale(),
    "published": Scale(steps=450_000, batch=1, mlp_rate=1e-4, passing_rate=1e-4),
}


class MessagePassing(nn.Module):
    """In each round, a vertex takes in the largest of its neighbours' features."""

    def __init__(self, width: int = 16, rounds: int = VERTICES - 1) -> None:
        super().__init__()
        self.rounds = rounds
        self.start, self.read = nn.Embedding(2, width), nn.Linear(width, 1)
        self.update = nn.Sequential(nn.Linear(2 * width, 32), nn.ReLU(), nn.Linear(32, width))

    def forward(self, edge: Tensor) -> Tensor:
        is_source = torch.arange(edge.shape[1], device=edge.device) == 0
        state = self.start(is_source.long()).expand(len(edge), -1, -1)
        barred = edge.log()[..., None]
        for _ in range(self.rounds):
            heard = (state[:, :, None] + barred).max(1).values
            state = state + self.update(torch.cat([state, heard], 2)) / 2
        return self.read(state)[..., 0]


def connected_graphs(count: int, seed: int) -> Graphs:
    random, edges, distances = np.random.default_rng(seed), [], []
    while len(edges) < count:
        upper = np.triu(random.random((VERTICES, VERTICES)) < random.uniform(0.15, 0.5), 1)
        distance = shortest_path(upper, directed=False, indices=0)
        if np.isfinite(distance).all():
            edges.append(upper | upper.T)
            distances.append(distance)
    return torch.tensor(np.array(edges)).to(DEVICE), torch.tensor(np.array(distances)).float().to(
        DEVICE
    )


def main(argv: Sequence[str] | None = None) -> None:
    given = experiment.configure(experiment.parser(__doc__, seeds=3), SCALES, argv)
    edges, distances = connected_graphs(given.graphs, seed=0)
    validation = connected_graphs(given.graphs // 2, seed=1)
    # The graphs of seed 2 helped to choose the number of rounds, so they cannot serve as a test.
    test = validation if given.tune else connected_graphs(given.graphs // 2, seed=3)
    rules = {
        name: experiment.spec("shortest_paths", logic=logic).shortest_paths
        for name, logic in LOGICS.items()
    }

    @torch.no_grad()
    def score(model: Callable[[Tensor], Tensor], graphs: Graphs) -> Scores:
        edge, distance = graphs
        guess = model(edge.float())
        # Real outputs never meet an equality, so the rule is judged on whole numbers.
        holds = rules["dl2"](D=lambda _: guess.round(), edge=edge).satisfied
        return {"mse": F.mse_loss(guess, distance).item(), "satisfied": holds.float().mean().item()}

    def run(network: str, teacher: str) -> tuple[Scores, Curve]:
        if network == "mlp":
            model = networks.mlp(VERTICES**2, *[given.width] * 3, VERTICES, dropout=0.3)
        else:
            model = MessagePassing()
        rate = given.mlp_rate if network == "mlp" else given.passing_rate
        optimiser = torch.optim.Adam(model.to(DEVICE).parameters(), rate, fused=True)
        batches = experiment.batches(len(edges), given.batch)

        def loss(_: int) -> Tensor:
            chosen = next(batches)
            if teacher == "supervised":
                return F.mse_loss(model(edges[chosen].float()), distances[chosen])
            return rules[teacher](D=model, edge=edges[chosen]).loss.mean()

        curve = experiment.fit(
            model, optimiser, given.steps, loss, partial(score, model, validation)
        )
        return score(model, test), curve

    def constant() -> tuple[Scores, Curve]:
        """Ignores the edges, and predicts each vertex's mean distance in the training graphs."""
        return score(lambda edge: distances.mean(0).expand(len(edge), VERTICES), test), []

    trained = {
        f"{network}-{teacher}": partial(run, network, teacher)
        for network in ("mlp", "passing")
        for teacher in ("supervised", *LOGICS)
    }
    experiment.compare(given, {"constant": constant, **trained})


if __name__ == "__main__":
    main()
