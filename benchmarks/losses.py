"""Loss and gradient from a model's output, through autograd and through `value_and_grad`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dl2c
from benchmarks.timing import DEVICE, EXAMPLES, FUSED, Job, report


@dataclass
class Case:
    spec: str
    constraint: str
    output: Tensor  # what the model would return
    by_hand: Callable[..., Tensor]
    bindings: Callable[..., dict[str, Any]]
    gradient_by_name: bool = False
    several_calls: bool = False  # the first axis of `output` runs over the model calls


def groups(batch: int) -> Case:
    table = dl2c.load(EXAMPLES / "groups.dl2", backend="torch").GROUPS.view(20, 5).to(DEVICE)

    def by_hand(logits: Tensor) -> Tensor:
        mass = logits.softmax(1)[:, table].sum(2)
        return ((mass - 0.05).relu() * (0.95 - mass).relu()).sum(1)

    logits = torch.randn(batch, 100) * 3
    return Case("groups", "one_group", logits, by_hand, lambda t: {"N": lambda x: x, "x": t}, True)


def shortest_paths(batch: int) -> Case:
    edge = torch.rand(batch, 15, 15) < 0.3

    def by_hand(d: Tensor) -> Tensor:
        gap = d[:, None, :] - d[:, :, None] - 1
        reached = torch.where(edge, gap.abs(), 1).prod(1)[:, 1:].sum(1)
        return d[:, 0].abs() + (-d).relu().sum(1) + reached + (gap.relu() * edge).sum((1, 2))

    d = torch.rand(batch, 15) * 3
    return Case(
        "shortest_paths", "shortest_paths", d, by_hand, lambda t: {"D": lambda _: t, "edge": edge}
    )


def similarity(batch: int) -> Case:
    x, y = torch.zeros(()).expand(batch, 3, 32, 32), torch.randint(0, 10, [batch])
    label, like, unlike = torch.tensor([[1, 4, 0, 5, 3], [9, 7, 8, 3, 5], [5, 8, 6, 9, 1]])

    def by_hand(logits: Tensor) -> Tensor:
        return ((logits[:, unlike] + 0.01 - logits[:, like]).relu() * (y[:, None] == label)).sum(1)

    logits = torch.randn(batch, 10)
    return Case(
        "supervised", "similarity_t", logits, by_hand, lambda t: {"N": lambda _: t, "x": x, "y": y}
    )


def jobs(case: Case) -> Iterator[tuple[str, Job]]:
    leaves = [
        x.clone().requires_grad_() for x in (case.output if case.several_calls else [case.output])
    ]
    bindings, compiled = case.bindings(*leaves), torch.compile(case.by_hand, dynamic=False)

    def through_autograd(loss: Callable[[], Tensor]) -> Job:
        return lambda: torch.autograd.grad(loss().sum(), leaves)

    reference = getattr(dl2c.load(EXAMPLES / f"{case.spec}.dl2"), case.constraint)(**bindings).loss
    assert (
        torch.isclose(reference, case.by_hand(*leaves), rtol=1e-3, atol=1e-3).float().mean() > 0.9
    )
    yield "by hand, eager", through_autograd(lambda: case.by_hand(*leaves))
    yield "by hand, torch.compile", through_autograd(lambda: compiled(*leaves))
    for backend in ("torch", FUSED):
        rule = getattr(dl2c.load(EXAMPLES / f"{case.spec}.dl2", backend=backend), case.constraint)
        yield f"dl2c {backend}", through_autograd(lambda rule=rule: rule(**bindings).loss)
        if case.gradient_by_name:
            yield (
                f"dl2c {backend}, value_and_grad",
                lambda rule=rule: rule.value_and_grad(**bindings),
            )
    if case.gradient_by_name:
        yield "copying the input", leaves[0].detach().clone


def main(cases: Sequence[Callable[[int], Case]] = (groups, shortest_paths, similarity)) -> None:
    for build in cases:
        for batch in (128, 262_144 if DEVICE.type == "cuda" else 50_000):
            with DEVICE:
                case = build(batch)
            report(
                f"Loss and gradient: {case.constraint}, outputs {list(case.output.shape)}",
                dict(jobs(case)),
            )
