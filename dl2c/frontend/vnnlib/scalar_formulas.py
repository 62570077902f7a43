"""Reads an assertion as IR about single elements and exact numbers.

A property may hold a million comparisons, so their nodes are built without the ops' checks.
"""

import operator
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

from dl2c.frontend.vnnlib.decimals import Number
from dl2c.frontend.vnnlib.declared_tensors import DeclaredTensors
from dl2c.frontend.vnnlib.syntax import Bracketed, Misread, quoted
from dl2c.ir import graph, ops
from dl2c.ir.negation import opposite, pushed_inward
from dl2c.ir.node import Node, Op
from dl2c.ir.patterns import QUANTIFIERS, addends
from dl2c.ir.types import REAL, TRUTH, Type
from dl2c.recursion import recursive

_TERM, _FORMULA = Type(REAL), Type(TRUTH)
# A leaf for the exact number `value`. It is rounded when it is gathered into a table.
exact = Op("exact", lambda **_: _TERM)
TRUE, FALSE = ops.and_(), ops.or_()

_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
MAX_DIGITS = 2000  # of a number, of its exponent's value, and of either half of a fraction
_LARGEST, _LONGEST = int(sys.float_info.max), 10**MAX_DIGITS
_TESTS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "!=": operator.ne}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC = {"+": addends, "-": ops.sub, "*": ops.mul, "/": ops.div}
_CONNECTIVES = {"and": ops.and_, "or": ops.or_}
# How each is written, as a relation and whether its sides change places.
_RELATIONS = {
    **{relation: (relation, False) for relation in _TESTS},
    ">": ("<", True),
    ">=": ("<=", True),
    "==": ("=", False),
    "distinct": ("!=", False),
}
_COMPARED = {relation: {"relation": relation} for relation in _TESTS}  # shared, to save memory


class AssertionReader:
    """Reads one `assert` command."""

    def __init__(self, names: DeclaredTensors, command: Bracketed) -> None:
        self._names, self._command = names, command
        self._has_negation = False

    def conjuncts(self) -> tuple[Node, ...]:
        """Returns the assertion's conjuncts, in negation normal form so that bounds show."""
        formula = self._formula(self._command, 1)
        if self._has_negation:
            (formula,) = pushed_inward([formula])
            if formula.op in QUANTIFIERS:
                (formula,) = graph.rewrite([formula], _flattened)
        return conjuncts(formula)

    def _formula(self, outer: Bracketed, item: int) -> Node:
        form = outer[item]
        if type(form) is str and form in ("true", "false"):
            return TRUE if form == "true" else FALSE
        head, operands = _application(outer, item, "a formula")
        if head not in _RELATIONS:
            return self._connective(form, operands)
        relation, swapped = _RELATIONS[head]
        if len(operands) < 2 or (relation == "!=" and len(operands) > 2):
            raise Misread(f"`{head}` takes two terms", form.start, 0)
        terms = [self._term(form, index) for index in operands]
        pairs = pairwise(terms[::-1] if swapped else terms)
        return joined(ops.and_, [_comparison(relation, *pair) for pair in pairs])

    @recursive
    def _connective(self, form: Bracketed, operands: range) -> Node:
        head = form[0]
        if head in _CONNECTIVES:
            return joined(_CONNECTIVES[head], [self._formula(form, index) for index in operands])
        if (head == "not" and len(operands) == 1) or (head == "=>" and len(operands) > 1):
            *given, last = [self._formula(form, index) for index in operands]
            if not given:
                return self._negated(last)
            return joined(ops.or_, [*map(self._negated, given), last])
        hint = "a formula is a comparison, (and ...), (or ...), (not A) or (=> A B)"
        raise Misread(f"{quoted(head)} gives no supported formula here", form.start, 0, hint)

    def _negated(self, formula: Node) -> Node:
        if formula.op is ops.compare:
            return opposite(formula)
        self._has_negation = True  # pushed inward at the end, so that nested ones take one walk
        return ops.not_(formula)

    def _term(self, outer: Bracketed, item: int) -> Node:
        form = outer[item]
        try:
            if type(form) is not str:
                return self._operation(outer, item)
            if form in self._names.elements:
                return self._names.elements[form]
            if _NUMBER.fullmatch(form):
                return _literal(form)
        except (ZeroDivisionError, OverflowError):
            raise Misread("this is not a finite number", outer.start, item) from None
        except ArithmeticError:
            message = f"this takes more than {MAX_DIGITS:,} digits"
            raise Misread(message, outer.start, item) from None
        return self._names.new_element(outer, item)

    @recursive
    def _operation(self, outer: Bracketed, item: int) -> Node:
        form, (head, operands) = outer[item], _application(outer, item, "a term")
        if head not in _ARITHMETIC or len(operands) <= (head == "/"):
            hint = "a term is a number, an element, or +, -, * or / of terms"
            raise Misread(f"{quoted(head)} gives no supported term here", form.start, 0, hint)
        return _arithmetic(head, [self._term(form, index) for index in operands])


def joined(connective: Op, parts: Iterable[Node]) -> Node:
    """Returns a flat `and` or `or`, with `TRUE` and `FALSE` only as the whole result."""
    flat: list[Node] = []
    for part in parts:
        if part.op is connective:
            flat += part.args
        elif not part.args:
            return part
        else:
            flat.append(part)
    return flat[0] if len(flat) == 1 else Node(connective, tuple(flat), {}, _FORMULA)


def conjuncts(formula: Node) -> tuple[Node, ...]:
    return formula.args if formula.op is ops.and_ else (formula,)


def _flattened(node: Node) -> Node | None:
    return joined(node.op, node.args) if node.op in QUANTIFIERS else None


def _comparison(relation: str, a: Node, b: Node) -> Node:
    if a.op is b.op is exact:
        return TRUE if _TESTS[relation](a["value"], b["value"]) else FALSE
    return Node(ops.compare, (a, b), _COMPARED[relation], _FORMULA)


def _number(value: Number) -> Node:
    return Node(exact, (), {"value": value}, _TERM)


def _application(outer: Bracketed, item: int, expected: str) -> tuple[str, range]:
    form = outer[item]
    if type(form) is str or not form or type(form[0]) is not str:
        raise Misread(f"expected {expected}, not {quoted(form)}", outer.start, item)
    return form[0], range(1, len(form))


@lru_cache(maxsize=4096)  # the bounds on an image repeat a few numbers, which then share a node
def _literal(word: str) -> Node:
    number = Decimal(word)
    if number.adjusted() >= sys.float_info.max_10_exp and number.copy_abs() > _LARGEST:
        raise OverflowError
    if len(word) > MAX_DIGITS or abs(number.adjusted()) > MAX_DIGITS:
        raise ArithmeticError
    return _number(number)


def _folded(head: str, numbers: list[Number]) -> Fraction:
    result, *rest = (Fraction(number) for number in numbers)
    for number in rest:
        result = _OPERATORS[head](result, number)
        if max(abs(result.numerator), result.denominator) > _LONGEST:
            raise ArithmeticError
    if abs(result) > _LARGEST:
        raise OverflowError
    return result


def _arithmetic(head: str, terms: list[Node]) -> Node:
    first, *rest = terms
    if head == "-" and not rest:
        if first.op is not exact:
            return Node(ops.neg, (first,), {}, _TERM)
        value = first["value"]  # `-` would round a decimal
        return _number(value.copy_negate() if type(value) is Decimal else -value)
    if not rest:
        return first
    if all(term.op is exact for term in terms):
        return _number(_folded(head, [term["value"] for term in terms]))
    if head in "-/":
        second = _arithmetic("+" if head == "-" else "*", rest)
        if head == "/" and second.op is exact and second["value"] == 0:
            raise ZeroDivisionError
        args = [first, second]
    elif head == "*":  # in halves, so that a long product is not a deep one
        half = len(terms) // 2
        args = [_arithmetic(head, terms[:half]), _arithmetic(head, terms[half:])]
    else:
        args = [part for x in terms for part in (x.args if x.op is addends else [x])]
    return Node(_ARITHMETIC[head], tuple(args), {}, _TERM)
