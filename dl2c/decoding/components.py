"""Cuts a formula into parts that share no label, and renames their variables alike.

Parts of one shape then become one term. So a rule about each verb of a sentence is compiled once,
however many verbs there are.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from dl2c.decoding.algebra import Algebra
from dl2c.decoding.terms import Among, Bundle, Expression, LabelVariable, Reading, Term, ValueTable
from dl2c.decoding.variable_order import labels_in, subterms
from dl2c.recursion import recursive

_LEAST_BUNDLE = 4  # a bundle needs this many conjuncts, each with this many labels
_MOST_SWITCHES = 2


class Components:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra

    def of(self, formula: Term) -> Iterator[tuple[Expression, dict[LabelVariable, LabelVariable]]]:
        """Yields each part over stand-in variables, and the variable that each stands for."""
        for conjuncts in _connected(formula):
            names = self._stand_ins(conjuncts)
            done: dict[Term, Expression] = {}
            renamed = [self._renamed(x, names, done) for x in conjuncts]
            yield self._bundled(renamed), {new: old for old, new in names.items()}

    def _stand_ins(self, conjuncts: list[Term]) -> dict[LabelVariable, LabelVariable]:
        variables = frozenset().union(*(x.support for x in conjuncts))
        names: dict[LabelVariable, LabelVariable] = {}
        origins: dict[int, tuple[int, ...]] = {}
        for rank, label in enumerate(
            sorted((v for v in variables if not v.reading), key=lambda v: v.serial)
        ):
            origin = origins.setdefault(len(label.position), label.position)
            position = tuple(a - b for a, b in zip(label.position, origin, strict=True))
            names[label] = self._algebra.made(
                LabelVariable, label.size, position, (), None, None, rank
            )
        counts, switches = Counter[LabelVariable | None](), _switches(conjuncts, variables)
        for old in sorted((v for v in variables if v.reading), key=lambda v: v.reading or ()):
            is_switch = old.reading in switches
            anchor = names.get(old.anchor) if old.anchor and not is_switch else None
            counts[anchor] += 1
            serial = -switches.index(old.reading) if is_switch else counts[anchor]
            names[old] = self._algebra.made(
                LabelVariable, old.size, (), (), Reading(0, 0), anchor, serial
            )
        return names

    @recursive
    def _renamed(
        self, x: Term, names: dict[LabelVariable, LabelVariable], done: dict[Term, Expression]
    ) -> Expression:
        if x not in done:
            if isinstance(x, Among | ValueTable):
                done[x] = self._algebra.moved(x, names[x.variable])
            else:
                parts = {p: self._renamed(p, names, done) for p in x.parts if isinstance(p, Term)}
                done[x] = self._algebra.rebuilt(x, parts)
        return done[x]

    def _bundled(self, conjuncts: list[Expression]) -> Expression:
        """Joins wide conjuncts that ask the same of the same labels, so that they advance as one.

        "At most one token begins a role" is a conjunct for each token. As a bundle, it has two
        remainders after each token, and a state holds one term for each role.
        """
        groups = defaultdict[Hashable, list[Expression]](list)
        for x in conjuncts:
            labels = frozenset(labels_in(x)) if isinstance(x, Term) else frozenset()
            if len(labels) < _LEAST_BUNDLE:
                groups[x].append(x)
                continue
            tests = [t for t in subterms([x]) if isinstance(t, Among) and t.variable in labels]
            masks = frozenset(min(t.mask, t.mask ^ ((1 << t.variable.size) - 1)) for t in tests)
            groups[labels, masks].append(x)
        parts = []
        for group in groups.values():
            whole = self._algebra.junction(True, group)
            is_bundle = len(group) >= _LEAST_BUNDLE and isinstance(whole, Term)
            parts.append(self._algebra.made(Bundle, whole) if is_bundle else whole)
        return self._algebra.junction(True, parts)


def _switches(conjuncts: list[Term], variables: frozenset[LabelVariable]) -> list[Reading | None]:
    """Returns the few flags that every conjunct reads, which are best tested before any label."""
    copies = Counter(v.reading for v in variables if v.reading and v.size == 2)
    found = {reading for reading, count in copies.items() if count > 2}
    for conjunct in conjuncts:
        found &= {v.reading for v in conjunct.support}
    return [*sorted(found)] if len(found) <= _MOST_SWITCHES else []


def _connected(formula: Term) -> list[list[Term]]:
    """Groups the conjuncts that share labels. A reading is known, so it ties nothing together."""
    leaders: dict[LabelVariable, LabelVariable] = {}

    def leader(variable: LabelVariable) -> LabelVariable:
        while (above := leaders.get(variable, variable)) is not variable:
            leaders[variable] = variable = leaders.get(above, above)
        return variable

    keys = {x: labels_in(x) or list(x.support) for x in formula.conjuncts}
    for variables in keys.values():
        first, *others = sorted(set(map(leader, variables)), key=lambda v: v.serial)
        leaders.update(dict.fromkeys(others, first))
    groups = defaultdict(list)
    for conjunct, variables in keys.items():
        groups[leader(variables[0])].append(conjunct)
    return [groups[key] for key in sorted(groups, key=lambda v: v.serial)]
