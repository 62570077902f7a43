"""Decodes one sample at a time with HiGHS, where a circuit would be too large.

A formula of modest size is handed over whole. For a larger one, each round adds the conjuncts that
the best labelling so far breaks, until it breaks none. Either way, the answer is checked against
the formula itself, so no tolerance of the solver can let a broken rule through.
"""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from dl2c.decoding.grounding import Grounder
from dl2c.decoding.label_problem import Digits, LabelProblem, as_array
from dl2c.decoding.linear_form import ONE, LinearForm, Row
from dl2c.decoding.terms import Expression, LabelVariable, Term, TooMuchWork

# A formula is handed over whole if it mentions variables at most this often.
_MOST_MENTIONS = 10_000
_NEW_IN_A_ROUND = 500  # the most broken conjuncts that one round adds
_SLACK = 1e-9
_SECONDS_A_SAMPLE = 60  # unless the caller sets a deadline
_OUT_OF_TIME = (
    "`decode` ran out of time before it could show which labels are best. By default it has "
    f"{_SECONDS_A_SAMPLE} s for each sample; `.options(timeout=...)` sets the seconds for a call"
)


class Solver:
    def __init__(self, problem: LabelProblem) -> None:
        self._bounds = problem.circuit.tables.label_starts.numpy()
        self._starts = dict(zip(problem.labels, self._bounds.tolist(), strict=False))
        formula = problem.formula
        conjuncts = formula.conjuncts if isinstance(formula, Term) else frozenset()
        self._is_whole = 0 < sum(len(x.support) for x in conjuncts) <= _MOST_MENTIONS
        conjuncts = conjuncts if self._is_whole else frozenset()
        self._with_data = [x for x in conjuncts if any(v.reading for v in x.support)]
        self._variables = list({v for x in self._with_data for v in x.support if v.reading})
        self._readings = sorted({v.reading for v in self._variables if v.reading})
        self._digits = Digits(self._readings)

        form = LinearForm(problem.algebra, self._starts)
        rows: list[Row] = []
        for variable, start in self._starts.items():
            for sign in (1, -1):  # each label has exactly one value
                rows.append(dict.fromkeys(range(start, start + variable.size), sign) | {ONE: -sign})
        rows += _rows(form, conjuncts.difference(self._with_data))
        self._common = _matrix([*rows, *form.definitions], form.columns)
        width = int(self._bounds[-1])
        self._of_labels = _matrix([row for row in rows if max(row, default=0) < width], width)

    def best(
        self, problem: LabelProblem, operands: Sequence[Any], scores: Tensor, deadline: float | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the most probable value of each label, and whether they satisfy the formula."""
        costs, labels = (as_array(x) for x in problem.sweeps(scores.device).costs(scores))
        digits = self._digits(operands, scores).tolist()
        data = {place: as_array(operands[place]) for place in problem.owner.data}
        satisfied = np.zeros(len(scores), bool)
        for sample, own in enumerate(costs):
            read = dict(zip(self._readings, digits[sample], strict=True))
            known = {v: read[v.reading] for v in self._variables if v.reading}
            fixed = {p: x[sample, ...] if problem.owner.data[p] else x for p, x in data.items()}
            end = deadline or time.monotonic() + _SECONDS_A_SAMPLE
            found = self._solved(problem, own, labels[sample], fixed, known, end)
            if found is not None:
                labels[sample], satisfied[sample] = found, True
        device = scores.device
        return torch.from_numpy(labels).to(device), torch.from_numpy(satisfied).to(device)

    def _solved(
        self,
        problem: LabelProblem,
        costs: np.ndarray,
        labels: np.ndarray,
        operands: dict[int, np.ndarray],
        known: dict[LabelVariable, int],
        deadline: float,
    ) -> np.ndarray | None:
        """Returns one sample's best labels that satisfy the formula, or None if none do.

        It starts from `labels`, the best with no rule. `known` has the value of each reading.
        """
        algebra, nodes, root = problem.algebra, problem.owner.nodes, problem.owner.formula.root
        form = LinearForm(algebra, self._starts)
        form.columns = self._common[0].shape[1]
        rows: list[Row] = []
        added: set[Expression] = set()
        is_first, symbolic = True, None
        while True:
            chosen = dict(zip(problem.labels, labels.tolist(), strict=True))
            concrete = Grounder(algebra, problem.draws, problem.lengths, operands, chosen)
            concrete.measure(nodes, concrete)
            if not (is_first and self._breaks_a_row(labels)) and concrete.truth(root):
                return labels
            if is_first and self._is_whole:
                rows += _rows(form, [algebra.given(x, known) for x in self._with_data])
            else:
                if symbolic is None or problem.owner.is_shortlisted:
                    symbolic = Grounder(algebra, problem.draws, problem.lengths, operands)
                    symbolic.measure(nodes, concrete)
                failures = islice(concrete.failures(root), _NEW_IN_A_ROUND)
                broken = {symbolic.truth(*failure).item() for failure in failures}
                rows += _rows(form, broken - added)
                # Tolerances may let a labelling pass a conjunct that it breaks, so it is ruled out.
                for conjunct in broken & added or broken - {False}:
                    support = conjunct.support if isinstance(conjunct, Term) else chosen
                    same = {self._starts[v] + chosen[v]: -1.0 for v in support}
                    rows.append(same | {ONE: len(same) - 1})
                added |= broken
            is_first = False
            own = _matrix([*rows, *form.definitions], form.columns)
            columns = _cheapest(self._common, own, costs, self._bounds, deadline)
            if columns is None:
                return None
            labels = np.flatnonzero(columns[: len(costs)]) - self._bounds[:-1]

    def _breaks_a_row(self, labels: np.ndarray) -> bool:
        """Spots most broken labellings, at far less cost than the formula does."""
        matrix, least = self._of_labels
        columns = np.zeros(matrix.shape[1])
        columns[self._bounds[:-1] + labels] = 1
        return self._is_whole and bool((matrix @ columns < least - _SLACK).any())


def _rows(form: LinearForm, formulas: Iterable[Expression]) -> list[Row]:
    try:
        return [row for formula in formulas if formula is not True for row in form.rows(formula)]
    except TooMuchWork:
        raise ValueError(
            "one comparison in this rule depends on too many labels, in a way that is not linear, "
            "to be decoded exactly; state it as several smaller ones"
        ) from None


def _matrix(rows: Sequence[Row], columns: int) -> tuple[Any, np.ndarray]:
    """Returns A and b for A x >= b."""
    entries = [(i, j, w) for i, row in enumerate(rows) for j, w in row.items() if j != ONE and w]
    i, j, weights = np.array(entries, float).reshape(-1, 3).T
    matrix = sparse.csr_array(
        (weights, (i.astype(np.int32), j.astype(np.int32))), (len(rows), columns)
    )
    return matrix, -np.array([row.get(ONE, 0) for row in rows], float)


def _cheapest(
    common: tuple[Any, np.ndarray],
    own: tuple[Any, np.ndarray],
    costs: np.ndarray,
    bounds: np.ndarray,
    deadline: float,
) -> np.ndarray | None:
    """Returns the 0-1 solution of least cost, or None if there is none."""
    first, width = common[0], own[0].shape[1]
    first = sparse.csr_array((first.data, first.indices, first.indptr), (first.shape[0], width))
    matrix, least = sparse.vstack([first, own[0]], "csr"), np.concatenate([common[1], own[1]])
    # Of a label's values that only its own two rows mention, all but the cheapest are needless.
    high = np.ones(width)
    alike = np.flatnonzero(np.bincount(matrix.indices, minlength=width)[: len(costs)] == 2)
    alike = alike[costs[alike].argsort(kind="stable")]
    _, cheapest = np.unique(bounds.searchsorted(alike, "right"), return_index=True)
    high[np.delete(alike, cheapest)] = 0
    propagated = _propagated(matrix, least, high)
    if propagated is None:
        return None
    values, is_free = propagated
    if not is_free.any():
        return values
    rest, least = matrix[:, is_free], least - matrix @ values
    binds = rest.minimum(0) @ np.ones(rest.shape[1]) < least
    solve = partial(
        optimize.milp,
        # HiGHS stops within an absolute gap of 1e-6, which this makes 1e-9 of a logit.
        1e3 * np.pad(costs, (0, width - len(costs)))[is_free],
        constraints=optimize.LinearConstraint(rest[binds], least[binds]),
        bounds=(0, 1),
    )
    # The best fractional solution costs far less to find, and is often whole already.
    found = solve(integrality=0, options={"presolve": False, "time_limit": _seconds_left(deadline)})
    if found.status != 2 and not (found.success and _is_whole(found.x)):
        found = solve(
            integrality=1, options={"mip_rel_gap": 0, "time_limit": _seconds_left(deadline)}
        )
    if found.status == 2:
        return None
    if found.status == 1:
        raise TimeoutError(_OUT_OF_TIME)
    if not found.success:
        raise RuntimeError(f"the solver failed to decode a sample: {found.message}")
    values[is_free] = found.x.round()
    return values


def _seconds_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError(_OUT_OF_TIME)
    return left


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values - values.round()) <= _SLACK).all())


def _propagated(
    matrix: Any, least: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fixes each column whose other value would break a row.

    Returns the columns' least values and flags those that are still free, or None if no solution
    exists.
    """
    low, count = np.zeros(len(high)), len(least)
    rows = np.repeat(np.arange(count), np.diff(matrix.indptr))
    columns, weights = matrix.indices, matrix.data
    slack = np.bincount(rows, np.maximum(weights, 0), count) - least + _SLACK
    while (low <= high).all():
        settled = (low == high)[columns]
        lost = np.maximum(weights[settled], 0) - weights[settled] * low[columns[settled]]
        slack -= np.bincount(rows[settled], lost, count)
        if (slack < 0).any():
            break
        rows, columns, weights = rows[~settled], columns[~settled], weights[~settled]
        forced = np.abs(weights) > slack[rows]
        if not forced.any():
            return low, low < high
        low[columns[forced & (weights > 0)]], high[columns[forced & (weights < 0)]] = 1, 0
    return None
