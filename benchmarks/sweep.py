"""Looks for cliffs: a step in a size at which the time for a unit of work more than doubles."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

import dl2c
from benchmarks import clauses
from benchmarks.losses import through_autograd
from benchmarks.timing import DEVICE, EXAMPLES, last_tier, seconds

CLIFF = 2.0
GROUPS = """
input v: logits[K] input y: int
constraint rules: class(v) = y, forall k in range(K - 1): v.p[k] < 0.05 or v.p[k + 1] < 0.05
"""
PAIRS = """
input v: real[T] input token: bool[T]
constraint rules: forall i in range(T), j in range(T) if i < j and token[j]: v[i] <= v[j] + 1
"""


class Point(NamedTuple):
    rule: Any
    bindings: dict[str, Any]  # the first is differentiated
    work: int  # in units that are the same along one sweep


def _logits(*shape: int) -> torch.Tensor:
    return torch.randn(shape) * 2


def written_clauses(count: int) -> Point:
    rule = dl2c.compile(clauses.written_out(clauses.mixed(count)), logic="product").rules
    return Point(rule, {"N": _logits(128, clauses.LABELS)}, count)


def sweeps() -> dict[str, tuple[Sequence[int], Callable[[int], Point]]]:
    table, groups, pairs = (dl2c.compile(text).rules for text in (clauses.TABLE, GROUPS, PAIRS))
    transitions = dl2c.load(EXAMPLES / "chunking.dl2").transitions
    one_group = dl2c.load(EXAMPLES / "groups.dl2").one_group

    def tabled(count: int) -> Point:
        given = {"N": _logits(128, clauses.LABELS), "rows": clauses.table(count)[0]}
        return Point(table, given, count)

    def classes(count: int) -> Point:
        return Point(groups, {"v": _logits(128, count), "y": torch.randint(count, [128])}, count)

    def tokens(count: int) -> Point:
        given = {"Tagger": _logits(32, count, 23), "token": torch.rand(32, count) < 0.9}
        tags = {"B": torch.arange(1, 23, 2), "I": torch.arange(2, 23, 2)}
        return Point(transitions, given | tags, count)

    def token_pairs(count: int) -> Point:
        return Point(
            pairs, {"v": _logits(32, count), "token": torch.rand(32, count) < 0.9}, count**2
        )

    def batch(count: int) -> Point:
        return Point(one_group, {"N": _logits(count, 100)}, count)

    def nesting(depth: int) -> Point:
        formula = "v[0] <= 0"
        for level in range(1, depth):
            formula = (
                f"(v[{level % 8}] <= {level / depth} {('and', 'or', '->')[level % 3]} {formula})"
            )
        rule = dl2c.compile(f"input v: real[8] constraint rules: {formula}").rules
        return Point(rule, {"v": _logits(1024, 8)}, depth)

    return {
        "clauses, written out": (_doubling(5, 5_120), written_clauses),
        "clauses, as a table": (_doubling(5, 10_240), tabled),
        "classes": (_doubling(5, 10_240), classes),
        "tokens": (_doubling(5, 2_560), tokens),
        "pairs of tokens": (_doubling(5, 2_560), token_pairs),
        "batch": (_doubling(1, 131_072), batch),
        "nesting": (_doubling(2, 128), nesting),
    }


def _doubling(first: int, last: int) -> list[int]:
    return [first << step for step in range(int(math.log2(last // first)) + 1)]


def measured(point: Point) -> tuple[float, str]:
    """Returns the seconds for a loss and its gradient, and the backend that ran them."""
    leaf = next(iter(point.bindings.values())).requires_grad_()
    job = through_autograd(lambda: point.rule(**point.bindings).loss, [leaf])
    backend = last_tier(job, point.rule.plan.stages[-1])
    calls = max(1, int(0.02 / seconds(job)))
    return sorted(seconds(job, calls) for _ in range(5))[2], backend


def main() -> None:
    steepest = {}
    for name, (counts, build) in sweeps().items():
        print(f"\nSweep over {name}\n  {'size':>8}{'median':>13}{'for a unit':>15}{'step':>8}")
        units: list[float] = []
        for count in counts:
            with DEVICE:
                point = build(count)
            time, backend = measured(point)
            units.append(time / point.work)
            step = f"{units[-1] / units[-2]:.2f}x" if units[1:] else ""
            row = f"{count:>8,}{time * 1e3:>10.3f} ms{units[-1] * 1e9:>12,.1f} ns{step:>8}"
            print(f"  {row}  {backend}", flush=True)
        steepest[name] = max(after / before for before, after in pairwise(units))
    print("\nThe steepest step in the time for a unit of work")
    for name, step in steepest.items():
        print(f"  {name:<24}{step:>6.2f}x{'  a cliff' * (step > CLIFF)}")
