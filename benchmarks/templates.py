"""The DL2 paper's 18 query templates, each as text and as plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BOX, NEAR = "i in [0, 1]", "normInf(i - v) < dist"
PATCH = "i[mask] in [0, 1], i[rest] = v[rest]"
# (model, class, least probability or None for "wins", most probability)
Demand = tuple[str, str, float | None, float | None]


def wins(model: str, label: str) -> Demand:
    return model, label, None, None


def above(model: str, label: str, least: float) -> Demand:
    return model, label, least, None


def below(model: str, label: str, most: float) -> Demand:
    return model, label, None, most


@dataclass(frozen=True)
class Template:
    demands: list[Demand]
    domain: tuple[str, ...] = ()
    from_image: bool = False
    generated: bool = False  # it searches the generator's input
    discriminated: bool = False

    def text(self, shape: list[int]) -> str:
        image, parts = "G(i)" if self.generated else "i", list(self.domain)
        for model, label, least, most in self.demands:
            bound = f"> {least}" if least else f"< {most}"
            call = f"{model}({image})"
            parts.append(
                f"{call}.p[{label}] {bound}" if least or most else f"class({call}) = {label}"
            )
        parts += ["D(i) < 0.1"] * self.discriminated
        start = " init i = v" * self.from_image
        return f"find i{[100] if self.generated else shape} where {', '.join(parts)}{start}"

    def box(self, b: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if self.generated:
            return -torch.ones(100), torch.ones(100)
        v = b["v"]
        lower, upper = (
            torch.full_like(v, x) for x in ((0, 1) if self.domain else (-torch.inf, torch.inf))
        )
        if NEAR in self.domain:
            return lower.maximum(v - b["dist"] * 0.9999), upper.minimum(v + b["dist"] * 0.9999)
        if PATCH in self.domain:
            return lower.where(b["mask"], v), upper.where(b["mask"], v)
        return lower, upper

    def gaps(self, i: Tensor, b: dict[str, Any]) -> Tensor:
        """For one point, a number for each demand that is negative where it is met."""
        image = b["G"](i[None]) if self.generated else i[None]
        logits = {name: b[name](image)[0] for name in {demand[0] for demand in self.demands}}
        gaps = [b["D"](image).reshape(()) - 0.1] if self.discriminated else []
        for model, label, least, most in self.demands:
            scores, own = logits[model], torch.tensor(b[label], device=i.device)
            logp, bound = scores.log_softmax(0)[own], torch.tensor(least or most or 1).log()
            margin = scores.index_fill(0, own, -torch.inf).max() - scores[own]
            gaps.append(bound - logp if least else logp - bound if most else margin)
        return torch.stack(gaps)

    def holds(self, i: Tensor, b: dict[str, Any]) -> bool:
        checks: dict[str, Callable[[], Tensor]] = {
            BOX: lambda: (i >= 0) & (i <= 1),
            "i in [-1, 1]": lambda: i.abs() <= 1,
            NEAR: lambda: (i - b["v"]).abs() < b["dist"],
            PATCH: lambda: torch.where(b["mask"], (i >= 0) & (i <= 1), i == b["v"]),
        }
        return all(checks[part]().all() for part in self.domain) and bool(
            (self.gaps(i, b) < 0).all()
        )


_TARGET = [wins("N", "c")]
_SURE = [*_TARGET, above("N", "c", 0.8)]
_FLIPPED = [*_SURE, below("N", "cv", 0.1)]
_DIFFER = [wins("N", "c"), wins("M", "c2")]
_KEPT = [wins("N", "cv"), wins("M", "c")]


def _apart(least: float) -> list[Demand]:
    return [
        *_DIFFER,
        above("N", "c", least),
        below("N", "c2", 0.1),
        above("M", "c2", least),
        below("M", "c", 0.1),
    ]


# Template 1 is `eval N(v)`.
TEMPLATES = {
    2: Template(_TARGET),
    3: Template(_TARGET, (BOX,)),
    4: Template(_SURE, (BOX,)),
    5: Template(_TARGET, from_image=True),
    6: Template(_TARGET, (BOX, NEAR), from_image=True),
    7: Template(_TARGET, (BOX,), from_image=True),
    8: Template(_TARGET, (PATCH,), from_image=True),
    9: Template(_SURE, (BOX,), from_image=True),
    10: Template(_FLIPPED, (BOX,), from_image=True),
    11: Template(_FLIPPED, (BOX, NEAR), from_image=True),
    12: Template(_DIFFER, (BOX,)),
    13: Template(_KEPT, (BOX, NEAR), from_image=True),
    14: Template(_apart(0.5), (BOX,), discriminated=True),
    15: Template(
        [*_DIFFER, above("N", "c", 0.3), above("M", "c2", 0.3)], ("i in [-1, 1]",), generated=True
    ),
    16: Template(_KEPT, (PATCH,), from_image=True),
    17: Template([*_DIFFER, above("N", "c", 0.5), below("N", "c2", 0.1)], (BOX,)),
    18: Template(_apart(0.6), (BOX,)),
}


def instance(
    models: dict[str, Any], v: Tensor, cv: int, c: int, c2: int, dist: float
) -> dict[str, Any]:
    mask, side = torch.zeros_like(v, dtype=torch.bool), v.shape[-1]
    mask[:, 16 * side // 28 : 27 * side // 28, 9 * side // 28 : 16 * side // 28] = True
    return models | {"v": v, "cv": cv, "c": c, "c2": c2, "dist": dist, "mask": mask, "rest": ~mask}


def rising(k: int) -> str:
    """The third scaling experiment: p rises along its first k rows and columns."""
    pairs = [((i, j), (i, j + 1)) for i in range(k) for j in range(27)]
    pairs += [((i, j), (i + 1, j)) for j in range(k) for i in range(27)]
    order = ", ".join(f"p[0, {a}, {b}] < p[0, {c}, {d}]" for (a, b), (c, d) in pairs)
    return f"find p[1, 28, 28] where class(N(clamp(p + nine, 0, 1))) = c, {order}"
