"""The losses of `examples/`, each beside the same loss vectorised by hand."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

import dl2c
from benchmarks.timing import EXAMPLES


class Case(NamedTuple):
    spec: str  # the name of an example, or a text
    constraint: str
    outputs: Sequence[Tensor]  # what the models would return
    by_hand: Callable[..., Tensor]
    bindings: Callable[..., dict[str, Any]]

    def rule(self, **settings: Any) -> Any:
        text = (
            (EXAMPLES / f"{self.spec}.dl2").read_text() if self.spec.isidentifier() else self.spec
        )
        return getattr(dl2c.compile(text, **settings), self.constraint)


def _logits(*shape: int) -> Tensor:
    return torch.randn(shape) * 2


def _log_complement(logp: Tensor) -> Tensor:
    return (-logp.exp()).log1p()


def _in_turn(*outputs: Tensor) -> Callable[[Any], Tensor]:
    """Returns a model that costs nothing, for a rule that calls it once for each output."""
    pending = cycle(outputs)
    return lambda _: next(pending)


def groups(batch: int) -> Case:
    table = dl2c.load(EXAMPLES / "groups.dl2").GROUPS.view(20, 5).to(torch.get_default_device())

    def by_hand(logits: Tensor) -> Tensor:
        mass = logits.softmax(1)[:, table].sum(2)
        return ((mass - 0.05).relu() * (0.95 - mass).relu()).sum(1)

    return Case("groups", "one_group", [_logits(batch, 100)], by_hand, lambda t: {"N": t})


def digits(batch: int) -> Case:
    """The loss at the adversary's point."""
    y = torch.randint(10, [batch])
    spec = "model N -> logits[10] input z: any input y: int constraint robust: class(N(z)) = y"

    def by_hand(logits: Tensor) -> Tensor:
        return (logits - logits.gather(1, y[:, None])).relu().sum(1)

    return Case(spec, "robust", [_logits(batch, 10)], by_hand, lambda t: {"N": t, "y": y})


def shortest_paths(batch: int) -> Case:
    edge = torch.rand(batch, 15, 15) < 0.3

    def by_hand(d: Tensor) -> Tensor:
        gap = d[:, None, :] - d[:, :, None] - 1
        reached = torch.where(edge, gap.abs(), 1).prod(1)[:, 1:].sum(1)
        return d[:, 0].abs() + (-d).relu().sum(1) + reached + (gap.relu() * edge).sum((1, 2))

    d, name = torch.rand(batch, 15) * 3, "shortest_paths"
    return Case(name, name, [d], by_hand, lambda t: {"D": t, "edge": edge})


def flux(batch: int) -> Case:
    x = torch.rand(batch, 16, 16)

    def by_hand(image: Tensor) -> Tensor:
        return (x.sum((1, 2)) - image.sum((1, 2))).abs()

    return Case("flux", "conserved", [torch.rand_like(x)], by_hand, lambda t: {"G": t, "x": x})


def similarity(batch: int) -> Case:
    y = torch.randint(10, [batch])
    label, like, unlike = torch.tensor([[1, 4, 0, 5, 3], [9, 7, 8, 3, 5], [5, 8, 6, 9, 1]])

    def by_hand(logits: Tensor) -> Tensor:
        return ((logits[:, unlike] + 0.01 - logits[:, like]).relu() * (y[:, None] == label)).sum(1)

    return Case(
        "supervised", "similarity_t", [_logits(batch, 10)], by_hand, lambda t: {"N": t, "y": y}
    )


def lipschitz(batch: int, is_called: bool = False) -> Case:
    """A model that `is_called` gets copies of the images, which the code by hand never makes."""
    batch = max(128, batch // 10)
    x, x2 = torch.rand(2, batch, 3, 32, 32) / 4

    def by_hand(first: Tensor, second: Tensor) -> Tensor:
        return (vector_norm(first - second, dim=1) - vector_norm(x - x2, dim=(1, 2, 3))).relu()

    def bindings(first: Tensor, second: Tensor) -> dict[str, Any]:
        outputs = {"N(x)": first, "N(x2)": second}
        return {"N": _in_turn(first, second) if is_called else outputs, "x": x, "x2": x2}

    return Case("supervised", "lipschitz_t", _logits(2, batch, 10).unbind(), by_hand, bindings)


def transitivity(batch: int) -> Case:
    def by_hand(*logits: Tensor) -> Tensor:
        first, second, third = (x.log_softmax(1) for x in logits)
        given = first[:, [0, 0, 1, 1]] + second[:, [0, 2, 0, 2]]
        then = torch.cat([third[:, [0, 2]], _log_complement(third[:, [2, 0]])], 1)
        return (given - then).relu().sum(1)

    def bindings(*logits: Tensor) -> dict[str, Any]:
        parts = dict(zip(["ph", "hz", "pz"], logits, strict=True))
        return {"NLI": lambda a, b: parts[a + b], "p": "p", "h": "h", "z": "z"}

    return Case("nli", "transitivity", _logits(3, batch, 3).unbind(), by_hand, bindings)


def relations(batch: int) -> Case:
    def by_hand(*logits: Tensor) -> Tensor:
        relation, head, tail = (x.log_softmax(1) for x in logits)
        return (relation[:, 1:] - head[:, [1, 3, 2, 1, 1]] - tail[:, [2, 2, 2, 3, 1]]).relu().sum(1)

    def bindings(relation: Tensor, *types: Tensor) -> dict[str, Any]:
        return {"Relation": relation, "Entity": _in_turn(*types), "head": "h", "tail": "t"}

    outputs = [_logits(batch, 6), *_logits(2, batch, 4)]
    return Case("relations", "argument_types", outputs, by_hand, bindings)


def _arithmetic(name: str, operator: Callable[[Tensor, Tensor], Tensor], batch: int) -> Case:
    table = operator(torch.arange(10)[:, None], torch.arange(10)) % 10

    def by_hand(*logits: Tensor) -> Tensor:
        first, second, total = (x.log_softmax(1) for x in logits)
        return (first[:, :, None] + second[:, None] - total[:, table]).relu().sum((1, 2))

    def bindings(first: Tensor, second: Tensor, total: Tensor) -> dict[str, Any]:
        return {"Digit": {"Digit(x1)": first, "Digit(x2)": second}, name.title(): total}

    return Case(f"digit_{name}", "coherent", _logits(3, batch, 10).unbind(), by_hand, bindings)


def chunking(batch: int) -> Case:
    batch = max(128, batch // 25)
    token, begins, inside = (
        torch.rand(batch, 25) < 0.9,
        torch.arange(1, 23, 2),
        torch.arange(2, 23, 2),
    )

    def by_hand(logits: Tensor) -> Tensor:
        p = logits.softmax(2)
        b, i = p[..., begins], p[..., inside]
        gaps = i[:, 1:].log() - (b + i - b * i)[:, :-1].log()
        losses = torch.cat([-(-i[:, :1]).log1p(), gaps.relu()], 1)
        return (losses * token[..., None]).sum((1, 2))

    def bindings(logits: Tensor) -> dict[str, Any]:
        return {"Tagger": logits, "token": token, "B": begins, "I": inside}

    return Case("chunking", "transitions", [_logits(batch, 25, 23)], by_hand, bindings)


def _sentences(batch: int) -> tuple[Tensor, Tensor, Tensor]:
    batch = max(32, batch // 200)
    return _logits(batch, 4, 50, 60), torch.rand(batch, 4) < 0.8, torch.rand(batch, 50) < 0.9


def unique_roles(batch: int) -> Case:
    (scores, verb, token), core = _sentences(batch), torch.arange(1, 7)
    others = (token[:, None] & ~torch.eye(50, dtype=torch.bool))[:, None, :, :, None]
    counted = (verb[:, :, None] & token[:, None])[..., None]

    def by_hand(logits: Tensor) -> Tensor:
        logp = logits.log_softmax(3)[..., core]
        absent = torch.where(others, _log_complement(logp)[:, :, None], 0).amin(3)
        return ((logp - absent).relu() * counted).sum((1, 2, 3))

    given = {"verb": verb, "token": token, "core": core}
    return Case("unique_roles", "unique_roles", [scores], by_hand, lambda t: given | {"SRL": t})


def references(batch: int) -> Case:
    (scores, verb, token), begins = _sentences(batch), torch.arange(1, 59, 2)
    reference, referent = torch.arange(10).view(2, 5)
    counted = (verb[:, :, None] & token[:, None])[..., None]

    def by_hand(logits: Tensor) -> Tensor:
        logp = logits.log_softmax(3)
        best = torch.where(token[:, None, :, None], logp[..., begins[referent]], -1e9).amax(2, True)
        return ((logp[..., begins[reference]] - best).relu() * counted).sum((1, 2, 3))

    given = {
        "verb": verb,
        "token": token,
        "B": begins,
        "reference": reference,
        "referent": referent,
    }
    return Case("srl", "references", [scores], by_hand, lambda t: given | {"SRL": t})


CASES: dict[str, Callable[[int], Case]] = {
    **{build.__name__: build for build in (groups, digits, shortest_paths, flux, similarity)},
    **{build.__name__: build for build in (lipschitz, transitivity, relations, chunking)},
    "digit_sum": partial(_arithmetic, "sum", torch.add),
    "digit_product": partial(_arithmetic, "product", torch.mul),
    **{build.__name__: build for build in (unique_roles, references)},
}
