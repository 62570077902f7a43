"""Evaluates formulas in a logic. The number that a logic gives a formula is its degree."""

from functools import cached_property

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.types import BOOL, REAL, TRUTH, broadcast
from dl2c.logics import BOOLEAN, SIGNED, Logic
from dl2c.logics.record import holds
from dl2c.lowering.normal_form import negation_normal_form, spelled_out

Signed = tuple[Node, bool]  # a formula, and whether it is negated


def verdict(formula: Node) -> Node:
    """Returns a flag that is true where the formula is, and false where it is false or unknown."""
    return Degrees(BOOLEAN).of_any(formula)


def lower_nested(roots: list[Node], logic: Logic) -> list[Node]:
    """Lowers the formulas that stand inside terms: guards, masks and rankings."""

    def lower(node: Node) -> Node | None:
        if node.op is ops.crisp:
            return verdict(node.args[0])
        if node.op is ops.degree and node.attrs.get("signed"):
            return Degrees(SIGNED).of_any(node.args[0])
        return Degrees(logic).of(node.args[0]) if node.op is ops.degree else None

    return graph.rewrite(roots, lower)


class Degrees:
    """Builds the degrees of formulas in one logic, and shares the work on common parts."""

    def __init__(self, logic: Logic) -> None:
        self._logic = logic
        self._known: dict[Signed, Node] = {}
        self._is_soft: dict[Node, bool] = {}

    def of_any(self, formula: Node) -> Node:
        """Returns the degree of a formula that is not yet in this logic's normal form."""
        return self.of(negation_normal_form(spelled_out([formula], self._logic), self._logic)[0])

    def of(self, formula: Node) -> Node:
        """Returns the degree of a formula that is in this logic's normal form."""
        pending = [(formula, False)]
        while pending:
            node, negated = signed = pending[-1]
            parts = self._parts(node, negated)
            missing = [part for part in parts if part not in self._known]
            if missing:
                pending += missing
                continue
            pending.pop()
            if signed not in self._known:
                with located(node.span):
                    degree = self._combine(node, negated, [self._known[part] for part in parts])
                    if node.op is ops.implies and not negated and self._logic.negation:
                        degree = self._or_denial(node, degree)
                    self._known[signed] = ops.to_rank(degree, node.rank)
        return self._known[formula, False]

    def _parts(self, node: Node, negated: bool) -> list[Signed]:
        """Returns the operands, each with whether it is negated.

        A `not` that is still here goes down to the atoms, where 1 - truth is most precise.
        """
        residuated = node.op is ops.implies and self._logic.implies
        if negated and (residuated or node.op is ops.compare):
            return [(node, False)]
        if node.op is ops.implies:
            given, then = node.args
            return [(given, not (residuated or negated)), (then, negated)]
        if node.op is ops.shortlisted:
            return [(node.args[self._logic is BOOLEAN], negated)]
        return [(arg, negated != (node.op is ops.not_)) for arg in node.args if arg.dtype is TRUTH]

    def _or_denial(self, implication: Node, degree: Node) -> Node:
        """Returns `degree`, but that of `not a` where the implication is plainly `a -> false`.

        A t-norm's own value has no gradient there, and may be infinite.
        """
        given, then = implication.args
        formulas = graph.walk([then], lambda node: node.dtype is not TRUTH)
        if not any(map(self._is_plain, formulas)):
            return degree
        denial = self.of(negation_normal_form([ops.not_(given)], self._logic)[0])
        return ops.where(self._possibility.of(then), degree, denial)

    @cached_property
    def _possibility(self) -> "_Possibility":
        return _Possibility(BOOLEAN)

    def _is_plain(self, node: Node) -> bool:
        """Whether it is a flag, a comparison of fixed integers, or an `exists` with a guard."""
        if node.op is ops.compare:
            return node.args[0].dtype is not REAL and not self._can_change(node)
        return node.op is ops.holds or (node.op is ops.any_ and len(node.args) > 1)

    def _can_change(self, root: Node) -> bool:
        """Whether a model's output, a float input or a searched real enters it."""
        for node in graph.walk([root], self._is_soft.__contains__):
            if node not in self._is_soft:
                is_source = node.op in (ops.output, ops.weight, ops.input_, ops.variable)
                # What a comparison of integers reads of a row is its whole fields.
                self._is_soft[node] = (
                    node.dtype is REAL and node.attrs.keys().isdisjoint(("whole", "record"))
                    if is_source
                    else any(self._is_soft[arg] for arg in node.args)
                )
        return self._is_soft[root]

    def _combine(self, node: Node, negated: bool, parts: list[Node]) -> Node:
        """Returns the degree of a node, given the degrees of its `_parts`."""
        logic = self._logic
        if node.op in ops.REARRANGEMENTS:
            return ops.rearranged(node, parts)
        match node.op:
            case ops.compare | ops.implies if negated and len(parts) == 1:
                assert logic.negation
                return logic.negation(*parts)
            case ops.compare:
                relation, (a, b) = node["relation"], node.args
                if a.dtype is REAL:
                    return logic.compare(relation, a, b)
                if logic.compare_integers and self._can_change(node):
                    return logic.compare_integers(relation, a, b)
                return logic.flag(holds(relation, a, b))
            case ops.holds:
                return logic.flag(ops.invert(*node.args) if negated else node.args[0])
            case ops.likely:
                assert logic.likely
                return logic.likely(node.args[0], negated)
            case ops.is_class:
                assert logic.is_class
                degree = logic.is_class(node.args[0], node.args[1], node["kind"], negated)
                return ops.view(degree, axes=tuple(range(node.rank)))
            case ops.known:
                return ops.where(node.args[1], parts[0], logic.unknown)
            case ops.shortlisted if logic.exact:
                # Theorem 1 must hold for the bindings that are left out too.
                missed = ops.where(
                    ops.eq(parts[0], 0), logic.flag(ops.constant(False, BOOL)), parts[0]
                )
                return ops.where(verdict(node.args[1]), 0, missed)
            case ops.not_ | ops.shortlisted:
                return parts[0]
            case ops.implies if logic.implies:
                return logic.implies(*parts)
            case ops.and_ | ops.or_ | ops.implies:
                is_conjunction = (node.op is ops.and_) != negated
                return (logic.conjunction if is_conjunction else logic.disjunction)(parts)
        # A body that ignores a variable still counts once for each of its values.
        body = ops.broadcast_to(parts[0], broadcast(parts[0].shape, node["over"]))
        whole = logic.forall_whole if node.attrs.get("whole") else None
        quantify = logic.exists if (node.op is ops.any_) != negated else whole or logic.forall
        return quantify(body, node.args[1] if node.args[1:] else None, ops.quantified_axes(node))


class _Possibility(Degrees):
    """Gives flags that are false where a formula's plain atoms alone make it false."""

    def _combine(self, node: Node, negated: bool, parts: list[Node]) -> Node:
        if node.op in (ops.compare, ops.is_class, ops.likely) and not self._is_plain(node):
            return ops.constant(True, BOOL)
        if node.op is ops.compare and negated:
            return ops.invert(*parts)
        if node.op is ops.known:
            return ops.either(ops.invert(node.args[1]), *parts)
        return super()._combine(node, negated, parts)
