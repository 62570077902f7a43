"""Solves equalities for searched values. A search cannot hit an equality, so it computes them."""

from collections.abc import Callable, Iterator, Sequence

from dl2c.ir import graph
from dl2c.ir.node import Node


def solutions(
    sides: Sequence[Node], is_unknown: Callable[[Node], bool]
) -> Iterator[tuple[Node, Node]]:
    """Yields each side of an equality that is an unknown, with the term that defines it.

    A term that reads its own unknown defines nothing. The right side is tried first.
    """
    for unknown, term in (sides[::-1], sides):
        if is_unknown(unknown) and unknown not in graph.walk([term]):
            yield unknown, term
