"""Restates a formula that is convex in the models' outputs as affine rows and norm bounds."""

from dataclasses import dataclass
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL, REAL, TRUTH, Type, broadcast
from dl2c.lowering.degrees import verdict
from dl2c.recursion import recursive

_FORMS = (
    "`project` takes linear comparisons, upper bounds on `abs`, `max` and norms of linear terms, "
    "and implications whose antecedent reads no output"
)
_COPIES = (ops.cast, ops.like, ops.detach)
_LINEAR = (*ops.VIEWS, *_COPIES, ops.concat, ops.add, ops.sub, ops.neg, ops.sum_)
# These take the largest of their pieces (1) or the least (-1).
_EXTREMES = {ops.abs_: 1, ops.relu: 1, ops.maximum: 1, ops.at_least: 1, ops.max_: 1}
_EXTREMES |= {ops.norm_inf: 1, ops.minimum: -1, ops.at_most: -1, ops.min_: -1}


@dataclass(frozen=True)
class Condition:
    """Says that `term + norm2(vector)` stands in `relation` to 0, wherever `guard` is true.

    Both are affine. The vector has the shape of the term and then the axes that the norm covers.
    """

    relation: str
    term: Node
    guard: Node | None = None
    vector: Node | None = None


def operands(node: Node) -> tuple[Node, ...]:
    """Returns the arguments whose values matter, since `like` reads only a precision."""
    return node.args[:1] if node.op is ops.like else node.args


class ConvexForm:
    """The conditions of a formula in negation normal form, over its outputs and `extras`.

    An extra variable stands for a convex term inside a larger one, as in `sum(abs(v))`.
    """

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.extras: list[Node] = []
        self.moving: set[Node] = set()  # the nodes that depend on a variable
        self._curved: set[Node] = set()  # those among them that are not affine
        self._seen: set[Node] = set()
        self._bounds: dict[tuple[Node, int], Node] = {}

    @recursive
    def require(self, formula: Node, guard: Node | None = None) -> None:
        """Adds a formula, or raises a `Fault` if it is not convex."""
        self._classify(formula)
        if formula.op in (ops.forall, ops.exists):
            raise Fault("has a searched variable", "use a finite quantifier", formula.span)
        if formula not in self.moving:
            return
        args = formula.args
        with located(formula.span):
            if formula.op is ops.and_:
                for part in args:
                    self.require(part, guard)
            elif formula.op is ops.shortlisted:
                self.require(args[1], guard)
            elif formula.op in (ops.all_, ops.known):
                if not self.moving.isdisjoint(args[1:]):
                    raise Fault("has a guard or an index that reads an output", _FORMS)
                flags = [_extended(guard, formula.rank, args[0].rank)] if guard else []
                if over := formula.attrs.get("over"):  # over nothing, it asks for nothing
                    flags += [ops.broadcast_to(ops.constant(True, BOOL), over)] * (
                        args[0].shape[formula.rank :] != over
                    )
                self.require(args[0], _joined([*flags, *args[1:]]))
            elif formula.op is ops.or_ and len(own := [x for x in args if x in self.moving]) == 1:
                excuses = [ops.invert(verdict(x)) for x in args if x is not own[0]]
                self.require(own[0], _joined([guard, *excuses]))
            elif formula.op is ops.compare and formula["relation"] != "!=":
                self._compare(formula, guard)
            else:
                raise Fault("offers a choice between outputs, so it is not convex", _FORMS)

    def _compare(self, formula: Node, guard: Node | None) -> None:
        relation, gap = formula["relation"], ops.sub(*formula.args)
        self._classify(gap)
        if relation == "=" and gap in self._curved:
            raise Fault("equates terms that are not linear in the outputs", _FORMS, formula.span)
        self._limit(gap, 1, None, relation, guard)

    @recursive
    def _limit(
        self, node: Node, sign: int, rest: Node | None, relation: str, guard: Node | None
    ) -> None:
        """Adds `sign * node + rest <= 0`, or the same with another `relation`.

        A maximum becomes a condition for each of its pieces, which needs no extra variable.
        """
        self._classify(node)
        if node not in self._curved:
            self._add(Condition(relation, _plus(_signed(node, sign), rest), guard))
            return
        inner = node.args[0] if node.op is ops.view else node
        curved = [x for x in node.args if x in self._curved]
        if node.op is ops.neg:
            self._limit(node.args[0], -sign, rest, relation, guard)
        elif node.op in (ops.add, ops.sub) and len(curved) == 1:
            sides = list(zip(node.args, (sign, -sign if node.op is ops.sub else sign), strict=True))
            own, other = sides if node.args[0] is curved[0] else sides[::-1]
            self._limit(*own, _plus(_signed(*other), rest), relation, guard)
        elif "axes" in inner.attrs and _EXTREMES.get(inner.op, inner.op is ops.norm2) == sign:
            self._limit_reduction(node, inner, sign, rest, relation, guard)
        elif _EXTREMES.get(inner.op) == sign:
            for piece in _pieces(inner):
                if node is not inner:
                    piece = ops.view(ops.broadcast_to(piece, inner.shape), **node.attrs)
                self._limit(piece, sign, rest, relation, guard)
        else:
            self._limit(self._bound(node, sign), sign, rest, relation, guard)

    def _limit_reduction(
        self, node: Node, inner: Node, sign: int, rest: Node | None, rel: str, guard: Node | None
    ) -> None:
        """Does the work of `_limit` where `node` is the reduction `inner`, or a view of it."""
        (x,), reduced = inner.args, inner["axes"]
        kept = [axis for axis in range(x.rank) if axis not in reduced]
        layout = range(inner.rank) if node is inner else node["axes"]
        x = ops.view(x, axes=(*(None if a is None else kept[a] for a in layout), *reduced))
        rank = max(part.rank for part in (node, rest, guard) if part)
        x = ops.to_rank(x, rank + len(reduced))
        if inner.op is not ops.norm2:
            rest, guard = (part and _extended(part, rank, x.rank) for part in (rest, guard))
            self._limit(ops.abs_(x) if inner.op is ops.norm_inf else x, sign, rest, rel, guard)
            return
        self._classify(x)
        if x in self._curved:
            raise Fault("takes `norm2` of a term that is not linear in the outputs", _FORMS)
        rest = ops.broadcast_to(rest or ops.constant(0, REAL), _joint(node, rest, guard))
        self._add(Condition(rel, rest, guard, ops.broadcast_to(x, rest.shape + x.shape[rank:])))

    @recursive
    def _bound(self, node: Node, sign: int) -> Node:
        """Returns an affine term that is at least `node`, or at most it if `sign` is -1."""
        self._classify(node)
        if node not in self._curved:
            return node
        if (node, sign) not in self._bounds:
            self._bounds[node, sign] = self._new_bound(node, sign)
        return self._bounds[node, sign]

    def _new_bound(self, node: Node, sign: int) -> Node:
        if _EXTREMES.get(node.op, node.op is ops.norm2) == sign:
            extra = ops.local(key=f"#extra{len(self.extras)}", type=Type(REAL, node.shape, True))
            self.extras.append(extra)
            self._limit(node, sign, _signed(extra, -sign), "<=", None)
            return extra
        if node.op in (ops.norm1, ops.matmul):
            assert node.op.expand
            return self._bound(node.op.expand(*node.args, **node.attrs), sign)
        if not self._is_linear(node):
            what = "bounds a convex term from below, or a concave one from above"
            is_known = node.op in (*_EXTREMES, ops.norm2)
            raise Fault(what if is_known else "is not linear in the outputs", _FORMS, node.span)
        signs = [sign] * len(node.args)
        if node.op in (ops.neg, ops.sub):
            signs[-1] = -sign
        elif node.op in (ops.mul, ops.div):
            factor = _sign_of(next(x for x in node.args if x not in self.moving))
            if not factor:
                hint = "write the factor inside, as in `abs(w * v)`, or as `abs(w)`"
                raise Fault("scales a convex term by a factor of unknown sign", hint, node.span)
            signs = [sign * factor] * 2
        bounded = [self._bound(x, own) for x, own in zip(operands(node), signs, strict=False)]
        return node.with_args([*bounded, *node.args[len(bounded) :]])

    def _add(self, condition: Condition) -> None:
        term, guard, vector = condition.term, condition.guard, condition.vector
        term = ops.broadcast_to(term, _joint(term, guard))
        for part in filter(None, (term, vector)):
            self._classify(part)
        if term in self.moving or vector:
            self.conditions.append(Condition(condition.relation, term, guard, vector))

    def _classify(self, root: Node) -> None:
        """Notes which nodes under the root depend on a variable, and which are not affine."""
        for node in graph.walk([root], self._seen.__contains__):
            if node in self._seen:
                continue
            self._seen.add(node)
            reads_variable = not self.moving.isdisjoint(operands(node))
            if reads_variable or node.op in (ops.output, ops.local):
                self.moving.add(node)
            if reads_variable and not (
                self._is_linear(node) and self._curved.isdisjoint(operands(node))
            ):
                self._curved.add(node)

    def _is_linear(self, node: Node) -> bool:
        """Returns whether the op is linear in those of its operands that depend on a variable."""
        moves = [x in self.moving for x in node.args]
        if not node.dtype.is_float:
            return False
        if node.op in (ops.mul, ops.matmul):
            return not all(moves)
        if node.op in (ops.div, ops.take):
            return not moves[1]
        return not moves[0] if node.op is ops.where else node.op in _LINEAR


def with_tolerance(formula: Node, moving: set[Node], unit: Node, floor: Node) -> Node:
    """Returns the formula with each equality allowed to miss by a share of its terms' sizes.

    That share is `unit`. The size of each output counts as `floor` more than it is.
    """
    sized: dict[Node, Node] = {}

    def size(root: Node) -> Node:
        for node in graph.walk([root], lambda x: x not in moving or x.op is ops.output):
            if node.op is ops.output:
                sized[node] = ops.add(ops.abs_(node), floor)
            elif node not in moving:
                sized[node] = ops.abs_(node) if node.dtype.is_float else node
            else:
                args = [sized[arg] for arg in node.args]
                op = ops.add if node.op is ops.sub else node.op
                sized[node] = args[0] if op is ops.neg else op(*args, **node.attrs)
        return sized[root]

    tolerant = {}
    for node in graph.walk([formula], lambda x: x.dtype is not TRUTH):
        if node in moving and node.op is ops.compare and node["relation"] == "=":
            allowed = ops.mul(ops.finite(ops.add(*map(size, node.args))), unit)
            missed = ops.abs_(ops.sub(*node.args))
            tolerant[node] = ops.compare(missed, allowed, relation="<=")
    return graph.substitute([formula], tolerant)[0]


def _pieces(node: Node) -> list[Node]:
    """Returns the terms of which an elementwise op takes the largest or the least."""
    if node.op is ops.abs_:
        return [node.args[0], ops.neg(node.args[0])]
    return [node.args[0], ops.constant(0, REAL)] if node.op is ops.relu else list(node.args)


@recursive
def _sign_of(node: Node) -> int:
    """Returns 1 for a term that is never negative, -1 for one never positive, and otherwise 0."""
    if (value := ops.value_of(node)) is not None:
        return 1 if (value >= 0).all() else -int((value <= 0).all())
    if node.dtype is BOOL or node.op in (ops.size, ops.iota, ops.abs_, ops.relu, ops.exp, ops.sqrt):
        return 1
    return _sign_of(node.args[0]) if node.op in (*ops.MOVES, *_COPIES, ops.sum_) else 0


def _signed(node: Node, sign: int) -> Node:
    return node if sign > 0 else ops.neg(node)


def _plus(node: Node, other: Node | None) -> Node:
    return ops.add(node, other) if other else node


def _joined(flags: list[Node | None]) -> Node | None:
    given = list(filter(None, flags))
    return reduce(ops.both, given) if given else None


def _joint(*nodes: Node | None) -> Shape:
    return broadcast(*(node.shape for node in nodes if node))


def _extended(node: Node, rank: int, longer: int) -> Node:
    """Reads `node` at `rank`, and appends axes of size 1."""
    return ops.restore_axes(ops.to_rank(node, rank), range(rank, longer))
