"""The searched inputs of a property, its model calls, and its formulas about them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np

from dl2c.diagnostics import Source
from dl2c.frontend.vnnlib.decimals import Ends, Floats, bounds
from dl2c.frontend.vnnlib.declared_tensors import Index, Network, Tensor, by_tensor, places_of
from dl2c.frontend.vnnlib.property_tables import BoundTable
from dl2c.frontend.vnnlib.reader import Property
from dl2c.frontend.vnnlib.syntax import span_at
from dl2c.frontend.vnnlib.vectors import Writer
from dl2c.ir import ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import Part
from dl2c.ir.types import INT, REAL, Type

_LONGEST_LABEL = 120


class Point:
    """The tensors of a property at one point, or with `lead` at a vector of points."""

    def __init__(
        self, source: Source, read: Property, models: Mapping[str, str], lead: Index
    ) -> None:
        self.regions, self.lead = read.regions, lead
        self._text, self._tables, self._alike = source.text, read.tables, read.tables.alike
        inputs = [tensor for tensor in read.names.tensors.values() if tensor.is_searched]
        self.variables: list[Node] = []
        self.definitions: list[Node] = []
        self.values: dict[Tensor, Node] = {}  # flat
        self._writer = Writer(self._alike, self.values, lead)

        fixed = by_tensor(self.regions.fixed)
        # An input with elements that equalities fix is computed from a variable of its own.
        self._searched = {x: self._variable("_" * (x in fixed) + x.name, x) for x in inputs}
        self.values |= self._searched
        for tensor in inputs:
            if tensor.is_whole:
                own = Ends(*((Decimal(end), 0) for end in tensor.whole_range))
                low, high = (end.node() for end in bounds([own], ()))
                self.definitions.append(between(self._searched[tensor], low, high))
        self.values |= {x: self._completed(x, elements) for x, elements in fixed.items()}
        for network in read.names.networks.values():
            self._call(network, models[network.model])

    def shaped(self, tensor: Tensor) -> Node:
        return ops.reshape(self.values[tensor], shape=(*self.lead, *tensor.shape))

    def label(self, start: int, end: int) -> str:
        written = self._text[start : min(end, start + 10 * _LONGEST_LABEL)]
        return " ".join(re.sub(";.*", "", written).split())[:_LONGEST_LABEL]

    def outer_bounds(self, as_checks: bool = False) -> Iterator[Part]:
        """Yields, for each input, the formula that keeps it within its bounds.

        With `as_checks`, it compares in the input's own precision. A region cannot do that, since
        its bounds must not depend on its variable.
        """
        for tensor, (chosen, *ends) in self._outer_tables.items():
            inside = between(chosen, *(end.node(chosen if as_checks else None) for end in ends))
            yield Part((f"the bounds on {tensor.name}",), inside, inside)

    def conditions(self) -> Iterator[Part]:
        """Yields the other assertions, with one vector of formulas for each group of alike ones."""
        assertions = self.regions.conditions
        formulas = [formula for formula, _, _ in assertions]
        for run in self._alike.runs(formulas):
            with located(span_at(self._text, assertions[run[0]][1])):
                holds = self._writer.each([formulas[i] for i in run])
            yield Part(tuple(self.label(*assertions[i][1:]) for i in run), holds, holds)

    @property
    def union_inputs(self) -> list[Tensor]:
        return [table.tensor for table in self._tables.union_bounds]

    def in_boxes(self, rows: Node | None = None, as_checks: bool = False) -> Iterator[Node]:
        """Yields whether each element is within the bounds of the boxes at `rows`, or of all."""
        for chosen, *tables in self._union_tables:
            ends = (table.node(chosen if as_checks else None) for table in tables)
            low, high = (ops.take(end, rows, axis=0) if rows else end for end in ends)
            yield ops.compare(low, chosen, relation="<=")
            yield ops.compare(chosen, high, relation="<=")

    def in_conditions(self, rows: Node) -> list[Node]:
        """Returns whether the own conditions of the regions at `rows` hold, if any has some."""
        if not (formulas := self._tables.union_conditions):
            return []
        runs, cases = self._alike.runs(formulas), []
        kinds, positions = np.zeros((2, len(formulas)), int)
        for kind, run in enumerate(runs):
            kinds[run], positions[run] = kind, range(len(run))
        kind_at, position_at = (
            ops.take(ops.constant(table, INT, name), rows, axis=0)
            for table, name in ((kinds, "kinds"), (positions, "positions"))
        )
        for kind, run in enumerate(runs):
            own = ops.minimum(position_at, len(run) - 1) if len(runs) > 1 else rows
            holds = self._writer.chosen([formulas[i] for i in run], own)
            cases.append(ops.and_(ops.holds(ops.eq(kind_at, kind)), holds) if runs[1:] else holds)
        return [ops.or_(*cases)]

    @cached_property
    def _outer_tables(self) -> dict[Tensor, tuple[Node, Floats, Floats]]:
        return {table.tensor: self._box(table) for table in self._tables.outer_bounds}

    @cached_property
    def _union_tables(self) -> list[tuple[Node, Floats, Floats]]:
        return [self._box(table) for table in self._tables.union_bounds]

    def _variable(self, name: str, tensor: Tensor) -> Node:
        type = Type(REAL, (*self.lead, *tensor.shape), True)
        kind = {"whole": True} if tensor.is_whole else {}
        self.variables.append(ops.variable(key=f"{name}*", type=type, **kind))
        return ops.reshape(self.variables[-1], shape=(*self.lead, tensor.size))

    def _completed(self, tensor: Tensor, elements: Sequence[Node]) -> Node:
        """Returns the input with the elements that equalities fix computed from the others.

        It also adds the equality by which `extract-domains` gives the input's name that value.
        """
        terms = [self.regions.fixed[element] for element in elements]
        runs, axis = self._alike.runs(terms), len(self.lead)
        computed = [
            ops.reshape(self._writer.each([terms[i] for i in run]), shape=(*self.lead, len(run)))
            for run in runs
        ]
        places = places_of([elements[i] for run in runs for i in run])
        # Counted from 1, so that 0 marks an element that stays. Scattered, it stays sparse.
        numbers = ops.add(ops.iota(size=len(places)), 1)
        numbers = ops.scatter_add(numbers, ops.constant(places, INT), axis=0, size=tensor.size)
        own = ops.iota(size=tensor.size)
        sources = ops.where(ops.eq(numbers, 0), own, ops.add(numbers, tensor.size - 1))
        pool = ops.concat(self._searched[tensor], *computed, axis=axis)
        value = ops.take(pool, sources, axis=axis)
        self._variable(tensor.name, tensor)
        named = self.variables[-1]
        equal = ops.compare(named, ops.reshape(value, shape=named.shape), relation="=")
        self.definitions.append(whole(equal))
        return value

    def _call(self, network: Network, model: str) -> None:
        """Calls the network's model, and stores the nodes of its hidden layers and outputs."""
        inputs = network.with_role("input")
        given = {}
        for x in filter(self.values.__contains__, inputs):
            value = ops.reshape(self.values[x], shape=(*self.lead, *x.shape[_has_batch_axis(x) :]))
            given[x] = ops.cast(value, dtype=INT) if x.is_whole else value
        # An initialized input is passed as None, so any argument can hold its place.
        arguments = [given.get(x) or next(iter(given.values())) for x in inputs]
        absent = tuple("" if x in given else "-" for x in inputs)
        keywords = {"keywords": absent} if any(absent) else {}
        call = ops.call(*arguments, model=model, lead=self.lead, **keywords)
        outputs = network.with_role("output")
        for tensor in network.tensors:
            if tensor.role == "input":
                continue
            layer = tensor.onnx_name if outputs != [tensor] else None
            # By its place, since the plain result of a classifier is its scores, not its label.
            if layer is None and (len(outputs) > 1 or tensor.size == 1):
                layer = f"[{outputs.index(tensor)}]"
            self.values[tensor] = ops.output(
                call, layer=layer, attention=False, shape=(tensor.size,), flat=True
            )

    def _box(self, table: BoundTable) -> tuple[Node, Floats, Floats]:
        """Returns the elements that the table bounds, and their bounds."""
        tensor, places, low, high = table
        chosen = self._searched[tensor]
        if places != list(range(len(places))) or len(places) != tensor.size:
            chosen = ops.take(chosen, ops.constant(places, INT, "bounded"), axis=len(self.lead))
        return chosen, low, high


def _has_batch_axis(tensor: Tensor) -> bool:
    """Whether the tensor starts with an axis of 1, which is the batch axis of the export."""
    return len(tensor.shape) > 1 and tensor.shape[0] == 1


def whole(formula: Node, kept: int = 0) -> Node:
    """Returns the formula that it holds for every element, along all but the first `kept` axes."""
    return ops.all_(formula, over=formula.shape[kept:]) if formula.rank > kept else formula


def between(term: Node, low: Node, high: Node) -> Node:
    halves = ops.compare(low, term, relation="<="), ops.compare(term, high, relation="<=")
    return ops.and_(*map(whole, halves))
