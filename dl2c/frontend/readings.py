"""Refuses texts that can be read in two ways, and offers a spelling for each reading."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lark import Tree

from dl2c.diagnostics import Diagnostic, Fault, Source
from dl2c.frontend.parser import span_of
from dl2c.frontend.values import Value
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape

# A stored module says which edition its spec is in. The first refused none of these texts.
EDITION = 2
_LONGEST_TEXT = 200
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|#.*""")  # a string may hold a `#`
_BOUND_OPS = (*ops.MOVES, ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.abs_, ops.cast, ops.like)


class ImpliedElements(NamedTuple):
    """What a formula is about, where it means "every element" without saying so."""

    shape: Shape
    are_labels: bool  # probabilities, Booleans or classes, as opposed to compared numbers


@dataclass
class Reader:
    """Decides what becomes of a doubtful text in one spec."""

    source: Source
    edition: int = EDITION
    warnings: list[Diagnostic] = field(default_factory=list)
    _elements: dict[Node, frozenset[ImpliedElements]] = field(default_factory=dict)

    def text(self, tree: Tree) -> str:
        """Returns the tree's source text on one line, without comments."""
        written = self.source.text[tree.meta.start_pos : tree.meta.end_pos]
        return " ".join(_COMMENT.sub(r"\1", written).split())[:_LONGEST_TEXT]

    def refuse(self, message: str, hint: str, tree: Tree | None = None) -> None:
        """Raises a fault, unless the spec was stored in the first edition, which allowed this."""
        if self.edition > 1:
            raise Fault(message, hint, span_of(tree) if tree else None)

    def warn(self, message: str, hint: str, tree: Tree) -> None:
        warning = Diagnostic(message, span_of(tree), hint, "warning")
        if warning not in self.warnings:
            self.warnings.append(warning)

    def note_atom(self, node: Node, shape: Shape, are_labels: bool) -> Node:
        """Records that an atom is about every element of `shape`, and returns the atom."""
        if sizes.count(shape) != 1:
            self._elements[node] = frozenset([ImpliedElements(shape, are_labels)])
        return node

    def note_connective(self, node: Node, parts: Sequence[Node]) -> Node:
        """Records that a connective is about the elements that its parts are, and returns it."""
        if elements := frozenset().union(*(self._elements.get(part, ()) for part in parts)):
            self._elements[node] = elements
        return node

    def check_connective(self, word: str, parts: Sequence[Node], tree: Tree) -> None:
        """Refuses `->`, `or`, `<->` and `xor` between two formulas about whole tensors."""
        hint = (
            f"write `all(A {word} B)` to go element by element, "
            f"or `all(A) {word} all(B)` for the tensors as wholes"
        )
        found = [self._elements.get(part, frozenset()) for part in parts]
        seen: set[Shape] = set()
        for shapes in ({own.shape for own in elements} for elements in found):
            for shape in (a for a in shapes for b in seen if _line_up(a, b)):
                message = f"`{word}` between formulas of shape {sizes.show(shape)} has two readings"
                return self.refuse(message, hint, tree)
            seen |= shapes
        negated = {"or": [], "->": found[:-1]}.get(word, found)
        if any(own.are_labels for elements in negated for own in elements):
            self.warn(f"a tensor beside `{word}` counts as true only if all of it is", hint, tree)

    def check_negation(self, part: Node, tree: Tree) -> None:
        elements = self._elements.get(part, frozenset())
        hint = "write `all(not A)` if no element may hold, or `not all(A)` if one must fail"
        if any(own.are_labels for own in elements):
            self.refuse("`not` of a tensor has two readings", hint, tree)
        elif elements:
            self.warn(
                "`not` of a tensor's comparison holds as soon as one element fails", hint, tree
            )

    def check_inequality(self, a: Value, b: Value, shape: Shape, tree: Tree) -> None:
        hint = "write `all(a != b)` if every element must differ, or `any(a != b)` if one must"
        if sizes.count(shape) == 1:
            return
        if a.scores or b.scores:
            self.refuse("`!=` on the classes of several positions has two readings", hint, tree)
        elif a.shape != b.shape:
            self.warn("`!=` on a tensor holds as soon as one element differs", hint, tree)


def is_bound(*sides: Value) -> bool:
    """Whether comparing these bounds a searched variable, which always means every element."""
    nodes = graph.walk([side.node for side in sides], lambda node: node.op not in _BOUND_OPS)
    return any(node.op is ops.variable for node in nodes)


def is_bracketed(tree: Tree) -> bool:
    return getattr(tree.meta, "container_start_pos", tree.meta.start_pos) != tree.meta.start_pos


def _line_up(a: Shape, b: Shape) -> bool:
    """Whether they are one shape, or were given one rank so that they broadcast along an axis."""
    pairs = list(zip(a, b, strict=False))
    fit = len(a) == len(b) and all(x == y or 1 in (x, y) for x, y in pairs)
    return fit and any(x == y != 1 for x, y in pairs)
