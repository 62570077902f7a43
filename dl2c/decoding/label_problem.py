"""A label formula for given sizes and params, and the cache that finds the one for each sample."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.backend.function import size_names
from dl2c.decoding import kernels
from dl2c.decoding.algebra import Algebra
from dl2c.decoding.circuit import NO_COLUMN, Circuit
from dl2c.decoding.diagram import TRUE, Compiler, Diagram
from dl2c.decoding.grounding import Draws, Grounder
from dl2c.decoding.sweeps import Sweeps
from dl2c.decoding.terms import Expression, LabelVariable, NeedsData, Reading, TooMuchWork
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, TRUTH
from dl2c_runtime import torch_internals
from dl2c_runtime.env import Env, widened
from dl2c_runtime.stages.loops import has_llvm

MOST_INSTANCES = 2_000_000  # of one part of the formula, with its quantifiers written out
_MOST_WORK = 30_000_000  # once the algebra has done this much, its cached terms are dropped
# The cache keeps at most this many problems, and this many entries in all their tables.
_MOST_PROBLEMS, _MOST_ENTRIES = 1024, 32_000_000


class LabelProblem:
    """The formula for one set of sizes and of `fixed` operands, with its circuit.

    If the formula is too large, `is_compiled` is false and `circuit` only lists the labels.
    """

    def __init__(
        self, owner: "Problems", lengths: Mapping[str, int], fixed: Mapping[int, np.ndarray]
    ) -> None:
        self.owner, self.algebra, self.lengths = owner, owner.algebra, lengths
        sources = owner.formula.sources
        sizer = Grounder(self.algebra, Draws(self.algebra, []), lengths, {})
        self.draws = Draws(self.algebra, [sizer.shape(x.tensor.shape) for x in sources])
        grounder = Grounder(self.algebra, self.draws, lengths, fixed)
        grounder.register(owner.nodes)
        self.formula: Expression = None
        self.is_compiled, diagram = False, Diagram([], TRUE)
        if instances := self._instances(grounder):
            self.formula = grounder.truth(owner.formula.root).item()
            try:
                diagram = owner.compiler.compiled(self.formula, owner.allowance(fixed))
                self.is_compiled = True
            except TooMuchWork:
                if owner.masks and owner.data.keys() - fixed.keys() == owner.masks:
                    raise NeedsData(*owner.masks) from None
                owner.note_too_large(instances)
        if owner.decodes:
            self._label_the_rest()
        used = {variable for variable, _ in diagram.nodes}
        self.labels = [v for v in self.draws.variables.values() if owner.decodes or v in used]
        self.circuit = Circuit(diagram, self.labels, self._columns())
        self._sweeps: dict[torch.device, Sweeps] = {}
        self._digits = Digits(self.circuit.readings)
        self.entries = sum(map(len, self.circuit.tables)) + 16 * len(self.draws.owners)
        if self.is_compiled or not owner.decodes:  # only the solver has more use for the terms
            self.formula = None
            self.algebra = self.draws.algebra = Algebra()

    def count(
        self, operands: Sequence[Any], scores: Tensor, backend: str, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the semantic loss of each sample, and its gradient if that is wanted."""
        digits = self._digits(operands, scores)
        if not _suits_kernels(scores, backend):
            return self.sweeps(scores.device).count(scores, digits)
        loss, gradient = kernels.count(self.circuit, scores, digits, with_gradient)
        if math.isnan(loss.sum().item()):  # the torch code knows which NaNs a guard excludes
            own = loss.isnan()
            loss[own], again = self.sweeps(scores.device).count(scores[own], digits[own])
            if gradient is not None:
                gradient[own] = again
        return loss, gradient

    def best(self, operands: Sequence[Any], scores: Tensor, backend: str) -> tuple[Tensor, Tensor]:
        """Returns the most probable value of each label, and whether they satisfy the formula."""
        digits = self._digits(operands, scores)
        if _suits_kernels(scores, backend):
            return kernels.best(self.circuit, scores, digits)
        return self.sweeps(scores.device).best(scores, digits)

    def sweeps(self, device: torch.device) -> Sweeps:
        if device not in self._sweeps:
            self._sweeps[device] = Sweeps(self.circuit, device)
        return self._sweeps[device]

    @cached_property
    def by_source(self) -> dict[int, list[int]]:
        """The places among `labels` of each source's variables, in the order of its elements."""
        found = defaultdict(list)
        for place in sorted(range(len(self.labels)), key=lambda i: self.labels[i].row[-1]):
            found[self.draws.located(self.labels[place].row[-1])[0]].append(place)
        return found

    def _instances(self, grounder: Grounder) -> int | None:
        """Returns the size of the formula when it is written out, or None if it must not be."""
        if self.owner.is_shortlisted:
            return None
        formulas = [node for node in self.owner.nodes if node.dtype is TRUTH]
        instances = max(1, *(math.prod(grounder.shape(node.shape)) for node in formulas))
        return instances if instances < self.owner.too_large else None

    def _label_the_rest(self) -> None:
        """Adds the rows and coins that the formula never reads, since `decode` labels them too."""
        draws = self.draws
        for index, source in enumerate(self.owner.formula.sources):
            elements = draws.elements(index)
            if source.draw is not None and elements.ndim:
                rows = list(map(tuple, elements.reshape(-1, elements.shape[-1] or 1).tolist()))
                if all(
                    row in draws.variables or draws.owners.keys().isdisjoint(row) for row in rows
                ):
                    for row in rows:
                        draws.draw(row)
            if source.on is not None:
                for element in elements.ravel().tolist():
                    draws.coin(element)

    def _columns(self) -> dict[LabelVariable, list[int]]:
        """Returns the column that scores each value of each label, with all scores side by side."""
        owner, sources = self.owner, self.owner.formula.sources
        widths = [math.prod(self.draws.shapes[source]) for source in owner.scored.values()]
        starts = dict(zip(owner.scored, accumulate(widths, initial=0), strict=False))

        def column(element: int, is_coin: bool) -> int:
            index, place = self.draws.located(element)
            source = sources[index]
            operand = source.off if element < 0 else source.on if is_coin else source.draw
            return NO_COLUMN if operand is None else starts[operand] + place

        return {v: [column(element, v.row[0] < 0) for element in v.row] for v in self.labels}


class Digits:
    """Computes the value of each reading for each sample, from the operands."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings = readings
        self._tables: dict[torch.device, list[tuple[int, Tensor]]] = {}

    def __call__(self, operands: Sequence[Any], like: Tensor) -> Tensor:
        if like.device not in self._tables:
            by_operand = defaultdict(list)
            for reading in self._readings:
                by_operand[reading.operand].append(reading[1:])
            self._tables[like.device] = [
                (place, torch.tensor(rows, device=like.device).T.contiguous())
                for place, rows in by_operand.items()
            ]
        columns = []
        for place, table in self._tables[like.device]:
            data = operands[place].reshape(
                len(like), -1 if len(like) else operands[place].shape[1:].numel()
            )
            data = data.index_select(1, table[0])
            if data.dtype is not torch.bool:
                _, shift, limit, unit, size = table
                data = (data.clamp(shift, shift + limit) - shift) // unit % size
            columns.append(data.long())
        return torch.cat(columns, 1) if columns else like.new_empty(len(like), 0, dtype=torch.int64)


class Problems:
    """All that has been compiled for one rule. `work` is the allowance for each diagram."""

    def __init__(self, counted: Node, work: int, decodes: bool) -> None:
        self.formula: ops.LabelFormula = counted["formula"]
        self.work, self.decodes = work, decodes
        self.nodes = graph.walk([self.formula.root])
        self.is_shortlisted = any(node.op is ops.top for node in self.nodes)
        self.too_large = MOST_INSTANCES // 10 if decodes else MOST_INSTANCES
        self.data = {x["place"]: x.batched for x in self.nodes if x.op is ops.operand}
        # Before the loss gives up, it tries a circuit for each value of these. `decode` need not.
        flags = (x for x in self.nodes if x.op is ops.operand and x.dtype is BOOL and x.batched)
        self.masks = set() if decodes else {x["place"] for x in flags}
        self.scored = {  # each operand that holds scores, and its source
            place: index
            for index, source in enumerate(self.formula.sources)
            for place in (source.draw, source.on, source.off)
            if place is not None
        }
        names = {*size_names([*self.nodes, *(x.tensor for x in self.formula.sources)])}
        names |= sizes.names(size for node in self.nodes for size in node.attrs.get("over", ()))
        self._sizes = sorted(names - {x["name"] for x in self.nodes if x.op is ops.measure})
        self._shared = [place for place, is_batched in self.data.items() if not is_batched]
        self._varying: list[int] = []  # operands whose value shapes the formula
        self.lock = threading.RLock()
        self._problems: OrderedDict[Hashable, LabelProblem] = OrderedDict()
        self._entries = 0
        self._forget_terms()

    def allowance(self, fixed: Mapping[int, np.ndarray]) -> int:
        """Returns the work allowed for a circuit, which is less if it serves only one mask."""
        return self.work // 20 if self.masks and self.masks <= fixed.keys() else self.work

    def note_too_large(self, instances: int) -> None:
        """Notes that a formula was too large, so that `decode` sends larger ones to its solver."""
        if self.decodes and (self._sizes or self._varying):
            self.too_large = instances

    def scores(self, env: Env, operands: Sequence[Any]) -> Tensor:
        """Returns all scores of a sample in one row."""
        parts = [widened(operands[place]) for place in self.scored]
        parts = [x.flatten(1) if x.ndim > 1 else x[:, None] for x in parts]
        if not parts:
            return torch.empty(env.batch, 0, device=env.device, dtype=env.dtype)
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def groups(
        self, env: Env, operands: Sequence[Any]
    ) -> list[tuple[LabelProblem, list[int] | None]]:
        """Returns each problem with its samples, or with None if it serves them all."""
        lengths = {name: env[name] for name in self._sizes}
        shared = {place: as_array(operands[place]) for place in self._shared}
        with self.lock:
            while True:
                try:
                    return list(self._groups(lengths, shared, operands))
                except NeedsData as needed:
                    self._varying = sorted({*self._varying, *needed.places} - {*self._shared})

    def _groups(
        self, lengths: dict[str, int], shared: dict[int, np.ndarray], operands: Sequence[Any]
    ) -> Iterator[tuple[LabelProblem, list[int] | None]]:
        if not self._varying:
            yield self._problem(lengths, shared), None
            return
        arrays = {place: as_array(operands[place]) for place in self._varying}
        samples = defaultdict(list)
        for sample in range(len(operands[self._varying[0]])):
            samples[tuple(x[sample].tobytes() for x in arrays.values())].append(sample)
        for own in samples.values():
            problem = self._problem(
                lengths, shared | {p: x[own[0], ...] for p, x in arrays.items()}
            )
            yield problem, own
            if not (problem.is_compiled or self.decodes):  # the loss ends in an error
                return
        if not samples:
            blank = {place: np.zeros(x.shape[1:], x.dtype) for place, x in arrays.items()}
            yield self._problem(lengths, shared | blank), None

    def _problem(self, lengths: dict[str, int], fixed: dict[int, np.ndarray]) -> LabelProblem:
        key = (*lengths.values(), *((place, x.tobytes()) for place, x in fixed.items()))
        if key not in self._problems:
            if self.algebra.work > _MOST_WORK:
                self._forget_terms()
            while len(self._problems) > _MOST_PROBLEMS or self._entries > _MOST_ENTRIES:
                self._entries -= self._problems.popitem(last=False)[1].entries
            with torch.inference_mode(False):
                self._problems[key] = LabelProblem(self, lengths, fixed)
            self._entries += self._problems[key].entries
        self._problems.move_to_end(key)
        return self._problems[key]

    def _forget_terms(self) -> None:
        self.algebra = Algebra()
        self.compiler = Compiler(self.algebra)


def as_array(operand: Any) -> np.ndarray:
    if not isinstance(operand, Tensor):
        return np.asarray(operand)
    return (operand.double() if operand.is_floating_point() else operand).numpy(force=True)


def of_samples(
    operands: Sequence[Any], is_batched: Mapping[int, bool], samples: list[int]
) -> list[Any]:
    """Returns the operands, with the batched ones cut down to these samples."""
    return [x[samples] if is_batched.get(place) else x for place, x in enumerate(operands)]


def _suits_kernels(scores: Tensor, backend: str) -> bool:
    is_allowed = backend in ("auto", "simd") and scores.is_cpu and has_llvm()
    return is_allowed and torch_internals.is_plain(scores) and not torch_internals.is_observed()
