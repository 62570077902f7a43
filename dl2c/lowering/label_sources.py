"""Traces each `class` and each probability back to the tensor whose elements it reads.

Two atoms are about one label exactly if they reach the same elements, however they are written.
"""

from collections.abc import Callable, Hashable, Mapping

from dl2c.diagnostics import Fault
from dl2c.ir import graph, logarithms, ops
from dl2c.ir.node import Node
from dl2c.ir.types import INT
from dl2c.recursion import recursive

LABELLED_KINDS = ("logits", "logprob", "prob", "multilabel")

# What an op's operand is, given what its result is. `log` is a log-probability, `scores` is one up
# to a constant for each row, and `odds` is the operand of a sigmoid.
_UNDONE = {
    (ops.sigmoid, "prob"): "odds",
    (ops.softmax, "prob"): "scores",
    (ops.exp, "prob"): "log",
    (ops.log, "log"): "prob",
    (ops.log, "scores"): "prob",
    (ops.log_sigmoid, "log"): "odds",
    (ops.log_softmax, "log"): "scores",
    (ops.log_softmax, "scores"): "scores",
}


class Sources:
    """Collects the tensors of scores. `translate` gives an index as the label formula has it."""

    def __init__(self, kinds: Mapping[str, str], translate: Callable[[Node], Node]) -> None:
        self._kinds, self._translate = kinds, translate
        self._scales: dict[Node, dict[str, str]] = {}  # for each tensor: as a draw, and as coins
        self._trained: set[Node] = set()  # read at least once with no `detach`
        self._computations: dict[Hashable, Node] = {}
        self._equal: dict[Hashable, Node] = {}

    def kind(self, node: Node) -> str:
        """Returns the declared kind of an input or a model's result, and otherwise `real`."""
        if node.op is ops.input_:
            return self._kinds[node["key"]]
        if ops.is_result(node):
            return node.attrs.get("kind") or self._kinds[node.args[0]["model"]]
        return "real"

    @recursive
    def is_probability(self, node: Node) -> bool:
        node = origin(node)
        if node.op is ops.concat:
            return all(map(self.is_probability, node.args))
        if node.op is ops.exp:
            return self.kind(origin(node.args[0])) == "logprob"
        return node.op in (ops.sigmoid, ops.softmax) or self.kind(node) == "prob"

    def label(self, scores: Node, kind: str) -> Node:
        """Returns the class of each row."""
        rows = self._traced(scores, "prob" if kind == "prob" else "scores", "draw")

        def draw(rows: Node) -> Node:
            return ops.restore_axes(ops.drawn(rows), [rows.rank - 1])

        # If data or labels choose the row, then every row is drawn, and they choose among those.
        column = logarithms.by_rows(draw, rows) if rows.batched else draw(rows)
        return ops.view(column, axes=tuple(range(column.rank - 1)))

    def coins(self, probabilities: Node) -> Node:
        """Returns the flag that each of these probabilities is tossed for."""
        return self._traced(probabilities, "prob", "coin", leaf=ops.tossed)

    def include(self, formula: Node) -> None:
        """Gives labels to each declared tensor in the formula that no atom draws from."""
        drawn_from = set(graph.walk(self._scales, ops.is_given))
        for tensor in graph.walk([formula], ops.is_given):
            kind = self.kind(tensor)
            if kind not in LABELLED_KINDS or tensor in drawn_from:
                continue
            is_row = kind in ("logits", "logprob") and tensor.shape[-1:] not in ((), (1,))
            scale = {"prob": "prob", "logprob": "log"}.get(kind, "odds")
            self._scales[tensor] = {"draw": "scores"} if is_row else {"coin": scale}

    def scored(self, place: Callable[[Node], int]) -> tuple[ops.Scored, ...]:
        """Describes each tensor of scores. `place` makes a node an operand, and numbers it."""
        found = []
        for tensor, scales in self._scales.items():
            x = tensor if tensor in self._trained else ops.detach(tensor)
            draw = (
                (logarithms.log(x) if scales["draw"] == "prob" else x) if "draw" in scales else None
            )
            sides = _sides(x, scales["coin"]) if "coin" in scales else (None, None)
            places = [None if node is None else place(node) for node in (draw, *sides)]
            found.append(ops.Scored(tensor, self.kind(tensor), *places))
        return tuple(found)

    @recursive
    def _traced(
        self,
        node: Node,
        scale: str,
        use: str,
        leaf: Callable[[Node], Node] = lambda numbers: numbers,
        in_rows: bool = True,
        trains: bool = True,
    ) -> Node:
        """Applies the moves that lead to `node` to the numbers of its source's elements."""

        def below(x: Node, scale: str = scale, use: str = use, in_rows: bool = in_rows) -> Node:
            return self._traced(x, scale, use, leaf, in_rows, trains and node.op is not ops.detach)

        # A coin of a softmax needs its whole row.
        needs_rows = use == "coin" and scale == "scores"
        if node.op is ops.detach:
            return below(node.args[0])
        if use == "draw" and _is_two_classes(node):
            true = below(node.args[1], "prob" if scale == "prob" else "odds", "coin")
            return ops.concat(ops.sub(ops.constant(-1, INT), true), true, **node.attrs)
        if node.op is ops.concat and not (needs_rows and node["axis"] == node.rank - 1):
            return ops.concat(*map(below, node.args), **node.attrs)
        if node.op in ops.MOVES and node.args[0].batched:
            keeps_rows = _keeps_last_axis(node)
            if not needs_rows or (keeps_rows and node.shape[-1:] == node.args[0].shape[-1:]):
                inner = below(node.args[0], in_rows=in_rows and keeps_rows)
                attrs = (
                    {**node.attrs, "batched": inner.batched}
                    if node.op is ops.expand
                    else node.attrs
                )
                return node.op(inner, *map(self._translate, node.args[1:]), **attrs)
        inner_scale = _UNDONE.get((node.op, scale))
        if "axis" in node.attrs and (
            node["axis"] != node.rank - 1 or not (in_rows or use == "coin")
        ):
            inner_scale = None
        if (use, inner_scale) == ("draw", "odds") or (needs_rows and node.op is ops.log):
            inner_scale = None
        if inner_scale:
            return below(node.args[0], inner_scale)
        if (lifted := self._lifted(node)) is not node:
            return below(lifted)

        if self._computations.setdefault(_computation(node), node) is not node:
            raise Fault(
                "these scores are computed again for another index, so they may repeat a label",
                "compute them whole and index the result, as in `class((N(x) + bias)[t])`",
                node.span,
            )
        scale = "scores" if (use, scale) == ("draw", "log") else scale
        if self._scales.setdefault(node, {}).setdefault(use, scale) != scale:
            message = "these scores are read as probabilities in two different ways"
            raise Fault(message, "use either a softmax or a sigmoid of them", node.span)
        self._trained.update([node] * trains)
        return leaf(ops.elements(source=list(self._scales).index(node), shape=node.shape))

    @recursive
    def _lifted(self, node: Node) -> Node:
        """Rewrites `v[t] / 2` as `(v / 2)[t]`, so that every t reads the same tensor."""
        varying = [x for x in node.args if x.rank or x.batched]
        if not is_elementwise(node) or len(varying) != 1:
            return node

        def applied(x: Node) -> Node:
            if x.op in ops.MOVES and x.args[0].batched:
                return x.with_args([applied(x.args[0]), *x.args[1:]])
            new = node.with_args([x if arg is varying[0] else arg for arg in node.args])
            return self._equal.setdefault((new.op, new.args), new)

        return applied(self._lifted(varying[0]))


def is_elementwise(node: Node) -> bool:
    return bool(node.op.numpy) and not node.attrs


def _computation(root: Node) -> Hashable:
    """Returns a key for how a tensor is computed, with its indexing left out."""
    found: dict[Node, Hashable] = {}
    for node in graph.walk([root], lambda x: not (x.op in ops.MOVES or is_elementwise(x))):
        if node.op in ops.MOVES:
            found[node] = found[node.args[0]]
        else:
            parts = (node.op, *map(found.get, node.args))
            found[node] = hash(parts) if is_elementwise(node) else node
    return found[root]


def origin(node: Node) -> Node:
    """Returns the tensor that the elements of `node` were taken from."""
    while node.op in (*ops.MOVES, ops.detach, ops.like):
        node = node.args[0]
    return node


def _sides(x: Node, scale: str) -> tuple[Node, Node | None]:
    """Returns the log weights of true and of false."""
    if scale == "odds":
        return x, None
    p = {
        "prob": lambda: x,
        "log": lambda: ops.exp(x),
        "scores": lambda: ops.softmax(x, axis=x.rank - 1),
    }[scale]()
    if scale == "log":
        return x, ops.log(ops.neg(ops.expm1(ops.limit(x, -ops.HUGE, 0))))
    p = ops.limit(p, 0, 1) if ops.is_given(origin(p)) else p  # rounding may leave it just outside
    return logarithms.log(p), logarithms.log_complement(p)


def _keeps_last_axis(node: Node) -> bool:
    source = node.args[0]
    if node.op is ops.view:
        return node["axes"][-1:] == (source.rank - 1,)
    return node.op in (ops.slice_, ops.take) or source.shape[-1:] == node.shape[-1:]


def _is_two_classes(node: Node) -> bool:
    """Whether this is the pair of scores that `class` makes of a single logit or probability."""
    if node.op is not ops.concat or len(node.args) != 2 or node.shape[node["axis"] :] != (2,):
        return False
    other = origin(node.args[0])
    if other.op is ops.const:
        return bool((other["value"].array == ops.TINY).all())
    return (
        other.op is ops.add
        and other.args[0].op is ops.sub
        and other.args[0].args[1] is node.args[1]
    )
