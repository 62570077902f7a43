"""Splits a formula into what labels decide, and the operands that stages compute for it.

The first part becomes a graph of its own, which `dl2c.decoding` expands once the sizes are known.
It keeps the structure of guards, so that a mask of T tokens is T flags wherever it is used.
"""

import math
from collections.abc import Mapping

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.types import BOOL, INT, REAL, TRUTH
from dl2c.lowering.label_sources import LABELLED_KINDS, Sources, is_elementwise, origin
from dl2c.recursion import recursive

_REDUCTIONS = (ops.sum_, ops.max_, ops.min_, ops.every, ops.some)
_LAYOUTS = (*ops.MOVES, ops.concat)
_ON_FLAGS = (ops.both, ops.either, ops.invert, ops.crisp, *_LAYOUTS)
_KEPT = (*_REDUCTIONS, *_ON_FLAGS, ops.cast, ops.iota, ops.size, ops.top, ops.measure)
_ORDERS = {ops.lt: "<", ops.le: "<="}


def counted(formula: Node, kinds: Mapping[str, str], decodes: bool) -> Node:
    """Returns -log P(formula), which is NaN where a fixed atom that counts is unknown."""
    splitter = _Splitter(formula, kinds, decodes)
    root = splitter.translated(formula)
    if decodes:
        splitter.sources.include(formula)
    sources = splitter.sources.scored(splitter.place)
    node = ops.counted(*splitter.operands, formula=ops.LabelFormula(root, sources))
    if not decodes and (spoilt := splitter.spoilt(formula)):
        node = ops.where(ops.crisp(spoilt), math.nan, node)
    return ops.limit(node, 0, ops.HUGE)


def labelled(formula: Node, kinds: Mapping[str, str]) -> set[Node]:
    """Returns the nodes that a label can change."""
    return _Splitter(formula, kinds, decodes=False).labelled


class _Splitter:
    """Translates a formula into the label formula, and collects the operands that it reads."""

    def __init__(self, formula: Node, kinds: Mapping[str, str], decodes: bool) -> None:
        self.sources, self._decodes = Sources(kinds, self.translated), decodes
        self.operands: dict[Node, int] = {}
        self._checked: set[Node] = set()  # flags that say whether an index of the data is in range
        self._translations: dict[Node, Node] = {}
        self._scores: set[Node] = set()
        self.labelled: set[Node] = set()  # whatever a label can change
        self._predicted = graph.dependents(
            [formula], lambda x: x.op is ops.output or self.sources.kind(x) in LABELLED_KINDS
        )
        for node in graph.walk([formula]):
            if self._is_atom(node) or not self.labelled.isdisjoint(node.args):
                if node.op is ops.call:
                    raise Fault(
                        "a label is passed to a model, so its probability cannot be counted",
                        "pass the scores, or call the model for each class under a `forall`",
                        node.span,
                    )
                self.labelled.add(node)
                self._scores.update(node.args[:1] if node.op is ops.argmax else ())

    def place(self, node: Node) -> int:
        """Makes the node an operand of the count, and returns its position among them."""
        return self.operands.setdefault(node, len(self.operands))

    def translated(self, node: Node) -> Node:
        if node not in self._translations:
            with located(node.span):
                self._translations[node] = self._translate(node)
        return self._translations[node]

    def spoilt(self, root: Node) -> Node | None:
        """Returns the formula "a fixed atom is unknown, and nothing fixed excuses it".

        Returns None if no fixed atom can be unknown.
        """
        found: dict[Node, Node] = {}
        for node in graph.walk([root], lambda x: x.dtype is not TRUTH or x not in self.labelled):
            if node.dtype is not TRUTH:
                continue
            causes = [found[arg] for arg in node.args if arg in found]
            if node not in self.labelled:
                parts = graph.walk([node], lambda part: part.dtype is not TRUTH)
                if any(x.dtype is REAL or x.op is ops.known for x in parts):
                    is_known = ops.either(ops.crisp(node), ops.crisp(ops.not_(node)))
                    found[node] = ops.holds(ops.invert(is_known))
            elif node.op is ops.known and node.args[1] in self._checked:
                found[node] = ops.or_(ops.holds(ops.invert(node.args[1])), *causes)
            elif causes and node.op in (ops.all_, ops.any_):
                found[node] = ops.any_(*causes, *node.args[1:], over=node["over"])
            elif causes:
                fixed = [x for x in node.args if x.dtype is TRUTH and x not in self.labelled]
                deciding = fixed if node.op is ops.or_ else map(ops.not_, fixed)
                undecided = [ops.holds(ops.invert(ops.crisp(x))) for x in deciding]
                found[node] = ops.and_(ops.or_(*causes), *undecided)
        return found.get(root)

    def _is_atom(self, node: Node) -> bool:
        """Whether the node reads a label. Only what is predicted has labels to decode."""
        if self._decodes and node not in self._predicted:
            return False
        if node.op is ops.argmax and "kind" not in node.attrs:
            kind = self.sources.kind(origin(node.args[0]))
            return kind in ("logits", "logprob", "prob") and node["axis"] == node.rank
        if node.op in (ops.is_class, ops.likely, ops.argmax):
            return node.args[0].batched
        return bool(self._threshold(node))

    def _threshold(self, node: Node) -> tuple[Node, bool] | None:
        """Recognises a comparison of a probability with one half.

        Returns the probability, and whether it must be the greater side.
        """
        relation = node["relation"] if node.op is ops.compare else _ORDERS.get(node.op, "")
        if "<" not in relation:
            return None
        a, b = node.args
        for is_above, p, half in ((False, a, b), (True, b, a)):
            value = ops.value_of(origin(half))
            is_half = value is not None and (value == 0.5).all()
            if is_half and p.batched and self.sources.is_probability(p):
                return p, is_above
        return None

    @recursive
    def _translate(self, node: Node) -> Node:
        if node.op is ops.not_:
            return self._atom(node.args[0], negated=True)
        if self._is_atom(node) or node.op in (ops.is_class, ops.likely):
            return self._atom(node, negated=False)
        if node.op is ops.shortlisted:
            return self._in_full(node)
        if node.op is ops.known:
            formula, flag = map(self.translated, node.args)
            if node.args[1] not in self.labelled and any(
                x.op is ops.operand for x in graph.walk([flag])
            ):
                self._checked.add(node.args[1])
            return ops.and_(formula, ops.holds(flag))
        if node.op is ops.every and self._rules_out_nan(node.args[0]):
            return ops.broadcast_to(ops.constant(True, BOOL), node.shape)
        if node.op is ops.const:
            return node
        if node not in self.labelled and not _is_transparent(node):
            return self._fixed(node)
        if node.op in (ops.slopes, ops.stored, ops.like, ops.detach):
            return self.translated(node.args[0])
        if node.dtype is TRUTH or node.op in _KEPT or is_elementwise(node):
            # Not rebuilt through the op, since an operand may have lost its batch axis.
            return Node(node.op, tuple(map(self.translated, node.args)), node.attrs, node.type)
        if node.op.expand:
            expanded = node.op.expand(*node.args, **node.attrs)
            self.labelled |= graph.dependents([expanded], self.labelled.__contains__)
            return self.translated(expanded)
        raise Fault(
            f"`{node.op.name}` of a label cannot be counted or decoded",
            "labels may enter arithmetic, comparisons, indices, `sum`, `min`, `max` and `count`",
            node.span,
        )

    def _atom(self, node: Node, negated: bool) -> Node:
        if not self._is_atom(node):
            if self.labelled.isdisjoint(node.args):
                return self._fixed(ops.not_(node) if negated else node)
            if node.op is not ops.is_class:
                raise Fault(
                    "a label cannot choose among fixed probabilities", "compare them with 0.5"
                )
        if threshold := self._threshold(node):
            flag = self.sources.coins(threshold[0])
            flag = ops.broadcast_to(flag if threshold[1] else ops.invert(flag), node.shape)
            return ops.holds(flag) if node.dtype is TRUTH else flag
        scores = node.args[0]
        if node.op is ops.likely:
            flag = self.sources.coins(scores)
            return ops.holds(ops.invert(flag) if negated else flag)
        if self._is_atom(node):
            kind = node.attrs.get("kind") or self.sources.kind(origin(scores))
            label = self.sources.label(scores, kind)
        else:
            label = self._fixed(ops.argmax(scores, axis=scores.rank - 1))
        if node.op is ops.argmax:
            return label
        wanted = ops.view(self.translated(node.args[1]), axes=tuple(range(node.rank)))
        return ops.compare(label, wanted, relation="!=" if negated else "=")

    def _fixed(self, node: Node) -> Node:
        """Returns a node that no label changes as an operand of the label formula."""
        if node.dtype is TRUTH:
            return ops.holds(self._fixed(ops.crisp(node)))
        return ops.operand(place=self.place(node), type=node.type)

    def _rules_out_nan(self, flag: Node) -> bool:
        """Whether the flag is the check for NaN that `class` makes. Counting makes its own."""
        return flag.op is ops.eq and flag.args[0] is flag.args[1] and flag.args[0] in self._scores

    def _in_full(self, node: Node) -> Node:
        """Translates a `forall top` over all the bindings whose antecedent holds, for `decode`."""
        if not self._decodes:
            raise Fault(
                "`forall top` leaves bindings out, but `semantic` counts the whole formula",
                "drop `top`, or use a t-norm such as `godel(implies = product)`",
                node.span,
            )
        if node.args[1].op is not ops.and_:
            raise Fault("`decode` cannot take a negated `forall top`", "drop `top`", node.span)
        return self.translated(node.args[1].args[1])


def _is_transparent(node: Node) -> bool:
    """Whether the label formula works out this node itself, though no label changes it."""
    if node.op is ops.compare:
        return not node.batched and node.args[0].dtype is not REAL
    if node.op in (ops.all_, ops.any_):
        return not node.batched
    if node.op in (ops.and_, ops.or_):  # one flag is better than several, unless it is larger
        flags = [x for x in node.args if x.batched]
        return len(flags) < 2 or all(x.shape != node.shape for x in flags)
    if node.dtype is TRUTH or node.op in (ops.top, ops.measure, ops.stored):
        return True
    if node.op in _LAYOUTS:
        return node.op is not ops.take or not node.args[1].batched
    if node.op is ops.cast and node.args[0].dtype in (BOOL, INT):
        return node.dtype is not BOOL
    if node.batched:
        return node.op in _ON_FLAGS
    is_exact = not any(x.dtype.is_float for x in (node, *node.args))
    return node.op is ops.like or (is_exact and (node.op in _KEPT or is_elementwise(node)))
