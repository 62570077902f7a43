"""Terms and formulas as plain tuples, which are small enough to hold by the million.

A term is an exact number, an int that numbers an element, or `(operator, *terms)`. A formula is
`(relation, term, term)` with one of < <= = !=, or `("and" | "or", *formulas)`. It has no `not`.
"""

import operator
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any, TypeAlias

from dl2c.frontend.vnnlib.decimals import NUMBERS
from dl2c.frontend.vnnlib.declared_tensors import DeclaredTensors
from dl2c.frontend.vnnlib.syntax import Bracketed, Misread, quoted
from dl2c.recursion import recursive

Tree: TypeAlias = Any
TRUE, FALSE = ("and",), ("or",)

_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
MAX_DIGITS = 2000  # of a number, of its exponent's value, and of either half of a fraction
_LARGEST, _LONGEST = int(sys.float_info.max), 10**MAX_DIGITS
_TESTS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "!=": operator.ne}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# How each is written, as a relation and whether its sides change places.
_RELATIONS = {
    **{relation: (relation, False) for relation in _TESTS},
    ">": ("<", True),
    ">=": ("<=", True),
    "==": ("=", False),
    "distinct": ("!=", False),
}
_OPPOSITES = {"<": "<=", "<=": "<", "=": "!=", "!=": "=", "and": "or", "or": "and"}


@recursive
def formula(names: DeclaredTensors, outer: Bracketed, item: int, negated: bool = False) -> Tree:
    form = outer[item]
    if type(form) is str and form in ("true", "false"):
        return TRUE if (form == "true") != negated else FALSE
    head, operands = _application(outer, item, "a formula")
    if head in _RELATIONS:
        relation, swapped = _RELATIONS[head]
        if len(operands) < 2 or (relation == "!=" and len(operands) > 2):
            raise Misread(f"`{head}` takes two terms", form.start, 0)
        terms = [_term(names, form, index) for index in operands]
        pairs = pairwise(terms[::-1] if swapped != negated else terms)
        relation = _OPPOSITES[relation] if negated else relation
        return joined("or" if negated else "and", [_comparison(relation, *pair) for pair in pairs])
    if head in ("and", "or"):
        parts = [formula(names, form, index, negated) for index in operands]
        return joined(_OPPOSITES[head] if negated else head, parts)
    if head == "not" and len(operands) == 1:
        return formula(names, form, 1, not negated)
    if head == "=>" and len(operands) > 1:
        parts = [formula(names, form, i, negated == (i == operands[-1])) for i in operands]
        return joined("and" if negated else "or", parts)
    hint = "a formula is a comparison, (and ...), (or ...), (not A) or (=> A B)"
    raise Misread(f"{quoted(head)} gives no supported formula here", form.start, 0, hint)


def joined(connective: str, parts: Iterable[Tree]) -> Tree:
    """Flat, and with `TRUE` and `FALSE` only as the whole result."""
    flat: list[Tree] = []
    for part in parts:
        if part[0] == connective:
            flat += part[1:]
        elif len(part) == 1:
            return part
        else:
            flat.append(part)
    return flat[0] if len(flat) == 1 else (connective, *flat)


def conjuncts(tree: Tree) -> tuple[Tree, ...]:
    return tree[1:] if tree[0] == "and" else (tree,)


def elements_of(tree: Tree) -> Iterator[int]:
    pending = [tree]
    while pending:
        tree = pending.pop()
        if type(tree) is int:
            yield tree
        elif type(tree) is tuple:
            pending += tree[1:]


def _comparison(relation: str, a: Tree, b: Tree) -> Tree:
    if type(a) in NUMBERS and type(b) in NUMBERS:
        return TRUE if _TESTS[relation](a, b) else FALSE
    return relation, a, b


def _application(outer: Bracketed, item: int, expected: str) -> tuple[str, range]:
    form = outer[item]
    if type(form) is str or not form or type(form[0]) is not str:
        raise Misread(f"expected {expected}, not {quoted(form)}", outer.start, item)
    return form[0], range(1, len(form))


@recursive
def _term(names: DeclaredTensors, outer: Bracketed, item: int) -> Tree:
    form = outer[item]
    if type(form) is not str:
        head, operands = _application(outer, item, "a term")
        if head not in ("+", "-", "*", "/") or len(operands) <= (head == "/"):
            hint = "a term is a number, an element, or +, -, * or / of terms"
            raise Misread(f"{quoted(head)} gives no supported term here", form.start, 0, hint)
        terms = [_term(names, form, index) for index in operands]
    elif form in names.numbers:
        return names.numbers[form]
    elif not _NUMBER.fullmatch(form):
        return names.element(outer, item)
    try:
        return _literal(form) if type(form) is str else _arithmetic(head, terms)
    except (ZeroDivisionError, OverflowError):
        raise Misread("this is not a finite number", outer.start, item) from None
    except ArithmeticError:
        raise Misread(f"this takes more than {MAX_DIGITS:,} digits", outer.start, item) from None


def _literal(word: str) -> Decimal:
    number = Decimal(word)
    if number.adjusted() >= sys.float_info.max_10_exp and number.copy_abs() > _LARGEST:
        raise OverflowError
    if len(word) > MAX_DIGITS or abs(number.adjusted()) > MAX_DIGITS:
        raise ArithmeticError
    return number


def _folded(head: str, numbers: list[Tree]) -> Fraction:
    result, *rest = map(Fraction, numbers)
    for number in rest:
        result = _OPERATORS[head](result, number)
        if max(abs(result.numerator), result.denominator) > _LONGEST:
            raise ArithmeticError
    if abs(result) > _LARGEST:
        raise OverflowError
    return result


def _arithmetic(head: str, terms: list[Tree]) -> Tree:
    first, *rest = terms
    if head == "-" and not rest:
        if type(first) is Decimal:
            return first.copy_negate()  # `-` would round it
        return -first if type(first) is Fraction else ("neg", first)
    if not rest:
        return first
    if all(type(term) in NUMBERS for term in terms):
        return _folded(head, terms)
    if head in "-/":
        second = _arithmetic("+" if head == "-" else "*", rest)
        if head == "/" and type(second) in NUMBERS and second == 0:
            raise ZeroDivisionError
        return head, first, second
    if head == "*":  # in halves, so that a long product is not a deep one
        half = len(terms) // 2
        return head, _arithmetic(head, terms[:half]), _arithmetic(head, terms[half:])
    return head, *(
        part for x in terms for part in (x[1:] if type(x) is tuple and x[0] == head else [x])
    )
