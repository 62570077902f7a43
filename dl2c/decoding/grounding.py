"""Evaluates a label formula on NumPy arrays, whose elements are numbers or terms.

With labels and data given, the result is plain truth. Without them, it is a term over them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from dl2c.decoding.algebra import RELATIONS, Algebra
from dl2c.decoding.terms import Datum, Expression, LabelVariable, NeedsData, Reading, Term
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT, TRUTH
from dl2c.recursion import recursive

Index = tuple[int, ...]

# If the data picks more labels than this, one circuit cannot serve every sample.
_MOST_CHOSEN = 2
_RELATIONS = {op: relation for relation, op in ops.COMPARISONS.items()}
_REDUCTIONS: dict[Any, Callable[..., Any]] = {ops.every: np.all, ops.some: np.any, ops.sum_: np.sum}


class Draws:
    """The label variables of one formula, and the element of the scores behind each value.

    A *draw* picks one element of a row of scores. A *coin* says whether one element is on: its row
    is `(~element, element)`, for off and on.
    """

    def __init__(self, algebra: Algebra, shapes: Sequence[Index]) -> None:
        self.algebra, self.shapes = algebra, shapes  # of the sources
        self.owners: dict[int, tuple[LabelVariable, int]] = {}
        self.variables: dict[tuple[int, ...], LabelVariable] = {}  # by row
        self.of_node: dict[Node, tuple[Any, Any]] = {}  # arrays of variables, and of their values

    def elements(self, source: int) -> np.ndarray:
        """Returns a number for each element of a source, which no other source's element has."""
        shape = self.shapes[source]
        return np.arange(math.prod(shape)).reshape(shape) * len(self.shapes) + source

    def located(self, element: int) -> tuple[int, int]:
        """Returns the source of an element, and its place there."""
        place, source = divmod(max(element, ~element), len(self.shapes))
        return source, place

    def draw(self, row: tuple[int, ...]) -> LabelVariable:
        """Returns the variable for a row of elements, and makes it if it is new."""
        if row not in self.variables:
            if len(set(row)) < len(row) or not self.owners.keys().isdisjoint(row):
                raise ValueError(
                    "two uses of `class` read rows of scores that overlap but differ, so they are "
                    "not independent draws; write `class(v) in {...}` for a part of a row"
                )
            source, place = self.located(row[-1])
            position = tuple(map(int, np.unravel_index(place, self.shapes[source])))
            position = position if row[0] < 0 else position[:-1]
            variable = self.variables[row] = self.algebra.made(
                LabelVariable, len(row), position, row
            )
            self.owners |= {element: (variable, value) for value, element in enumerate(row)}
        return self.variables[row]

    def coin(self, element: int) -> tuple[LabelVariable, int]:
        """Returns the variable that decides an element, and the value that makes it true.

        An element of a row under `class` is true if it is the one that is drawn.
        """
        return self.owners.get(element) or (self.draw((~element, element)), 1)


class Grounder:
    """Evaluates a formula's nodes for given sizes.

    `operands` has the values that are fixed, and any other operand becomes readings. With `labels`,
    the variables have those values, and otherwise they stay terms.
    """

    def __init__(
        self,
        algebra: Algebra,
        draws: Draws,
        lengths: Mapping[str, int],
        operands: Mapping[int, np.ndarray],
        labels: Mapping[LabelVariable, int] | None = None,
    ) -> None:
        self._algebra, self._draws, self._lengths = algebra, draws, dict(lengths)
        self._operands, self._labels = operands, labels
        self._values: dict[Node, np.ndarray] = {}
        self._truths: dict[tuple[Node, int, Index], np.ndarray] = {}

    def register(self, nodes: Sequence[Node]) -> None:
        """Makes the variables. Rows come first, since a coin may be an element of one."""
        for op in (ops.drawn, ops.tossed):
            for node in (x for x in nodes if x.op is op):
                numbers = self.value(node.args[0])
                if numbers.dtype == object:
                    below = graph.walk(node.args)
                    if any(x.op in (ops.drawn, ops.tossed) for x in below):
                        raise ValueError("a label cannot choose the scores that enter a `class`")
                    raise NeedsData(*(x["place"] for x in below if x.op is ops.operand))
                if op is ops.tossed:
                    self._draws.of_node[node] = np.frompyfunc(self._draws.coin, 1, 2)(numbers)
                    continue
                rows = numbers.reshape(-1, numbers.shape[-1]).tolist()
                variables = np.array([self._draws.draw(tuple(row)) for row in rows], object)
                self._draws.of_node[node] = variables.reshape(numbers.shape[:-1]), None

    def measure(self, nodes: Sequence[Node], concrete: "Grounder") -> None:
        """Limits each `forall top` to the bindings that fire under `concrete`'s labels."""
        for node in nodes:
            if node.op is ops.measure:
                most = int(max(concrete.value(node.args[0]).max(), 0))
                self._lengths[node["name"]] = most
            elif node.op is ops.top:
                self._values[node] = concrete.value(node)

    def size(self, size: sizes.Size) -> int:
        if sizes.is_static(size):
            return size
        return int(size.xreplace({x: size * 0 + self._lengths[x.name] for x in size.free_symbols}))

    def shape(self, shape: sizes.Shape) -> Index:
        return tuple(map(self.size, shape))

    # Formulas

    def truth(self, node: Node, rank: int = 0, at: Index = ()) -> np.ndarray:
        """Returns the formula as an array of `rank` axes, indexed by `at` on the first ones."""
        if (node, rank, at) not in self._truths:
            self._truths[node, rank, at] = self._truth(node, rank, at)
        return self._truths[node, rank, at]

    @recursive
    def _truth(self, node: Node, rank: int, at: Index) -> np.ndarray:
        if node.dtype is not TRUTH:
            value: Any = self.value(node)
            value = value.reshape((1,) * (rank - value.ndim) + value.shape)
            return value[(*(i if n > 1 else 0 for i, n in zip(at, value.shape, strict=False)), ...)]
        parts = [self.truth(x, rank + len(node.attrs.get("over", ())), at) for x in node.args]
        if node.op is ops.holds:
            return parts[0]
        if node.op is ops.compare:
            return self._compared(node["relation"], *parts)
        is_and = node.op in (ops.and_, ops.all_)
        if node.op in (ops.and_, ops.or_):
            return self._joined(is_and, parts)
        body, over = parts[0], self.shape(node["over"])
        if parts[1:]:
            body = self._joined(not is_and, [body, self._negated(parts[1]) if is_and else parts[1]])
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, over))
        axes = tuple(range(body.ndim - len(over), body.ndim))
        return self._reduced(ops.every if is_and else ops.some, body, axes)

    def failures(
        self, node: Node, rank: int = 0, at: Index = ()
    ) -> Iterator[tuple[Node, int, Index]]:
        """Yields each conjunct that these labels and data make false, as arguments for `truth`."""
        if self.truth(node, rank, at):
            return
        if node.op is ops.and_:
            for part in node.args:
                yield from self.failures(part, rank, at)
        elif node.op is ops.all_ and not _reads_labels(node.args[1:]):
            over = self.shape(node["over"])
            body, *guard = (self.truth(x, rank + len(over), at) for x in node.args)
            failing = np.broadcast_to(reduce(np.logical_and, guard, ~body), over)
            for index in np.argwhere(failing).tolist():
                yield from self.failures(node.args[0], rank + len(over), (*at, *index))
        else:
            yield node, rank, at

    def _joined(self, is_and: bool, parts: Sequence[np.ndarray]) -> np.ndarray:
        if not _has_terms(parts):
            return np.asarray(reduce(np.logical_and if is_and else np.logical_or, parts))
        join = self._algebra.both if is_and else self._algebra.either
        while len(parts) > 1:  # NumPy takes only so many operands at once
            parts = [_mapped(join, parts[i : i + 30], BOOL) for i in range(0, len(parts), 30)]
        return parts[0]

    def _negated(self, x: np.ndarray) -> np.ndarray:
        return _mapped(self._algebra.negation, [x], BOOL) if x.dtype == object else np.asarray(~x)

    def _compared(self, relation: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not _has_terms([a, b]):
            return np.asarray(RELATIONS[relation](a, b))
        return _mapped(partial(self._algebra.compare, relation), [a, b], BOOL)

    # Terms

    def value(self, node: Node) -> np.ndarray:
        if node not in self._values:
            with np.errstate(all="ignore"):
                value = np.asarray(self._value(node))
            shape = self.shape(node.shape)
            self._values[node] = value if value.shape == shape else np.broadcast_to(value, shape)
        return self._values[node]

    @recursive
    def _value(self, node: Node) -> Any:
        match node.op:
            case ops.const:
                return node["value"].array
            case ops.iota:
                return np.arange(self.size(node["size"]))
            case ops.size:
                return self.size(node["size"])
            case ops.elements:
                return self._draws.elements(node["source"])
            case ops.operand:
                return self._operand(node)
            case ops.drawn | ops.tossed:
                return self._label(node)
            case ops.crisp:
                return self.truth(node.args[0], node.rank)
            case ops.top:
                ranked = np.argsort(-self.value(node.args[0]), -1, kind="stable")
                return ranked[..., : self.size(node["size"])]
        args = [self.value(x) for x in node.args]
        x = args[0]
        match node.op:
            case ops.view:
                kept = [axis for axis in node["axes"] if axis is not None]
                order = kept + [axis for axis in range(x.ndim) if axis not in kept]
                return x.transpose(order).reshape(self.shape(node.shape))
            case ops.reshape:
                return x.reshape(self.shape(node.shape))
            case ops.expand:
                return x
            case ops.slice_:
                steps = node["step"] * np.arange(self.size(node["count"]))
                return x.take(self.size(node["start"]) + steps, node["axis"])
            case ops.concat:
                return np.concatenate(args, node["axis"])
            case ops.take:
                return self._taken(node, *args)
            case ops.cast if node.dtype is BOOL:
                return self._compared("!=", x, np.asarray(0))
            case ops.cast if x.dtype != object:
                return x.astype(np.int64 if node.dtype is INT else np.float64)
            case ops.cast if node.dtype is INT and node.args[0].dtype.is_float:
                return _mapped(partial(self._algebra.applied, np.trunc), args, INT)
            case ops.cast:
                return x
        if "axes" in node.attrs:
            return self._reduced(node.op, x, node["axes"])
        if not _has_terms(args):
            assert node.op.numpy
            return node.op.numpy(*args)
        return _mapped(self._elementwise(node), args, node.dtype)

    def _elementwise(self, node: Node) -> Callable[..., Expression]:
        algebra = self._algebra
        if node.op in _RELATIONS:
            return partial(algebra.compare, _RELATIONS[node.op])
        rules: dict[Any, Any] = {
            ops.both: algebra.both,
            ops.either: algebra.either,
            ops.invert: algebra.negation,
            ops.add: lambda a, b: algebra.total([(a, 1), (b, 1)]),
            ops.sub: lambda a, b: algebra.total([(a, 1), (b, -1)]),
            ops.neg: lambda a: algebra.total([(a, -1)]),
            ops.mul: algebra.product,
            ops.where: lambda flag, a, b: algebra.choice(flag, [b, a], node.dtype is BOOL),
        }
        assert node.op.numpy
        return rules.get(node.op) or partial(algebra.applied, node.op.numpy)

    def _reduced(self, op: Any, x: np.ndarray, axes: Index) -> np.ndarray:
        algebra, pair = self._algebra, np.maximum if op is ops.max_ else np.minimum
        neutral = -ops.INT_LIMIT if op is ops.max_ else ops.INT_LIMIT
        if x.dtype != object:
            return np.asarray(_REDUCTIONS.get(op, partial(pair.reduce, initial=neutral))(x, axes))
        rules: dict[Any, Callable[[list[Expression]], Expression]] = {
            ops.every: partial(algebra.junction, True),
            ops.some: partial(algebra.junction, False),
            ops.sum_: lambda row: algebra.total((item, 1) for item in row),
        }
        fold = rules.get(op, lambda row: reduce(partial(algebra.applied, pair), row or [neutral]))
        x = np.moveaxis(x, axes, range(-len(axes), 0))
        outer, inner = x.shape[: x.ndim - len(axes)], x.shape[x.ndim - len(axes) :]
        rows = x.reshape(math.prod(outer), math.prod(inner)).tolist()
        folded = np.array([fold(row) for row in rows], object).reshape(outer)
        return _plain(folded, BOOL if op in (ops.every, ops.some) else None)

    def _taken(self, node: Node, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        if index.dtype != object:
            return x.take(index.astype(np.int64), node["axis"])
        if len(index) > _MOST_CHOSEN and x.dtype == object and not _reads_labels(node.args[1:]):
            raise NeedsData(*(y["place"] for y in graph.walk(node.args[1:]) if y.op is ops.operand))
        x = np.moveaxis(x, node["axis"], -1)
        rows = x.reshape(-1, x.shape[-1]).tolist()
        chosen = [[self._algebra.choice(i, row, node.dtype is BOOL) for i in index] for row in rows]
        taken = np.array(chosen, object).reshape(*x.shape[:-1], len(index))
        return _plain(np.moveaxis(taken, -1, node["axis"]), node.dtype)

    def _operand(self, node: Node) -> np.ndarray:
        place, algebra = node["place"], self._algebra
        if place in self._operands:
            return self._operands[place]
        if node.dtype not in (BOOL, INT):
            raise NeedsData(place)
        found = np.empty(self.shape(node.shape), object)
        for element, position in enumerate(np.ndindex(found.shape)):
            found[position] = (
                algebra.among(algebra.read(Reading(place, element), position), 0b10)
                if node.dtype is BOOL
                else algebra.made(Datum, place, element, position)
            )
        return found

    def _label(self, node: Node) -> np.ndarray:
        (variables, values), algebra, labels = (
            self._draws.of_node[node],
            self._algebra,
            self._labels,
        )
        if node.op is ops.drawn and labels is not None:
            return _mapped(labels.__getitem__, [variables], INT)
        if node.op is ops.drawn:
            return _mapped(lambda v: algebra.lookup(v, range(v.size)), [variables], INT)
        if labels is not None:
            return _mapped(lambda v, k: labels[v] == k, [variables, values], BOOL)
        return _mapped(lambda v, k: algebra.among(v, 1 << k), [variables, values], BOOL)


def _reads_labels(nodes: Sequence[Node]) -> bool:
    below = graph.walk(nodes, lambda node: node.op is ops.top)
    return any(node.op in (ops.drawn, ops.tossed) for node in below)


def _has_terms(arrays: Sequence[np.ndarray]) -> bool:
    return any(x.dtype == object for x in arrays)


def _mapped(function: Callable[..., Expression], arrays: Sequence[Any], dtype: Any) -> np.ndarray:
    """Applies the function to each element of the broadcast arrays."""
    # An axis that broadcasting made is worked out once.
    arrays = [np.asarray(x) for x in arrays]
    distinct = [
        x[(*(slice(None) if step else slice(1) for step in x.strides), ...)] for x in arrays
    ]
    found = _plain(np.asarray(np.frompyfunc(function, len(arrays), 1)(*distinct), object), dtype)
    return np.broadcast_to(found, np.broadcast_shapes(*(x.shape for x in arrays)))


def _plain(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Converts the array to numbers, if it holds no term."""
    if any(issubclass(kind, Term) for kind in set(map(type, array.flat))):
        return array
    return np.array(array.tolist(), {BOOL: bool, INT: np.int64}.get(dtype)).reshape(array.shape)
